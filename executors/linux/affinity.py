"""The cores that a job has pinned its threads to, which CRIU does not save."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

from decamp.executors.linux import processes


class Affinity:
    """Saves and restores pinned threads' cores, keyed by thread id in the job's PID namespace."""

    def __init__(self) -> None:
        self._restored: dict[int, tuple[set[int], list[int]]] = {}
        """What a restore gave each pinned thread, and what that thread had asked for."""

    def read(self, pids: Iterable[int]) -> dict[int, list[int]]:
        available, pinned = os.sched_getaffinity(0), {}
        for inner, thread in _threads(pids):
            with contextlib.suppress(ProcessLookupError):
                given, asked = self._restored.get(inner, (set(), []))
                if (cores := os.sched_getaffinity(thread)) == given:
                    pinned[inner] = asked
                elif cores != available:
                    pinned[inner] = sorted(cores)
        return pinned

    def restore(self, pids: Iterable[int], pinned: Mapping[int, list[int]]) -> bool:
        """Pin each thread whose cores this node has, and return whether that was all of them."""
        available, complete = os.sched_getaffinity(0), True
        for inner, thread in _threads(pids) if pinned else ():
            if asked := pinned.get(inner):
                if available.issuperset(asked):
                    with contextlib.suppress(OSError):  # A container's cpuset may exclude them.
                        os.sched_setaffinity(thread, asked)
                self._restored[inner] = os.sched_getaffinity(thread), asked
                complete &= self._restored[inner][0] == set(asked)
        return complete


def _threads(pids: Iterable[int]) -> Iterator[tuple[int, int]]:
    for pid in pids:
        for thread in processes.threads(pid):
            yield processes.inner_pid(thread), thread
