"""Work in a store that a job still needs. The engine has no access to stores, so nodes do it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from decamp.events.values import Instant


@dataclass(slots=True)
class FindTask:
    """Look for a checkpoint whose save was never answered."""

    store: str
    checkpoints: tuple[int, ...]
    name: Literal["find"] = "find"


@dataclass(slots=True)
class ListTask:
    """List all of the job's images, since the journal may lack some."""

    store: str
    known: tuple[int, ...]
    """The checkpoints that are on record."""
    pending: tuple[int, ...] = ()
    """The saves that were under way. A gang's may be whole and yet not of one instant."""
    name: Literal["list"] = "list"


@dataclass(slots=True)
class VerifyTask:
    """Read checkpoints and check their hashes."""

    store: str
    checkpoints: tuple[int, ...]
    name: Literal["verify"] = "verify"


@dataclass(slots=True)
class DrillTask:
    """Restore a checkpoint on one node, isolated, and discard the result."""

    store: str
    checkpoint: int
    node: str
    cause: str = "manual"
    rank: int | None = None
    """Set if only one member's image is drilled."""
    since: Instant = 0.0
    timeout: float | None = None
    name: Literal["drill"] = "drill"


@dataclass(slots=True)
class PruneTask:
    """Delete the job's images, except for those to keep, and its ended leases."""

    store: str
    keep: tuple[int, ...]
    leases: tuple[str, ...] = ()
    name: Literal["prune"] = "prune"


@dataclass(slots=True)
class PutSpecTask:
    """Back up the job's spec beside its images, for a rescan to find."""

    store: str
    name: Literal["put_spec"] = "put_spec"


StoreTask = Annotated[
    FindTask | ListTask | VerifyTask | DrillTask | PruneTask | PutSpecTask,
    Field(discriminator="name"),
]
