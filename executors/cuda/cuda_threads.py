"""Keeping a CUDA process's own threads stopped while the driver's thread works.

The driver's lock lets some calls through, such as `cuStreamQuery`, which JAX makes from a timer.
In a suspended process they read memory that is gone, and kill it.
"""

import contextlib
import ctypes
import errno
import logging
import os
import signal
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from decamp.executors.cuda.hugepage_tracer import Registers, ptrace
from decamp.executors.linux import processes

log = logging.getLogger(__name__)

_GETREGS, _DETACH, _SEIZE, _INTERRUPT = 12, 17, 0x4206, 0x4207
_LOOK_ONLY = os.WSTOPPED | os.WNOHANG | os.WNOWAIT | 0x40000000
_INTERRUPTED = (-errno.EINTR, -512, -513, -514, -516)
"""What the kernel leaves as the result of a system call that was waiting."""
_FUTEX = b"202 "
_STOP_TIMEOUT = 0.2


def of_driver(pid: int) -> list[int]:
    """List the threads that the driver has started in a process. A forked child has none."""
    return processes.threads_named(pid, b"cuda")


class StoppedThreads:
    """Keeps all threads of some processes stopped by ptrace until `close`, except the driver's.

    They stay stopped through a SIGCONT, and afterwards obey a SIGSTOP that came meanwhile.
    """

    def __init__(self, restore_threads: Mapping[int, int]) -> None:
        """`restore_threads` has, by pid, the thread that answers the driver's calls."""
        self._restore_threads = restore_threads
        self._tracer = ThreadPoolExecutor(1)
        self._stopped: dict[int, set[int]] = {pid: set() for pid in restore_threads}
        self._seen: dict[int, tuple[bytes, int]] = {}
        self._tracer.submit(self._stop).result()

    def end_deadlocks(self) -> None:
        """Continue some threads if the driver waits on a lock they may hold. Call periodically.

        Those that were running go first, since one that slept is unlikely to hold the lock.
        """
        for pid, thread in self._restore_threads.items():
            now = processes.read(pid, f"task/{thread}/syscall"), processes.cpu_ticks(pid)
            if now == self._seen.get(pid) and now[0].startswith(_FUTEX) and self._stopped[pid]:
                log.warning("the driver waits for a stopped thread of process %d", pid)
                self._tracer.submit(self._continue_some, pid).result()
            self._seen[pid] = now

    def close(self) -> None:
        for pid, threads in self._stopped.items():
            self._tracer.submit(self._continue, pid, sorted(threads)).result()
        self._tracer.shutdown()  # Its exit detaches any thread that never stopped.

    def _stop(self) -> None:
        give_up = time.monotonic() + _STOP_TIMEOUT
        for pid, stopped in self._stopped.items():
            done = {self._restore_threads[pid], *of_driver(pid)}
            while new := set(processes.threads(pid)) - done:
                for thread in new:
                    with contextlib.suppress(OSError):  # It has ended.
                        ptrace(_SEIZE, thread)
                        stopped.add(thread)
                        ptrace(_INTERRUPT, thread)
                done |= new
                while time.monotonic() < give_up and not processes.is_still(pid, new):
                    time.sleep(0.0005)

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


def _was_waiting(thread: int) -> bool:
    registers = Registers()
    with contextlib.suppress(OSError):
        ptrace(_GETREGS, thread, ctypes.byref(registers))
    return bool(registers.orig_rax >= 0 and registers.rax in _INTERRUPTED)
