"""The `application` method: ask the job to save itself, and start it anew on what it saved."""

import contextlib
import os
import signal
import time

from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.events.values import format_duration
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.isolation import sandbox
from decamp.executors.isolation.env_vars import environment
from decamp.executors.linux import processes
from decamp.executors.methods.method import Capture, Method, Take
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import signals
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import MemberFolder

START_TIMEOUT = 10.0
"""How long after its start a job may still be setting up its signal handler."""
SAVE_TIMEOUT = 600.0

_POLL = 0.01
_BLOCKED_FOR_GOOD = 10
"""How many polls in a row must see the signal blocked, since a block may be temporary."""


class Application(Method):
    """Saves by signalling the job. It also makes any job's first start, with nothing saved."""

    def capture(self, take: Take) -> Capture:
        job, name = self._job, f"SIG{self._spec.signal or 'USR1'}"
        if name not in signal.Signals.__members__:
            raise Failed(
                "bad_signal", f"there is no signal {name}; use one like USR1", FailureKind.JOB
            )
        self._environment.files.prepare_save([])
        handlers = self._await_handlers(signal.Signals[name])
        clear_marker(job)
        _ask(job.folder)
        processes.send(handlers, signal.Signals[name])
        job.signals.sent(name)
        asked = time.monotonic()
        while True:
            code = job.exit_code()  # Read first: it may save, and exit at once.
            if os.path.lexists(job.folder.saved):
                job.watch.lap("handshake")
                trees, layout = self._environment.pack()
                spool = job.folder.spool if job.folder.spool.exists() else None
                return Capture(job.folder.save_dir, spool, layout=layout, trees=trees)
            if code is not None:
                raise self._exited(name, code, time.monotonic() - asked)
            if time.monotonic() > asked + SAVE_TIMEOUT:
                waited = format_duration(SAVE_TIMEOUT)
                message = f"the job created no $DECAMP_SAVED within {waited} of {name}"
                raise Failed("handshake_timeout", message, FailureKind.TRANSIENT)
            job.check_lease()
            job.check_not_called_off()
            time.sleep(_POLL)

    def _exited(self, name: str, code: int, after: float) -> Failed:
        """Classify an exit during a save. Many programs quit with 0 on a signal, unfinished."""
        declined = not os.path.lexists(self._job.folder.asked)
        late = after > signals.PROMPTLY
        if code == 0 and name not in signals.ASK_TO_STOP and (declined or late):
            return Failed("job_exited", f"the job finished before it answered {name}")
        failure = signals.exited_on(name, code)
        return Failed(failure.code, failure.message, failure.kind)

    def _await_handlers(self, number: signal.Signals) -> list[int]:
        """Wait for processes that catch or block the signal, and return the topmost of them."""
        job = self._job
        give_up = max(job.since + START_TIMEOUT, time.monotonic() + 1)
        main = job.by_inner_pid().get(job.main, 0)
        seen_blocked: dict[int, int] = {}
        while processes.alive(main) and time.monotonic() < give_up:
            everyone, handlers, covered = processes.stats(), [], set[int]()
            for pid in processes.family(main, everyone):
                if pid in covered:
                    continue
                seen_blocked[pid] = (
                    seen_blocked.get(pid, 0) + 1 if processes.blocks(pid, number) else 0
                )
                if processes.catches(pid, number) or seen_blocked[pid] >= _BLOCKED_FOR_GOOD:
                    handlers.append(pid)
                if pid in handlers or seen_blocked[pid]:
                    covered.update(processes.family(pid, everyone))
            if handlers:
                return handlers
            time.sleep(_POLL)
        if not processes.alive(main):
            raise Failed("job_exited", "the job exited before it could be asked to save")
        raise Failed(
            "no_handler",
            f"none of the job's processes catches or blocks {number.name}, which would kill it, "
            "so it was not sent; handle it, or name another signal",
            FailureKind.TRANSIENT,
        )

    def release(self) -> None:
        self._job.thaw()
        clear_marker(self._job)

    def load(self, store: Store, manifest: Manifest) -> None:
        folder = self._job.folder
        folder.handshake.mkdir(mode=0o700, parents=True)
        owner = self._spec.owner if os.geteuid() == 0 else None
        transfer.download(store, self._environment.unpack(store, manifest), folder.save_dir, owner)
        self._job.watch.lap("files")

    def activate(self) -> None:
        job, folder = self._job, self._job.folder
        self._make_handshake_folders()
        self._environment.build()
        handshake = sandbox.HOME if self._node_config.sandboxed else folder.handshake
        job.main = self._environment.launch(environment(self._prepare, folder, handshake))


def _ask(folder: MemberFolder) -> None:
    # The job owns the folder, and an exclusive open follows no link.
    with contextlib.suppress(FileExistsError):
        os.close(os.open(folder.asked, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))


def clear_marker(job: ProcessTree) -> None:
    """Remove the `saved` and `asked` markers, so that a job that is waiting on them continues."""
    folder = job.folder
    if os.path.lexists(folder.saved):
        job.signals.answered(waits=os.path.lexists(folder.saved.with_name("waits")))
    for path in (folder.asked, folder.saved):
        for remove in (os.unlink, os.rmdir):
            with contextlib.suppress(OSError):
                remove(path)
