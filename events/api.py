"""What people ask of the engine, and what they get back.

A request changes something: it is stored until the engine takes it, and its outcome is published
under its ticket. A query changes nothing, and needs a running engine.
"""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, TypeAdapter

from decamp.events.model import (
    Capacity,
    JobSpec,
    JobState,
    Method,
    MethodChoice,
    NodeState,
    RunningProcess,
)
from decamp.events.notices import Notice
from decamp.events.pods import Pod, PodStatus
from decamp.events.values import Instant, Labels, Model, Name, Uid


class _Request(Model):
    v: Literal[1] = 1
    ticket: Uid
    expires: Instant | None = None
    """The sender has given up by then, and would be surprised to be obeyed later."""


class Submit(_Request):
    """The ticket becomes the job's UID. The outcome comes once it runs."""

    type: Literal["submit"] = "submit"
    spec: JobSpec
    warm_from: Name | None = None
    """Start from this job's newest pinned checkpoint, as a job of its own."""
    adopt: RunningProcess | None = None
    """Take over these processes in place of a first start. The job fails if that cannot be done."""


class JobRequest(_Request):
    type: Literal["job"] = "job"
    verb: Literal["checkpoint", "move", "suspend", "resume", "cancel", "remove", "verify", "drill"]
    job: Name
    to: Name | None = None
    method: MethodChoice = "auto"
    cold: bool = False
    """With `resume`: start from nothing if no checkpoint can be used."""
    checkpoint: int | None = None
    """With `resume`: restore this one, and no other."""
    accept_files: bool = False
    """With `resume`: go on although some of the job's files cannot be put back as they were."""
    force: bool = False
    """With `move` and `suspend`: stop the job without first checking that it would restore."""


class NodeRequest(_Request):
    type: Literal["node"] = "node"
    verb: Literal["drain", "cordon", "uncordon", "fence"]
    node: Name


class Pin(_Request):
    type: Literal["pin"] = "pin"
    job: Name
    checkpoint: int | None = None
    """By default the newest."""
    pinned: bool = True


class Pause(_Request):
    type: Literal["pause"] = "pause"
    paused: bool


class Rescan(_Request):
    """Look through the stores for jobs that the engine has no record of."""

    type: Literal["rescan"] = "rescan"


class SyncPods(_Request):
    """All the pods that a group has now. The engine gives each a job, or makes one for it."""

    type: Literal["pods"] = "pods"
    spec: JobSpec
    """For a new job. `spec.pod` is the group, and the name gains a number if it is taken."""
    pods: tuple[Pod, ...]
    """Oldest first. One that was just deleted is listed a last time, to say how it ended."""
    awaited: int | None = Field(default=None, ge=0)
    """How many more pods the owner will make, if that is known. Other jobs with no pod end."""


Request = Submit | JobRequest | NodeRequest | Pin | Pause | Rescan | SyncPods
REQUESTS: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])


class JobOutcome(Model):
    job: str
    ok: bool
    message: str
    left_behind: bool = False
    """It is still on the node that the notice was about."""


class Outcome(Model):
    """How a request or a notice ended."""

    v: Literal[1] = 1
    ticket: str
    """Of the notice or request. For a job that was submitted, its UID."""
    ok: bool
    """All that was ordered is done."""
    message: str
    jobs: tuple[JobOutcome, ...] = ()
    """What became of each job that it concerned."""


class Reason(Model):
    """One thing weighed in a decision: a rule passed over, a node refused."""

    about: str
    """The rule, node or checkpoint."""
    code: str
    """Stable, for programs."""
    message: str


WaitCode = Literal[
    "node",
    "job_ahead",
    "yield",
    "allocation",
    "pod",
    "address",
    "checkpoint",
    "file",
    "store",
    "lease",
    "lost_records",
    "backoff",
]
"""What a job in the queue waits for."""


class Decision(Model):
    """One line of a job's or a node's history. Inaction is a decision too."""

    v: Literal[1] = 1
    at: AwareDatetime
    event: str
    """What happened. Stable, for programs."""
    code: str | None = None
    """Which case of the event it is, such as a failure's reason code or what a job waits for."""
    message: str
    job: str | None = None
    uid: str | None = None
    """The job's, since names are reused."""
    node: str | None = None
    """The node that it is about, or the job's."""
    cause: str | None = None
    """The kind of event, `while`, `periodic`, `client` or `manual`."""
    rule: str | None = None
    """The rule that ordered it."""
    reasons: tuple[Reason, ...] = ()
    figures: dict[str, float] = Field(default_factory=dict)
    """Such as `estimate`, `seconds`, `bytes`, `pause` and `lost`."""


class NoticeStatus(Model):
    kind: str
    since: AwareDatetime
    deadline: AwareDatetime | None = None


class NodeStatus(Model):
    name: str
    state: NodeState
    reason: str
    """Why it is not simply ready."""
    capacity: Capacity
    pool: str
    """Nodes that are lost at the same rate."""
    labels: dict[str, str]
    gpus: int
    gpus_free: int
    chip: str | None
    """The type of its GPUs."""
    driver: str | None
    criu: str | None
    """Its version. Null if it cannot run there."""
    jobs: tuple[str, ...]
    notices: tuple[NoticeStatus, ...]
    """Those in force."""
    cpus: float | None = None
    """What it offers to jobs. Null if its executor does not say."""
    cpus_free: float | None = None
    memory: int | None = None
    """The bytes that it offers to jobs. Null if its executor does not say."""
    memory_free: int | None = None
    price: float | None = None
    """For an hour."""


ProofState = Literal["proven", "unproven", "unsavable"]


class JobStatus(Model):
    name: str
    uid: str
    state: JobState
    node: str | None
    reason: str
    """What it is doing, or waiting for."""
    since: AwareDatetime
    """When it entered this state."""
    epoch: int
    """Rises with each start or restore."""
    priority: int
    labels: dict[str, str]
    gpus: int
    """For each member."""
    log: str
    """A path on its node."""
    exit_code: int | None
    dismissed: bool = False
    """It has failed and was then cancelled, so it can no longer be resumed."""
    waits_for: WaitCode | None = None
    """What keeps it in the queue."""
    last_checkpoint: AwareDatetime | None
    work_at_risk: float
    """Seconds of running that no checkpoint holds."""
    save_estimate: float | None
    """Seconds that a rescue's save would take."""
    warnings: tuple[str, ...]
    save_fits: bool | None = None
    """Whether a save would end within the notice that its node gets. Null if it gets none."""
    nodes: tuple[str, ...] = ()
    """Each member's, by rank. `node` is the first."""
    endpoint: str | None = None
    """HOST:PORT, for a running job that declares a port."""
    proof: ProofState = "unproven"
    """Whether a checkpoint of it has restored, none has yet, or none that would can be made."""
    proof_reason: str = ""
    """What showed that, or the cause and the remedy."""
    file_bytes: int = 0
    """Of the files that it has written, and that its next save would store."""
    method: Method | None = None
    """How a rescue would save it now. Null if it is not running, or cannot be saved."""
    method_reason: str = ""
    adapter: str = ""
    """The framework through which it can save itself, such as `Trainer 5.0.0`."""
    cpus: float = 0.0
    """Asked for, for each member."""
    memory: int = 0
    """The bytes asked for, for each member."""
    idle_time: float = 0.0
    """Seconds for which it has had no CPU, GPU or network activity to speak of."""
    gpu_utilization: int = 0
    """In percent."""
    wakes_on: str | None = None
    """HOST:PORT, for a suspended job that resumes when a client connects there."""
    pod: str | None = None
    """NAMESPACE/NAME of the pod that it runs in, is to run in next, or last ran in."""


class Need(Model):
    """Hardware that jobs are waiting for. A null field means that any will do."""

    jobs: tuple[str, ...]
    """The first of them; `count` has them all."""
    count: int
    gpus: int
    """On each of a job's nodes."""
    cpus: float = 0.0
    """On each of a job's nodes."""
    memory: int = 0
    """In bytes, on each of a job's nodes: what it asked for, or more if its image needs more."""
    members: int = 1
    """The nodes that each job needs at once."""
    node_gpus: int | None = None
    """In all, on the node."""
    chip: str | None = None
    driver: str | None = None
    arch: str | None = None
    store: str | None = None
    require: str | None = None
    """The rule's own condition on the target."""


class CallsStatus(Model):
    """One rule's calls that have not been delivered."""

    rule: str
    waiting: int
    """How many are in the outbox."""
    dropped: int
    """How many have been lost since the outbox was last empty, because it was full."""
    error: str = ""
    """Why the last attempt failed."""


class RulesStatus(Model):
    names: tuple[str, ...] = ()
    errors: dict[str, int] = Field(default_factory=dict)
    """How often each rule's condition has failed at run time."""
    reload_error: str | None = None
    """Why the rules on disk are not those in force."""
    calls: tuple[CallsStatus, ...] = ()


class CheckpointStatus(Model):
    job: str
    uid: str
    number: int
    """It counts the job's checkpoints from 1. `resume`, `pin` and `unpin` take it."""
    at: AwareDatetime
    method: Method
    size: int
    """In bytes, before compression."""
    node: str
    """Where it was made."""
    pinned: bool
    fault: str | None
    """Why it will not be restored."""
    restore_failure: str | None = None
    """Why a drill or a restore of it failed, although it is whole. It may still be tried."""
    passed_over: bool = False
    """Its job has since gone on from an older checkpoint, or from the beginning."""
    serial: int | None = None
    """The name of its folder in the store. An older engine gives none, and `number` is that."""


class Stranded(Model):
    """A job, or a stored checkpoint of one, that could not be restored after a driver rollout."""

    job: str
    checkpoint: int | None
    driver: str
    message: str


SourceName = Literal["aws", "gcp", "azure", "nvml", "sqs", "kubernetes"]
SourceState = Literal["listening", "deaf", "vanished"]


class SourceReport(Model):
    """What a watcher says of itself every few seconds, on `source.<sender>`."""

    v: Literal[1] = 1
    source: SourceName
    sender: Name
    trouble: Annotated[str, Field(max_length=1024)] = ""
    """Why it hears nothing."""
    leaving: bool = False
    """It was asked to stop, so its silence from now on is no fault."""


class SourceStatus(Model):
    source: str
    sender: str
    state: SourceState
    since: AwareDatetime
    reason: str


class Query(Model):
    v: Literal[1] = 1
    about: Literal["status", "checkpoints", "plan", "rollout", "pods"]
    job: Name | None = None
    """Narrows `status` and `checkpoints`, by name or UID."""
    labels: Labels = Field(default_factory=dict)
    """Narrows `status` to the jobs that have all of these labels."""
    states: tuple[JobState, ...] = ()
    """Narrows `status` to the jobs that are in one of these states."""
    notice: Notice | None = None
    """For `plan`."""
    spec: JobSpec | None = None
    """For `plan`, in place of a notice: a job to submit."""
    driver: Name | None = None
    """For `rollout`, which plans a `driver.upgrade` of every node: the new version."""
    groups: tuple[Uid, ...] = ()
    """Narrows `pods` to these groups."""


class Answer(Model):
    """Only the parts that the query asked about are filled."""

    v: Literal[1] = 1
    error: str | None = None
    nodes: tuple[NodeStatus, ...] = ()
    jobs: tuple[JobStatus, ...] = ()
    needs: tuple[Need, ...] = ()
    brake: str | None = None
    """Why voluntary moves are held."""
    rules: RulesStatus = RulesStatus()
    sources: tuple[SourceStatus, ...] = ()
    checkpoints: tuple[CheckpointStatus, ...] = ()
    decisions: tuple[Decision, ...] = ()
    stranded: tuple[Stranded, ...] = ()
    pods: tuple[PodStatus, ...] = ()
