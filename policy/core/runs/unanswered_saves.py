"""Looks in the store for a save whose node has not answered. A final image proves the run over."""

from decamp.events.model import Image
from decamp.events.reports import StoreReport
from decamp.policy.core.checkpoints import listings
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import gang_offline_saves, members, saves
from decamp.policy.core.state.checkpoint import is_final
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Releasing, Run, SavingOffline, Stopping
from decamp.policy.core.state.store_task import FindTask


def watch(fleet: Fleet, job: Job) -> None:
    """Keep searching for final images while a node that may be writing one may not be heard."""
    run, wanted = job.live, []
    if run and isinstance(run.phase, SavingOffline):
        if fleet.now < (limit := gang_offline_saves.gives_up_at(fleet, job, run)):
            fleet.wake(job, limit)
        else:
            members.abandon_offline_save(fleet, job, run, run.phase)
    if job.unconfirmed_checkpoint:
        return
    if run and isinstance(run.phase, SavingOffline):
        wanted = [gang_offline_saves.search(fleet, run)]
    elif run and _may_be_saving(run) and (silent := liveness.silent_nodes(fleet, run)):
        may_end = run.offline_checkpoint is not None or (run.intent and run.intent.leaves)
        wanted = [FindTask(fleet.nodes[silent[0]].store, run.unanswered)] if may_end else []
    if job.tasks(FindTask) != wanted:
        job.drop_tasks(FindTask)
        for task in wanted:
            job.add_task(task)
        fleet.update(job)


def observe(fleet: Fleet, job: Job, task: FindTask, report: StoreReport) -> bool:
    """Take in what a search has found, and return whether that search is over."""
    images = _best(job, task, report)
    run, final = job.live, is_final(job.spec, images)
    if pending := job.unconfirmed_checkpoint:
        # Until now, prunes have spared the serials that were looked for.
        job.unconfirmed_checkpoint, job.gc_pending = None, pending.store
        # Once a later run has begun, the job's history no longer passes through this save.
        usable = final or (images and not job.is_gang)
        if usable and run is None and job.saved_progress <= pending.progress:
            saves.commit(fleet, job, pending, images, None)
        elif run is None:
            stats.clear_deadline(fleet, job, met=False)
            message = "was not saved: the store holds no image of its last save"
            outcomes.not_saved(fleet, job, message)
        return True
    if run is None or not _may_be_saving(run) or task.checkpoints != run.unanswered:
        return True
    if final:
        message = "the store holds the final images of all its members"
        if (silent := liveness.silent_nodes(fleet, run)) or not job.is_gang:
            message = (
                f"{', '.join(silent) or run.node} is silent, but its final image is in the store"
            )
        fleet.record(job, "found", message)
        saves.finish(fleet, job, run, images, None)
    elif isinstance(run.phase, SavingOffline) and not any(
        gang_offline_saves.may_become_whole(run, serial, report.found)
        for serial in task.checkpoints
    ):
        members.abandon_offline_save(fleet, job, run, run.phase)
        return True
    return final


def _best(job: Job, task: FindTask, report: StoreReport) -> tuple[Image, ...]:
    """Choose among the checkpoints that were found: a final one, or else any."""
    found = listings.by_serial(report)
    sets = (images for serial, images in found.items() if serial in task.checkpoints)
    return max(sets, key=lambda images: is_final(job.spec, images), default=())


def _may_be_saving(run: Run) -> bool:
    return not isinstance(run.phase, Releasing | Stopping)
