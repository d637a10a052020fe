"""The memory that a job's processes hold, with a page that they share counted once."""

import threading
import time
from collections.abc import Sequence

from decamp.executors.linux import processes

_NEGLIGIBLE = 16 * 1024**2
_REST = 50
"""The pause after a count of pages, as a multiple of the time that it took."""


class HeldMemory:
    """Only a walk over every page shows which are shared, and it takes a second for 100 GB.

    So that is done seldom, in a thread of its own. In between, its result is adjusted by the
    kernel's counters for the processes that were not forked, which cost nothing to read.
    """

    def __init__(self) -> None:
        self._correction = 0
        self._next_count = 0.0

    def read(self, pids: Sequence[int]) -> int:
        resident = {pid: processes.resident_bytes(pid) for pid in pids}
        total, largest = sum(resident.values()), max(resident.values(), default=0)
        if total - largest < _NEGLIGIBLE:
            self._correction = 0
            return total
        estimate = _of_unforked(resident) + self._correction
        if time.monotonic() >= self._next_count:
            self._next_count = float("inf")
            threading.Thread(target=self._count, args=[resident], daemon=True).start()
        return min(max(estimate, largest), total)

    def _count(self, resident: dict[int, int]) -> None:
        began, unforked = time.monotonic(), _of_unforked(resident)
        self._correction = sum(map(_share, resident)) - unforked
        self._next_count = time.monotonic() + _REST * (time.monotonic() - began)


def _of_unforked(resident: dict[int, int]) -> int:
    return sum(size for pid, size in resident.items() if not _is_forked(pid))


def _is_forked(pid: int) -> bool:
    process = processes.look(pid)
    return process is not None and process.forked


def _share(pid: int) -> int:
    """A process's anonymous and shared pages, each divided among those that map it."""
    lines = map(bytes.split, processes.read(pid, "smaps_rollup").splitlines())
    sizes = [int(words[1]) * 1024 for words in lines if words[0] in (b"Pss_Anon:", b"Pss_Shmem:")]
    return sum(sizes) if sizes else processes.resident_bytes(pid)
