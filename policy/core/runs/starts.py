"""The start of a run, from its placement until it computes or has failed to."""

from decamp.events.model import JobState
from decamp.events.reports import Failure, FailureKind
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import drills, estimates
from decamp.policy.core.intents import calls
from decamp.policy.core.nodes import conditions
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import fallback, feasibility, scheduling
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.backoff import backoff
from decamp.policy.core.state.checkpoint import Checkpoint, Proof
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import FailedStart, StartPlan
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Activating, Run, Running, lap_figures

_FIRST_RETRY = 2.0
_SLOWEST_RETRY = 300.0
_RETRY_LASTING_AFTER = 1800.0
_SOONEST_FILE_RETRY = 5.0
_SLOWEST_FILE_RETRY = 120.0


def activate_if_ready(fleet: Fleet, job: Job, run: Run) -> None:
    """Tell the prepared members to run, after which no other node may be chosen."""
    for member in run.members:
        closed = conditions.closed(fleet, fleet.nodes[member.node])
        faulty = any(gpu in gpus for gpus in fleet.faulty_gpus.values() for gpu in member.gpus)
        if (closed or faulty) and not feasibility.is_new_pod(job):
            why = closed[1] if closed else "its GPU has a fault"
            fleet.record(job, "abandoned", f"not starting on {member.node} after all: {why}")
            transitions.abandon_start(fleet, job, run)
            return
    fleet.wake(job, job.start_blocked_until)
    alone = fleet.now >= job.start_blocked_until and not any(old.until for old in job.terminating)
    if alone and all(member.report for member in run.members):
        laps = lap_figures(member.report for member in run.members)
        transitions.step(fleet, job, run, Activating(laps))
        lease_records.forget_closed(job)
        job.foreign = False
        if (server := job.spec.server) and server.ready:
            timeout = format_duration(server.patience)
            job.reason = f"starting on {run.where}; its readiness URL has {timeout} to answer 2xx"


def succeeded(fleet: Fleet, job: Job, run: Run, activating: Activating) -> None:
    """Note that the run computes, count what the move has cost, and tell those who wait."""
    plan, source = job.plan, run.source
    assert plan
    as_asked = _is_as_asked(fleet, job, plan, run)
    figures = activating.laps | lap_figures(member.report for member in run.members)
    _pass_over_newer(job, run)
    transitions.step(fleet, job, run, Running(), "")
    estimates.run_began(fleet, run)
    fleet.due.offline_saves.update(dict.fromkeys(run.nodes))

    kept = source.progress if source else 0.0
    lost, job.progress, job.saved_progress = max(job.progress - kept, 0.0), kept, kept
    job.restored, job.exit_code = source.serial if source else job.restored, None
    lost = 0.0 if job.has_own_save else lost
    if not plan.first:
        figures["lost"] = lost
        stats.moved(fleet, job, plan.intent, kept, lost)
    if plan.paused is not None:
        figures["pause"] = fleet.now - plan.paused
    if plan.intent.cause == "driver.upgrade" and source and source.method == "criu":
        job.moved_for_upgrade = fleet.now
    message = _describe(fleet, job, run, plan, lost)
    _note_restore(fleet, job, run)
    job.start_progress, job.warm_source = kept, job.warm_source if run.warm else None

    fleet.record(job, "running", message, intent=plan.intent, figures=figures)
    if _missed_by_hand(plan, run):
        amiss = f"the move failed, and it is {message}; `decamp explain` says why"
        outcomes.moved_to_wrong_node(fleet, job, amiss)
    if not as_asked or (lost and plan.intent.deadline is not None and plan.intent.saves):
        calls.rescue_failed(fleet, job, plan.intent, "work_lost", message)
    outcomes.started(fleet, job, as_asked, message)
    fleet.update(job)


def failed(fleet: Fleet, job: Job, run: Run, node: str, failure: Failure) -> None:
    """Handle a start that has failed on this node, and left nothing behind there."""
    plan, warm = job.plan, job.warm_source if run.warm else None
    assert plan
    serial = warm.serial if warm else run.source.serial if run.source else None
    if failure.kind is FailureKind.NODE and _may_be_its_pod(job, plan, serial, node):
        failure = failure.model_copy(update={"kind": FailureKind.TRANSIENT})
    what = f"process {plan.adopt.pid} was not adopted" if plan.adopt else "it could not start"
    if serial:
        what = f"{fallback.describe(job, serial)} could not be restored"
    message, code = f"{what} on {node}: {failure.message}", failure.code
    fleet.record(
        job, "start_failed", f"{message} [{code}]", code=code, intent=plan.intent, node=node
    )
    transitions.abandon_start(fleet, job, run)
    if plan.adopt or (failure.kind is FailureKind.JOB and plan.first):
        transitions.end(fleet, job, JobState.FAILED, message, code)
        return
    holder = fleet.jobs[warm.job] if warm else job
    if checkpoint := holder.checkpoint(serial):
        if failure.kind is FailureKind.IMAGE:
            checkpoint.fault = failure.message
            fleet.update(holder)
        elif holder is job and failure.kind is not FailureKind.TRANSIENT:
            drills.record(fleet, job, checkpoint, node, failure, message)
    _back_off(fleet, plan, run, FailedStart(serial, node, failure, fleet.now, 1))


def _may_be_its_pod(job: Job, plan: StartPlan, serial: int | None, node: str) -> bool:
    """Whether the pod may have gone during the start, which must not cost the job a checkpoint."""
    again = any((each.checkpoint, each.node) == (serial, node) for each in plan.attempts)
    return job.pod is not None and not (serial and again and job.pod.wanted)


def _back_off(fleet: Fleet, plan: StartPlan, run: Run, new: FailedStart) -> None:
    """Keep the checkpoint from the node for a while."""
    same = [it for it in plan.attempts if (it.checkpoint, it.node) == (new.checkpoint, new.node)]
    new.count += sum(each.count for each in same)
    transient = new.failure.kind is FailureKind.TRANSIENT
    if fallback.needs_file(new.failure):
        # Someone who has just been told is likely to put the file right soon.
        waited = fleet.now - plan.since
        new.until += min(max(waited / 10, _SOONEST_FILE_RETRY), _SLOWEST_FILE_RETRY)
        # The nodes of one round wait together. Otherwise slow tries would follow without a pause.
        for each in plan.attempts:
            if fallback.needs_file(each.failure) and each.until > run.since:
                each.until = new.until
    elif transient:
        new.until += backoff(_FIRST_RETRY, new.count - 1, _SLOWEST_RETRY)
    else:
        new.until += _RETRY_LASTING_AFTER
    plan.attempts = [*(each for each in plan.attempts[-31:] if each not in same), new]
    if transient and len(plan.attempts) >= scheduling.NODES_PER_CHECKPOINT:
        plan.not_before = new.until  # It is hardly the nodes' fault, so do not try them all.


def _describe(fleet: Fleet, job: Job, run: Run, plan: StartPlan, lost: float) -> str:
    message, source, warm = f"running on {run.where}", run.source, job.warm_source
    if warm and run.warm:
        message += f", warm from {warm}"
    elif warm:
        message += f" from the beginning, as {warm} cannot be used: {warm.fault}"
    elif job.has_own_save:
        message += " from its own files"
    elif not plan.first:
        message += f" from {source}" if source else " from the beginning"
    if plan.paused is not None:
        message += f", after a pause of {format_duration(fleet.now - plan.paused)}"
    for each in _newer(job, run):
        if each.fault:
            message += f"; {each} is damaged"
    return message + (f"; {format_duration(lost)} of work was lost" if lost else "")


def _is_as_asked(fleet: Fleet, job: Job, plan: StartPlan, run: Run) -> bool:
    """Whether it has lost no more than what was unsaved, or than a person or a rule accepted."""
    if run.source is None:
        return not fallback.loses_everything(fleet, job, plan)
    newer = [it for it in _newer(job, run) if not it.passed_over]
    return not newer or plan.checkpoint is not None or fallback.may_start_cold(fleet, plan)


def _pass_over_newer(job: Job, run: Run) -> None:
    for checkpoint in _newer(job, run):
        checkpoint.passed_over = True
    if run.source and (restored := job.checkpoint(run.source.serial)):
        restored.passed_over = False


def _newer(job: Job, run: Run) -> list[Checkpoint]:
    """List those after the run's source. Serials cannot tell, as an offline save's is older."""
    source = job.checkpoint(run.source.serial) if run.source else None
    return job.checkpoints[job.checkpoints.index(source) + 1 if source else 0 :]


def _note_restore(fleet: Fleet, job: Job, run: Run) -> None:
    """Record the result of a real restore, which proves more than a drill."""
    if job.warm_source and run.warm:
        job.proof = Proof(
            "restored", f"it started from {job.warm_source} on {run.where}", elsewhere=True
        )
    for checkpoint in job.checkpoints:
        if run.source and checkpoint.serial == run.source.serial:
            run.source = checkpoint
            message = f"{checkpoint} restored on {run.where}"
            drills.record(fleet, job, checkpoint, run.node, None, message)


def _missed_by_hand(plan: StartPlan, run: Run) -> bool:
    """Whether `decamp move` has ended where it began, or elsewhere than it was told."""
    by_hand = (plan.intent.cause, plan.intent.action) == ("manual", "migrate")
    return by_hand and (plan.leaves(run.node) or plan.intent.to not in (None, run.node))
