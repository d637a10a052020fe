"""Takes jobs from the queue: asks the scheduler about each, and applies its decision."""

from decamp.events.model import JobState
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import fallback, scheduling
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import StartPlan
from decamp.policy.core.state.job import Job, Queued


def add(fleet: Fleet, job: Job, plan: StartPlan) -> None:
    fleet.queue.add(job, plan.since)
    fleet.due.searches[job.uid] = None


def remove(fleet: Fleet, job: Job) -> None:
    fleet.queue.remove(job)
    fleet.due.searches.pop(job.uid, None)


def serve(fleet: Fleet) -> None:
    """Offer new room to the queue in its order, then search the whole fleet for the newcomers."""
    while fleet.due.vacancies:
        vacancies, fleet.due.vacancies = fleet.due.vacancies, {}
        for name in vacancies:
            for needs_gpu, queue in fleet.queue.by_need.items():
                at = 0
                while at < len(queue) and scheduling.has_room(fleet, name, needs_gpu):
                    job = fleet.jobs[queue[at][2]]
                    for _ in fleet.each("job", [job.uid]):
                        if job.plan and scheduling.might_fit(fleet, job, job.plan, name):
                            _schedule(fleet, job, job.plan)
                    at += job.uid in fleet.queue
    for uid in fleet.each("job", sorted(fleet.due.searches, key=fleet.queue.keys.__getitem__)):
        if plan := fleet.jobs[uid].plan:
            _schedule(fleet, fleet.jobs[uid], plan)


def _schedule(fleet: Fleet, job: Job, plan: StartPlan) -> None:
    fleet.due.searches.pop(job.uid, None)
    fleet.due.commands[job.uid] = None
    match decision := scheduling.decide(fleet, job, plan):
        case scheduling.Start():
            _start(fleet, job, plan, decision)
        case scheduling.Wait():
            _wait(fleet, job, plan, decision)
        case scheduling.Fail(message):
            remove(fleet, job)
            transitions.end(fleet, job, JobState.FAILED, message)


def _start(fleet: Fleet, job: Job, plan: StartPlan, start: scheduling.Start) -> None:
    checkpoint, passed = start.checkpoint, start.passed
    if start.cold and job.warm_source:
        job.warm_source.fault = passed[0].message if passed else start.cold
    if start.cold and (job.warm_source or not plan.first):
        message, reasons = f"starting from the beginning: {start.cold}", fallback.damaged(job)
        fleet.record(job, "cold_start", message, intent=plan.intent, reasons=reasons + passed)
    remove(fleet, job)
    run = transitions.place(fleet, job, start.found.assignments, checkpoint)
    message, reasons = f"placed on {run.where}", []
    if checkpoint:
        reasons = fallback.damaged(job, checkpoint.number) + passed
        verb = "falling back on" if reasons else "to restore"
        message += f", {verb} {fallback.describe(job, checkpoint.number)}"
    fleet.record(job, "placed", message, intent=plan.intent, reasons=reasons + start.found.reasons)


def _wait(fleet: Fleet, job: Job, plan: StartPlan, wait: scheduling.Wait) -> None:
    """Leave the job in the queue. If nothing is about to change, tell those who wait on it."""
    why = wait.message
    if wait.code == "allocation":
        outcomes.left_allocation(fleet, job, f"off the node; {why}")
    logged = job.phase == Queued(plan, wait.code) and job.reason == why
    if not logged or (job.reservation and wait.settled):
        job.reservation = [] if wait.settled else job.reservation
        transitions.wait(fleet, job, plan, wait.code, why)
        brief = why.partition(": ")[0] if wait.reasons else why
        fleet.record(
            job, "waiting", brief, code=wait.code, intent=plan.intent, reasons=wait.reasons
        )
    if wait.settled:
        damaged = fallback.damaged(job, next((each.number for each in job.good_checkpoints), 0))
        in_doubt = plan.attempts or damaged or job.unconfirmed_checkpoint
        outcomes.queued(fleet, job, not (in_doubt or fallback.loses_everything(fleet, job, plan)))
