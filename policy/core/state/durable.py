"""The state that is journalled, as a whole, and its parts that belong to no job or node."""

from dataclasses import dataclass, field

from decamp.events.api import JobOutcome
from decamp.events.calls import Call
from decamp.events.values import Instant
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node, Pool


@dataclass(slots=True)
class Ticket:
    """An outcome that still waits on some jobs."""

    message: str
    open: int
    node: str | None = None
    """The node that a notice was about."""
    must_empty: bool = False
    results: list[JobOutcome] = field(default_factory=list)


@dataclass(slots=True)
class Seen:
    """When a notice or a request was acted on, so that a copy of it has no effect."""

    at: Instant
    deadline: Instant | None = None


@dataclass(slots=True)
class MoveBudget:
    """What holds back voluntary moves: a pause by hand, and the breaker."""

    paused: bool = False
    moves: list[Instant] = field(default_factory=list)
    """When the recent voluntary ones began."""
    tripped_until: Instant = 0.0


@dataclass(slots=True)
class Stats:
    """Running totals of what decamp has done for the fleet."""

    since: Instant = 0.0
    saved: float = 0.0
    """GPU-seconds of work that checkpoints carried through interruptions."""
    lost: float = 0.0
    moves: int = 0
    missed: int = 0
    """Deadlines that came before the save."""
    fired: dict[str, int] = field(default_factory=dict)
    """By rule."""
    dropped_calls: dict[str, int] = field(default_factory=dict)
    """By rule, since its outbox was last empty."""


@dataclass(slots=True)
class State:
    jobs: dict[str, Job] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    tickets: dict[str, Ticket] = field(default_factory=dict)
    seen: dict[str, Seen] = field(default_factory=dict)
    """Notices and requests already acted on, oldest first."""
    calls: dict[str, Call] = field(default_factory=dict)
    """The outbox, oldest first."""
    budget: MoveBudget = field(default_factory=MoveBudget)
    stats: Stats = field(default_factory=Stats)
