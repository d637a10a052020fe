"""A run has begun to compute."""

from decamp.events.model import JobState
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import drills, estimates
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import fallback
from decamp.policy.core.state import Job, Proof, Run, StartPlan, Step
from decamp.policy.core.state.fleet import Fleet


def arrive(fleet: Fleet, job: Job, run: Run) -> None:
    way, source = job.comeback, run.source
    intent = way.intent if way else None
    as_asked = way is None or _is_as_asked(fleet, job, way, run)
    _pass_over_newer(job, run)
    job.comeback = job.exit_code = None
    figures, run.laps = run.laps | transitions.laps(member.report for member in run.members), {}
    transitions.take_step(fleet, job, run, Step.RUNNING)
    run.started = fleet.now
    estimates.run_began(fleet, run)
    fleet.orders_due[run.node] = None
    kept = source.progress if source else 0.0
    lost, job.progress, job.safe = max(job.progress - kept, 0.0), kept, kept
    job.restored = source.number if source else job.restored

    message = f"running on {run.where}"
    if job.seed and run.warm:
        message += f", warm from {job.seed}"
    elif job.seed:
        message += f" from the beginning, as {job.seed} cannot be used: {job.seed.fault}"
    elif job.state is not JobState.PENDING:
        message += f" from checkpoint {source.number}" if source else " from the beginning"
    _note_restore(fleet, job, run)
    if job.state is not JobState.PENDING:
        figures["lost"] = lost
        stats.moved(fleet, job, intent, kept, lost)
    job.began_with, job.seed = kept, job.seed if run.warm else None
    if way and way.paused is not None:
        figures["pause"] = fleet.now - way.paused
        message += f", after a pause of {format_duration(figures['pause'])}"
    for each in job.checkpoints:
        if each.fault and each.number > (source.number if source else 0):
            message += f"; checkpoint {each.number} is damaged"
    if lost:
        message += f"; {format_duration(lost)} of work was lost"
    if intent and intent.cause == "driver.upgrade" and source and source.method == "criu":
        job.fled_upgrade = fleet.now
    fleet.set_state(job, JobState.RUNNING, "")
    fleet.say(job, "running", message, intent=intent, figures=figures)

    if way and _missed_by_hand(way, run):
        astray = f"the move failed, and it is {message}; `decamp explain` says why"
        outcomes.answer(
            fleet, job, False, astray, lambda w: w.want == "migrate" and not w.condition
        )
    outcomes.answer(
        fleet, job, as_asked, message, lambda w: w.epoch < run.epoch and w.want != "verify"
    )


def _is_as_asked(fleet: Fleet, job: Job, way: StartPlan, run: Run) -> bool:
    """Whether it has lost no more than what was unsaved, or than a person or a rule accepted."""
    if run.source is None:
        return not fallback.loses_everything(fleet, job, way)
    newer = [it for it in job.checkpoints if it.number > run.source.number and not it.passed_over]
    return not newer or way.checkpoint is not None or fallback.may_start_cold(fleet, way)


def _pass_over_newer(job: Job, run: Run) -> None:
    restored = run.source.number if run.source else 0
    for checkpoint in job.checkpoints:
        if checkpoint.number >= restored:
            checkpoint.passed_over = checkpoint.number > restored


def _note_restore(fleet: Fleet, job: Job, run: Run) -> None:
    """A real restore proves more than a drill."""
    if job.seed and run.warm:
        job.proof = Proof("restored", f"it started from {job.seed} on {run.where}", elsewhere=True)
    for checkpoint in job.checkpoints:
        if run.source and checkpoint.number == run.source.number:
            run.source = checkpoint
            message = f"checkpoint {checkpoint.number} restored on {run.where}"
            drills.record(fleet, job, checkpoint, run.node, None, message)


def _missed_by_hand(way: StartPlan, run: Run) -> bool:
    """Whether `decamp move` has ended where it began, or elsewhere than it was told."""
    by_hand = (way.intent.cause, way.intent.action) == ("manual", "migrate")
    return by_hand and (way.leaves(run.node) or way.intent.to not in (None, run.node))
