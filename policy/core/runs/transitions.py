"""The state machine of a job and its run. No other module assigns a phase.

Each transition is checked against a table, and has the job journalled, indexed and reconciled.
`docs/concepts.md` has a drawing.
"""

from dataclasses import replace

from decamp.events.api import WaitCode
from decamp.events.model import JobState
from decamp.events.values import Instant
from decamp.policy.core.checkpoints import estimates
from decamp.policy.core.intents import calls
from decamp.policy.core.nodes import allocations, conditions
from decamp.policy.core.outputs import listeners, outcomes
from decamp.policy.core.scheduler import preemption
from decamp.policy.core.state import lease_records, rule_context
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import (
    Discovered,
    Ended,
    Job,
    JobPhase,
    Placed,
    Queued,
    Stopped,
    Suspended,
)
from decamp.policy.core.state.run import (
    Activating,
    Assignment,
    Member,
    Preparing,
    Releasing,
    Run,
    Running,
    RunPhase,
    Saving,
    SavingOffline,
    Stopping,
)

BY_HAND = "by hand"

JOB_TRANSITIONS: dict[type[JobPhase], tuple[type[JobPhase], ...]] = {
    Queued: (Queued, Placed, Suspended, Discovered, Ended),
    Placed: (Stopped,),
    Stopped: (Queued, Suspended, Discovered, Ended),
    Suspended: (Queued, Suspended, Discovered, Ended),
    Discovered: (Placed, Suspended, Discovered),
    Ended: (Queued, Discovered),
}
RUN_TRANSITIONS: dict[type[RunPhase], tuple[type[RunPhase], ...]] = {
    Preparing: (Activating,),
    Activating: (Running, Stopping),
    Running: (Saving, SavingOffline, Releasing, Stopping),
    Saving: (Running, SavingOffline, Releasing, Stopping),
    SavingOffline: (Releasing, Stopping),
    Releasing: (Running, SavingOffline, Stopping),
    Stopping: (Stopping,),
}
"""A run can also end in any phase, by `end_run`."""


class IllegalTransition(Exception):
    """The core has a bug. The engine discards the turn and quarantines the job."""


def enter(fleet: Fleet, job: Job, phase: JobPhase, reason: str | None = None) -> None:
    """Put a job in its next phase. Without a reason, the old one stays."""
    if not isinstance(phase, JOB_TRANSITIONS[type(job.phase)]):
        raise IllegalTransition(f"{job.name} is {job.phase.name}, and cannot be {phase.name} next")
    before, job.phase = job.state, phase
    _changed(fleet, job, before, reason)


def step(fleet: Fleet, job: Job, run: Run, phase: RunPhase, reason: str | None = None) -> None:
    """Put a run in its next phase. Each but `Running` sends the members a new command."""
    if not isinstance(phase, RUN_TRANSITIONS[type(run.phase)]):
        raise IllegalTransition(f"{job.name} is {run.phase.name}, and cannot be {phase.name} next")
    before, job.progress = job.state, job.progress_at(fleet.now)
    run.phase, run.since = phase, fleet.now
    if isinstance(phase, Saving):
        run.serial = phase.checkpoint.serial
    elif not isinstance(phase, Running):
        run.serial = job.next_serial()
    elif run.started is None:
        # A start from the beginning leaves a half-written save in place, for a later run to find.
        job.broken_save &= run.source is None and not (job.plan and job.plan.accept_files)
        job.has_own_save &= run.source is None
        run.started, job.phase, job.pods_replaced = fleet.now, Placed(run), 0
    if isinstance(phase, Activating) and (pod := job.pod):
        pod.computed = True
    for member in run.members:
        member.report = member.report if member.gone else None
        member.answer = member.answer if isinstance(phase, Releasing) else None
    _changed(fleet, job, before, reason)


def enqueue(fleet: Fleet, job: Job, plan: StartPlan) -> None:
    if plan.first and isinstance(job.phase, Queued):  # It still waits for what it did before.
        enter(fleet, job, replace(job.phase, plan=plan))
    else:
        enter(fleet, job, Queued(plan), "looking for a node")


def wait(fleet: Fleet, job: Job, plan: StartPlan, code: WaitCode, reason: str) -> None:
    enter(fleet, job, Queued(plan, code), reason)
    del fleet.due.jobs[job.uid]  # To reconcile it would only lead to the same decision.


def place(fleet: Fleet, job: Job, assignments: list[Assignment], source: Checkpoint | None) -> Run:
    """Begin a queued job's next run, from this checkpoint or from the beginning."""
    job.epoch, job.reservation = job.last_epoch + 1, []
    job.allocated |= any(fleet.nodes[each.node].info.allocation for each in assignments)
    members = [
        Member(it.node, it.gpus, memory=it.memory, pool=fleet.nodes[it.node].pool)
        for it in assignments
    ]
    for member, image in zip(members, source.images if source else (), strict=False):
        # This is the best guess at its size until the first heartbeat.
        member.gpu_bytes = image.origin.gpu_bytes
        member.host_bytes = max(image.size - member.gpu_bytes, 0)
    warm = source is not None and source.images[0].job != job.uid
    own = None if warm else source
    run = Run(job.epoch, members, own, Preparing(), job.next_serial(), fleet.now, warm=warm)
    lease_records.grant(fleet, job, run)
    if pod := job.next_pod:
        pod.epoch, pod.run_attempt = run.epoch, pod.attempt
        pod.exited = pod.preempted = pod.plain_stop = pod.computed = False
    enter(fleet, job, Placed(run, job.plan), f"starting on {run.where}")
    return run


def run_on(fleet: Fleet, job: Job, run: Run) -> None:
    """End a save after which the job stays where it is."""
    job.reservation = job.reservation if run.checking else []
    step(fleet, job, run, Running(), "")


def end_run(fleet: Fleet, job: Job, run: Run, *, lost_on: str | None = None) -> None:
    """End a run, and have the members that may still exist stopped. The caller says what follows.

    `lost_on` is the node on which it was lost without time to save.
    """
    job.progress, job.last_node = job.progress_at(fleet.now), run.node
    job.failed_saves, job.retry_at = 0, 0.0
    if isinstance(run.phase, Preparing) and fleet.inherited.get(job.uid) != run.epoch:
        lease_records.close_run(fleet, job, run.epoch)  # It was never told to run.
    if pod := job.pod:
        cancelled = run.intent is not None and run.intent.action == "cancel"
        pod.exited |= cancelled and not run.members[0].given_up
        if run.source is None and isinstance(run.phase, Preparing):
            pod.run_attempt, pod.start_failed_at = None, fleet.now  # The command may be running.
        pod.computed &= run.started is not None
    if run.offline_checkpoint is not None:
        job.gc_pending = fleet.nodes[run.node].store  # An offline save may have left something.
    if run.started is not None:
        estimates.run_ended(fleet, run, lost_on)
    for rank, member in enumerate(run.members):
        conditions.release(fleet, fleet.nodes[member.node], job)
        if run.intent and run.intent.action in ("migrate", "suspend", "cancel"):
            allocations.vacate(fleet, member.node)
        if not member.gone:
            job.terminate(member, run.epoch, rank)
    enter(fleet, job, Stopped(job.state, job.plan))


def abandon_start(fleet: Fleet, job: Job, run: Run) -> None:
    """End a run that has not computed, and put the job back in the queue with the same plan."""
    end_run(fleet, job, run)
    assert job.plan
    enter(fleet, job, Queued(job.plan))


def follow(fleet: Fleet, job: Job, run: Run | None, intent: Intent, paused: Instant) -> None:
    """Go on with an intent now that the job has no run: end it, suspend it or queue it."""
    asked, job.manual_intent = job.manual_intent, None
    if asked and asked.action in ("cancel", "suspend"):
        intent = asked
    if intent.needs_target:  # If its target falls through, any node is better than none.
        target = job.reservation[0].node if job.spec.pod and job.reservation else intent.to
        intent = replace(intent, anywhere=True, to=target)
    origin = rule_context.of_node(fleet, fleet.nodes[run.node_for(intent)]) if run else None
    plan = StartPlan(intent, fleet.now, origin, paused, former=tuple(run.nodes) if run else ())
    if intent.action == "cancel":
        end(fleet, job, JobState.CANCELLED, intent.event.reason if intent.event else BY_HAND)
    elif job.plan and job.plan.adopt:  # The processes may run on, so no copy is to be started.
        end(fleet, job, JobState.FAILED, f"process {job.plan.adopt.pid} was not adopted in full")
    elif intent.action == "suspend":
        _suspend(fleet, job, plan)
    else:
        enqueue(fleet, job, plan)


def end(fleet: Fleet, job: Job, state: JobState, reason: str, code: str | None = None) -> None:
    job.manual_intent, job.reservation = None, []
    allocations.vacate(fleet, job.last_node)
    if job.state is JobState.RUNNING:
        preemption.job_ended_on(fleet, job.last_node)
    unadopted = state is JobState.FAILED and job.plan is not None and job.plan.adopt is not None
    listeners.clear(fleet, job)
    enter(fleet, job, Ended(state, dismissed=unadopted), reason)
    fleet.record(job, "ended", f"{state}: {reason}", code=code)
    outcomes.ended(fleet, job)
    calls.job_ended(fleet, job)


def _suspend(fleet: Fleet, job: Job, plan: StartPlan) -> None:
    by = f"rule {plan.intent.rule}" if plan.intent.rule else "hand"
    kept, job.reservation = job.good_checkpoints, []
    reason = f"suspended by {by}, " + (f"at {kept[0]}" if kept else "unsaved")
    if plan.intent.wakes and plan.former:
        listeners.add(fleet, job, plan.former[0])
    else:
        listeners.clear(fleet, job)
    enter(fleet, job, Suspended(plan), reason)
    fleet.record(job, "suspended", reason, intent=plan.intent)
    outcomes.suspended(fleet, job)


def _changed(fleet: Fleet, job: Job, before: JobState, reason: str | None) -> None:
    if job.state is not before:
        job.since = fleet.now
    if reason is not None:
        job.reason = reason
    fleet.update(job)
