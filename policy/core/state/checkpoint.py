"""Checkpoints, and what is known of whether they restore."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from decamp.events.model import Image, JobSpec, Method
from decamp.events.reports import Failure, FailureKind
from decamp.events.values import Instant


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
    serial: int
    """The serial of the command that saved it, which names it in the store and in messages."""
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
    number: int = 0
    """The number that users know it by. Until it is committed, the one that it would have, or 0."""

    def __str__(self) -> str:
        return f"checkpoint {self.number}"

    @property
    def size(self) -> int:
        return sum(image.size for image in self.images)

    @property
    def memory(self) -> int:
        """The host memory that its largest member needs."""
        return max((image.origin.memory for image in self.images), default=0)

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
class WarmSource:
    """Another job's checkpoint, from which a replica starts."""

    job: str
    name: str
    serial: int
    number: int
    """These two are the checkpoint's."""
    fault: str = ""
    """Why it was passed over."""

    def __str__(self) -> str:
        return f"checkpoint {self.number} of {self.name}"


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


def is_whole(spec: JobSpec, images: tuple[Image, ...]) -> bool:
    """Whether these are one run's images of all the ranks, made by one method."""
    kinds = {(image.origin.epoch, image.method) for image in images}
    return [image.rank for image in images] == list(range(spec.members)) and len(kinds) == 1


def is_final(spec: JobSpec, images: tuple[Image, ...]) -> bool:
    """Whether these images prove that their run is over."""
    return is_whole(spec, images) and all(image.final for image in images)
