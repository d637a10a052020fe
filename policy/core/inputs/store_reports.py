"""Takes in what nodes report of their tasks in the store."""

from decamp.events.reports import StoreReport
from decamp.policy.core.checkpoints import drills, listings
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.recovery import rescan
from decamp.policy.core.runs import unanswered_saves
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.store_task import DrillTask, FindTask, ListTask, PruneTask, VerifyTask


def observe(fleet: Fleet, report: StoreReport) -> None:
    """Finish a store task, unless it has failed and is to be sent again."""
    rescan.observe_images(fleet, report)
    job = fleet.jobs.get(report.job)
    if job is None or (task := job.store_tasks.get(report.serial)) is None:
        return
    match task:
        case VerifyTask():
            _verified(fleet, job, task, report)
        case DrillTask():
            drills.observe(fleet, job, task, report)
        case _ if report.failure:
            return
        case FindTask():
            if not unanswered_saves.observe(fleet, job, task, report):
                return
        case ListTask():
            listings.apply(fleet, job, report, task)
        case PruneTask():
            job.leases = [each for each in job.leases if each.lease.name not in task.leases]
    job.store_tasks.pop(report.serial, None)
    if isinstance(task, PruneTask) and job.live:  # Nothing waits on it.
        fleet.journal("jobs", job.uid)
        fleet.due.commands[job.uid] = None
    else:
        fleet.update(job)


def _verified(fleet: Fleet, job: Job, task: VerifyTask, report: StoreReport) -> None:
    faults = []
    for checkpoint in job.checkpoints:
        if checkpoint.serial in task.checkpoints and not report.failure:
            damage = report.damaged.get(checkpoint.serial)
            checkpoint.fault = damage.message if damage else None
            if damage:
                faults.append(f"{checkpoint} is damaged: {damage.message}")
    if report.failure:
        faults.append(f"could not be verified: {report.failure.message}")
    count = len(task.checkpoints)
    message = "; ".join(faults) or f"{count} checkpoint{'s are' if count > 1 else ' is'} whole"
    fleet.record(job, "verified", message, cause="manual")
    outcomes.verified(fleet, job, not faults, message)
