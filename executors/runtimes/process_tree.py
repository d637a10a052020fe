"""A member's processes, as its shim holds them."""

import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from decamp.events.commands import Release
from decamp.events.reports import FailureKind, OwnSave, Phase
from decamp.executors.cuda import nccl
from decamp.executors.cuda.checkpoint import Cuda
from decamp.executors.files.job_files import JobFiles
from decamp.executors.isolation.directory_lock import DirectoryLock
from decamp.executors.isolation.network import Network
from decamp.executors.linux import inventory, processes
from decamp.executors.linux.affinity import Affinity
from decamp.executors.linux.init import MAY_EXIT
from decamp.executors.protocol.failures import CALLED_OFF, Failed, raise_if
from decamp.executors.protocol.member import MemberStatus, is_barred
from decamp.executors.runtimes.handlers import Recipients
from decamp.executors.runtimes.signals import Signals
from decamp.executors.runtimes.stopwatch import Stopwatch
from decamp.executors.state.member_dir import MemberFolder, notify, replace

log = logging.getLogger(__name__)

_STOP_TIMEOUT = 0.2
_SLOWEST_LOOK = 30.0
_EXIT_TIMEOUT = 0.01


class ProcessTree:
    def __init__(self, folder: MemberFolder) -> None:
        self.folder = folder
        self.record = folder.read_record()
        self.lock = threading.RLock()
        """Held to start a process, call the driver or write the status.

        Whoever ends the member never releases it, so work that is under way can do no more.
        """
        self.cuda = Cuda()
        self.network = Network(folder.path)
        self.files: JobFiles | None = None
        """The tracker and restorer of the job's files, once its run has begun."""
        self.directories: dict[str, Path] = {}
        """The real path of each declared directory on this node, by the path that the job uses."""
        self.directory_locks: list[DirectoryLock] = []
        self._relocking = threading.Lock()
        """Held while the directory locks change. It is not `lock`, as a file server may hang."""
        self._kept_frozen_by = ""
        self.cleanup = contextlib.ExitStack()
        """What to undo once the processes are gone."""
        self.criu_process: subprocess.Popen[bytes] | None = None
        """CRIU, which may be holding the processes."""
        self.watch = Stopwatch()
        """The stopwatch of the current command."""
        self.main = 0
        """The pid of the job's main process, in the job's PID namespace."""
        self.since = time.monotonic()
        self.lapsed = False
        """Whether the lease has expired, so that nothing may thaw the job."""
        self.let_go = False
        """Whether a save has only its upload left, so that an exit is the job's own doing."""
        self.affinity = Affinity()
        self.stopped: set[int] = set()
        """The processes that the job itself had stopped when it was frozen."""
        self.was_restored = False
        self.shm_inodes: dict[int, int] = {}
        """By device, the highest inode that its earlier runs had mapped in /dev/shm."""
        self.restored_cuda = False
        """Whether the image held processes that had started CUDA."""
        self.catches_sigterm = False
        """Whether a process was seen to catch SIGTERM, so that it may cause even an exit with 0."""
        self.signals = Signals()
        self.stopping = False
        """Whether the job is being sent SIGTERM before it is killed, so that no exit is its own."""
        self.honour_renewal: Callable[[], None] = lambda: None
        """Thaws the job if its expired lease has been renewed."""
        self.own_save: Callable[[int | None], OwnSave | None] = lambda _: None
        """Says what the job's own handler has left, given the exit code if the job had exited."""
        self._wrappers: list[int] = []
        self._handlers_due = 0.0
        self._frozen = False

    def write(self, record: MemberStatus) -> None:
        """Write the member's status. Retry on a full disk, since giving up would lose the job."""
        with self.lock:
            while True:
                with contextlib.suppress(OSError):
                    replace(self.folder.record, record.model_dump_json().encode())
                    break
                if not self.folder.path.exists():
                    break
                time.sleep(0.5)
            self.record = record
        notify(self.folder.agent_fifo)

    @property
    def init(self) -> int | None:
        same_boot = self.record.boot_id == inventory.boot_id()
        return processes.remembered(self.folder.init) if same_boot else None

    @property
    def called_off(self) -> bool:
        """Whether a `Release` is waiting, because another member of the gang failed to save."""
        releases = (each for each in self.folder.read_commands() if isinstance(each, Release))
        record = self.record
        return any(it.serial > record.answered and not is_barred(record, it) for it in releases)

    def check_not_called_off(self) -> None:
        raise_if(CALLED_OFF if self.stopping or self.called_off else None)

    @property
    def frozen(self) -> bool:
        return self._frozen

    @property
    def main_pid(self) -> int:
        """The main process's pid in our own namespace, or 0 if it has exited."""
        return self.by_inner_pid().get(self.main, 0)

    @property
    def own_pids(self) -> list[int]:
        """The job's processes without our init, which a container does not have."""
        return self.pids()[0 if self.main == 1 else 1 :]

    def hold_wrappers(self, found: Recipients) -> None:
        """Stop a program's wrappers, so that they do not take its exit for the end of its work."""
        with self.lock:
            for pid in found.commands:
                processes.widen_output(pid)
            self._wrappers += found.wrappers
            for pid in found.wrappers:
                processes.send([pid], signal.SIGSTOP)
                processes.await_still(pid, time.monotonic() + _STOP_TIMEOUT)

    def release_wrappers(self) -> None:
        with self.lock:
            if not self.stopping:
                self.stopped.difference_update(self._wrappers)
                processes.send([] if self._frozen else reversed(self._wrappers), signal.SIGCONT)
                self._wrappers = []

    def pids(self) -> list[int]:
        return processes.family(self.init)

    def survivors(self) -> list[int]:
        """List what a CRIU that was killed in the midst of a restore may have left."""
        return self.pids()

    def by_inner_pid(self) -> dict[int, int]:
        return {processes.inner_pid(pid): pid for pid in self.pids()}

    def note_handlers(self, *, now: bool = False) -> None:
        """Check whether the job catches SIGTERM. Call it often: it checks less as the job ages."""
        if not self.catches_sigterm and (now or time.monotonic() >= self._handlers_due):
            pids = self.own_pids
            self.catches_sigterm = any(processes.catches(pid, signal.SIGTERM) for pid in pids)
            age = time.monotonic() - self.since
            self._handlers_due = time.monotonic() + min(age / 10, _SLOWEST_LOOK)

    def exit_code(self, patience: float = 0.0) -> int | None:
        """Return the job's exit code, or None. The init is not reaped, so its pid is not reused."""
        give_up = time.monotonic() + patience
        while init := self.init:
            if ended := os.waitid(os.P_PID, init, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)
            if time.monotonic() >= give_up:
                break
            time.sleep(0.01)
        return None

    def await_exit(self) -> None:
        """Wait for the job to exit, record its last writes, and then let its init exit."""
        init = self.init
        if main := self.main_pid:
            processes.await_exit(main)
        if self.files:
            self.files.finish()
        with contextlib.suppress(ChildProcessError):
            while init and self.exit_code(_EXIT_TIMEOUT) is None and self.init:
                processes.send([init], MAY_EXIT)

    def make_room(self, staged: int) -> None:
        """Allow for this much GPU memory in the job's own, until it is thawed or killed."""

    def suspend_gpu(
        self,
        before_freezing: Callable[[], None] = lambda: None,
        on_detached: Callable[[], None] = lambda: None,
    ) -> list[int]:
        """Take the job's CUDA processes off their GPUs, and return their pids.

        If there are any, the job is left frozen, since they must not run until they are resumed.
        """
        with self.lock, contextlib.ExitStack() as afterwards:
            self.check_lease()
            pids = self.cuda.find(self.pids()) if self.record.gpus else []
            with self.cuda.with_huge_pages():
                self.watch.lap("check")
                pids = self.cuda.lock(pids)
                if pids:
                    afterwards.enter_context(self.cuda.only_driver_running())
                    afterwards.callback(self._stop)
                if self.cuda.detach():
                    self.watch.lap("detach")
                on_detached()
                self.cuda.suspend()
            self._note_on_gpu(False)
            if pids:
                self.watch.lap("suspend")
            before_freezing()
        return pids

    def freeze(self) -> None:
        """Stop every process, in a state in which it is safe to kill.

        A suspend may break NCCL's ranks, so they leave their GPUs only if they are in fact killed.
        """
        with self.lock:
            on_gpu = self.record.restored_on_gpu and not self._frozen
            if on_gpu and not nccl.have_peers(nccl.find_ranks(self.pids())):
                self._leave_gpu()
            self._stop()

    def _stop(self) -> None:
        with self.lock:
            if anew := not self._frozen:
                self.stopped = set(filter(processes.is_stopped, self.pids()))
            self._frozen = True
            signalled: set[int] = set()
            give_up = time.monotonic() + _STOP_TIMEOUT
            while running := [pid for pid in self.pids() if pid not in signalled | self.stopped]:
                for pid in running:
                    processes.send([pid], signal.SIGSTOP)
                    # A parent that is in `vfork` can stop only while its child still runs.
                    processes.await_still(pid, give_up)
                signalled.update(running)
                if anew:  # The job may have continued one at the last moment.
                    self.stopped = set(filter(processes.is_stopped, self.stopped))

    @contextlib.contextmanager
    def gpu_processes_running(self) -> Iterator[None]:
        """Continue the job's stopped CUDA processes for the block, or the driver would hang."""
        with self.lock:
            candidates = self.pids() if self.record.gpus and not self._frozen else []
            stopped = filter(processes.is_stopped, candidates)
            pids = [pid for pid in stopped if b"/libcuda.so" in processes.read(pid, "maps")]
            processes.send(pids, signal.SIGCONT)
        try:
            yield
        finally:
            with self.lock:
                processes.send(pids, signal.SIGSTOP)
                for pid in pids:
                    processes.await_still(pid, time.monotonic() + _STOP_TIMEOUT)
                self.stopped.update(pids)

    def lapse(self) -> None:
        while True:
            with self.lock:
                criu_process = (
                    self.criu_process
                    if self.criu_process and self.criu_process.poll() is None
                    else None
                )
                if not criu_process:
                    self.freeze()
                self.network.down()  # Its successor has the same address.
                self.lapsed = True
            if not criu_process:
                break
            criu_process.wait()  # CRIU holds the job still, but lets it go if the dump fails.
        with self._relocking:
            if self.lapsed:
                self._loosen_locks()

    def end_lapse(self) -> bool:
        """Retake the directory locks after a lease renewal. Return whether the job may thaw."""
        if not self._relocking.acquire(blocking=False):
            return False
        try:
            for lock in self.directory_locks:
                lock.tighten()
            self.lapsed = False
        except (Failed, OSError) as error:
            self._loosen_locks()
            if self._kept_frozen_by != str(error):
                log.warning("the lease is renewed, but the job stays frozen: %s", error)
            self._kept_frozen_by = str(error)
        finally:
            self._relocking.release()
        return not self.lapsed

    def _loosen_locks(self) -> None:
        for lock in self.directory_locks:
            lock.loosen()

    def check_lease(self) -> None:
        """Raise if the lease has expired: a frozen job can neither be suspended nor save itself."""
        if self.lapsed:
            raise Failed(
                "lease_lapsed", "it is frozen until its lease is renewed", FailureKind.TRANSIENT
            )

    def expect_frozen(self, *, restored: bool = False) -> None:
        """Note that the job is frozen, as CRIU is about to stop it or has restored it stopped."""
        self._frozen = True
        self.was_restored |= restored

    def before_dump(self) -> None:
        """Freeze the job now if it must not change before the dump. Otherwise CRIU stops it.

        A stopped process must not be continued unseen, nor a new connection fail another dump.
        """
        with self.lock:
            failed_before = self.criu_process and self.criu_process.returncode
            if failed_before or any(map(processes.is_stopped, self.pids())):
                self.freeze()
            self.expect_frozen()

    def thaw(self, remap: Mapping[str, str] | None = None) -> None:
        """Undo whatever `freeze`, CRIU and `suspend_gpu` did. If this fails, the job is lost."""
        with self.lock, contextlib.ExitStack() as until_resumed:
            if self.lapsed:
                self.freeze()
                return
            self.network.up()
            if self._frozen:
                until_resumed.enter_context(self.cuda.only_driver_running())
                # Children first, so that no parent wakes to find its child stopped.
                frozen = [pid for pid in self.pids() if pid not in self.stopped]
                processes.send(reversed(frozen), signal.SIGCONT)
                self._frozen = False
            self._note_on_gpu(self.restored_cuda)
            with self.gpu_processes_running() if self.cuda.held else contextlib.nullcontext():
                self.cuda.resume(remap)
            self.stopped = set()

    def finish(self, phase: Phase) -> None:
        """End the run, which is about to be recorded in this phase."""
        self.kill()

    def kill(self) -> None:
        """Kill every process, helpers included, and return only when all are gone."""
        with self.lock:
            if self.pids():  # A killed copy must not reset the connections of the next.
                with contextlib.suppress(Failed):
                    self.network.down()
            if self.record.restored_on_gpu:
                processes.send(self.pids(), signal.SIGCONT)
            self._leave_gpu()
            if init := self.init:  # It is not our descendant if another shim started it.
                processes.send([init], signal.SIGSTOP)
                if self.criu_process:  # The threads that CRIU traces cannot end before it does.
                    processes.send(self.pids()[1:], signal.SIGKILL)
                    self.criu_process.kill()
                processes.kill_descendants(init)
                if self.files:
                    self.files.finish()
                processes.send([init], signal.SIGKILL)
                while self.pids():
                    time.sleep(0.005)
            processes.kill_descendants(os.getpid())
            self.cuda.free_blocks()
            self.network.remove()
            self.cleanup.close()

    def _leave_gpu(self) -> None:
        """Suspend a restored job's CUDA, since killing it on the GPU has hung a host."""
        if self.record.restored_on_gpu:
            try:
                with self.gpu_processes_running():
                    self.suspend_gpu()
            except Failed as error:
                log.warning("the job could not be taken off its GPU: %s", error)

    def _note_on_gpu(self, on_gpu: bool) -> None:
        if on_gpu != self.record.restored_on_gpu:
            self.write(self.record.but(restored_on_gpu=on_gpu))
