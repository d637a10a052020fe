"""Follows the offline save that a gang's nodes make together, and calls off one that has failed.

A whole set of final images proves that a run is over, so a member that has written its part may go
on only when the set can never become whole. That is certain once another member has said that its
own part failed, or has finished its work. If it stays in doubt, the members are stopped instead.
"""

from decamp.events.model import Image
from decamp.events.reports import MemberReport, OfflinePart
from decamp.events.values import Instant
from decamp.policy.core.checkpoints import estimates, retention
from decamp.policy.core.runs import transitions
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Member, Releasing, Run, Running, Saving, SavingOffline
from decamp.policy.core.state.store_task import FindTask

_PATIENCE = 660.0
"""Longer than a job has to answer a request to save, so that such a failure is heard in time."""


def observe(fleet: Fleet, job: Job, run: Run, report: MemberReport) -> bool:
    """Note that a member has begun the save, and return whether its part is now done or failed."""
    part = report.offline
    if part is None or report.answered < run.offline_stale_below:
        return False
    if isinstance(run.phase, Running | Saving | Releasing):
        begin(fleet, job, run)
    if not isinstance(phase := run.phase, SavingOffline):
        return False
    if phase.asked_by is None:
        phase.asked_by = min(part.asked_by, len(run.members) - 1)
        # The serial differs from ours only if records were lost.
        run.offline_checkpoint, job.serial = part.checkpoint, max(job.serial, part.checkpoint)
        # A node that has missed its list of offline saves is not looking for the request.
        fleet.due.offline_saves.update(dict.fromkeys(run.present))
        job.reason = f"saving offline, since {run.nodes[phase.asked_by]} saw a reclaim"
        fleet.record(job, "notice", job.reason, code="saving_offline", cause="spot.reclaim")
        fleet.update(job)
    return bool(part.image or part.failure)


def may_have_begun(job: Job, run: Run) -> bool:
    """Whether a member that was given up may have asked for the save and made its part, unheard."""
    possible = job.is_gang and run.offline_checkpoint is not None
    unheard = all(member.given_up for member in run.members if member.gone)
    return possible and unheard and isinstance(run.phase, Running | Saving | Releasing)


def begin(fleet: Fleet, job: Job, run: Run) -> None:
    save = run.phase.save if isinstance(run.phase, Releasing) else run.phase
    job.reservation = job.reservation if run.checking else []
    phase = SavingOffline(save if isinstance(save, Saving) else None)
    transitions.step(fleet, job, run, phase, "looking for an offline save")


def search(fleet: Fleet, run: Run) -> FindTask:
    """Make the task that looks for the images, and put the nodes that may be gone last in line."""
    store = fleet.nodes[run.node].store
    reaching = fleet.index.reaching[store]
    for member in run.members:
        if member.report is None and member.node in reaching:
            reaching.move_to_end(member.node)
    return FindTask(store, run.unanswered)


def search_again(job: Job) -> None:
    """Drop the search that is under way, which may have read the store before the latest news."""
    if job.unconfirmed_checkpoint is None:
        job.drop_tasks(FindTask)


def reported_images(run: Run) -> tuple[Image, ...]:
    images = (part.image for part in map(_part, run.members) if part and part.image)
    return tuple(each for each in images if each.checkpoint == run.offline_checkpoint)


def why_failed(run: Run) -> str | None:
    """Say why no final checkpoint of this run can appear in the store, if that is certain."""
    for rank, member in enumerate(run.members):
        if member.done:
            return f"rank {rank} has finished"
        if (part := _part(member)) and part.failure:
            return f"rank {rank} on {member.node}: {part.failure.message}"
    return None


def may_become_whole(run: Run, serial: int, found: tuple[Image, ...]) -> bool:
    """Whether all the members that will write no more under this serial have their final image."""
    stored = {each.rank for each in found if each.checkpoint == serial and each.final}
    overtaken = serial != run.offline_checkpoint
    return all(
        rank in stored
        for rank, member in enumerate(run.members)
        if member.gone or (overtaken and member.report)
    )


def gives_up_at(fleet: Fleet, job: Job, run: Run) -> Instant:
    saving = estimates.save_seconds(fleet, job, run, "application")
    return max(run.since, fleet.listening_since) + _PATIENCE + 3 * saving


def call_off(fleet: Fleet, job: Job, run: Run, why: str) -> None:
    transitions.step(fleet, job, run, Releasing(None, offline=True), "")
    run.offline_stale_below = run.serial
    fleet.record(job, "save_failed", f"its offline save failed, and it runs on: {why}")


def called_off(fleet: Fleet, job: Job, run: Run) -> None:
    """Delete what the save has left, and reserve a new serial, now that all members run again."""
    run.offline_checkpoint = None
    retention.prune(fleet, job, fleet.nodes[run.node].store)
    fleet.due.offline_saves.update(dict.fromkeys(run.present))


def _part(member: Member) -> OfflinePart | None:
    return member.report.offline if member.report else None
