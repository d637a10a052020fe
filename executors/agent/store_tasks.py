"""Work on a job's images that needs only their store. All of it is safe to repeat."""

import contextlib
import logging
import time
from collections.abc import Iterator

from decamp.events.commands import (
    SPEC_NUMBER,
    CheckLease,
    Find,
    JobStoreCommand,
    ListImages,
    ListJobs,
    Prune,
    PutSpec,
    Verify,
)
from decamp.events.model import Image, JobSpec, Lease
from decamp.events.reports import Failure, FailureKind, JobList, LeaseReport, StoreReport
from decamp.executors.images import ImageError, layout, leases, spec_backup, transfer
from decamp.executors.images.pruning import prune
from decamp.executors.images.store import Access, Store, open_store

log = logging.getLogger(__name__)


def run_store_command(
    location: str, command: JobStoreCommand, access: Access | None = None
) -> StoreReport:
    """Run a store command, blocking. A report with a `failure` says nothing about any image."""
    found: list[Image] = []
    damaged: dict[int, Failure] = {}
    created: dict[int, float] = {}
    held: list[Lease] = []
    failure = spec = None
    try:
        store = open_store(location, access, expect=command.store)
        match command:
            case Find():
                numbers = {each for each in (command.checkpoint, command.also) if each is not None}
                folders = [layout.checkpoint_folder(command.job, each) for each in numbers]
                found = _find(store, command.job, damaged, folders)
            case ListImages():
                found = _find(store, command.job, damaged, [layout.job_folder(command.job)])
                spec = _recall(store, found, created, damaged)
                found = [image for image in found if image.checkpoint != SPEC_NUMBER]
                held = leases.read_all(store, command.job)
            case PutSpec():
                spec_backup.write(store, command.job, command.spec)
            case Verify():
                _verify(store, command, damaged)
            case Prune():
                prune(store, command.job, command.through, command.keep)
                leases.remove(store, command.job, command.leases)
    except ImageError as error:
        failure, damaged = error.failure, {}
    return StoreReport(
        node=command.node,
        incarnation=command.incarnation,
        job=command.job,
        serial=command.serial,
        failure=failure,
        found=tuple(found),
        damaged=damaged,
        spec=spec,
        created=created,
        leases=tuple(held),
    )


def run_lease_check(location: str, check: CheckLease, access: Access) -> LeaseReport | None:
    if time.time() > check.expires:  # It has waited behind others for a store that hangs.
        return None
    try:
        store = open_store(location, access, expect=check.store)
        if check.revoke:
            leases.revoke(store, check.job, check.lease)
        renewal = leases.last_renewal(store, check.job, check.lease)
        success = leases.read_success(store, check.job, check.lease)
    except ImageError as error:
        log.warning("a lease of %s cannot be checked: %s", check.job, error)
        return None
    return LeaseReport(
        node=check.node,
        incarnation=check.incarnation,
        job=check.job,
        lease=check.lease,
        renewal=renewal,
        revoked=check.revoke,
        asked=check.asked,
        success=success,
    )


def list_jobs(location: str, survey: ListJobs, access: Access | None = None) -> JobList:
    jobs: list[str] = []
    failure = None
    try:
        store = open_store(location, access, expect=survey.store)
        jobs = sorted(set(filter(None, map(layout.job_of, store.list(layout.JOBS)))))
    except ImageError as error:
        failure = error.failure
    return JobList(
        node=survey.node,
        incarnation=survey.incarnation,
        ticket=survey.ticket,
        store=survey.store,
        jobs=tuple(jobs),
        failure=failure,
    )


def _find(store: Store, job: str, damaged: dict[int, Failure], folders: list[str]) -> list[Image]:
    found = []
    for key in (key for folder in folders for key in store.list(folder)):
        checkpoint, rank = layout.checkpoint_of(key), layout.rank_of(key)
        if checkpoint is not None and rank is not None:
            with _noting_damage(damaged, checkpoint):
                found.append(transfer.find(store, job, checkpoint, rank))
    return sorted(found, key=lambda image: (image.checkpoint, image.rank))


def _recall(
    store: Store, found: list[Image], created: dict[int, float], damaged: dict[int, Failure]
) -> JobSpec | None:
    spec = None
    for image in found:
        with _noting_damage(damaged, image.checkpoint):
            manifest = transfer.read_manifest(store, image)
            created[image.checkpoint] = manifest.created
            spec = spec_backup.read(store, manifest) if image.checkpoint == SPEC_NUMBER else spec
    return spec


def _verify(store: Store, command: Verify, damaged: dict[int, Failure]) -> None:
    for image in command.images:
        with _noting_damage(damaged, image.checkpoint):
            transfer.verify(store, transfer.read_manifest(store, image))


@contextlib.contextmanager
def _noting_damage(damaged: dict[int, Failure], checkpoint: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        if error.failure.kind is not FailureKind.IMAGE:
            raise
        damaged.setdefault(checkpoint, error.failure)
