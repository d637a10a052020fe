"""The work that lies ahead. It is rebuilt after a restart, by reconciling every node and job."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from decamp.events.values import Instant
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job

Subject = tuple[Literal["job", "node", "rejects", "budgets"], str]


class Timers:
    """When each job and node is next due. Only the earliest time is kept, since reconciling a
    subject early is harmless and sets its timer again.
    """

    def __init__(self) -> None:
        self._due: dict[Subject, Instant] = {}
        self._heap: list[tuple[Instant, Subject]] = []

    def set(self, subject: Subject, at: Instant) -> None:
        if at < self._due.get(subject, float("inf")):
            self._due[subject] = at
            heapq.heappush(self._heap, (at, subject))
            if len(self._heap) > 2 * len(self._due) + 64:
                self._heap = sorted((at, subject) for subject, at in self._due.items())

    def cancel(self, subject: Subject) -> None:
        self._due.pop(subject, None)

    def earliest(self) -> Instant | None:
        while self._heap and self._due.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: Instant) -> Iterator[Subject]:
        while (at := self.earliest()) is not None and at <= now:
            _, subject = heapq.heappop(self._heap)
            del self._due[subject]
            yield subject


@dataclass(slots=True)
class WorkQueues:
    """What this turn has still to do, in the order in which `Core` does it."""

    nodes: dict[str, None] = field(default_factory=dict)
    jobs: dict[str, None] = field(default_factory=dict)
    vacancies: dict[str, None] = field(default_factory=dict)
    """Nodes to offer to the queued jobs. If there are many, some are left for the next turn."""
    offers_made: int = 0
    """How many times this turn has offered a node to a job."""
    searches: dict[str, None] = field(default_factory=dict)
    """Queued jobs for which the whole fleet is to be searched."""
    save_groups: dict[str, None] = field(default_factory=dict)
    offline_saves: dict[str, None] = field(default_factory=dict)
    """Nodes to tell which saves they may make without the engine."""
    listeners: dict[str, None] = field(default_factory=dict)
    """Nodes whose listeners may have changed."""
    commands: dict[str, None] = field(default_factory=dict)
    """Jobs that may have a command to send."""
    background: list[str] = field(default_factory=list)
    """Jobs that are reconciled a few a turn, so that no rescue waits for them all."""
    later_searches: set[str] = field(default_factory=set)
    """The queued jobs among those. One that is offered a node has its search at once."""


@dataclass(slots=True)
class ScanProgress:
    """How far the `while` rules have been tested against all jobs."""

    uids: list[str] = field(default_factory=list)
    """The jobs that are left in this round."""
    began: Instant = 0.0
    next_at: Instant = 0.0


class SaveQueue:
    """The saves that are wanted or running, grouped by the bandwidth that they compete for."""

    def __init__(self, due: WorkQueues) -> None:
        self._due = due
        self._groups: dict[str, dict[str, Intent]] = {}
        self._groups_of: dict[str, list[str]] = {}

    def add(self, job: Job, intent: Intent, groups: Iterable[str]) -> None:
        self._groups_of[job.uid] = list(dict.fromkeys(groups))
        for group in self._groups_of[job.uid]:
            self._groups.setdefault(group, {})[job.uid] = intent
            self._due.save_groups[group] = None

    def remove(self, job: Job) -> None:
        for group in self._groups_of.pop(job.uid, ()):
            del self._groups[group][job.uid]
            if self._groups[group]:
                self._due.save_groups[group] = None
            else:
                del self._groups[group]

    def in_group(self, group: str) -> Mapping[str, Intent]:
        return self._groups.get(group, {})

    def has_deadline(self, group: str) -> bool:
        return any(intent.deadline for intent in self.in_group(group).values())

    def intent_of(self, job: Job) -> Intent | None:
        """What the save that the job is in, or waits to begin, is for."""
        groups = self._groups_of.get(job.uid)
        return self._groups[groups[0]][job.uid] if groups else None
