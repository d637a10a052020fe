"""A run: one start or restore of a job, with its members and its phases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from decamp.events.model import MemberId, Method
from decamp.events.reports import Failure, MemberReport, Phase, Usage
from decamp.events.values import Instant
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.intent import Intent
from decamp.rules import EventFacts


@dataclass(slots=True)
class Assignment:
    """A node, and the GPUs on it, for one member."""

    node: str
    gpus: tuple[str, ...]
    memory: int = field(default=0, kw_only=True)
    """What its image needs, and later what it is measured to hold."""


@dataclass(slots=True)
class Member(Assignment):
    host_bytes: int = 0
    gpu_bytes: int = 0
    report: MemberReport | None = None
    """Its answer to the command of the run's phase, or the news that it is gone."""
    answer: MemberReport | None = None
    """Its answer to the save that is being settled."""
    pool: str = ""
    file_bytes: int = 0
    given_up: bool = False
    """It counts as gone although its node has not said so."""
    adapter: str = ""
    """The framework that would save it, as of its last heartbeat."""
    block_bytes: int = 0
    """The part of `gpu_bytes` that goes around the driver's copy."""
    idle_time: Annotated[float, Field(exclude=True)] = field(default=0.0, compare=False)
    gpu_utilization: Annotated[int, Field(exclude=True)] = field(default=0, compare=False)
    """These two are of its last heartbeat, and too short-lived to journal."""

    @property
    def size(self) -> int:
        """The bytes that a save of it would hold."""
        return self.host_bytes + self.gpu_bytes + self.file_bytes

    def measure(self, usage: Usage) -> None:
        self.host_bytes, self.gpu_bytes = usage.host_bytes, usage.gpu_bytes
        self.file_bytes, self.block_bytes = usage.file_bytes, usage.block_bytes
        self.memory = usage.memory
        self.idle_time, self.gpu_utilization = usage.idle_time, usage.gpu_utilization

    @property
    def gone(self) -> bool:
        return self.report is not None and self.report.phase.gone

    @property
    def exited(self) -> bool:
        return self.report is not None and self.report.phase is Phase.EXITED

    @property
    def done(self) -> bool:
        return self.exited and self.report is not None and not self.report.exit_code


@dataclass(slots=True)
class DiscoveredMember(Member):
    """A member that we had no record of, and what its node said that it was doing."""

    serial: int = 0
    saving: Method | None = None
    held: bool = False
    offline_checkpoint: int | None = None


@dataclass(slots=True)
class TerminatingMember(Assignment):
    """A member of a run that was given up. It keeps its GPUs until it is known to be gone."""

    id: MemberId
    serial: int
    until: Instant | None = None
    """On a node that was declared lost: when to stop listening for a sign of life."""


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
class Blocking:
    """Why and how a run is to make room for a job that waits."""

    job: str
    """The UID of the job that waits."""
    intent: Intent
    ready: bool = False
    """It can be stopped without losing work."""


@dataclass(slots=True)
class RuleMatch:
    """The rule that was last found to apply to a job, for one condition."""

    rule: str | None
    round: Instant
    checkpoint: Literal["wanted", "done"] | None = None
    logged: tuple[str | None, int | None] | None = None
    """The action last put in the decision log, and its time if that lay ahead. Both may change."""


@dataclass(slots=True)
class Loss:
    """How a member came to be gone."""

    node: str
    event: EventFacts
    message: str
    failure: Failure | None = None
    """Unless it exited, or went with its node."""
    during: Intent | None = None
    """What its gang was being saved for."""


@dataclass(slots=True)
class Preparing:
    """The members fetch their images. None runs, so another node may still be chosen."""

    name: Literal["preparing"] = "preparing"
    intent = checkpoint = None


@dataclass(slots=True)
class Activating:
    """The members were told to run, and may be computing."""

    laps: dict[str, float] = field(default_factory=dict)
    """The phase times of the preparation, which are logged once it runs."""
    name: Literal["activating"] = "activating"
    intent = checkpoint = None


@dataclass(slots=True)
class Running:
    """The members compute, and no command is outstanding."""

    name: Literal["running"] = "running"
    intent = checkpoint = None


@dataclass(slots=True)
class Saving:
    """The members write a checkpoint. It is final if the intent leaves the node."""

    intent: Intent
    checkpoint: Checkpoint
    estimate: float = 0.0
    name: Literal["saving"] = "saving"


@dataclass(slots=True)
class Releasing:
    """The members of a gang, which kept still after a save, were told to go on."""

    save: Saving | None
    """None if the run was adopted after that save, or if the save was made offline."""
    offline: bool = False
    """It calls off their offline save."""
    name: Literal["releasing"] = "releasing"

    @property
    def intent(self) -> Intent | None:
        return self.save.intent if self.save else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.save.checkpoint if self.save else None


@dataclass(slots=True)
class SavingOffline:
    """The members of a gang are making their offline save, or may be, and are left to it."""

    save: Saving | None
    """The engine's own save that it has overtaken, whose images may yet be final or be shared."""
    asked_by: int | None = None
    """The rank whose node saw the reclaim, once a member has said so."""
    fence: Intent | None = None
    """Why a silent member was given up meanwhile. It applies if the save fails."""
    name: Literal["saving_offline"] = "saving_offline"

    @property
    def intent(self) -> Intent | None:
        return self.save.intent if self.save and self.save.intent.leaves else None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.save.checkpoint if self.save else None


@dataclass(slots=True)
class Stopping:
    """The members were told to stop without a save."""

    intent: Intent | None
    """None if they stop because another member is gone."""
    checkpoint: Checkpoint | None = None
    """A gang's final save, which may be whole although not every member has said so."""
    name: Literal["stopping"] = "stopping"


RunPhase = Preparing | Activating | Running | Saving | SavingOffline | Releasing | Stopping


@dataclass(slots=True)
class Run:
    """One start or restore of a job, with one member or many."""

    epoch: int
    members: list[Member]
    source: Checkpoint | None
    phase: Annotated[RunPhase, Field(discriminator="name")]
    """Only `runs.transitions` assigns it."""
    serial: int
    """The serial of the command that the phase waits on."""
    since: Instant
    """When the phase began."""
    started: Instant | None = None
    offline_checkpoint: int | None = None
    """The serial that is reserved for a save that its node makes without the engine."""
    offline_stale_below: int = 0
    """A report that has answered a lower serial may tell of an offline save that was called off."""
    failed_methods: dict[Method, Failure] = field(default_factory=dict)
    lasting_failures: dict[Method, Failure] = field(default_factory=dict)
    """The methods whose last save failed for a cause that will not pass by itself."""
    matches: dict[str, RuleMatch] = field(default_factory=dict)
    loss: Loss | None = None
    """Why the run cannot go on."""
    warm: bool = False
    """It starts from another job's checkpoint."""
    check: MoveCheck | None = None
    blocking: Blocking | None = None
    gone_at: Instant | None = None
    """Since when it has had no member, and has waited to hear how its pod has ended."""

    @property
    def intent(self) -> Intent | None:
        """Why it is saving or stopping."""
        return self.phase.intent

    @property
    def pending_checkpoint(self) -> Checkpoint | None:
        return self.phase.checkpoint

    @property
    def adapter(self) -> str:
        """The framework that would save the run, if every member has one."""
        return self.members[0].adapter if all(each.adapter for each in self.members) else ""

    @property
    def checking(self) -> Intent | None:
        """The move whose check is under way."""
        return self.check.intent if self.check and self.check.stage != "refused" else None

    @property
    def unanswered(self) -> tuple[int, ...]:
        """The serials under which the store may hold an image that no node has reported."""
        pending, offline = self.pending_checkpoint, self.offline_checkpoint
        unheard = any(
            member.given_up or not member.gone or (member.report and member.report.offline)
            for member in self.members
        )
        serials = (pending.serial if pending else None, offline if unheard else None)
        return tuple(serial for serial in serials if serial is not None)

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
        """The node that an intent is about, or else the first member's."""
        return intent.at[0] if intent.at and intent.at[0] in self.nodes else self.node


def slowest(reports: Iterable[MemberReport | None]) -> MemberReport | None:
    return max(filter(None, reports), key=lambda report: report.seconds, default=None)


def lap_figures(reports: Iterable[MemberReport | None]) -> dict[str, float]:
    """Say where the slowest member's time went, as a decision's figures."""
    report = slowest(reports)
    return {f"lap.{name}": seconds for name, seconds in report.laps.items()} if report else {}


def name_nodes(places: Sequence[Assignment]) -> str:
    names = [place.node for place in places]
    return ", ".join(names) if len(names) <= 8 else f"{names[0]} and {len(names) - 1} more nodes"
