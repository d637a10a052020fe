"""The queue of jobs that need nodes, and the nodes that are nominated for them."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from decamp.events.values import Instant
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.resources import Resources

QueueKey = tuple[int, Instant, str]

MOST_NOMINEES = 64
"""This many jobs may have a node nominated. Those behind them only start, if they fit."""


def queue_key(job: Job) -> QueueKey:
    """Order jobs by priority and then by age, so that one that is moved keeps its place."""
    return -job.spec.priority, job.submitted, job.uid


class Awaited(NamedTuple):
    """What a job would start from if the nodes were not busy."""

    checkpoint: Checkpoint | None
    store: str | None
    """For a gang, a store that has enough nodes."""
    cleared: tuple[str, ...] = ()
    """The nodes on which other jobs make room for it, or have done so."""


class JobQueue:
    def __init__(self) -> None:
        self.keys: dict[str, QueueKey] = {}
        self.awaited: dict[str, Awaited] = {}
        """The jobs that wait only because nodes are busy."""
        self.nominations: dict[str, dict[str, Resources]] = {}
        """By job and node, what no job behind it may take."""
        self.nominees: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs for which each node is nominated."""
        self._by_kind: defaultdict[Resources, list[QueueKey]] = defaultdict(list)
        """The keys in order, apart by how many GPUs and which other resources are asked for."""

    def __contains__(self, uid: str) -> bool:
        return uid in self.keys

    def __iter__(self) -> Iterator[str]:
        return (uid for *_, uid in heapq.merge(*self._by_kind.values()))

    def add(self, job: Job) -> None:
        key = self.keys[job.uid] = queue_key(job)
        bisect.insort(self._by_kind[_kind(job)], key)

    def remove(self, job: Job) -> None:
        """Take a job out. Its nominations stay, as it is put back whenever it is reconciled."""
        if key := self.keys.pop(job.uid, None):
            keys = self._by_kind[_kind(job)]
            del keys[bisect.bisect_left(keys, key)]

    def position(self, job: Job) -> int:
        return sum(bisect.bisect_left(keys, queue_key(job)) for keys in self._by_kind.values())

    def next_for(
        self, room: Resources, after: QueueKey | None, any_before: QueueKey | None = None
    ) -> QueueKey | None:
        """Find the next job for which this room has some of everything that it asks for.

        Ahead of `any_before`, every job will do.
        """
        found = []
        for kind, keys in self._by_kind.items():
            at = bisect.bisect_right(keys, after) if after else 0
            if at < len(keys) and (room.has_some(kind) or (any_before and keys[at] < any_before)):
                found.append(keys[at])
        return min(found, default=None)

    def next_within(self, room: Resources, after: QueueKey | None) -> QueueKey | None:
        """Find the next job for which this room has enough GPUs, and some of all else."""
        found = []
        for kind, keys in self._by_kind.items():
            at = bisect.bisect_right(keys, after) if after else 0
            if at < len(keys) and room.covers(kind):
                found.append(keys[at])
        return min(found, default=None)

    def nominate(self, uid: str, nodes: dict[str, Resources]) -> list[str]:
        """Replace a job's nominations, and return the nodes that it has let go."""
        released = [name for name in self.nominations.pop(uid, ()) if name not in nodes]
        for name in released:
            del self.nominees[name][uid]
            if not self.nominees[name]:
                del self.nominees[name]
        for name in nodes:
            self.nominations[uid], self.nominees[name][uid] = nodes, None
        return released


def _kind(job: Job) -> Resources:
    return Resources(job.spec.gpus, job.spec.cpus > 0, job.spec.memory > 0)
