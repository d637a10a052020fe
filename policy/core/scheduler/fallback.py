"""The checkpoints that a job may come back from, best first, and when to give one up."""

from decamp.events.api import Reason
from decamp.events.model import JobState
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.scheduler import placement, preemption, replicas
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state import Checkpoint, FailedStart, Job, StartPlan
from decamp.policy.core.state.fleet import Fleet

_PASSING_TRIES = 5
_NO_STORE = "store_unavailable"


def wish_for(
    fleet: Fleet, job: Job, way: StartPlan, checkpoint: Checkpoint | None
) -> PlacementRequest:
    number = checkpoint.number if checkpoint else None
    return PlacementRequest(
        job,
        way.intent,
        checkpoint.images if checkpoint else (),
        way.origin,
        to=way.intent.to if job.state is JobState.PENDING and not job.allocated else None,
        shun=[name for name in way.left if preemption.bars(fleet, way, name)],
        former=way.former,
        attempts=[each for each in way.attempts if _applies(each, number)],
    )


def _applies(attempt: FailedStart, number: int | None) -> bool:
    """A store that is away is no reason to prefer an older checkpoint."""
    both_restore = attempt.checkpoint is not None and number is not None
    return attempt.checkpoint == number or (both_restore and attempt.failure.code == _NO_STORE)


def rungs(fleet: Fleet, job: Job, way: StartPlan) -> list[Checkpoint]:
    if way.intent.action == "restart":
        return []
    if job.seed:
        return [replicas.checkpoint(fleet, job.seed)]
    if way.checkpoint is not None:
        return [each for each in job.good_checkpoints if each.number == way.checkpoint]
    # Those that were passed over hold another history, which only a person may prefer to this one.
    only_those = all(each.passed_over for each in job.checkpoints)
    return [each for each in job.good_checkpoints if only_those or not each.passed_over]


def may_start_cold(fleet: Fleet, way: StartPlan) -> bool:
    """Whether a person or a rule has allowed it."""
    return (
        way.may_start_cold
        or way.intent.action == "restart"
        or otherwise(fleet, way) == "cold_start"
    )


def otherwise(fleet: Fleet, way: StartPlan) -> str:
    policy = placement.restore_policy(fleet, way.intent)
    return policy.otherwise if policy else "keep_waiting"


def loses_everything(fleet: Fleet, job: Job, way: StartPlan) -> bool:
    """Whether it has to start from zero, although nobody has asked for that."""
    unsaved = job.progress > 0 and not (job.checkpoints or job.seed or job.doubt)
    return unsaved and not may_start_cold(fleet, way)


def call(job: Job, number: int) -> str:
    return str(job.seed or f"checkpoint {number}")


def invalid(job: Job, checkpoint: Checkpoint) -> str | None:
    was, now = checkpoint.images[0].origin.versions, job.spec.versions
    for name in sorted(was.keys() | now.keys()):
        if was.get(name) != now.get(name):
            old, new = (each.get(name, "undeclared") for each in (was, now))
            return f"it was made with {name} {old}, and the job's is {new}"
    return checkpoint.fault


def is_mendable(failure: Failure) -> bool:
    """Whether the restore would succeed if someone put a file right."""
    return failure.kind is FailureKind.CHANGED and failure.code != "version_changed"


def leave_rung(
    fleet: Fleet, wish: PlacementRequest, found: PlacementResult, *, overdue: bool
) -> bool:
    passing = [each for each in wish.attempts if each.failure.kind is FailureKind.TRANSIENT]
    retrying = not overdue or any(each.until > fleet.now for each in passing)
    if passing and retrying and max(each.count for each in passing) < _PASSING_TRIES:
        return False  # A store that blinks must not cost the newest checkpoint.
    return overdue or (len(passing) < len(wish.attempts) and not found.hopeful)


def damaged(job: Job, above: int = 0) -> list[Reason]:
    return [
        Reason(about=f"checkpoint {each.number}", code="damaged", message=each.fault)
        for each in reversed(job.checkpoints)
        if each.fault and each.number > above
    ]
