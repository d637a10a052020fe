"""What an executor tells the engine."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from decamp.events.model import Image, JobSpec, Lease, MemberId, Method, NodeInfo
from decamp.events.pods import WaitingPod
from decamp.events.values import Instant, Model, Name, Uid


class Phase(StrEnum):
    """A member's phase. Once its processes are gone, the phase never changes again."""

    PREPARING = "preparing"
    PREPARED = "prepared"
    RUNNING = "running"
    SAVING = "saving"
    HELD = "held"
    """Its image is durable, and it stays paused until the rest of its gang has saved."""
    SAVED = "saved"
    """Gone, after a final image."""
    EXITED = "exited"
    """Gone by itself, with an exit code."""
    STOPPED = "stopped"
    """Stopped by a command, or never known on this node."""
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


OwnSave = Literal["whole", "cut_short"]
"""What a job's own signal handler has left in the job's files, of which no image was made."""


class Usage(Model):
    host_bytes: int = Field(default=0, ge=0)
    memory: int = Field(default=0, ge=0)
    """The host memory that it holds, with a page that its processes share counted once."""
    gpu_bytes: int = Field(default=0, ge=0)
    block_bytes: int = Field(default=0, ge=0)
    """The part of `gpu_bytes` that the library tracks, and that the driver need not copy."""
    file_bytes: int = Field(default=0, ge=0)
    """The bytes of the files that the job has written and that a save would store."""
    refusal_codes: tuple[str, ...] = Field(default=(), alias="obstacles")
    """The codes of `refusals`. An executor of the first release sends only these."""
    refusals: tuple[Failure, ...] = ()
    """What would prevent a dump now, each with its process and its remedy."""
    warnings: tuple[str, ...] = ()
    """Warnings for the job's owner that do not prevent a save."""
    adapter: str = ""
    """The framework that would save the job through its adapter, if one is training."""
    idle_time: float = Field(default=0.0, ge=0)
    """For how long it has had no CPU, GPU or network activity to speak of."""
    gpu_utilization: int = Field(default=0, ge=0, le=100)
    """In percent, since the last heartbeat, as the mean over its GPUs."""


class OfflinePart(Model):
    """A member's part of its gang's offline save. It has no image or failure while it is made."""

    checkpoint: int
    asked_by: int = Field(ge=0)
    """The rank whose node saw the reclaim."""
    image: Image | None = None
    failure: Failure | None = None
    """The member never tries this serial again, so the checkpoint cannot become whole."""


class _Report(Model):
    v: Literal[1] = 1
    node: Name
    incarnation: str


class Register(Model):
    """Registers a node. It is sent on start, when the inventory changes, and on request."""

    v: Literal[1] = 1
    type: Literal["hello"] = "hello"
    info: NodeInfo
    at: Instant
    """When this was sent, by the node's clock. It orders one node's registrations."""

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
    """`seconds`, broken down by step."""
    remark: str = ""
    """Why the command was slower than it could have been."""
    exit_code: int | None = None
    """128 plus the signal's number, if one killed it."""
    catches_sigterm: bool = False
    """Set on exit: one of the member's processes had a SIGTERM handler."""
    own_save: OwnSave | None = None
    """Set on exit, if its own handler has saved it or begun to."""
    plain_stop: bool = False
    """Set on exit: it had its pod's stop signal, and the pod was not being taken away."""
    ended: Instant | None = None
    """When the member ended, by the node's clock. The engine may read the report much later."""
    usage: Usage | None = None
    other_leases: tuple[Lease, ...] = Field(default=(), alias="rivals")
    """The other leases found in the store that made its `Prepare` fail."""
    offline: OfflinePart | None = None
    """Set from the start of its gang's offline save until a `Release` calls that off."""


class StoreReport(_Report):
    type: Literal["errand"] = "errand"
    job: Uid
    serial: int
    failure: Failure | None = None
    """The store task itself could not be done."""
    found: tuple[Image, ...] = ()
    damaged: dict[int, Failure] = Field(default_factory=dict)
    """The damaged checkpoints, by serial."""
    spec: JobSpec | None = None
    """For a `ListImages`: the spec that `PutSpec` stored."""
    created: dict[int, Instant] = Field(default_factory=dict)
    """When each checkpoint that a `ListImages` found was written."""
    leases: tuple[Lease, ...] = ()
    """For a `ListImages`: the job's leases in the store."""


class Success(Model):
    """Records an exit with 0. It is stored beside the lease, in case the node is silent."""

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
    """The highest command serial that the member has been sent."""
    spec: JobSpec
    gpus: tuple[str, ...]
    saving: Method | None = None
    """Set if `serial` is a save that has yet to finish."""
    offline_checkpoint: int | None = Field(default=None, alias="last_resort")
    """The serial of its offline save."""
    lease: Lease | None = None
    pod: WaitingPod | None = None
    """That of its `Prepare`."""


class MemberHeartbeat(Model):
    member: MemberId
    usage: Usage = Usage()
    renew: bool = False
    """Asks the engine to renew the lease, because renewing it in the store has failed."""


class ListenerState(Model):
    """What has come of a `Listener` on its node."""

    job: Uid
    bound: bool = False
    """The node holds the port."""
    problem: str = ""
    """Why it cannot, although it was told to."""
    waiting: bool = False
    """A client has connected, and waits for the job to run."""
    local: bool = False
    """The job listens on a loopback address, so it can be served only on this machine."""


class Heartbeat(_Report):
    """A node's periodic status. It is neither stored nor journalled."""

    at: Instant
    uptime: float = 0.0
    """The node's CLOCK_BOOTTIME, by which leases are timed, since nobody can set it."""
    members: tuple[MemberHeartbeat, ...] = ()
    """Every member that is not gone."""
    gpu_free: dict[str, int] = Field(default_factory=dict)
    """Free bytes by UUID, which shows what programs other than ours have taken."""
    listeners: tuple[ListenerState, ...] = ()
    pods: tuple[WaitingPod, ...] = ()


Report = Register | MemberReport | StoreReport | LeaseReport | JobList | MemberDetails
REPORTS: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="type")])
