"""Lists a job's images in the store, to restore the records of checkpoints that a journal lost."""

import itertools

from decamp.events.model import Image
from decamp.events.reports import StoreReport
from decamp.policy.core.checkpoints import numbering
from decamp.policy.core.state.checkpoint import Checkpoint, is_final, is_whole
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.store_task import DrillTask, ListTask, PruneTask

SERIAL_GAP = 1000
"""More serials than the lost records can have used beyond the highest that is still to be seen."""


def request(fleet: Fleet, job: Job, store: str, highest_seen: int) -> None:
    """Have the images listed. Until they are, nothing of the job is pruned or started."""
    job.serial = max(job.serial, highest_seen) + SERIAL_GAP
    pending = {serial for each in job.tasks(ListTask) for serial in each.pending}
    if job.is_gang:
        unsettled = (job.unconfirmed_checkpoint, job.run and job.run.pending_checkpoint)
        pending.update(each.serial for each in unsettled if each)
        # A save that was given up may have left a whole set, which is not of one instant.
        pending.update([job.last_save] if job.last_save else ())
    job.drop_tasks(ListTask, PruneTask)
    known = tuple(each.serial for each in job.checkpoints if each.store == store)
    job.add_task(ListTask(store, known, tuple(sorted(pending))))
    job.gc_pending = store
    fleet.update(job)


def apply(fleet: Fleet, job: Job, report: StoreReport, asked: ListTask | None = None) -> None:
    """Add the checkpoints that the records lack, and drop those on record that the store lacks."""
    stored = by_serial(report)
    expected, pending = (asked.known, asked.pending) if asked else ((), ())
    source = job.run and job.run.source
    drilled = (each.checkpoint for each in job.tasks(DrillTask))
    spared = {
        *report.damaged,
        *drilled,
        *fleet.lent_checkpoints(job),
        source.serial if source else None,
    }
    job.checkpoints = [
        each
        for each in job.checkpoints
        if each.serial not in expected
        or each.serial in spared
        or _digests(each.images) == _digests(stored.get(each.serial, ()))
    ]
    known = {each.serial for each in job.checkpoints}
    unsettled = {*(job.run.unanswered if job.run else ())}
    unsettled.update(it for it in pending if not is_final(job.spec, stored.get(it, ())))
    for serial, images in stored.items():
        if serial not in known and serial not in unsettled and is_whole(job.spec, images):
            store, at = images[0].origin.host.store, report.created.get(serial, fleet.now)
            method = images[0].method
            job.checkpoints.append(Checkpoint(serial, at, "", store, method, 0.0, images))
            job.checkpoints[-1].pinned = job.foreign  # Another fleet may count on it.
        job.serial = max(job.serial, serial)
    job.checkpoints.sort(key=_place_in_history)
    # A gang's images may be whole and yet not of one instant. Such a set is deleted at once, so
    # only the last in the store is in doubt.
    for last in job.checkpoints[1:][-1:] if job.is_gang else ():
        if (
            last.serial not in known
            and last.serial == max(stored)
            and not is_final(job.spec, last.images)
        ):
            job.checkpoints.pop()
    numbering.recover(job, stored, report.damaged)
    job.saved_progress = job.saved_progress if job.checkpoints else 0.0
    fleet.journal("images", job.uid)


def by_serial(report: StoreReport) -> dict[int, tuple[Image, ...]]:
    found = sorted(report.found, key=lambda image: (image.checkpoint, image.rank))
    groups = itertools.groupby(found, lambda image: image.checkpoint)
    return {serial: tuple(group) for serial, group in groups}


def _digests(images: tuple[Image, ...]) -> list[str]:
    return [image.digest for image in images]


def _place_in_history(checkpoint: Checkpoint) -> tuple[int, bool, int]:
    """Order by run and not by time or serial: clocks differ, and an offline save's serial is
    reserved when its run begins.
    """
    image = checkpoint.images[0]
    return image.origin.epoch, all(each.final for each in checkpoint.images), checkpoint.serial
