"""Moving a job's GPU memory into its host memory, and back."""

import contextlib
import json
import logging
import os
import platform
import select
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from decamp.events.reports import FailureKind
from decamp.executors.cuda import cuda_threads, gpu_devices
from decamp.executors.cuda.library import Block, Library, Unreachable
from decamp.executors.isolation import visible_gpus
from decamp.executors.linux import processes
from decamp.executors.protocol.failures import Failed

log = logging.getLogger(__name__)

LOCK_TIMEOUT = 10.0

_SCRIPT = (sys.executable, "-I", "-S")
_HELPER = (*_SCRIPT, str(Path(__file__).absolute().with_name("helper.py")))
_STAGING = (*_SCRIPT, str(Path(__file__).absolute().with_name("hugepage_tracer.py")))
_TIMEOUT = {"Checkpoint": 600.0, "Restore": 600.0}
_USUAL_TIMEOUT = 60.0
_IDLE_LOCK_TIMEOUT = 0.25
_LOOK_EVERY = 0.5
_OUT_OF_MEMORY = 2
_NOT_READY = 600
_OF_A_SAVE = ("lock_failed", "suspend_failed")
_EXIT_TIMEOUT = 0.5


class State(IntEnum):
    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2


class _Result(NamedTuple):
    code: int
    text: str
    value: int


def make_devices() -> None:
    """Have CUDA create /dev/nvidia-uvm if it is missing, since a sandboxed job cannot."""
    if not Path("/dev/nvidia-uvm").exists():
        helper = subprocess.Popen(_HELPER, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            helper.wait(_USUAL_TIMEOUT)
        helper.kill()  # Not awaited: inside a hung driver it may never die.


class Cuda:
    """Suspends and resumes a job's CUDA processes. The driver's calls hang on a stopped one."""

    def __init__(self) -> None:
        self.held: list[int] = []
        """The processes that may be locked or suspended, and that `resume` will resume."""
        self.blocks: dict[int, list[Block]] = {}
        """By pid, the blocks that are detached from a held process. `resume` gives them back."""
        self.hidden_devices: Sequence[Path] = ()
        """The devices hidden from the helper, so that it sees only the job's GPUs in a remap."""
        self.ranks_on_one_card: list[int] = []
        """Ranks seen sharing a GPU. A suspend harms them even with their communicators gone."""
        self._helper: subprocess.Popen[bytes] | None = None
        self._locked: list[int] = []
        self._resting: list[Library] = []
        self._threads: dict[int, int] = {}
        """By pid, the thread that answers the driver's calls."""
        self._others: cuda_threads.StoppedThreads | None = None

    def warm(self) -> subprocess.Popen[bytes]:
        """Start the helper ahead of the first call, since the driver is slow to initialise."""
        if self._helper is None or self._helper.poll() is not None:
            self._helper = subprocess.Popen(
                _HELPER,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"},
                bufsize=0,
                preexec_fn=self._settle_helper,
            )
        return self._helper

    def _settle_helper(self) -> None:
        processes.die_with_parent()
        visible_gpus.hide_from_self(self.hidden_devices)

    def free_blocks(self) -> None:
        while self.blocks:
            for block in self.blocks.popitem()[1]:
                block.close()

    def close(self) -> None:
        if self._helper:
            self._helper.kill()  # Not awaited: inside a hung driver it may never die.
            self._helper = None

    def find(self, pids: Iterable[int]) -> list[int]:
        """Return the pids that have started CUDA, by restore thread: the state is unreliable."""
        linked = [pid for pid in pids if b"/libcuda.so" in processes.read(pid, "maps")]
        # A stopped process cannot answer, and a stopped worker need not be asked.
        asked = [
            pid for pid in linked if cuda_threads.of_driver(pid) or not processes.is_still(pid)
        ]
        self._threads = self._restore_threads(asked)
        return list(self._threads)

    def _restore_threads(self, pids: Sequence[int]) -> dict[int, int]:
        threads = self._call("GetRestoreThreadId", pids).items()
        return {pid: _outer_tid(pid, thread.value) for pid, thread in threads if not thread.code}

    @contextlib.contextmanager
    def only_driver_running(self) -> Iterator[None]:
        """Stop the held processes' own threads for the block, since a suspend may crash them."""
        threads = self._restore_threads(self.held)
        with contextlib.closing(cuda_threads.StoppedThreads(threads)) as self._others:
            yield

    @contextlib.contextmanager
    def with_huge_pages(self) -> Iterator[None]:
        """Give the last found processes huge-page staging buffers during the block, for speed."""
        tracers = [
            subprocess.Popen(
                [*_STAGING, str(thread)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                preexec_fn=processes.die_with_parent,
            )
            for thread in self._threads.values()
            if platform.machine() == "x86_64"
        ]
        try:
            for tracer in tracers:
                assert tracer.stdout
                with tracer.stdout:
                    tracer.stdout.read()
            yield
        finally:
            for tracer in tracers:
                tracer.terminate()
            for tracer in tracers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    tracer.wait(LOCK_TIMEOUT)
                tracer.kill()

    def lock(self, pids: Sequence[int]) -> list[int]:
        """Lock the processes once their GPU work ends, and return those that have not exited.

        After a failure, `resume` undoes what was done.
        """
        states = self._states(pids)
        pids = [pid for pid in pids if states[pid] is not None or not _is_exiting(pid)]
        running = _among(states, State.RUNNING)
        self._resting = []
        with contextlib.ExitStack() as on_failure:
            for library in filter(None, map(self._library, running)):
                on_failure.callback(_end_rest, library)
                self._resting += [library] if _comes_to_rest(library) else []
            self.held = list(pids)
            locks = self._call("Lock", running, timeout=LOCK_TIMEOUT)
            self.held = [pid for pid in pids if pid not in locks or not locks[pid].code]
            _require_locked(locks)
            on_failure.pop_all()
        gpu_devices.holders(pids)  # Mark the devices now: children's copies outlast the suspend.
        self._locked = [pid for pid in pids if states[pid] != State.CHECKPOINTED]
        return pids

    def detach(self) -> bool:
        """Take any blocks from the processes last locked, inside `only_driver_running`.

        A locked process can make no call, so the lock is lifted meanwhile. It has served to drain
        the GPU's work, and to show that no stopped thread holds a lock of the driver's.
        """
        if pids := [library.pid for library in self._resting]:
            assert self._others
            self._settle(pids, self._others)
            for library in self._resting:
                library.detach(self.blocks.setdefault(library.pid, []))
            _require_locked(self._call("Lock", pids, timeout=LOCK_TIMEOUT))
        return any(self.blocks.values())

    def _settle(self, pids: Sequence[int], others: cuda_threads.StoppedThreads) -> None:
        """Unlock the processes, with their threads stopped where they let it be locked again.

        One that waited for the driver's lock is handed it, and must run on until it has let go.
        """
        give_up = time.monotonic() + LOCK_TIMEOUT
        while time.monotonic() < give_up:
            others.settle()
            _require(self._call("Unlock", pids), "lock_failed", "unlock")
            locks = self._call("Lock", pids, timeout=_IDLE_LOCK_TIMEOUT)
            if not (busy := [pid for pid in pids if locks[pid].code]):
                _require(self._call("Unlock", pids), "lock_failed", "unlock")
                return
            log.info("a stopped thread of process %d holds the driver's lock", busy[0])
            with others.running():
                _require_locked(self._call("Lock", busy, timeout=LOCK_TIMEOUT))
        raise _still_busy()

    def suspend(self) -> None:
        """Take the processes last locked off their GPUs."""
        _require(self._call("Checkpoint", self._locked), "suspend_failed", "suspend")

    def resume(self, remap: Mapping[str, str] | None = None) -> None:
        """Bring the held processes back to running, from whatever state they are really in."""
        pids, self.held = self.held, []
        states = self._states(pids)
        restores = self._call("Restore", _among(states, State.CHECKPOINTED), map=remap)
        _require(restores, "gpu_restore_failed", "restore the GPU memory of")
        unlocks = self._call("Unlock", _among(states, State.CHECKPOINTED, State.LOCKED))
        _require(unlocks, "gpu_restore_failed", "unlock")
        for pid, state in self._states(pids).items():
            if state != State.RUNNING and processes.alive(pid):
                message = f"the driver left process {pid} in state {state}, not running"
                raise Failed("gpu_restore_failed", message)
        self.check_libraries()
        for library in filter(None, map(self._library, pids)):
            blocks = self.blocks.get(library.pid, ())
            try:
                library.resume(blocks)
            except Failed as error:
                never_rested = isinstance(error, Unreachable) and not blocks
                if processes.alive(library.pid) and not never_rested:
                    raise
        self.free_blocks()

    def check_libraries(self) -> None:
        """Raise if a process could not be given its blocks."""
        for pid, blocks in self.blocks.items():
            if blocks and not self._library(pid) and processes.alive(pid):
                message = f"process {pid} has no library that this release can give its memory to"
                raise Failed("library_failed", message)

    def _library(self, pid: int) -> Library | None:
        return Library.find(pid, self._end_deadlocks)

    def _end_deadlocks(self) -> None:
        if self._others:
            self._others.end_deadlocks()

    def _states(self, pids: Sequence[int]) -> dict[int, int | None]:
        states = self._call("GetState", pids)
        return {pid: None if state.code else state.value for pid, state in states.items()}

    def _call(self, call: str, pids: Sequence[int], **options: object) -> dict[int, _Result]:
        if not pids:
            return {}
        helper = self.warm()
        assert helper.stdin and helper.stdout
        patience = _TIMEOUT.get(call, _USUAL_TIMEOUT)
        try:
            helper.stdin.write(json.dumps({"call": call, "pids": pids} | options).encode() + b"\n")
            give_up = time.monotonic() + patience
            while time.monotonic() < give_up:
                if select.select([helper.stdout], [], [], _LOOK_EVERY)[0]:
                    results = json.loads(helper.stdout.readline())
                    return {pid: _Result(*it) for pid, it in zip(pids, results, strict=True)}
                self._end_deadlocks()
            why = f"gave no answer to {call} in {patience:g}s"
        except (OSError, ValueError):
            why = f"could not be loaded, or crashed in {call}; see the member's shim.log"
        self.close()
        raise Failed("driver_failed", f"the CUDA driver {why}")


def _outer_tid(pid: int, thread: int) -> int:
    """Translate the driver's thread id to our PID namespace. Return `pid` if no thread matches."""
    # The driver's come first, since in a pod one thread's inner id may be another's outer one.
    tids = (*cuda_threads.of_driver(pid), *processes.threads(pid))
    return next((tid for tid in tids if thread in (tid, processes.inner_pid(tid))), pid)


def _is_exiting(pid: int) -> bool:
    """Wait briefly, and return whether the driver's threads have ended, as early in an exit."""
    give_up = time.monotonic() + _EXIT_TIMEOUT
    while (threads := cuda_threads.of_driver(pid)) and time.monotonic() < give_up:
        time.sleep(0.01)
    return not threads


def _among(states: Mapping[int, int | None], *wanted: State) -> list[int]:
    return [pid for pid, state in states.items() if state in wanted]


def _comes_to_rest(library: Library) -> bool:
    """Say no if the job has closed the library's socket, and the driver can do without it."""
    try:
        if not library.rest(LOCK_TIMEOUT):
            raise _still_busy()
    except Unreachable:
        if library.imported_bytes:
            raise
        return False
    return True


def _end_rest(library: Library) -> None:
    with contextlib.suppress(Failed):  # The process may have exited.
        library.resume(())


def _still_busy() -> Failed:
    message = f"the job's GPU work did not come to rest within {LOCK_TIMEOUT:g}s"
    return Failed("lock_timeout", message, FailureKind.TRANSIENT)


def _require_locked(locks: Mapping[int, _Result]) -> None:
    if any(lock.code == _NOT_READY for lock in locks.values()):
        raise _still_busy()
    _require(locks, "lock_failed", "lock")


def _require(results: Mapping[int, _Result], code: str, verb: str) -> None:
    for pid, result in results.items():
        if result.code:
            message = f"the driver could not {verb} process {pid}: {result.text} ({result.code})"
            passing = result.code == _OUT_OF_MEMORY or (code in _OF_A_SAVE and _is_exiting(pid))
            raise Failed(code, message, FailureKind.TRANSIENT if passing else FailureKind.NODE)
