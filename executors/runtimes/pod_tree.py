"""A member's processes in a pod. They are the launcher's, which says how they exit."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from decamp.events.compatibility import HOST_MEMORY_MARGIN
from decamp.events.reports import FailureKind, Phase
from decamp.executors.cuda import library
from decamp.executors.linux import inventory, processes
from decamp.executors.pods.container import PodContainer
from decamp.executors.pods.launcher import Launcher, LauncherError, LauncherGone, State
from decamp.executors.pods.memory_limit import MemoryLimit
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.pod_files import PodFiles
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import MemberFolder, parse, replace

_KILLED = 137
_PATIENCE = 5.0
"""How long the shim of the container's last member may take to exit."""


class PodTree(ProcessTree):
    """Its init is the keeper."""

    def __init__(self, folder: MemberFolder) -> None:
        super().__init__(folder)
        self.container = parse(PodContainer, folder.pod.read_bytes(), folder.pod)
        self.launcher = Launcher(self.container.pid, self.container.started)
        self.root = Path(f"/proc/{self.container.pid}/root")
        self.memory_limit = MemoryLimit(self.container, folder.memory_limit)
        self.pod_files: PodFiles | None = None
        """What saves and restores the pod's files, once its run has begun."""
        self.leave_running = False
        """Whether the member's end hands the container back to its launcher, untouched."""
        self.ends_job = False
        """Whether the job is stopped for good, so that the container is to end with it."""
        self._attachment: socket.socket | None = None
        self._attended = False
        """Whether this shim came in time. With none, the launcher passes a stop on unjudged."""
        self._plain_stop = False

    @property
    def attached(self) -> bool:
        return self._attachment is not None

    def attach(self) -> State:
        give_up = time.monotonic() + _PATIENCE
        while not self._attachment:
            try:
                self._attachment = self.launcher.attach()
            except LauncherError as error:
                if isinstance(error, LauncherGone) or time.monotonic() > give_up:
                    raise
                time.sleep(0.05)
        self.network.join(self.launcher.pid)
        return self.launcher.state()

    def state(self) -> State | None:
        """Return the launcher's state, or None if the container has ended."""
        while self.attached:
            try:
                return self._note(self.launcher.state())
            except LauncherGone:
                break
            except LauncherError:  # It may be starved, or paused with its container.
                time.sleep(0.1)
        self.signals.told_to_stop("the end of its container")
        return None

    def _note(self, state: State) -> State:
        self._attended |= state.stop != "passed"
        if state.stop == "passed":
            self._plain_stop = self._attended and not state.disrupted
            self.signals.told_to_stop("SIGTERM")
        elif state.disrupted:
            self.signals.told_to_stop("its pod was disrupted")
        return state

    def note_keeper(self, inner_pid: int, ancestor: int) -> None:
        """Record which process is the keeper. That of a job which has exited is gone already."""
        namespace = Path(f"/proc/{self.launcher.pid}/ns/pid")
        for pid in processes.family(ancestor):
            with contextlib.suppress(OSError):
                if processes.inner_pid(pid) == inner_pid and namespace.samefile(
                    f"/proc/{pid}/ns/pid"
                ):
                    replace(self.folder.init, processes.read(pid, "stat"))

    def survivors(self) -> list[int]:
        return processes.family(self.launcher.pid)[1:] if self.launcher.alive else []

    def exit_code(self, patience: float = 0.0) -> int | None:
        give_up = time.monotonic() + patience
        while state := self.state():
            if state.exit_code is not None or time.monotonic() >= give_up:
                return state.exit_code
            time.sleep(0.01)
        return _KILLED

    def await_exit(self) -> None:
        if keeper := self.init:
            processes.await_exit(keeper)
        self.exit_code(_PATIENCE)

    def check_not_called_off(self) -> None:
        super().check_not_called_off()
        # It would go on ending in the next pod, where that would look like its own end.
        if (state := self.state()) and state.stop == "passed":
            message = "the job has had its pod's stop signal, so it can no longer be saved"
            raise Failed("called_off", message, FailureKind.TRANSIENT)

    def make_room(self, staged: int) -> None:
        with self.lock:
            self.memory_limit.raise_by(math.ceil(staged * HOST_MEMORY_MARGIN))

    def suspend_gpu(
        self,
        before_freezing: Callable[[], None] = lambda: None,
        on_detached: Callable[[], None] = lambda: None,
    ) -> list[int]:
        def on_locked() -> None:
            # Until now the job could allocate more. A freeze or a kill has made no room at all.
            if self.cuda.held:
                with contextlib.suppress(OSError):
                    self.make_room(self._bytes_to_stage())
            on_detached()

        return super().suspend_gpu(before_freezing, on_locked)

    def _bytes_to_stage(self) -> int:
        """Go by the whole of the pod's GPUs if NVML knows the job by other pids, or not at all."""
        if (held := library.measure(self.pids(), inventory.gpu_bytes_by_pid())).total:
            return held.staged
        free, gpus = inventory.gpu_free(), self.folder.read_node_config().host.gpus
        return sum(it.memory - free.get(it.uuid, 0) for it in gpus if it.uuid in self.record.gpus)

    def thaw(self, remap: Mapping[str, str] | None = None) -> None:
        with self.lock:
            super().thaw(remap)
            if not self.frozen:
                self.memory_limit.put_back()

    def finish(self, phase: Phase) -> None:
        """Tell the launcher what the end of the run means for the container, and then end it."""
        with self.lock:
            if state := self.state():
                over = phase is Phase.EXITED or self.ends_job or state.stop == "passed"
                exits = over and state.phase == "running" and phase is not Phase.SAVED
                with contextlib.suppress(LauncherError):
                    (self.launcher.release if exits or self.leave_running else self.launcher.end)()
            if self._plain_stop:
                self.write(self.record.but(plain_stop=True))
            if self.leave_running:  # With no init, only our own helpers are killed.
                self.folder.init.unlink(missing_ok=True)
            self.kill()
            if state and not self.leave_running and self.launcher.alive:
                processes.kill_descendants(self.launcher.pid)
            self.memory_limit.put_back()


def in_pod(job: ProcessTree) -> PodTree:
    assert isinstance(job, PodTree)
    return job


def standard_streams(job: PodTree) -> dict[int, str]:
    return {fd: it for fd, it in processes.descriptors(job.launcher.pid).items() if fd <= 2}


def variables(job: PodTree) -> dict[str, str]:
    """Return the container's environment."""
    entries = os.fsdecode(processes.read(job.launcher.pid, "environ")).split("\0")
    return dict(each.partition("=")[::2] for each in entries if each)
