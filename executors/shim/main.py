"""The shim: one process for each member, which outlives the executor and does all that touches it.

It reads the path of its member's folder on stdin, so that it can be started before it is needed.
A shim that finds another's work in that folder ends the member, and says what is certain.
"""

import contextlib
import fcntl
import logging
import math
import os
import queue
import signal
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decamp.events.commands import Activate, MemberCommand, Prepare, Release, Save, Stop
from decamp.events.model import Image, Origin
from decamp.events.reports import Failure, FailureKind, Phase
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.isolation import visible_gpus
from decamp.executors.linux import cgroup, init, inventory
from decamp.executors.methods.application import clear_marker
from decamp.executors.protocol.failures import CALLED_OFF, HOLD_EXPIRED, Failed
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.runtimes.signals import LEFT
from decamp.executors.runtimes.stopwatch import Stopwatch
from decamp.executors.shim import commit_intent
from decamp.executors.shim.errors import explain
from decamp.executors.shim.lease import LeaseKeeper
from decamp.executors.shim.saving import Saving
from decamp.executors.shim.standby import start_standby
from decamp.executors.shim.start import METHODS, Start
from decamp.executors.shim.teardown import clear_up, end, exited
from decamp.executors.state.member_dir import MemberFolder, NodeConfig, private

log = logging.getLogger(__name__)

_DRIVER_FAILURES = ("lock_failed", "suspend_failed", "driver_failed")
_DEATH_THROES = 1.0
"""How long a job that the driver has wounded may take to end."""
_TEARDOWN = 3.0
"""How long a job that exits after its marker may take over that."""
_LOOK_EVERY = 1.0


@dataclass(frozen=True)
class _Pause:
    """A save that is over, but for letting the job go on."""

    saving: Saving
    may_exit: bool
    """The job was asked to save itself, and may take that for its end."""
    until: float = math.inf


class Shim:
    """The main thread obeys orders in turn. Another listens, so that a stop never waits on it."""

    _start: Start

    def __init__(self, folder: MemberFolder) -> None:
        self._folder = folder
        self._job = ProcessTree(folder)
        self._lease = LeaseKeeper(self._job)
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._held: _Pause | None = None
        self._waits_for_marker = False
        """The job has been seen to wait after saving itself, so later saves need not watch it."""

    def run(self) -> None:
        job = self._job
        if job.record.phase.gone:
            return
        inherited = job.record.boot_id is not None
        if not inherited:
            if allocated := self._folder.read_node_config().allocated:
                _outlive_signals()
            name = f"decamp-{self._folder.member}-{os.getpid()}"
            cgroups = () if allocated else cgroup.plan(name)
            job.write(job.record.but(boot_id=inventory.boot_id(), cgroups=cgroups))
            cgroup.enter(cgroups)
            if job.record.store_lease:
                self._standby = start_standby(self._folder)
        threading.Thread(target=self._listen, daemon=True).start()
        if inherited:
            clear_up(job)
        while True:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=_LOOK_EVERY)
            self._take_turn()

    def _take_turn(self) -> None:
        job = self._job
        # What a held member's exit means depends on what becomes of its gang's save.
        if not self._held and (code := job.exit_code()) is not None:
            clear_marker(job)  # It may answer a save that has been given up.
            if failure := job.signals.interruption(code):
                end(job, Phase.BROKEN, failure=failure)
            if code == 0 and job.record.phase is Phase.RUNNING:
                self._lease.note_success()
            exited(job, code)
        self._lease.honour_renewal(thaw=not self._held)
        for command in self._folder.read_commands():
            if not isinstance(command, Stop):
                self._obey(command)
                self._folder.command_file(command.serial).unlink(missing_ok=True)
                self._wake.put(None)
        if self._held and time.monotonic() > self._held.until:
            self._carry_on(self._held, None)
            job.write(job.record.but(phase=Phase.RUNNING))
        if job.record.phase is Phase.RUNNING:
            clear_marker(job)  # It may answer a save that has been given up.
            self._start.hooks.post_ready()
            job.note_handlers()
            if self._folder.offline_checkpoint.exists():
                self._save_unasked()

    def _listen(self) -> None:
        shim_fifo = os.open(self._folder.shim_fifo, os.O_RDWR)
        while True:
            for command in self._folder.read_commands():
                if isinstance(command, Stop):
                    end(self._job, Phase.STOPPED, command.serial)
            self._wake.put(None)
            os.read(shim_fifo, 4096)

    def _watch(self) -> None:
        self._job.await_exit()
        self._wake.put(None)

    def _obey(self, command: MemberCommand) -> None:
        record, self._job.watch = self._job.record, Stopwatch()
        result: dict[str, Any]
        try:
            match command, record.phase:
                case Prepare(), Phase.PREPARING:
                    self._start = Start(self._job, command, self._lease)
                    self._start.prepare()
                    result = {"phase": Phase.PREPARED}
                case _ if command.serial <= record.answered:
                    return
                case Activate(), Phase.PREPARED:
                    self._start.activate(command.serial)
                    threading.Thread(target=self._watch, daemon=True).start()
                    result = {"phase": Phase.RUNNING}
                case Save(), Phase.RUNNING:
                    result = self._save(command)
                case Release(), _ if self._held:
                    self._carry_on(self._held, command.serial)
                    result = {"phase": Phase.RUNNING}
                case Release(), _:
                    result = {"failure": HOLD_EXPIRED}
                case _:
                    message = f"a {record.phase} member cannot {type(command).__name__.lower()}"
                    result = {
                        "failure": Failed("out_of_turn", message, FailureKind.TRANSIENT).failure
                    }
        except Exception as error:
            end(self._job, Phase.BROKEN, command.serial, failure=explain(error))
        with self._job.lock:
            result = self._job.watch.read() | result
            self._job.write(self._job.record.answering(command.serial, **result))

    def _save_unasked(self) -> None:
        """It returns only after a failure, which is no answer to any command of the engine's."""
        command = Save.model_validate_json(self._folder.offline_checkpoint.read_bytes())
        self._job.watch = Stopwatch()
        failure = self._save(command)["failure"]
        log.warning("the save on standing orders failed: %s", failure)
        self._folder.offline_checkpoint.unlink()
        self._job.write(self._job.record.but(phase=Phase.RUNNING))

    def _save(self, command: Save) -> dict[str, Any]:
        job, node_config, spec = (
            self._job,
            self._folder.read_node_config(),
            self._start.command.spec,
        )
        job.write(job.record.but(phase=Phase.SAVING))
        job.note_handlers(now=True)
        origin = Origin(
            host=node_config.host,
            gpus=job.record.gpus,
            own_gpus_only=visible_gpus.is_restricted(self._start.command, node_config),
            epoch=command.member.epoch,
            versions=spec.versions,
        )
        method = METHODS[command.method](job, self._start.command, node_config)
        saving = Saving(job, command, method, self._start.hooks, origin)
        image = failure = None
        try:
            image = self._store(saving, node_config)
        except Exception as error:
            failure = explain(error)
        if self._folder.commit_intent.exists():
            image = commit_intent.keep(job)
            failure = None if image else CALLED_OFF
        result = {"image": image, "failure": failure} | job.watch.read()
        if failure and failure.code == "exited_on_signal":
            end(job, Phase.BROKEN, command.serial, failure=failure)
        may_exit = command.method == "application" and not self._waits_for_marker
        if image and command.hold:
            until = math.inf if image.final else time.monotonic() + command.hold
            self._held = _Pause(saving, may_exit, until)
            return result | {"phase": Phase.HELD}
        if image and image.final:
            end(job, Phase.SAVED, command.serial, **result)
        self._carry_on(_Pause(saving, may_exit), command.serial, image, failure)
        return result | {"phase": Phase.RUNNING, "remark": job.watch.remark}

    def _store(self, saving: Saving, node_config: NodeConfig) -> Image | None:
        """Commit an image that is not final, or else get as far as the pledge to commit it."""
        store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
        store.check()
        manifest = saving.run(store)
        if manifest.final:
            commit_intent.make(self._job, node_config.store, manifest)
            return None
        image = transfer.commit(store, manifest)
        self._job.watch.lap("commit")
        return image

    def _carry_on(
        self,
        pause: _Pause,
        serial: int | None,
        image: Image | None = None,
        failure: Failure | None = None,
    ) -> None:
        """Let the job run on after a save, or end the member if the save has cost it its life."""
        job, self._held = self._job, None
        commit_intent.withdraw(job)
        try:
            if pause.may_exit and os.path.lexists(self._folder.saved):
                # A job that exits without waiting for its marker to go has not done its work.
                job.thaw()
                if job.exit_code(_TEARDOWN) is not None:
                    end(job, Phase.BROKEN, serial, image=image, failure=failure or LEFT)
                self._waits_for_marker = True
            pause.saving.release()
        except Exception as error:
            if job.exit_code(_DEATH_THROES) != 0:
                end(job, Phase.BROKEN, serial, image=image, failure=explain(error))
        if failure and failure.code in _DRIVER_FAILURES and job.exit_code(_DEATH_THROES):
            end(job, Phase.BROKEN, serial, failure=failure)


def _outlive_signals() -> None:
    """A scheduler may warn every process of a job. A handler, unlike SIG_IGN, is not inherited."""
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        signal.signal(signal.Signals[name], lambda *_: None)


def _give_way(crash: threading.ExceptHookArgs) -> None:
    """A shim that cannot hear a stop is worse than none, for which the agent starts another."""
    log.error("unexpected error", exc_info=crash.exc_value)
    os._exit(1)


def main() -> None:
    if not (path := sys.stdin.buffer.read()):
        return
    folder = MemberFolder(Path(os.fsdecode(path)))
    os.chdir("/")
    init.call("prctl", init.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.open(folder.agent_fifo, os.O_RDWR)
    with open(folder.log, "ab", opener=private) as output:
        # Closing the agent's pipe in silence tells it that we have taken over.
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    logging.basicConfig(format="%(asctime)s %(message)s")
    fcntl.flock(private(str(folder.lock), os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
    threading.excepthook = _give_way
    Shim(folder).run()
