"""One start or restore of a job: where its members sit, and what it is doing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from decamp.events.model import Image, MemberId, Method, MethodChoice
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase, Usage
from decamp.events.values import Instant
from decamp.rules import EventFacts

Verb = Literal["checkpoint", "migrate", "suspend", "recover", "restart", "cancel"]
"""From the weakest to the strongest."""


@dataclass(slots=True)
class Intent:
    """What is wanted of a job. Rules, timers and manual commands all come down to this."""

    action: Verb
    cause: str
    """A kind of notice, `periodic` or `manual`."""
    rule: str | None = None
    event: EventFacts | None = None
    method: MethodChoice = "auto"
    deadline: Instant | None = None
    """Set only when the save races it."""
    to: str | None = None
    voluntary: bool = False
    """Brakes may hold it back."""
    shun: bool = False
    """The job must not come back to the node it leaves, although others may go there."""
    fence: bool = False
    """The run is given up without waiting to hear that it has stopped."""
    at: tuple[str, ...] = ()
    """The nodes that it is about. A gang's other members may stay where they are."""
    force: bool = False
    """The job is stopped without a check that its checkpoint restores."""

    @property
    def saves(self) -> bool:
        return self.action in ("checkpoint", "migrate", "suspend")

    @property
    def leaves(self) -> bool:
        return self.action != "checkpoint"


@dataclass(slots=True)
class Assignment:
    """A place for one member."""

    node: str
    gpus: tuple[str, ...]


@dataclass(slots=True)
class Member(Assignment):
    host_bytes: int = 0
    gpu_bytes: int = 0
    report: MemberReport | None = None
    """Its answer to the run's present step, or the news that it is gone."""
    answer: MemberReport | None = None
    """In a gang, its answer to the save that is being settled."""
    pool: str = ""
    file_bytes: int = 0

    @property
    def size(self) -> int:
        """The bytes that a save of it would hold."""
        return self.host_bytes + self.gpu_bytes + self.file_bytes

    def measure(self, usage: Usage) -> None:
        self.host_bytes, self.gpu_bytes = usage.host_bytes, usage.gpu_bytes
        self.file_bytes = usage.file_bytes

    @property
    def gone(self) -> bool:
        return self.report is not None and self.report.phase.gone

    @property
    def done(self) -> bool:
        report = self.report
        return report is not None and report.phase is Phase.EXITED and not report.exit_code


@dataclass(slots=True)
class DiscoveredMember(Member):
    """A member that we had no record of, and what its node said that it was doing."""

    serial: int = 0
    saving: Method | None = None
    held: bool = False
    offline_checkpoint: int | None = None


@dataclass(slots=True)
class TerminatingMember(Assignment):
    """A member of a run that was given up. It keeps its cards until it is known to be gone."""

    id: MemberId
    serial: int
    until: Instant | None = None
    """On a node that was declared lost: when to stop listening for a sign of life."""


class Step(StrEnum):
    PREPARING = "preparing"
    ACTIVATING = "activating"
    RUNNING = "running"
    SAVING = "saving"
    RELEASING = "releasing"
    STOPPING = "stopping"


@dataclass(slots=True)
class DrillResult:
    """What came of a drill, or of a real restore, on one node."""

    at: Instant
    failure: Failure | None

    @property
    def conclusive(self) -> bool:
        """A drill that could not be made shows nothing."""
        return self.failure is None or self.failure.kind is not FailureKind.TRANSIENT


@dataclass(slots=True)
class Checkpoint:
    number: int
    at: Instant
    node: str
    store: str
    method: Method
    progress: float
    """The seconds of running that it holds."""
    images: Annotated[tuple[Image, ...], Field(exclude=True)] = ()
    """One for each member, once it is committed. They are journalled apart from their job."""
    pinned: bool = False
    fault: str | None = None
    """Why it is never to be restored."""
    base: int | None = None
    """The checkpoint whose chunks it may share, which is kept until this one is settled."""
    drills: dict[str, DrillResult] = field(default_factory=dict)
    """By node."""
    passed_over: bool = False
    """Its job has since gone on from an older checkpoint, or from the beginning."""
    seconds: float | None = None
    """How long its save took."""

    @property
    def size(self) -> int:
        return sum(image.size for image in self.images)

    @property
    def stored(self) -> int:
        """The bytes that its save added to the store."""
        return sum(image.stored for image in self.images)

    @property
    def restore_failure(self) -> str | None:
        """Why it did not restore, unless it has done so away from the node that made it."""
        latest = None
        for node, result in self.drills.items():
            if result.failure is None and node != self.node:
                return None
            if result.failure and result.conclusive:
                latest = f"did not restore on {node}: {result.failure.message}"
        return latest

    def images_of(self, rank: int | None) -> tuple[Image, ...]:
        return self.images if rank is None else (self.images[rank],)


@dataclass(slots=True)
class MoveCheck:
    """The check that comes before a move that can wait. `move_checks` describes its stages."""

    intent: Intent
    stage: Literal["saving", "drilling", "passed", "refused"] = "saving"
    checkpoint: int | None = None
    """The plain checkpoint that is drilled."""
    saved_at: Instant = 0.0
    reason: str = ""
    """Why the move was refused."""
    refusals: int = 0
    retry_at: Instant = 0.0


@dataclass(slots=True)
class RuleMatch:
    """Which rule was last found to apply to a job, for one condition."""

    rule: str | None
    round: Instant
    checkpoint: Literal["wanted", "done"] | None = None
    told: str = ""
    """What the job's story last said of it. A rule may be edited, or a deadline brought forward."""


@dataclass(slots=True)
class Loss:
    """How a member came to be gone."""

    node: str
    event: EventFacts
    story: str
    failure: Failure | None = None
    """Unless it exited, or went with its node."""
    during: Intent | None = None
    """What its gang was being saved for."""


@dataclass(slots=True)
class Run:
    """One start or restore of a job. It does one thing at a time: its `step`."""

    epoch: int
    members: list[Member]
    source: Checkpoint | None
    step: Step
    serial: int
    """Of the command that the step is waiting on."""
    since: Instant
    """When the step began."""
    started: Instant | None = None
    intent: Intent | None = None
    """Why it is saving or stopping."""
    draft: Checkpoint | None = None
    """The checkpoint being written."""
    offline_checkpoint: int | None = None
    """The checkpoint number of its standing order."""
    estimate: float = 0.0
    failed_methods: dict[Method, Failure] = field(default_factory=dict)
    rulings: dict[str, RuleMatch] = field(default_factory=dict)
    laps: dict[str, float] = field(default_factory=dict)
    """Of its preparation, kept until it runs."""
    loss: Loss | None = None
    """Why the rest of its gang cannot go on."""
    warm: bool = False
    """It starts from its job's seed."""
    lasting_failures: dict[Method, Failure] = field(default_factory=dict)
    """The methods whose last save failed for a cause that will not pass by itself."""
    check: MoveCheck | None = None

    @property
    def checking(self) -> Intent | None:
        """The move whose check is under way."""
        return self.check.intent if self.check and self.check.stage != "refused" else None

    @property
    def node(self) -> str:
        return self.members[0].node

    @property
    def nodes(self) -> list[str]:
        return [member.node for member in self.members]

    @property
    def present(self) -> list[str]:
        """The nodes of the members that are not gone."""
        return [each.node for each in self.members if each.report is None or not each.gone]

    @property
    def where(self) -> str:
        return name_nodes(self.members)

    def node_for(self, intent: Intent) -> str:
        return intent.at[0] if intent.at and intent.at[0] in self.nodes else self.node


def name_nodes(seats: Sequence[Assignment]) -> str:
    names = [seat.node for seat in seats]
    return ", ".join(names) if len(names) <= 8 else f"{names[0]} and {len(names) - 1} more nodes"
