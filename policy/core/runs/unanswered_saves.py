"""Looks in the store for a save whose node has not answered. A final image proves the run over."""

from decamp.events.reports import StoreReport
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import saves
from decamp.policy.core.state.checkpoint import is_final
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Releasing, Run, Stopping
from decamp.policy.core.state.store_task import FindTask


def watch(fleet: Fleet, job: Job) -> None:
    """Keep searching for a final image for as long as a node that may be writing one is silent."""
    if job.unconfirmed_checkpoint:
        return
    run, wanted = job.live, []
    if run and _may_be_saving(run) and (silent := liveness.silent_nodes(fleet, run)):
        may_end = run.offline_checkpoint is not None or (run.intent and run.intent.leaves)
        wanted = [FindTask(fleet.nodes[silent[0]].store, run.unanswered)] if may_end else []
    if job.tasks(FindTask) != wanted:
        job.drop_tasks(FindTask)
        for task in wanted:
            job.add_task(task)
        fleet.update(job)


def observe(fleet: Fleet, job: Job, task: FindTask, report: StoreReport) -> bool:
    """Take in what a search has found, and return whether that search is over."""
    found = [each for each in report.found if each.checkpoint in task.checkpoints]
    last = max(found, key=lambda each: each.final, default=None)
    images = tuple(each for each in found if last and each.checkpoint == last.checkpoint)
    run, final = job.live, is_final(job.spec, images)
    if pending := job.unconfirmed_checkpoint:
        # Until now, prunes have spared the numbers that were looked for.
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
        silent = ", ".join(liveness.silent_nodes(fleet, run)) or run.node
        fleet.record(job, "found", f"{silent} is silent, but its final image is in the store")
        saves.finish(fleet, job, run, images, None)
    return final


def _may_be_saving(run: Run) -> bool:
    return not isinstance(run.phase, Releasing | Stopping)
