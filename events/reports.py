"""What an executor tells the engine."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from decamp.events.model import Image, JobSpec, Lease, MemberId, Method, NodeInfo
from decamp.events.values import Instant, Model, Name, Uid


class Phase(StrEnum):
    """Where a member stands. Once its processes are gone, its phase never changes again."""

    PREPARING = "preparing"
    PREPARED = "prepared"
    RUNNING = "running"
    SAVING = "saving"
    HELD = "held"
    """Its image is durable, and it keeps still until the rest of its gang has one."""
    SAVED = "saved"
    """Gone, after a final image."""
    EXITED = "exited"
    """Gone by itself, with an exit code."""
    STOPPED = "stopped"
    """Gone by order, or never known here."""
    BROKEN = "broken"
    """Gone for a reason that is not the job's: a failed restore, the driver, a killed shim."""

    @property
    def gone(self) -> bool:
        return self in (Phase.SAVED, Phase.EXITED, Phase.STOPPED, Phase.BROKEN)


class FailureKind(StrEnum):
    """What a failure says about trying again."""

    TRANSIENT = "passing"
    """The same may work later: a store out of reach, a busy GPU, a lock that timed out."""
    NODE = "node"
    """It will not work on this node, or with this method."""
    CHANGED = "changed"
    """The program's files or declared versions are no longer those that the image knew."""
    IMAGE = "image"
    """The image is damaged, altered or missing."""
    JOB = "job"
    """The job cannot start as it was submitted: no such program, folder or log."""


class Failure(Model):
    code: str
    """Stable, for programs: `store_unavailable`, `lock_timeout`."""
    message: str
    """For people: the cause, and the fix where there is one."""
    kind: FailureKind = Field(default=FailureKind.NODE, alias="blame")


class Usage(Model):
    host_bytes: int = Field(default=0, ge=0)
    gpu_bytes: int = Field(default=0, ge=0)
    file_bytes: int = Field(default=0, ge=0)
    """Of the files that the job has written, as far as a save would store them."""
    refusal_codes: tuple[str, ...] = Field(default=(), alias="obstacles")
    """The codes of `refusals`. An executor of the first release sends only these."""
    refusals: tuple[Failure, ...] = ()
    """What would refuse a dump now, each with its process and its remedy."""
    warnings: tuple[str, ...] = ()
    """What its owner should know, although it can be saved."""


class _Report(Model):
    v: Literal[1] = 1
    node: Name
    incarnation: str


class Register(Model):
    """Sent on starting, on a change of inventory, and when asked."""

    v: Literal[1] = 1
    type: Literal["hello"] = "hello"
    info: NodeInfo
    at: Instant
    """By the node's clock. It orders one node's registrations."""

    @property
    def node(self) -> str:
        return self.info.name


class MemberReport(_Report):
    """The whole state of a member, so that the latest report makes up for any that were lost."""

    type: Literal["member"] = "member"
    member: MemberId
    phase: Phase
    answered: int = 0
    """The serial of the last command that has finished. The next five fields are its result."""
    failure: Failure | None = None
    image: Image | None = None
    seconds: float = Field(default=0.0, ge=0)
    laps: dict[str, float] = Field(default_factory=dict)
    """Those seconds, by what was being done."""
    remark: str = ""
    """Why it took longer than it might have."""
    exit_code: int | None = None
    """128 plus the signal's number, if one killed it."""
    catches_sigterm: bool = False
    """With an exit: one of its processes had a handler for that signal."""
    ended: Instant | None = None
    """By the node's clock. The engine may read the report much later."""
    usage: Usage | None = None
    other_leases: tuple[Lease, ...] = Field(default=(), alias="rivals")
    """The leases that it found in the store, and for which it was not prepared."""


class StoreReport(_Report):
    type: Literal["errand"] = "errand"
    job: Uid
    serial: int
    failure: Failure | None = None
    """The store task itself could not be done."""
    found: tuple[Image, ...] = ()
    damaged: dict[int, Failure] = Field(default_factory=dict)
    """By checkpoint number."""
    spec: JobSpec | None = None
    """From the job's note, for a `ListImages`."""
    created: dict[int, Instant] = Field(default_factory=dict)
    """When each checkpoint that a `ListImages` found was written."""
    leases: tuple[Lease, ...] = ()
    """For a `ListImages`."""


class Success(Model):
    """A member has exited with 0. It leaves this beside its lease, in case its node is silent."""

    catches_sigterm: bool
    ended: Instant | None = None


class LeaseReport(_Report):
    """The answer to a `CheckLease`."""

    type: Literal["lease"] = "lease"
    job: Uid
    lease: str
    renewal: str
    """A token that changes with each renewal."""
    revoked: bool
    asked: Instant
    success: Success | None = None


class JobList(_Report):
    """The answer to a `ListJobs`."""

    type: Literal["holdings"] = "holdings"
    ticket: Uid
    store: str
    jobs: tuple[Uid, ...] = ()
    failure: Failure | None = None


class MemberDetails(_Report):
    """All that the engine needs to take charge of a live member that it has no record of."""

    type: Literal["claim"] = "claim"
    member: MemberId
    phase: Phase
    serial: int
    """The highest that the member has been sent."""
    spec: JobSpec
    gpus: tuple[str, ...]
    saving: Method | None = None
    """Set if `serial` is a save that has yet to finish."""
    offline_checkpoint: int | None = Field(default=None, alias="last_resort")
    """The checkpoint number of its offline save."""
    lease: Lease | None = None


class MemberHeartbeat(Model):
    member: MemberId
    usage: Usage = Usage()
    renew: bool = False
    """The store has failed to renew its lease, so it asks the engine to."""


class Heartbeat(_Report):
    """Neither stored nor journalled."""

    at: Instant
    uptime: float = 0.0
    """A clock that is never set, on which leases run."""
    members: tuple[MemberHeartbeat, ...] = ()
    """Every member that is not gone."""
    gpu_free: dict[str, int] = Field(default_factory=dict)
    """Free bytes by UUID, which shows what programs other than ours have taken."""


Report = Register | MemberReport | StoreReport | LeaseReport | JobList | MemberDetails
REPORTS: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="type")])
