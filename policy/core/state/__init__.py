"""Everything the core remembers. This package's classes are the journal's format.

A new field needs a default. Any other change needs a new `records.FORMAT` and a migration.
"""

from dataclasses import dataclass, field

from decamp.events.api import JobOutcome
from decamp.events.values import Instant
from decamp.policy.core.state.job import (
    FailedStart,
    Job,
    LeaseRecord,
    Proof,
    StartPlan,
    StoreTask,
    Waiter,
    WarmSource,
)
from decamp.policy.core.state.node import Condition, Node, Pool, Rate
from decamp.policy.core.state.run import (
    Assignment,
    Checkpoint,
    DiscoveredMember,
    DrillResult,
    Intent,
    Loss,
    Member,
    MoveCheck,
    RuleMatch,
    Run,
    Step,
    TerminatingMember,
    Verb,
    name_nodes,
)

__all__ = [
    "Assignment",
    "Checkpoint",
    "Condition",
    "DiscoveredMember",
    "DrillResult",
    "FailedStart",
    "Intent",
    "Job",
    "LeaseRecord",
    "Loss",
    "Member",
    "MoveBudget",
    "MoveCheck",
    "Node",
    "Pool",
    "Proof",
    "Rate",
    "RuleMatch",
    "Run",
    "Seen",
    "StartPlan",
    "State",
    "Step",
    "StoreTask",
    "Tally",
    "TerminatingMember",
    "Ticket",
    "Verb",
    "Waiter",
    "WarmSource",
    "name_nodes",
]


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
    at: Instant
    deadline: Instant | None = None


@dataclass(slots=True)
class MoveBudget:
    paused: bool = False
    moves: list[Instant] = field(default_factory=list)
    """When the recent voluntary ones began."""
    tripped_until: Instant = 0.0


@dataclass(slots=True)
class Tally:
    since: Instant = 0.0
    saved: float = 0.0
    """GPU-seconds of work that checkpoints carried through interruptions."""
    lost: float = 0.0
    moves: int = 0
    missed: int = 0
    """Deadlines that came before the save."""
    fired: dict[str, int] = field(default_factory=dict)
    """By rule."""


@dataclass(slots=True)
class State:
    jobs: dict[str, Job] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    tickets: dict[str, Ticket] = field(default_factory=dict)
    seen: dict[str, Seen] = field(default_factory=dict)
    """Notices and requests already acted on, oldest first."""
    brakes: MoveBudget = field(default_factory=MoveBudget)
    tally: Tally = field(default_factory=Tally)
