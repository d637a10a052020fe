"""Jobs, nodes and images, as the engine and the executors both see them.

A job is keyed by a UID, since names are reused. Each start or restore begins a run with a higher
epoch, and a run has members: one process tree on one node each. A checkpoint holds one image per
member.
"""

from collections.abc import Collection
from enum import StrEnum
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from decamp.events.interning import Interned, common, intern_texts, read_once
from decamp.events.pods import PodGroup
from decamp.events.values import Labels, Model, Name, Uid

Method = Literal["criu", "application"]
MethodChoice = Literal["auto", "criu", "application"]
Capacity = Literal["spot", "on-demand"]
Profile = Literal["plain", "dumpable"]

MAX_MEMBERS = 128
SAVE_AND_EXIT = "save_and_exit"
"""In `NodeInfo.features`: the executor knows `JobSpec.saves_and_exits`."""
PACKS = "packs"
"""In `NodeInfo.features`: the executor deletes packs when it prunes."""
ADOPT = "adopt"
"""In `NodeInfo.features`: the executor knows `Prepare.adopt`."""
MAX_CPUS = 65536
MAX_MEMORY = 2**60


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    CHECKPOINTING = "checkpointing"
    RESTORING = "restoring"
    SUSPENDED = "suspended"
    WAITING = "waiting"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class NodeState(StrEnum):
    READY = "ready"
    DRAINING = "draining"
    SILENT = "silent"
    LOST = "lost"


class Owner(Model):
    uid: int = Field(ge=0, lt=2**32 - 1)
    gid: int = Field(ge=0, lt=2**32 - 1)
    groups: tuple[int, ...] = ()


class Server(Model):
    port: int | None = Field(default=None, ge=1, le=65535)
    """Reserved on whichever node the job runs."""
    ready: str | None = None
    """A URL that answers with success once the job can serve. Until then it is not running."""
    patience: float = Field(default=300.0, gt=0)
    """How long that may take."""


class JobSpec(Interned):
    """What to run. It never changes once submitted."""

    name: Name
    command: tuple[str, ...]
    """Empty for a bundle's own."""
    cwd: str = "/"
    env: Annotated[dict[str, str], AfterValidator(intern_texts)] = Field(
        default_factory=dict, repr=False
    )
    owner: Annotated[Owner, AfterValidator(common)]
    log: str = "/dev/null"
    """An absolute host path, opened with the owner's rights and only appended to."""
    node: Name | None = None
    """Where the first start goes."""
    gpus: int = Field(default=0, ge=0, le=1024)
    cpus: float = Field(default=0.0, ge=0, le=MAX_CPUS)
    memory: int = Field(default=0, ge=0, le=MAX_MEMORY)
    """These two are set aside for each member on its node. They are not limits."""
    priority: int = Field(default=50, ge=-(2**31), lt=2**31)
    labels: Labels = Field(default_factory=dict)
    method: MethodChoice = "auto"
    signal: Annotated[str, Field(pattern=r"^[A-Z0-9]{3,8}$")] | None = None
    """The handshake's signal, without `SIG`. Naming one declares that the job can save itself."""
    saves_and_exits: bool = False
    """On its signal it writes its own files and exits, in place of the handshake."""
    resume_args: tuple[str, ...] = ()
    """Added to the command when such a job is started on what it saved."""
    saved_codes: tuple[int, ...] = ()
    """More exit codes with which it ends after a whole save."""
    adapters: bool = False
    """Its Python processes are given the adapters for frameworks."""
    gpu_library: bool = False
    """Its processes are given the library that moves GPU memory around the driver's copy."""
    grace: float = Field(default=30.0, ge=0)
    """The seconds between the SIGTERM and the SIGKILL of a cancel or a restart."""
    lease: float | None = Field(default=None, ge=1)
    """Only the engine renews its lease, which then lasts for this many seconds."""
    members: int = Field(default=1, ge=1, le=MAX_MEMBERS)
    """More than one make a gang. Each runs the command on a node of its own, with `gpus` GPUs."""
    addresses: tuple[str, ...] = ()
    """One for each member, such as `10.8.0.2/24`. It follows the member, with its connections."""
    reconnects: bool = False
    """A gang's members remake their connections when they find them closed."""
    directories: tuple[str, ...] = ()
    """Absolute paths. What they hold travels in each image."""
    exclude: tuple[str, ...] = ()
    """Absolute paths. What the job writes below them neither travels nor goes back with it."""
    bundle: str | None = None
    """The absolute path of an OCI bundle, in which `command` runs under runc."""
    server: Server | None = None
    pre_stop: tuple[str, ...] = ()
    """A command that runs before each save. If it fails, so does the save."""
    post_ready: tuple[str, ...] = ()
    """A command that runs whenever the job is ready: after a start, a restore, or a save."""
    profile: Profile = "plain"
    """`dumpable` switches off the NCCL transports that block a dump."""
    io_uring: bool = False
    """It may use io_uring, and cannot be dumped while it does."""
    umask: int = Field(default=0o022, ge=0, le=0o777)
    limits: Annotated[tuple[tuple[str, int, int], ...], AfterValidator(common)] = ()
    """The submitter's resource limits: a name such as `NOFILE`, soft and hard. -1 is no limit."""
    versions: Labels = Field(default_factory=dict)
    """Of its engine or model. It is never restored from an image that declared others."""
    pod: PodGroup | None = None
    """It runs in this group's pods, which supply its command, its owner and its files."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.command or self.bundle or self.pod):
            raise ValueError("a job needs a command or a bundle")
        hosts = {address.partition("/")[0] for address in self.addresses}
        if self.addresses and not len(self.addresses) == len(hosts) == self.members:
            raise ValueError(f"give each of the {self.members} members an address of its own")
        return self

    @property
    def saves_itself(self) -> bool:
        return self.method == "application" or self.signal is not None

    def exits_to_save(self, method: Method) -> bool:
        """Whether a save by this method ends the run, even if it is only a checkpoint."""
        return self.saves_and_exits and method == "application"

    @property
    def needs(self) -> set[str]:
        """The features that its node must offer."""
        wanted = {
            "runc": self.bundle,
            "bridge": self.addresses,
            SAVE_AND_EXIT: self.saves_and_exits,
        }
        return {feature for feature, reason in wanted.items() if reason}


class RunningProcess(Model):
    """The root of a process tree that decamp did not start."""

    boot_id: str
    pid: int = Field(gt=0)
    started: int = Field(ge=0)
    """In clock ticks since the boot. It tells the process from a later one with the same id."""
    gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that the tree uses."""


class MemberId(Model):
    job: Uid
    epoch: int = Field(ge=1)
    rank: int = Field(default=0, ge=0)

    def __str__(self) -> str:
        return f"{self.job}-{self.epoch}-{self.rank}"


class Lease(Model):
    """A member's right to run. It lies in the store, where any node can see it."""

    FEATURE: ClassVar = "leases"

    member: MemberId
    granted: int = Field(ge=0)
    """In milliseconds. It tells apart two runs that a lost journal has given the same epoch."""
    node: Name
    incarnation: str
    instance_id: Name | None = None
    seconds: float = Field(gt=0)
    """The member is frozen when it has gone this long without a renewal."""

    @property
    def interval(self) -> float:
        """Between two renewals in the store."""
        return self.seconds / 8

    @property
    def name(self) -> str:
        return f"{self.member.epoch}-{self.member.rank}-{self.granted}"


class Gpu(Interned):
    uuid: str
    chip: str
    """NVML's product name, such as `NVIDIA H100 80GB HBM3`."""
    memory: int
    mig: bool = False
    minor: int | None = None
    """The N of its /dev/nvidiaN. None if it has no such file, or its executor does not say."""


class Host(Model):
    """All of a machine that decides whether an image can be restored on it."""

    arch: str = "x86_64"
    cpu_features: Annotated[frozenset[str], AfterValidator(common)] = frozenset()
    """The instruction set extensions that a process may have come to rely on."""
    criu: str | None = None
    """CRIU's version, or None where it cannot run."""
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    """Every GPU that the kernel driver exposes, in its order."""
    store: str
    """The id that the store gives itself, the same by whatever path it is reached."""
    versions: Labels = Field(default_factory=dict)
    """What the operator declares to be installed, such as an inference engine and a model."""

    def can_isolate(self, gpus: Collection[str]) -> bool:
        """Whether a job can be kept to these GPUs by their device files."""
        return all(gpu.minor is not None for gpu in self.gpus if gpu.uuid in gpus)


SharedHost = Annotated[Host, read_once()]


class NodeInfo(Model):
    name: Name
    boot_id: str
    state_id: str
    """Names the state directory: an executor with another one does not know this one's jobs."""
    host: SharedHost
    instance_id: Name | None = None
    capacity: Capacity = "on-demand"
    pool: Name | None = None
    """Nodes that are lost at the same rate. By default, those of one capacity and GPU type."""
    labels: Labels = Field(default_factory=dict)
    cpus: float | None = Field(default=None, ge=0, le=MAX_CPUS)
    memory: int | None = Field(default=None, ge=0, le=MAX_MEMORY)
    """These two are what it offers to jobs. None sets no bound."""
    price: float | None = Field(default=None, ge=0)
    """What the node costs for an hour, in any one currency."""
    uid: int = 0
    """The executor's own user. Unless that is root, it can run only that user's jobs."""
    allow_root: bool = False
    no_criu: str = ""
    """Why `host.criu` is None."""
    heartbeat: float = Field(default=7.0, gt=0)
    """Four missed ones make a silence, so the default notices it within half a minute."""
    notice: float | None = Field(default=None, ge=0)
    """The seconds of warning that this node gets. By default 120 on spot capacity."""
    save_rate: float = Field(default=400e6, gt=0)
    """Bytes a second that one save is assumed to reach, until saves have been measured."""
    parallel_saves: int = Field(default=1, ge=1)
    """How many saves can run at that rate at once."""
    store_bandwidth: float | None = Field(default=None, gt=0)
    """Bytes a second that all the store's nodes share, where that is the narrower limit."""
    watches: bool = False
    """It can see a reclaim for itself, and so takes offline saves."""
    address: str = ""
    """The host name or address by which its jobs' peers and clients reach it."""
    features: Annotated[frozenset[str], AfterValidator(common)] = frozenset()
    """What it offers of `JobSpec.needs`. A field that an older executor would ignore adds one."""
    allocation: Name | None = None
    """Set on a temporary node that an outside scheduler gave to one job: that job's name."""
    offered_gpus: tuple[str, ...] | None = Field(default=None, alias="cards")
    """The UUIDs that jobs may be given, where that is not all of `host.gpus`."""

    @property
    def incarnation(self) -> str:
        return f"{self.boot_id}/{self.state_id}"


class Origin(Interned):
    """Where an image was made: what a target is compared with."""

    host: SharedHost
    gpus: tuple[str, ...] = ()
    """The UUIDs of the GPUs that the member held."""
    own_gpus_only: bool = False
    """It saw those GPUs, and none of the host's others."""
    gpu_bytes: int = 0
    """Its memory on all of them together."""
    memory: int = 0
    """The host memory that it needs to be restored, and to go on."""
    epoch: int = 0
    """Of the run. It puts a job's images in order when no journal does."""
    versions: Labels = Field(default_factory=dict)
    """What the job itself declared."""


class Image(Interned):
    """A durable image of one member. Its manifest stays in the store; this is what travels."""

    job: Uid
    checkpoint: int = Field(ge=0)
    """The serial of the command that saved it."""
    number: int | None = Field(default=None, ge=0)
    """The `number` of that command."""
    rank: int = Field(default=0, ge=0)
    method: Method
    digest: str
    """BLAKE3 of the manifest, in hex. A restore accepts no other."""
    size: int = Field(ge=0)
    """Bytes before compression."""
    stored: int = Field(ge=0)
    """Bytes that it added to the store: compressed, and without zeros or what its base held."""
    final: bool
    """The source never ran again after it."""
    origin: Origin
