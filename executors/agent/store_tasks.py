"""Work on a job's images that needs only their store. All of it is safe to repeat."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from decamp.events.commands import (
    NOTE,
    CheckLease,
    Find,
    JobErrand,
    Note,
    Prune,
    Recall,
    Survey,
    Verify,
)
from decamp.events.model import Image, JobSpec, Lease
from decamp.events.reports import Blame, ErrandReport, Failure, Holdings, LeaseReport
from decamp.executors.images import ImageError, layout, leases, spec_backup, transfer
from decamp.executors.images.pruning import prune
from decamp.executors.images.store import Access, Store, open_store

log = logging.getLogger(__name__)


def run_errand(location: str, errand: JobErrand, access: Access | None = None) -> ErrandReport:
    """Blocks until it is done. A report with a `failure` says nothing about any image."""
    found: list[Image] = []
    damaged: dict[int, Failure] = {}
    created: dict[int, float] = {}
    held: list[Lease] = []
    failure = spec = None
    try:
        store = open_store(location, access, expect=errand.store)
        match errand:
            case Find():
                numbers = {errand.checkpoint, errand.also}
                found = _find(store, errand.job, damaged, lambda number: number in numbers)
            case Recall():
                found = _find(store, errand.job, damaged, lambda _: True)
                spec = _recall(store, found, created, damaged)
                found = [image for image in found if image.checkpoint != NOTE]
                held = leases.read_all(store, errand.job)
            case Note():
                spec_backup.write(store, errand.job, errand.spec)
            case Verify():
                _verify(store, errand, damaged)
            case Prune():
                prune(store, errand.job, errand.through, errand.keep)
                leases.remove(store, errand.job, errand.leases)
    except ImageError as error:
        failure, damaged = error.failure, {}
    return ErrandReport(
        node=errand.node,
        incarnation=errand.incarnation,
        job=errand.job,
        serial=errand.serial,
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


def run_survey(location: str, survey: Survey, access: Access | None = None) -> Holdings:
    jobs: list[str] = []
    failure = None
    try:
        store = open_store(location, access, expect=survey.store)
        jobs = sorted(set(filter(None, map(layout.job_of, store.list(layout.JOBS)))))
    except ImageError as error:
        failure = error.failure
    return Holdings(
        node=survey.node,
        incarnation=survey.incarnation,
        ticket=survey.ticket,
        store=survey.store,
        jobs=tuple(jobs),
        failure=failure,
    )


def _find(
    store: Store, job: str, damaged: dict[int, Failure], wanted: Callable[[int], bool]
) -> list[Image]:
    found = []
    for key in store.list(layout.job_folder(job)):
        checkpoint, rank = layout.checkpoint_of(key), layout.rank_of(key)
        if checkpoint is not None and rank is not None and wanted(checkpoint):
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
            spec = spec_backup.read(store, manifest) if image.checkpoint == NOTE else spec
    return spec


def _verify(store: Store, errand: Verify, damaged: dict[int, Failure]) -> None:
    for image in errand.images:
        with _noting_damage(damaged, image.checkpoint):
            transfer.verify(store, transfer.read_manifest(store, image))


@contextlib.contextmanager
def _noting_damage(damaged: dict[int, Failure], checkpoint: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        if error.failure.blame is not Blame.IMAGE:
            raise
        damaged.setdefault(checkpoint, error.failure)
