"""A job, and what it keeps between its runs."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from decamp.events.model import JobSpec, JobState, Lease, MemberId, Method
from decamp.events.reports import Failure
from decamp.events.values import Instant
from decamp.policy.core.state.run import (
    Assignment,
    Checkpoint,
    DiscoveredMember,
    Intent,
    Run,
    Step,
    TerminatingMember,
    Verb,
)
from decamp.rules import NodeFacts


@dataclass(slots=True)
class WarmSource:
    """Another job's checkpoint, from which a replica starts."""

    job: str
    name: str
    number: int
    fault: str = ""
    """Why it was passed over."""

    def __str__(self) -> str:
        return f"checkpoint {self.number} of {self.name}"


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
    """A job's way to its next run."""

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

    @property
    def left(self) -> tuple[str, ...]:
        """The nodes that it was taken off."""
        return self.intent.at or ((self.origin.name,) if self.origin else ())

    def leaves(self, node: str) -> bool:
        return node in self.left


@dataclass(slots=True)
class StoreTask:
    """An errand to the store that is still owed."""

    kind: Literal["find", "verify", "drill", "prune", "note", "recall"]
    store: str
    numbers: tuple[int, ...]
    """The checkpoints to find, to verify or to keep. For a recall, those already on record."""
    node: str | None = None
    """Set if not just any node that reaches the store will do."""
    cause: str = "manual"
    rank: int | None = None
    """Set if a drill is of one member's image only."""
    since: Instant = 0.0
    timeout: float | None = None
    leases: tuple[str, ...] = ()
    """Those that a prune deletes."""
    drafts: tuple[int, ...] = ()
    """For a recall, the saves that were under way. A gang's may be whole and not of one instant."""

    @property
    def awaited(self) -> bool:
        return self.kind in ("verify", "drill")


@dataclass(slots=True)
class Proof:
    """What drills and restores have shown of a job's checkpoints."""

    state: Literal["untested", "restored", "failed"] = "untested"
    reason: str = ""
    elsewhere: bool = False
    """One has restored on a node other than the one that made it."""
    failed_on: dict[str, Failure] = field(default_factory=dict)
    """The nodes where the last try failed for a lasting reason."""
    tries: int = 0
    retry_at: Instant = 0.0
    turn: Instant | None = None
    """When its first save, or its next drill, may use the store."""


@dataclass(slots=True)
class LeaseRecord:
    """A lease that the job's store holds, or may hold."""

    lease: Lease
    store: str
    state: Literal["granted", "found", "presumed", "ended"] = "granted"
    """One that was `found` belongs to a copy that our records lack. One that is `presumed` to have
    ended holds up no start, but its holder has not said that it is gone, so it is still revoked."""
    declared_lost: bool = False

    @property
    def is_open(self) -> bool:
        """Whether its holder may run."""
        return self.state in ("granted", "found")


@dataclass(slots=True)
class Waiter:
    """Someone who waits to hear what becomes of a job's run."""

    ticket: str
    epoch: int
    want: Verb | Literal["start", "verify"] | None
    """None until the rules have been asked."""
    condition: str | None = None
    errand: int | None = None
    """The serial of the drill whose result it waits for."""
    too_early: int | None = None
    """The save that was under way when it asked for a checkpoint, and so cannot serve it."""


@dataclass(slots=True)
class Job:
    uid: str
    spec: Annotated[JobSpec, Field(exclude=True)]
    """Journalled once, as a record of its own."""
    submitted: Instant
    since: Instant
    state: JobState = JobState.PENDING
    reason: str = ""
    epoch: int = 0
    serial: int = 0
    run: Run | None = None
    berth: list[Assignment] = field(default_factory=list)
    """Reserved for the next run while this one is saved."""
    strays: list[TerminatingMember] = field(default_factory=list)
    comeback: StartPlan | None = None
    parked: StartPlan | None = None
    """Its way back from a suspension, not taken until it is resumed."""
    order: Intent | None = None
    """A manual command not yet carried out."""
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Oldest first."""
    doubt: Checkpoint | None = None
    """A save that was never answered, and may have finished."""
    litter: str | None = None
    """A store that a save which was given up may still be writing to."""
    restored: int | None = None
    """The checkpoint that last came back to life."""
    noted: str | None = None
    """The store that holds its spec."""
    hush_until: Instant = 0.0
    """Records of it were lost. It is started nowhere until every node has had time to speak."""
    unvouched: bool = False
    """It was found in a store, and may still be running somewhere that has not been heard from."""
    chores: dict[int, StoreTask] = field(default_factory=dict)
    waiters: list[Waiter] = field(default_factory=list)
    progress: float = 0.0
    """Seconds of running, up to the start of the run's present step."""
    safe: float = 0.0
    """How much of that is saved."""
    save_seconds: dict[Method, float] = field(default_factory=dict)
    failed_saves: int = 0
    retry_at: Instant = 0.0
    restarts: int = 0
    fled_upgrade: Instant | None = None
    last_node: str | None = None
    exit_code: int | None = None
    allocated: bool = False
    """An outside scheduler places it: it runs only on the nodes allocated to its name."""
    found: dict[int, DiscoveredMember] = field(default_factory=dict)
    """By rank: the members of a gang that have turned up since its records were lost."""
    seed: WarmSource | None = None
    began_with: float = 0.0
    """The progress that its latest run started from."""
    racing: Instant | None = None
    """The deadline by which it is to be saved."""
    proof: Proof = field(default_factory=Proof)
    dismissed: bool = False
    """It has failed, and was then cancelled."""
    leases: list[LeaseRecord] = field(default_factory=list)
    highest_epoch: int = 0
    """Of a copy that was found, or of a start that was tried before an older run was adopted."""
    borrowed: bool = False
    """It was found in a store and may be another fleet's, so nothing of it is changed there."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def live(self) -> Run | None:
        """Its run, if that may be computing."""
        return self.run if self.run and self.run.step is not Step.PREPARING else None

    @property
    def seats(self) -> list[Assignment]:
        """Every place that it holds."""
        members = self.run.members if self.run else self.found.values()
        return [*members, *self.berth, *self.strays]

    @property
    def last_epoch(self) -> int:
        return max(self.epoch, self.highest_epoch)

    @property
    def is_gang(self) -> bool:
        return self.spec.members > 1

    @property
    def cards(self) -> int:
        return self.spec.gpus * self.spec.members

    @property
    def good_checkpoints(self) -> list[Checkpoint]:
        """Newest first, except that those which were passed over come last."""
        good = (each for each in reversed(self.checkpoints) if each.fault is None)
        return sorted(good, key=lambda each: each.passed_over)

    @property
    def recalling(self) -> bool:
        """The store may hold checkpoints of it that our records lack."""
        return any(chore.kind == "recall" for chore in self.chores.values())

    def awaits(self, member: MemberId) -> bool:
        """Whether this is a rank of a gang that is being gathered."""
        return self.is_gang and self.unvouched and member.epoch == self.epoch

    def retry_now(self) -> None:
        """Someone has asked again, so earlier failures no longer make it wait."""
        self.retry_at = 0.0
        if self.run and self.run.check:
            self.run.check.retry_at = 0.0

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def progress_at(self, now: Instant) -> float:
        if self.run is None or self.run.step is not Step.RUNNING:
            return self.progress
        # The step may have begun under a leader whose clock was ahead of ours.
        return self.progress + max(now - self.run.since, 0.0)
