"""Records what really happened to each job's time and work, whatever the core believes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from decamp.events.model import JobSpec
from decamp.events.values import Instant
from decamp.simulator.world.demand import Demand

Activity = Literal["running", "dumping", "restoring", "waiting"]


@dataclass(frozen=True, slots=True)
class Workload:
    """How a job behaves. The core sees only its size, and how long its saves turn out to take."""

    size: int = 10**9
    """The size of each member, in bytes."""
    work: float | None = None
    """The seconds of running after which it exits with 0. None for a job that never ends."""
    dump: float | None = None
    """A fixed time for a save. By default its size goes over the node's and the store's link."""
    restore: float | None = None
    """A fixed time for a restore, with the same default as `dump`."""
    start: float = 0.0
    """The time for a cold start."""
    patience: float | None = None
    """How long a gang's member outlives a peer before it exits with 1. By default it waits on."""
    memory: int = 0
    """The host memory that each member really holds, whatever the job asked for."""
    gpu_utilization: int = 100
    """In percent, while it is busy. It starts busy."""
    loopback: bool = False
    """Whether it listens on a loopback address, so that only its own machine can serve it."""


class Span(NamedTuple):
    """A stretch of time in which a job, or one copy of it, did one thing."""

    job: str
    node: str | None
    activity: Activity
    start: Instant
    end: Instant


@dataclass(slots=True)
class Account:
    """The record of one job's time. All work that is `done` is either `kept` or `lost`."""

    spec: JobSpec
    workload: Workload
    tell: Callable[[Span], None]
    idle_since: Instant
    seconds: defaultdict[Activity, float] = field(default_factory=lambda: defaultdict(float))
    """The seconds in each activity, summed over its copies. A cold start counts as restoring."""
    kept: float = 0.0
    """Work that is saved, finished, or in a copy that still lives."""
    saved: float = 0.0
    """The part of `kept` that a durable image holds."""
    lost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By cause: `stopped`, `exited`, `broken`, `second copy`, `older checkpoint`, `cold start`, or
    whatever its node's end was called."""
    saves: int = 0
    restores: int = 0
    cold_starts: int = 0
    """The number of cold starts, not counting the first start."""
    finished: bool = False
    finished_in: set[int] = field(default_factory=set)
    """The epochs of the runs that did all its work."""
    shut_down_on: dict[int, list[str]] = field(default_factory=dict)
    """By epoch, the nodes whose shutdown made it exit with 0."""
    copies: int = 0
    """The number of its copies that exist now."""
    epoch: int = 0
    """The epoch of the latest copy to have run. Work that older copies still do is lost."""
    revived: int | None = None
    """The checkpoint from which a copy was last activated."""
    demand: Demand = field(init=False)

    def __post_init__(self) -> None:
        self.demand = Demand(self.workload.gpu_utilization)

    @property
    def done(self) -> float:
        return self.seconds["running"]

    def spend(
        self, activity: Activity, node: str | None, start: Instant, end: Instant, epoch: int = 0
    ) -> None:
        if end <= start:
            return
        self.seconds[activity] += end - start
        if activity == "running" and epoch == self.epoch:
            self.kept += end - start
        elif activity == "running":
            self.lost["second copy"] += end - start
        self.tell(Span(self.spec.name, node, activity, start, end))

    def count_copies(self, change: int, now: Instant) -> None:
        if not (self.copies or self.finished):
            self.spend("waiting", None, self.idle_since, now)
        self.copies, self.idle_since = self.copies + change, now

    def take_over(self, epoch: int, progress: float | None) -> None:
        """Record that a copy starts, from an image with `progress` seconds of work or cold."""
        if epoch < self.epoch:
            return
        self._fall_back(self.saved, "second copy")
        self._fall_back(progress or 0.0, "cold start" if progress is None else "older checkpoint")
        self.restores += progress is not None
        self.cold_starts += progress is None and self.epoch > 0
        self.epoch, self.saved, self.finished = epoch, self.kept, False

    def bank(self, epoch: int) -> None:
        if epoch == self.epoch:
            self.saved, self.saves = self.kept, self.saves + 1

    def end(self, epoch: int, cause: str | None) -> None:
        """Record that a copy has ended. An empty `cause` means that its work is complete."""
        self.finished_in.update(() if cause else [epoch])
        if epoch == self.epoch and cause:
            self._fall_back(self.saved, cause)
        elif epoch == self.epoch:
            self.saved, self.finished = self.kept, True

    def _fall_back(self, to: float, cause: str) -> None:
        if abs(self.kept - to) > 1e-6:
            self.lost[cause] += self.kept - to
            self.kept = to
