"""What the engine tells an executor to do.

The engine derives what it owes from its state and sends it again until it is answered, so any
command may arrive twice, late or out of order.
"""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from decamp.events.model import Image, JobSpec, Lease, MemberId, Method
from decamp.events.values import Instant, Model, Name, Uid

LeaseName = Annotated[str, Field(pattern=r"^\d+-\d+-\d+$")]


class _Command(Model):
    v: Literal[1] = 1
    node: Name
    incarnation: str
    """Only the executor with this boot and state directory may obey."""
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
    """Another job's, for a replica that starts warm."""
    peers: tuple[str, ...] = ()
    """Where each member of a gang is reached in this run, by rank."""
    accept_files: bool = False
    """A file that cannot be put back as the image knew it is taken as it is."""
    lease: Lease | None = None
    ended_leases: tuple[LeaseName, ...] = ()
    """These are removed from the store. Any other of the same rank there fails the command."""


class Activate(MemberCommand):
    type: Literal["activate"] = "activate"


class Save(MemberCommand):
    """Write checkpoint number `serial`. If `final`, the member never runs again.

    A save in progress is upgraded by a repeat that has `final` set. When that comes too late, the
    answer's image is not final and the engine orders another.
    """

    type: Literal["save"] = "save"
    method: Method
    final: bool
    base: Image | None = None
    """An earlier image whose chunks this one may share. The engine keeps it until the save ends."""
    hold: float | None = Field(default=None, gt=0)
    """For a gang: keep still after the save, in the phase `held`, until a `Release` or a `Stop`.

    After an image that is not final, the member goes on by itself when it has been held for this
    many seconds. After a final one it never does.
    """


class Release(MemberCommand):
    """Let a held member go on. It fails with `hold_expired` if the member already has.

    A gang's images show one instant only if none of its members went on before all were saved.
    """

    type: Literal["release"] = "release"


class Stop(MemberCommand):
    """End the member whatever it is doing, or see that it never starts."""

    type: Literal["stop"] = "stop"


class Probe(_Command):
    """Report on a member, and change nothing."""

    type: Literal["probe"] = "probe"
    member: MemberId
    details: bool = Field(default=False, alias="claim")
    """Answer with a `MemberDetails`: the engine's records of this member are lost."""


class OfflineSave(Model):
    """A final save, to be made without being told if the node is reclaimed."""

    member: MemberId
    checkpoint: int
    """A number kept for it, under which the engine will look."""
    method: Method
    after: float = 0.0
    before: float | None = None
    """These two are the rule's `for` and `before`."""


class OfflineSaves(_Command):
    """All of a node's offline saves, the most valuable first. Those that expire last count."""

    type: Literal["orders"] = "orders"
    saves: tuple[OfflineSave, ...] = Field(alias="orders")
    handling: bool = Field(alias="attending")
    """The engine knows of a reclaim and is dealing with it. It says so at every heartbeat."""


class Renew(_Command):
    """Extend these members' leases, from the moment when the node sent a heartbeat."""

    type: Literal["renew"] = "renew"
    members: tuple[MemberId, ...]
    uptime: float
    """That heartbeat's. So a renewal that is delayed grants no more than one that is not."""


class Reregister(Model):
    """Send a `Register`: the engine hears heartbeats from an executor that it does not know."""

    v: Literal[1] = 1
    type: Literal["introduce"] = "introduce"
    node: Name


class StoreCommand(_Command):
    """Work on a job's images, which any node that reaches their store can do."""

    job: Uid
    serial: int = Field(ge=0)
    store: str


class Find(StoreCommand):
    """Say which images of a checkpoint are durable. Its source went away before it could tell."""

    type: Literal["find"] = "find"
    checkpoint: int
    also: int | None = None
    """A second number to look under: that of an offline save."""


class Verify(StoreCommand):
    """Read these images whole, and check every hash."""

    type: Literal["verify"] = "verify"
    images: tuple[Image, ...]


class Drill(StoreCommand):
    """Restore these images, each cut off from the world, and end them without letting them run."""

    type: Literal["drill"] = "drill"
    spec: JobSpec
    images: tuple[Image, ...]


class Prune(StoreCommand):
    """Delete every checkpoint numbered up to `through`, finished or not, except those in `keep`.

    Chunks that a surviving checkpoint shares stay.
    """

    type: Literal["prune"] = "prune"
    through: int
    keep: tuple[int, ...]
    leases: tuple[LeaseName, ...] = ()
    """These have ended, and are deleted too."""


SPEC_NUMBER = 0
"""The checkpoint number under which a job's spec is stored. No save ever has it."""


class PutSpec(StoreCommand):
    """Store a job's spec beside its images, so that they are of use even if the journal is lost."""

    type: Literal["note"] = "note"
    spec: JobSpec


class ListImages(StoreCommand):
    """Say all that the store holds of a job: its note, and every durable image."""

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
    """Do that first."""
    asked: Instant
    """By the engine's clock. It comes back in the answer."""


JobStoreCommand = Find | Verify | Drill | Prune | PutSpec | ListImages
_ToMember = Prepare | Activate | Save | Release | Stop
_ToStore = JobStoreCommand | ListJobs | CheckLease
Command = _ToMember | _ToStore | Probe | OfflineSaves | Renew | Reregister | Prefetch
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="type")])
