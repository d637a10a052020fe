"""What the engine tells an executor to do.

The engine derives the pending commands from its state and resends each until it is answered, so any
command may arrive twice, late or out of order.
"""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, TypeAdapter

from decamp.events.model import Image, JobSpec, Lease, MemberId, Method, RunningProcess
from decamp.events.pods import WaitingPod
from decamp.events.values import Instant, Model, Name, Uid

LeaseName = Annotated[str, Field(pattern=r"^\d+-\d+-\d+$")]


class _Command(Model):
    v: Literal[1] = 1
    node: Name
    incarnation: str
    """Only the executor with this boot and state directory may run the command."""
    expires: Instant
    """Work that has not begun by then is not begun."""


class MemberCommand(_Command):
    """A command's id is its member and its serial. Serials rise through a job's whole life."""

    member: MemberId
    serial: int = Field(ge=0)


class Prepare(MemberCommand):
    """Get ready to run without running: restore stopped, or fetch the saved state, or neither.

    Until `Activate`, the engine is free to abandon this member and choose another node.
    """

    type: Literal["prepare"] = "prepare"
    spec: JobSpec
    gpus: tuple[str, ...] = ()
    image: Image | None = None
    """The image to restore. For a replica that starts warm, it is another job's."""
    peers: tuple[str, ...] = ()
    """Where each member of a gang is reached in this run, by rank."""
    accept_files: bool = False
    """Use a file as it is if it cannot be restored to its state in the image."""
    after_broken_save: bool = False
    """The job was told to save and exit, and has not been seen to finish that."""
    lease: Lease | None = None
    ended_leases: tuple[LeaseName, ...] = ()
    """Leases to remove from the store. Any other lease of the same rank fails the command."""
    adopt: RunningProcess | None = None
    """Take over these processes, and start none. Until `Activate`, they are left untouched."""
    pod: WaitingPod | None = None
    """The container to run in, for a job that has `spec.pod`."""


class Activate(MemberCommand):
    type: Literal["activate"] = "activate"


class Save(MemberCommand):
    """Write a checkpoint, stored under `serial`. If `final`, the member never runs again.

    A save in progress is upgraded by a repeat that has `final` set. When that comes too late, the
    answer's image is not final and the engine sends another `Save`.
    """

    type: Literal["save"] = "save"
    method: Method
    final: bool
    number: int | None = Field(default=None, ge=0)
    """What users will know it by if it is committed, or 0 if that cannot be told, as for an offline
    save. The manifest keeps it, in case the journal is lost. An older release has none."""
    base: Image | None = None
    """An earlier image whose chunks this one may share. The engine keeps it until the save ends."""
    hold: float | None = Field(default=None, gt=0)
    """For a gang: stay paused after the save, in the phase `held`, until a `Release` or a `Stop`.

    After an image that is not final, the member goes on by itself when it has been held for this
    many seconds. After a final one it never does.
    """


class Release(MemberCommand):
    """Let a held member go on. It fails with `hold_expired` if the member already has.

    A gang's images show one instant only if none of its members went on before all were saved.
    """

    type: Literal["release"] = "release"
    offline: bool = False
    """It also calls off the gang's offline save, which can no longer become whole. A member that
    has begun such a save takes no other release."""


class Stop(MemberCommand):
    """End the member whatever it is doing, or see that it never starts."""

    type: Literal["stop"] = "stop"
    grace: float = Field(default=0.0, ge=0)
    """If above zero, the job first gets SIGTERM, and up to this many seconds to handle it."""
    ends_job: bool = False
    """The job is cancelled, so a pod's container exits with its code, and does not stay idle."""


class Probe(_Command):
    """Report on a member, and change nothing."""

    type: Literal["probe"] = "probe"
    member: MemberId
    details: bool = Field(default=False, alias="claim")
    """Answer with a `MemberDetails`: the engine's records of this member are lost."""


class OfflineSave(Model):
    """A final save that the node makes on its own if it is reclaimed and no engine answers."""

    GANG_FEATURE: ClassVar = "gang_offline_saves"

    member: MemberId
    checkpoint: int
    """The serial reserved for this save, under which the engine will look for it."""
    method: Method
    after: float = 0.0
    before: float | None = None
    """These two are the rule's `for` and `before`."""
    gang: bool = False
    """The node asks for the save in the store, and makes it when any member's node has asked."""
    only_joins: bool = False
    """A reclaim of this node is no reason to ask for the gang's save."""
    kinds: tuple[str, ...] = ()
    """For a pod's job, which of `spot.reclaim` and `job.preempt` the rules would save it for."""


class OfflineSaves(_Command):
    """All of a node's offline saves, most valuable first. The list that expires last is used."""

    type: Literal["orders"] = "orders"
    saves: tuple[OfflineSave, ...] = Field(alias="orders")
    handling: bool = Field(alias="attending")
    """The engine knows of a reclaim and is dealing with it. It says so at every heartbeat."""


class Renew(_Command):
    """Extend these members' leases, from the moment when the node sent a heartbeat."""

    type: Literal["renew"] = "renew"
    members: tuple[MemberId, ...]
    uptime: float
    """The uptime in that heartbeat, so that a delayed renewal does not extend the lease further."""


class Listener(Model):
    """A node's stand-in for a server that was suspended there for being idle."""

    job: Uid
    port: int
    bind: bool
    """Hold the port. It is false while the job itself needs that port on this machine."""
    endpoint: str | None = None
    """The HOST:PORT to pass connections on to. Without one, they wait for the job to run."""


class Listen(_Command):
    """All of a node's listeners. The list that expires last is used.

    It is sent when it changes, and after each heartbeat of a node that has or should have any.
    """

    type: Literal["listen"] = "listen"
    listeners: tuple[Listener, ...]


class Reregister(Model):
    """Ask for a `Register`, because the engine gets heartbeats from an unknown executor."""

    v: Literal[1] = 1
    type: Literal["introduce"] = "introduce"
    node: Name


class StoreCommand(_Command):
    """Work on a job's images, which any node that reaches their store can do."""

    job: Uid
    serial: int = Field(ge=0)
    store: str


class Find(StoreCommand):
    """Report which images of a checkpoint are durable, when the saving node vanished mid-save."""

    type: Literal["find"] = "find"
    checkpoint: int
    also: int | None = None
    """A second serial to look under: that of an offline save."""


class Verify(StoreCommand):
    """Read these images whole, and check every hash."""

    type: Literal["verify"] = "verify"
    images: tuple[Image, ...]


class Drill(StoreCommand):
    """Restore these images in isolation, and kill them without letting them run."""

    type: Literal["drill"] = "drill"
    spec: JobSpec
    images: tuple[Image, ...]


class Prune(StoreCommand):
    """Delete every checkpoint up to the serial `through`, finished or not, but those in `keep`.

    Chunks that a surviving checkpoint shares stay.
    """

    type: Literal["prune"] = "prune"
    through: int
    keep: tuple[int, ...]
    leases: tuple[LeaseName, ...] = ()
    """Leases that have ended, and are deleted too."""


SPEC_NUMBER = 0
"""The serial under which a job's spec is stored. No save ever has it."""


class PutSpec(StoreCommand):
    """Store a job's spec beside its images, so that they are of use even if the journal is lost."""

    type: Literal["note"] = "note"
    spec: JobSpec


class ListImages(StoreCommand):
    """Report all that the store holds of a job: its spec, its leases and every durable image."""

    type: Literal["recall"] = "recall"


class Prefetch(_Command):
    """A hint, never answered: this node is to restore a checkpoint that is still being written."""

    type: Literal["prefetch"] = "prefetch"
    job: Uid
    checkpoint: int
    rank: int = 0
    base: Image | None = None


class ListJobs(_Command):
    """Say which jobs a store holds anything of."""

    type: Literal["survey"] = "survey"
    ticket: Uid
    store: str


class CheckLease(_Command):
    """Read a lease's last renewal. A store that cannot be read gives no answer."""

    type: Literal["check_lease"] = "check_lease"
    job: Uid
    store: str
    lease: LeaseName
    revoke: bool
    """Revoke the lease before reading it."""
    asked: Instant
    """When this was sent, by the engine's clock. The answer echoes it."""


JobStoreCommand = Find | Verify | Drill | Prune | PutSpec | ListImages
_ToMember = Prepare | Activate | Save | Release | Stop
_ToStore = JobStoreCommand | ListJobs | CheckLease
Command = _ToMember | _ToStore | Probe | OfflineSaves | Renew | Listen | Reregister | Prefetch
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])
