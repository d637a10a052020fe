"""The `application` method: ask the job to save itself, and start it anew on what it saved."""

import contextlib
import os
import signal
import time

from decamp.events.commands import Save
from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.events.values import format_duration
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.isolation import adapters, gpu_library
from decamp.executors.isolation.env_vars import environment
from decamp.executors.linux import privileges, processes
from decamp.executors.methods import save_and_exit
from decamp.executors.methods.method import Capture, Method, Take, make_handshake_folders
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import handshake_signs, signals
from decamp.executors.runtimes.handlers import only_seems_to_handle
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import MemberFolder

START_TIMEOUT = 10.0
"""How long after its start a job may still be setting up its signal handler."""
SAVE_TIMEOUT = 600.0

_POLL = 0.01
_ADAPTER_POLL = 0.5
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
        if not job.signals.saved_and_exited:  # Otherwise only the upload is being tried again.
            self._environment.files.prepare_save([])
            give_up = max(job.since + START_TIMEOUT, time.monotonic() + 1)
            if self._spec.saves_and_exits:
                save_and_exit.ask(job, self._spec, signal.Signals[name], give_up)
            else:
                self._shake_hands(signal.Signals[name], give_up)
            job.watch.lap("handshake")
        trees, layout = self._environment.pack()
        spool = job.folder.spool if job.folder.spool.exists() else None
        return Capture(job.folder.save_dir, spool, layout=layout, trees=trees)

    def _shake_hands(self, number: signal.Signals, give_up: float) -> None:
        """Ask the job to save itself, and return once it has created its marker."""
        job, name = self._job, number.name
        handlers = self._await_handlers(number, give_up)
        if handlers and self._is_a_guess() and not handshake_signs.any_in(job.folder, handlers):
            raise signals.not_declared(name)
        clear_marker(job)
        _ask(job.folder)
        if handlers:
            processes.send(handlers, number)
            job.signals.sent(name)
        asked = next_look = time.monotonic()
        while True:
            # Read these first: the job may save, and end at once.
            code, training = job.exit_code(), True
            if not handlers and (code is not None or time.monotonic() > next_look):
                training, next_look = self._has_adapter(), time.monotonic() + _ADAPTER_POLL
            if os.path.lexists(job.folder.saved):
                return
            if not training:
                message = "its training ended before it could be saved"
                raise Failed("job_exited", message, FailureKind.TRANSIENT)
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

    @property
    def _undeclared(self) -> bool:
        return self._node_config.allocated and self._spec.signal is None

    def _is_a_guess(self) -> bool:
        """Whether nobody has said that the job saves on its signal, and it is meant to run on."""
        folder = self._job.folder
        saves = (each for each in folder.read_commands() if isinstance(each, Save))
        return self._undeclared and not (
            folder.offline_save.exists() or any(each.final for each in saves)
        )

    def _has_adapter(self) -> bool:
        return bool(adapters.ready(adapters.reports(self._job.folder, self._job.by_inner_pid())))

    def _await_handlers(self, number: signal.Signals, give_up: float) -> list[int]:
        """Wait for processes that catch or block the signal, and return the topmost of them.

        An adapter watches for the request by itself, so none is returned for a job that has one.
        """
        main = self._job.main_pid
        seen_blocked: dict[int, int] = {}
        while processes.alive(main) and time.monotonic() < give_up:
            if self._spec.adapters and self._has_adapter():
                return []
            everyone, handlers, covered = processes.stats(), [], set[int]()
            for pid in processes.family(main, everyone):
                if pid in covered or (self._undeclared and only_seems_to_handle(pid)):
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
        raise signals.no_handler(number.name)

    def release(self) -> None:
        self._job.release_wrappers()
        self._job.thaw()
        clear_marker(self._job)

    def load(self, store: Store, manifest: Manifest) -> None:
        folder = self._job.folder
        folder.handshake.mkdir(mode=0o700, parents=True)
        owner = self._spec.owner if privileges.may_change_user() else None
        transfer.download(store, self._environment.unpack(store, manifest), folder.save_dir, owner)
        self._job.watch.lap("files")

    def _finds_files_as_saved(self) -> bool:
        """Whether the job's files have gone back to its save, or it has not run since."""
        if (image := self._prepare.image) is None:
            return False
        next_run = self._prepare.member.epoch == image.origin.epoch + 1
        return self._node_config.sandboxed or (image.final and next_run)

    def activate(self) -> None:
        job, folder = self._job, self._job.folder
        make_handshake_folders(folder, self._spec.owner)
        self._environment.build()
        handshake = self._environment.handshake
        env = self._environment.runtime.variables | environment(self._prepare, folder, handshake)
        if self._spec.adapters:
            env = adapters.install(folder, env, handshake)
            env |= {adapters.FILES_AS_SAVED: "1"} if self._finds_files_as_saved() else {}
        if gpu_library.applies(self._spec, self._node_config) and not self._prepare.pod:
            env = gpu_library.install(folder, env, handshake)
        job.main = self._environment.launch(env)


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
