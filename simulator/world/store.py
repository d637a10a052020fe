"""The image store, and the tasks that nodes run on it."""

from collections.abc import Iterable
from dataclasses import dataclass

from decamp.events.commands import (
    SPEC_NUMBER,
    CheckLease,
    Drill,
    Find,
    JobStoreCommand,
    ListImages,
    ListJobs,
    OfflineSave,
    Prune,
    PutSpec,
    Verify,
)
from decamp.events.model import Image, JobSpec, Lease, MemberId
from decamp.events.reports import Failure, FailureKind, JobList, LeaseReport, StoreReport
from decamp.events.values import Instant
from decamp.simulator.world.bandwidth import Link
from decamp.simulator.world.clock import Action, Clock
from decamp.simulator.world.lease_folder import LeaseFolder

UNAVAILABLE = Failure(
    code="store_unavailable", message="the store does not answer", kind=FailureKind.TRANSIENT
)
_MISSING = Failure(code="image_missing", message="it is not in the store", kind=FailureKind.IMAGE)
_DAMAGED = Failure(code="image_damaged", message="a chunk fails its hash", kind=FailureKind.IMAGE)


@dataclass(slots=True)
class Stored:
    progress: float
    """The seconds of work that it holds."""
    image: Image | None = None
    """The committed image, or None while it is being written."""
    damaged: bool = False
    created: Instant = 0.0
    """When it was committed, by the clock of the node that wrote it."""


class Store:
    def __init__(self, clock: Clock, bandwidth: float | None) -> None:
        self.images: dict[str, dict[int, dict[int, Stored]]] = {}
        """The images by job, checkpoint number and rank."""
        self.specs: dict[str, JobSpec] = {}
        self.leases = LeaseFolder()
        self.save_requests: dict[tuple[str, int], MemberId] = {}
        """Who has asked for a gang's offline save, by job and checkpoint number."""
        self.pollers: dict[Action, None] = {}
        """Called at each request, so that the polls which would find none need not be simulated."""
        self.available = True
        self.cut_off: set[str] = set()
        """The incarnations of the nodes that cannot reach it."""
        self.writes = Link(clock, bandwidth)
        self.reads = Link(clock, bandwidth)

    def answers(self, incarnation: str) -> bool:
        return self.available and incarnation not in self.cut_off

    def request_save(self, save: OfflineSave) -> None:
        self.save_requests[save.member.job, save.checkpoint] = save.member
        for poller in list(self.pollers):
            poller()

    def asked_by(self, save: OfflineSave) -> int | None:
        asker = self.save_requests.get((save.member.job, save.checkpoint))
        return asker.rank if asker and asker.epoch == save.member.epoch else None

    def begin(self, member: MemberId, number: int, progress: float) -> Stored:
        """Begin an image. An existing one with this number stays until the new one is committed."""
        draft = Stored(progress)
        ranks = self.images.setdefault(member.job, {}).setdefault(number, {})
        if member.rank not in ranks or ranks[member.rank].image is None:
            ranks[member.rank] = draft
        return draft

    def discard(self, member: MemberId, number: int) -> None:
        """Delete what a failed save has written, as a shim does."""
        held = self.images.get(member.job, {})
        if number in held and not self.durable(member.job, number):
            del held[number]

    def commit(self, image: Image, draft: Stored, created: Instant) -> None:
        ranks = self.images[image.job].setdefault(image.checkpoint, {})
        # If it was pruned while it was written, the manifest names chunks that are gone.
        draft.image, draft.created, draft.damaged = image, created, image.rank not in ranks
        ranks[image.rank] = draft

    def durable(self, job: str, number: int) -> list[Stored]:
        ranks = self.images.get(job, {}).get(number, {})
        return [ranks[rank] for rank in sorted(ranks) if ranks[rank].image]

    def is_one_instant(self, job: str, number: int, members: int) -> bool:
        """Whether it has every rank, and no work was done between their images."""
        progress = [each.progress for each in self.durable(job, number)]
        return len(progress) == members and max(progress) - min(progress) < 1e-4

    def read(self, image: Image) -> Stored | Failure:
        stored = self.images.get(image.job, {}).get(image.checkpoint, {}).get(image.rank)
        if stored is None or stored.image is None:
            return _MISSING
        return _DAMAGED if stored.damaged or stored.image.digest != image.digest else stored

    def list_jobs(self, command: ListJobs) -> JobList:
        answers = self.answers(command.incarnation)
        jobs = {*self.specs, *(job for job, held in self.images.items() if held)}
        return JobList(
            node=command.node,
            incarnation=command.incarnation,
            ticket=command.ticket,
            store=command.store,
            jobs=tuple(sorted(jobs)) if answers else (),
            failure=None if answers else UNAVAILABLE,
        )

    def check_lease(self, check: CheckLease) -> LeaseReport:
        if check.revoke:
            self.leases.revoke(check.job, check.lease)
        return LeaseReport(
            node=check.node,
            incarnation=check.incarnation,
            job=check.job,
            lease=check.lease,
            renewal=self.leases.last_renewal(check.job, check.lease),
            revoked=check.revoke,
            asked=check.asked,
            success=self.leases.read_success(check.job, check.lease),
        )

    def run(self, command: JobStoreCommand) -> StoreReport:
        held = self.images.get(command.job, {})
        wanted: Iterable[int] = ()
        damaged, spec, created = {}, None, {}
        leases: tuple[Lease, ...] = ()
        match command if (answers := self.answers(command.incarnation)) else None:
            case Find(checkpoint=number, also=also):
                wanted = filter(None, (number, also))
            case ListImages():
                wanted, spec = sorted(held), self.specs.get(command.job)
                created = {n: each.created for n in held for each in self.durable(command.job, n)}
                leases = self.leases.read_all(command.job)
            case PutSpec(spec=noted):
                self.specs[command.job] = noted
            case Verify(images=images) | Drill(images=images):
                for image in images:
                    if isinstance(failure := self.read(image), Failure):
                        damaged[image.checkpoint] = failure
            case Prune(through=through, keep=keep, leases=ended):
                self.leases.remove(command.job, ended)
                for number in [each for each in held if each <= through and each not in keep]:
                    del held[number]
                for job, number in list(self.save_requests):
                    if job == command.job and number <= through and number not in keep:
                        del self.save_requests[job, number]
                if SPEC_NUMBER not in keep:
                    self.specs.pop(command.job, None)
        return StoreReport(
            node=command.node,
            incarnation=command.incarnation,
            job=command.job,
            serial=command.serial,
            failure=None if answers else UNAVAILABLE,
            found=tuple(
                each.image for n in wanted for each in self.durable(command.job, n) if each.image
            ),
            damaged=damaged,
            spec=spec,
            created=created,
            leases=leases,
        )
