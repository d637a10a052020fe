"""What is wanted of a job, and the plan for its next start."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from decamp.events.model import MethodChoice, RunningProcess
from decamp.events.reports import Failure
from decamp.events.values import Instant
from decamp.rules import EventFacts, NodeFacts

Verb = Literal["checkpoint", "migrate", "suspend", "recover", "restart", "cancel"]
"""The actions, from the weakest to the strongest."""
_STRENGTH = {verb: strength for strength, verb in enumerate(get_args(Verb))}


@dataclass(slots=True)
class Intent:
    """What is wanted of a job. Rules, timers and manual commands all come down to this."""

    action: Verb
    cause: str
    """A kind of event, `while`, `periodic`, `client` or `manual`."""
    rule: str | None = None
    event: EventFacts | None = None
    method: MethodChoice = "auto"
    deadline: Instant | None = None
    """Set only when the save races it."""
    to: str | None = None
    voluntary: bool = False
    """A pause, a budget or the breaker may hold it back."""
    exclude_origin: bool = False
    """The job must not come back to the node it leaves, although others may go there."""
    fence: bool = False
    """The run is given up without waiting to hear that it has stopped."""
    at: tuple[str, ...] = ()
    """The nodes that it is about. A gang's other members may stay where they are."""
    force: bool = False
    """The job is stopped without a check that its checkpoint restores."""
    portable: bool = False
    """No node that the job could move to would restore a CRIU image of it."""
    needs_target: bool = False
    """The move begins only once the job's next nodes are reserved."""
    anywhere: bool = False
    """Its rule's `restore` has chosen the reservation, and binds the job no further."""
    wakes: bool = False
    """The job is suspended until a client connects to it."""

    @property
    def saves(self) -> bool:
        return self.action in ("checkpoint", "migrate", "suspend")

    @property
    def leaves(self) -> bool:
        return self.action != "checkpoint"

    @property
    def is_graceful(self) -> bool:
        """Whether the job gets SIGTERM first. After a GPU's fault it might save damaged state."""
        return self.action in ("cancel", "restart") and self.cause != "gpu.fault"

    @property
    def strength(self) -> int:
        return _STRENGTH[self.action]


@dataclass(slots=True)
class Trigger:
    """A `while` rule's condition that is true of a job."""

    since: Instant
    announced: bool = False
    """Its `for` has run out, which has been logged, and its call is made."""


@dataclass(slots=True)
class FailedStart:
    """A start that failed, and bars the same checkpoint from the same node for a while."""

    checkpoint: int | None
    node: str
    failure: Failure
    until: Instant
    count: int


@dataclass(slots=True)
class StartPlan:
    """How a job is to begin its next run, and what has been tried so far."""

    intent: Intent
    since: Instant
    origin: NodeFacts | None = None
    paused: Instant | None = None
    """When it last made progress."""
    not_before: Instant = 0.0
    may_start_cold: bool = False
    accept_files: bool = False
    attempts: list[FailedStart] = field(default_factory=list)
    reached: Instant = 0.0
    """When a node that reaches its store came in touch, after a time with none."""
    former: tuple[str, ...] = ()
    """Where each member last ran."""
    checkpoint: int | None = None
    """The only one to try, as chosen by hand."""
    first: bool = False
    """The job has never run."""
    pinned: bool = False
    """Only the intent's `to` will do, for as long as that node takes jobs."""
    adopt: RunningProcess | None = None
    """The processes that are to become the job. It is never started in their place."""
    agentless: list[str] = field(default_factory=list)
    """The nodes on which a pod has waited in vain for an agent to join."""

    @property
    def left(self) -> tuple[str, ...]:
        """The nodes that it was taken off."""
        return self.intent.at or ((self.origin.name,) if self.origin else ())

    def leaves(self, node: str) -> bool:
        return node in self.left
