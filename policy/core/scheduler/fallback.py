"""The order of the checkpoints that a job may start from, and when one is given up."""

from decamp.events.api import Reason
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.scheduler import placement, preemption
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import FailedStart, StartPlan
from decamp.policy.core.state.job import Job

_TRANSIENT_TRIES = 5
_NO_STORE = "store_unavailable"


def request_for(
    fleet: Fleet, job: Job, plan: StartPlan, checkpoint: Checkpoint | None
) -> PlacementRequest:
    serial = checkpoint.serial if checkpoint else None
    pinned = plan.first or (plan.pinned and plan.intent.to in fleet.index.open)
    return PlacementRequest(
        job,
        plan.intent,
        checkpoint.images if checkpoint else (),
        plan.origin,
        to=plan.intent.to if pinned and placer_of(job).plans_ahead else None,
        excluded=[name for name in plan.left if preemption.bars(fleet, job, plan, name)],
        former=plan.former,
        attempts=[each for each in plan.attempts if _applies(each, serial)],
        memory=memory_needed(fleet, job, plan) if checkpoint else 0,
        ignore_usage=job.spec.pod is not None,
    )


def memory_needed(fleet: Fleet, job: Job, plan: StartPlan) -> int:
    """Go by the best checkpoint, or a smaller and older one would be restored for want of room."""
    return next((each.memory for each in candidates(fleet, job, plan)), 0)


def _applies(attempt: FailedStart, serial: int | None) -> bool:
    """Whether a failure counts against this checkpoint. A store that is away fails them all."""
    both_restore = attempt.checkpoint is not None and serial is not None
    return attempt.checkpoint == serial or (both_restore and attempt.failure.code == _NO_STORE)


def candidates(fleet: Fleet, job: Job, plan: StartPlan) -> list[Checkpoint]:
    """List the checkpoints to try, best first."""
    if plan.intent.action == "restart":
        return []
    if job.warm_source:
        return [fleet.checkpoint_of(job.warm_source)]
    if plan.checkpoint is not None:
        return [each for each in job.good_checkpoints if each.serial == plan.checkpoint]
    if goes_on_by_itself(job):
        return []
    # Those that were passed over hold another history, which only a person may prefer to this one.
    only_those = all(each.passed_over for each in job.checkpoints)
    return [each for each in job.good_checkpoints if only_those or not each.passed_over]


def goes_on_by_itself(job: Job) -> bool:
    """Whether a checkpoint would take the job back behind a whole save of its own."""
    return job.has_own_save and not job.broken_save


def may_start_cold(fleet: Fleet, plan: StartPlan) -> bool:
    """Whether a person or a rule has allowed it."""
    return (
        plan.may_start_cold
        or plan.intent.action == "restart"
        or otherwise(fleet, plan) == "cold_start"
    )


def otherwise(fleet: Fleet, plan: StartPlan) -> str:
    policy = placement.restore_policy(fleet, plan.intent)
    return policy.otherwise if policy else "keep_waiting"


def loses_everything(fleet: Fleet, job: Job, plan: StartPlan) -> bool:
    """Whether it has to start from zero, although nobody has asked for that."""
    unsaved = job.progress > 0 and not (
        job.checkpoints or job.warm_source or job.unconfirmed_checkpoint
    )
    return unsaved and not may_start_cold(fleet, plan)


def describe(job: Job, serial: int | None) -> str:
    return str(job.warm_source or job.checkpoint(serial) or "its checkpoint")


def why_invalid(job: Job, checkpoint: Checkpoint) -> str | None:
    was, now = checkpoint.images[0].origin.versions, job.spec.versions
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            old, new = (each.get(name, "undeclared") for each in (was, now))
            return f"it was made with {name} {old}, and the job's is {new}"
    return checkpoint.fault


def needs_file(failure: Failure) -> bool:
    """Whether the restore would succeed if someone put a file right."""
    return failure.kind is FailureKind.CHANGED and failure.code != "version_changed"


def gives_up(
    fleet: Fleet, request: PlacementRequest, found: PlacementResult, *, overdue: bool
) -> bool:
    """Whether to go on to the next checkpoint, now that no node takes this one."""
    transient = [each for each in request.attempts if each.failure.kind is FailureKind.TRANSIENT]
    retrying = not overdue or any(each.until > fleet.now for each in transient)
    if transient and retrying and max(each.count for each in transient) < _TRANSIENT_TRIES:
        return False  # A store that blinks must not cost the newest checkpoint.
    return overdue or (len(transient) < len(request.attempts) and not found.hopeful)


def damaged(job: Job, above: int = 0) -> list[Reason]:
    return [
        Reason(about=str(each), code="damaged", message=each.fault)
        for each in reversed(job.checkpoints)
        if each.fault and each.serial > above
    ]
