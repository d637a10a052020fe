"""Keeping a CUDA process's own threads stopped while the driver's thread works.

The driver's lock lets some calls through, such as `cuStreamQuery`, which JAX makes from a timer.
In a suspended process they read memory that is gone, and kill it.
"""

import contextlib
import ctypes
import errno
import logging
import os
import re
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from decamp.executors.cuda.hugepage_tracer import Registers, ptrace
from decamp.executors.cuda.library import Library
from decamp.executors.linux import processes

log = logging.getLogger(__name__)

_GETREGS, _DETACH, _SEIZE, _INTERRUPT = 12, 17, 0x4206, 0x4207
_LOOK_ONLY = os.WSTOPPED | os.WNOHANG | os.WNOWAIT | 0x40000000
_INTERRUPTED = (-errno.EINTR, -512, -513, -514, -516)
"""What the kernel leaves as the result of a system call that was waiting."""
_STOP_TIMEOUT = 0.2
_SETTLE_TIMEOUT = 0.05
_HOLDS_LOCKS = re.compile(
    rb"^(\w+)-(\w+) r-x.*/(?:libc[.-]|libpthread|ld-|libcuda\.|lib\w*malloc|libdecamp)[^/\n]*$",
    re.MULTILINE,
)
"""The code in which a thread may hold a lock that the driver needs."""


def of_driver(pid: int) -> list[int]:
    """List the threads that the driver has started in a process. A forked child has none."""
    return processes.threads_named(pid, b"cuda")


class StoppedThreads:
    """Keeps some processes' own threads stopped by ptrace until `close`.

    The driver's threads and the library's run on. The others stay stopped through a SIGCONT, and
    afterwards obey a SIGSTOP that came meanwhile.
    """

    def __init__(self, restore_threads: Mapping[int, int]) -> None:
        """`restore_threads` has, by pid, the thread that answers the driver's calls."""
        self._working = {
            pid: [thread, *(it.thread for it in [Library.find(pid)] if it)]
            for pid, thread in restore_threads.items()
        }
        self._tracer = ThreadPoolExecutor(1)
        self._stopped: dict[int, set[int]] = {pid: set() for pid in restore_threads}
        self._seen: dict[int, tuple[list[bytes], int]] = {}
        self._tracer.submit(self._stop).result()

    def settle(self) -> None:
        """Let each thread run on until it is unlikely to hold a lock. The driver must be locked."""
        self._tracer.submit(self._settle).result()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Let the threads run for the block."""
        self._continue_all()
        try:
            yield
        finally:
            self._tracer.submit(self._stop).result()

    def end_deadlocks(self) -> None:
        """Continue some threads if the driver waits on a lock they may hold. Call periodically.

        Those that were running go first, since one that slept is unlikely to hold the lock.
        """
        for pid, threads in self._working.items():
            calls = [processes.read(pid, f"task/{thread}/syscall") for thread in threads]
            now, waits = (calls, processes.cpu_ticks(pid)), any(map(_is_futex, calls))
            if now == self._seen.get(pid) and waits and self._stopped[pid]:
                log.warning("the driver waits for a stopped thread of process %d", pid)
                self._tracer.submit(self._continue_some, pid).result()
            self._seen[pid] = now

    def close(self) -> None:
        self._continue_all()
        self._tracer.shutdown()  # Its exit detaches any thread that never stopped.

    def _continue_all(self) -> None:
        for pid, threads in self._stopped.items():
            self._tracer.submit(self._continue, pid, sorted(threads)).result()

    def _stop(self) -> None:
        give_up = time.monotonic() + _STOP_TIMEOUT
        for pid, stopped in self._stopped.items():
            done = {*self._working[pid], *of_driver(pid), *stopped}
            while new := set(processes.threads(pid)) - done:
                for thread in new:
                    with contextlib.suppress(OSError):  # It has ended.
                        ptrace(_SEIZE, thread)
                        stopped.add(thread)
                        ptrace(_INTERRUPT, thread)
                done |= new
                while time.monotonic() < give_up and not processes.is_still(pid, new):
                    time.sleep(0.0005)

    def _settle(self) -> None:
        for pid, stopped in self._stopped.items():
            found = _HOLDS_LOCKS.findall(processes.read(pid, "maps"))
            code = [range(int(start, 16), int(end, 16)) for start, end in found]
            give_up = time.monotonic() + _SETTLE_TIMEOUT
            while time.monotonic() < give_up and (
                inside := [thread for thread in stopped if _was_running_in(thread, code)]
            ):
                self._continue(pid, inside)
                time.sleep(0.0002)
                self._stop()

    def _continue_some(self, pid: int) -> None:
        threads = sorted(self._stopped[pid])
        self._continue(pid, [each for each in threads if not _was_waiting(each)] or threads)

    def _continue(self, pid: int, threads: Iterable[int]) -> None:
        for thread in threads:
            self._stopped[pid].remove(thread)
            with contextlib.suppress(OSError):
                stop = os.waitid(os.P_PID, thread, _LOOK_ONLY)
                caught = stop and stop.si_status in signal.valid_signals()
                ptrace(_DETACH, thread, stop.si_status if stop and caught else 0)


def _is_futex(system_call: bytes) -> bool:
    return system_call.startswith(b"202 ")


def _registers(thread: int) -> Registers:
    registers = Registers()
    with contextlib.suppress(OSError):
        ptrace(_GETREGS, thread, ctypes.byref(registers))
    return registers


def _was_running_in(thread: int, code: Iterable[range]) -> bool:
    address = _registers(thread).rip
    return not _was_waiting(thread) and any(address in each for each in code)


def _was_waiting(thread: int) -> bool:
    registers = _registers(thread)
    return bool(registers.orig_rax >= 0 and registers.rax in _INTERRUPTED)
