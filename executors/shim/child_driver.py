"""The driver for a job that runs as the shim's own child."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from decamp.events.commands import Prepare, Save, Stop
from decamp.events.model import Image, Origin
from decamp.events.reports import OfflinePart, Phase
from decamp.executors.images import ImageError, transfer
from decamp.executors.images.store import open_store
from decamp.executors.isolation import visible_gpus
from decamp.executors.linux import cgroup, inventory
from decamp.executors.methods import save_and_exit
from decamp.executors.methods.application import clear_marker
from decamp.executors.protocol.failures import CALLED_OFF
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.runtimes.signals import LEFT
from decamp.executors.runtimes.stopwatch import Stopwatch
from decamp.executors.shim import commit_intent, graceful_stop
from decamp.executors.shim.errors import explain
from decamp.executors.shim.lease import LeaseKeeper
from decamp.executors.shim.own_save import OwnSaveWatch
from decamp.executors.shim.saving import Saving
from decamp.executors.shim.standby import start_standby
from decamp.executors.shim.start import Start, make_method
from decamp.executors.shim.teardown import clear_up, end, exited
from decamp.executors.state.member_dir import MemberFolder, NodeConfig

log = logging.getLogger(__name__)

_RETRY = 2.0
_SAVE_COMMAND_TIMEOUT = 6.0
_CUDA_FAILURES = ("lock_failed", "suspend_failed", "driver_failed")
_CRASHES_WITHIN = 1.0
"""How long a job that the GPU's driver has damaged may take to end."""
_TEARDOWN = 3.0
"""How long to wait for a job to exit after it has created its marker."""


class ChildDriver:
    _start: Start
    _own_save: OwnSaveWatch

    def __init__(self, folder: MemberFolder, job: ProcessTree | None = None) -> None:
        self._folder = folder
        self._job = job or ProcessTree(folder)
        self._saving: Saving | None = None
        self._lease = LeaseKeeper(self._job)
        self._job.honour_renewal = self._lease.honour_renewal
        self._exited = 0.0
        self._may_exit = False
        """Whether the job was asked to save itself, and may exit afterwards."""
        self._waits_for_marker = False
        """Whether the job was seen to wait after saving itself, so later saves need not check."""

    @property
    def status(self) -> MemberStatus:
        return self._job.record

    def update(self, serial: int | None = None, **changes: Any) -> None:
        job = self._job
        with job.lock:
            if serial is None:
                job.write(job.record.but(**changes))
            else:
                job.write(job.record.answering(serial, **job.watch.read() | changes))

    def open(self) -> None:
        if allocated := self._folder.read_node_config().allocated:
            _outlive_signals(self._hear)
        cgroups = () if allocated else cgroup.plan(f"decamp-{self._folder.member}-{os.getpid()}")
        self.update(boot_id=inventory.boot_id(), cgroups=cgroups)
        cgroup.enter(cgroups)
        if self.status.store_lease:
            self._standby = start_standby(self._folder)

    def attach(self) -> None:
        """End the processes, since only their parent could have learnt how they exit."""
        clear_up(self._job)

    def prepare(self, command: Prepare) -> None:
        self._job.watch = Stopwatch()
        self._take_up(command)
        self._start.prepare()

    def _take_up(self, command: Prepare) -> None:
        self._own_save = OwnSaveWatch(self._job, command.spec)
        self._job.own_save = self._own_save.outcome
        self._start = Start(self._job, command, self._lease)

    def activate(self, serial: int, on_exit: Callable[[], None]) -> None:
        def watch() -> None:
            self._job.await_exit()
            on_exit()

        self._job.watch = Stopwatch()
        self._start.activate(serial)
        threading.Thread(target=watch, daemon=True).start()

    def save(self, command: Save) -> dict[str, Any]:
        job, prepare, node_config = self._job, self._start.command, self._folder.read_node_config()
        job.watch = Stopwatch()
        self.update(phase=Phase.SAVING)
        job.note_handlers(now=True)
        origin = Origin(
            host=node_config.host,
            gpus=job.record.gpus,
            own_gpus_only=visible_gpus.is_restricted(prepare, node_config),
            epoch=command.member.epoch,
            versions=prepare.spec.versions,
        )
        method = make_method(command.method, job, prepare, node_config)
        self._saving = saving = Saving(job, command, method, self._start.hooks, origin)
        self._may_exit = command.method == "application" and not self._waits_for_marker
        if command.method == "application" and command.final and prepare.spec.signal is None:
            self._own_save.begin(signal.SIGUSR1)  # It may answer in a way of its own.
        image = failure = None
        try:
            image = self._store(saving, node_config)
        except Exception as error:
            failure = explain(error)
        if self._folder.commit_intent.exists():
            image = commit_intent.carry_out(job)
            failure = None if image else CALLED_OFF
        if failure and failure.code == "exited_on_signal" and not job.stopping:
            self.end(Phase.BROKEN, command.serial, failure=failure)
        return {"image": image, "failure": failure} | job.watch.read()

    def recommit(self, image: Image, part: OfflinePart) -> Image | None:
        return commit_intent.recommit(self._job, image, part)

    def resume(self, serial: int | None, **result: Any) -> dict[str, Any]:
        job, image, failure = self._job, result.get("image"), result.get("failure")
        if self.status.phase is Phase.HELD:
            job.watch = Stopwatch()
        commit_intent.withdraw(job)
        if job.signals.saved_and_exited and not job.stopping:
            self.end(Phase.BROKEN, serial, failure=failure or LEFT)
        try:
            if self._may_exit and os.path.lexists(self._folder.saved):
                # A job that exits without waiting for its marker to go has not done its work.
                job.thaw()
                if job.exit_code(_TEARDOWN) is not None:
                    self.end(Phase.BROKEN, serial, image=image, failure=failure or LEFT)
                self._waits_for_marker = True
            if self._saving:
                self._saving.release()
        except Exception as error:
            if job.exit_code(_CRASHES_WITHIN) != 0:
                self.end(Phase.BROKEN, serial, image=image, failure=explain(error))
        if failure and failure.code in _CUDA_FAILURES and job.exit_code(_CRASHES_WITHIN):
            self.end(Phase.BROKEN, serial, failure=failure)
        return {"remark": job.watch.remark}

    def poll(self, *, held: bool) -> None:
        job = self._job
        # What a held member's exit means depends on the outcome of its gang's save.
        if not (held or job.stopping) and (code := job.exit_code()) is not None:
            if self._awaits_save_command(code):
                return
            clear_marker(job)  # The marker may be a late answer to an abandoned save.
            if failure := job.signals.interruption(code):
                self.end(Phase.BROKEN, failure=failure)
            if code == 0 and job.record.phase is Phase.RUNNING:
                self._lease.note_success()
            exited(job, code)
        self._lease.honour_renewal(thaw=not held)

    def idle(self) -> None:
        clear_marker(self._job)  # The marker may be a late answer to an abandoned save.
        self._start.hooks.post_ready()
        self._job.note_handlers()

    def stop(self, command: Stop) -> None:
        if command.grace and hasattr(self, "_start"):  # Else another shim started it, or none has.
            graceful_stop.terminate(self._job, self._own_save, command.grace)
            self._own_save.grace_is_over()

    def end(self, phase: Phase, serial: int | None = None, **result: Any) -> NoReturn:
        end(self._job, phase, serial, **result)

    def _hear(self, number: signal.Signals) -> None:
        """Note a signal that the job has had too. A thread looks, as this one may hold a lock."""
        self._job.signals.told_to_stop(number.name)
        if self.status.phase in (Phase.RUNNING, Phase.SAVING):
            threading.Thread(target=self._own_save.begin, args=[number], daemon=True).start()

    def _awaits_save_command(self, code: int) -> bool:
        """Whether to wait a little, since the exit may be a save whose command is on its way."""
        running = self.status.phase is Phase.RUNNING
        if not (running and save_and_exit.may_be_saved(self._job, self._start.command.spec, code)):
            return False
        self._exited = self._exited or time.monotonic()
        return time.monotonic() < self._exited + _SAVE_COMMAND_TIMEOUT

    def _store(self, saving: Saving, node_config: NodeConfig) -> Image | None:
        """Commit an image that is not final. For a final one, record the intent to commit it."""
        store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
        store.check()
        while True:
            try:
                manifest = saving.run(store)
                break
            except ImageError as error:
                if not self._job.signals.saved_and_exited:
                    raise
                log.warning(
                    "the job has saved itself and exited, so its upload is retried: %s", error
                )
                self._job.check_not_called_off()
                self._job.folder.discard_spool()
                time.sleep(_RETRY)
        if manifest.final:
            commit_intent.write(self._job, node_config.store, manifest)
            return None
        image = transfer.commit(store, manifest)
        self._job.watch.lap("commit")
        return image


def _outlive_signals(hear: Callable[[signal.Signals], None]) -> None:
    """Ignore a scheduler's signals by a handler, which unlike SIG_IGN is not inherited."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # A signal that reaches us has reached the job too.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
        signal.signal(number, lambda each, _: hear(signal.Signals(each)))
