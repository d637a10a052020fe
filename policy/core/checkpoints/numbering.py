"""Gives checkpoints the numbers that users know them by: 1, 2, 3 for each job.

A number never names two checkpoints of a job. Each manifest holds its own, in case the journal is
lost. Where the count is in doubt a serial stands in, since the count never passes the serials.
"""

from collections.abc import Iterable

from decamp.events.model import Image
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.job import Job


def offer(job: Job, serial: int) -> int:
    """Return the number that a save will have if it is committed."""
    return serial if job.is_listing else job.last_number + 1


def assign(job: Job, checkpoint: Checkpoint) -> None:
    """Number a checkpoint that is being committed."""
    if listed := job.checkpoint(checkpoint.serial):
        checkpoint.number = listed.number
        return
    checkpoint.number = _own_if_free(job, checkpoint.images) or offer(job, job.serial + 1)
    job.serial = max(job.serial, checkpoint.number)
    if not job.is_listing:  # Or the numbers of those yet to be found would look used.
        job.last_number = max(job.last_number, checkpoint.number)


def recover(job: Job, stored: dict[int, tuple[Image, ...]], damaged: Iterable[int]) -> None:
    """Number the checkpoints that a listing has added, and count on from all that it has seen."""
    # Newest first: a number is offered again only if the save that had it was never committed.
    found = [each for each in reversed(job.checkpoints) if not each.number]
    for each in found:
        each.number = _own_if_free(job, each.images)
    for each in reversed(found):
        each.number = each.number or job.next_serial()
    # Users may also have seen those that are not taken up. The run's own are yet to be committed.
    settled = {*(each.serial for each in job.checkpoints), *(job.run.unanswered if job.run else ())}
    job.last_number = max(
        job.last_number,
        *(each.number for each in job.checkpoints),
        *(_own(images) for serial, images in stored.items() if serial not in settled),
        *(serial for serial in damaged if serial not in settled),
        0,
    )
    job.serial = max(job.serial, job.last_number)


def _own(images: tuple[Image, ...]) -> int:
    """Return the number in the manifests, or 0. An older release's images go by their serial."""
    numbers = [each.number for each in images if each.number is not None]
    return max(numbers, default=images[0].checkpoint)


def _own_if_free(job: Job, images: tuple[Image, ...]) -> int:
    number = _own(images)
    if any(each.number == number for each in job.checkpoints):
        return 0
    # An older release's offline save has a serial from the start of its run, behind the count.
    older = all(each.number is None for each in images)
    return number if older or number > job.last_number else 0
