"""Checks that a job will restore on its target, before a move that can wait ends it.

The check has these stages. A deadline that comes near, or a stronger intent, ends it in any.

    saving     The target is reserved, and a plain checkpoint is taken.
    drilling   The target drills that checkpoint while the job runs on. If it fails, another does.
    passed     The final save may begin. It shares most of its chunks with the plain one.
    refused    No target will do. The job runs on, and the move is tried again later.

A job with no target, which is to wait in the store, is drilled on its own nodes.
"""

import math
from dataclasses import replace

from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import drills, estimates, methods
from decamp.policy.core.intents import evaluation
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.scheduler import fallback, placement
from decamp.policy.core.scheduler.request import PlacementResult
from decamp.policy.core.state import (
    Checkpoint,
    FailedStart,
    Intent,
    Job,
    MoveCheck,
    Run,
    Step,
    name_nodes,
)
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import lane

_SPARE_TIME = 600.0
"""What must be left of a deadline, beyond the time for the saves that share the job's link."""
_MOST_TARGETS = 8
_RETRY_DRILL_AFTER = 5.0
_RETRY_DRILL_FOR = 10.0
_FIRST_RETRY = 300.0
_SLOWEST_RETRY = 3600.0


def advance(fleet: Fleet, job: Job, run: Run, intent: Intent | None) -> Intent | None:
    """What to do now for an intent: itself, the plain checkpoint, or nothing while a drill runs."""
    if intent is None or not _needs_check(fleet, job, run, intent):
        if run.check and run.check.stage != "refused":
            run.check, job.berth = None, []
            fleet.touch(job)
        return intent
    check = run.check
    if check is None or check.stage == "refused":
        if run.step is Step.RUNNING and fleet.now < job.retry_at:
            return intent  # Its last save failed, so nothing is reserved until the next is due.
        check = run.check = MoveCheck(intent, refusals=check.refusals if check else 0)
        fleet.touch(job)
    elif check.intent != intent:
        check.intent, job.berth = intent, []
        fleet.touch(job)

    checkpoint = next((each for each in job.checkpoints if each.number == check.checkpoint), None)
    failures = _failures(fleet, job, run, check, checkpoint) if checkpoint else {}
    found = _targets(fleet, job, run, intent, failures)
    if found.seats != job.berth:
        job.berth = found.seats
        fleet.touch(job)
    if checkpoint is None:
        return replace(intent, action="checkpoint", deadline=None, voluntary=False)
    if run.step is not Step.RUNNING:
        return None
    if why := _why_refuse(intent, checkpoint, failures, found):
        _refuse(fleet, job, run, check, why)
        return None
    passed = checkpoint.method != "criu" or _drill(fleet, job, run, check, checkpoint)
    if passed != (check.stage == "passed"):
        check.stage = "passed" if passed else "drilling"
        fleet.touch(job)
    return intent if passed else None


def holding(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Why this move waits, if a check has lately refused it. Those who wait on it are told."""
    check = run.check
    if not (check and check.stage == "refused" and fleet.now < check.retry_at):
        return None
    if not _needs_check(fleet, job, run, intent):
        return None
    fleet.wake(job, check.retry_at)
    message = f"stays on {run.where}: {check.reason}"
    outcomes.answer(fleet, job, False, message, lambda waiter: waiter.want == intent.action)
    return check.reason


def _needs_check(fleet: Fleet, job: Job, run: Run, intent: Intent) -> bool:
    if not (intent.saves and intent.leaves) or intent.force or intent.cause in evaluation.RESCUES:
        return False
    if intent.action == "suspend" and job.proof.state != "failed" and not run.checking:
        return False  # With no target to ask, a drill is worth its time only after one has failed.
    going = run.step is Step.STOPPING or (run.intent and run.intent.leaves)
    if going or not fleet.rules.proof or job.allocated or run.started is None:
        return False
    # Only the job itself can load an application checkpoint, so a drill would show next to nothing.
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure) or choice.method != "criu":
        return False
    if intent.deadline is None:
        return True
    info = fleet.nodes[run.node_for(intent)].info
    sharing = max(len(fleet.index.jobs_at[info.name]), len(fleet.lanes.get(lane(info), ())))
    saving = sharing * estimates.save_seconds(fleet, job, run, "criu")
    last_moment = intent.deadline - _SPARE_TIME - 3 * saving
    fleet.wake(job, last_moment)
    return fleet.now < last_moment


def _targets(
    fleet: Fleet, job: Job, run: Run, intent: Intent, failures: dict[str, Failure]
) -> PlacementResult:
    if intent.action != "migrate" or len(failures) >= _MOST_TARGETS:
        return PlacementResult()
    wish = placement.rehearsal(fleet, job, run, intent, "criu")
    wish.first = [seat.node for seat in job.berth]
    wish.attempts = [FailedStart(None, node, each, math.inf, 1) for node, each in failures.items()]
    return placement.search(fleet, wish)


def _failures(
    fleet: Fleet, job: Job, run: Run, check: MoveCheck, checkpoint: Checkpoint
) -> dict[str, Failure]:
    """By node, why the job must not go there.

    The job has run on since the plain checkpoint, so a file that differs may be one that it wrote
    itself, which it cannot do after a final save. The source's own drill then fails in the same
    words. So a target is not blamed for a file until the source has been drilled too.
    """
    failures = {}
    sources = {seat.node: each.node for seat, each in zip(job.berth, run.members, strict=False)}
    at_sources = [result.failure for node, result in checkpoint.drills.items() if node in run.nodes]
    for node in checkpoint.drills:
        failure = _failure_on(fleet, job, check, checkpoint, node)
        source_due = node in sources and sources[node] not in checkpoint.drills
        if failure and not (_about_a_file(failure) and (source_due or failure in at_sources)):
            failures[node] = failure
    return failures


def _failure_on(
    fleet: Fleet, job: Job, check: MoveCheck, checkpoint: Checkpoint, node: str
) -> Failure | None:
    result = checkpoint.drills.get(node)
    if result is None or result.conclusive:
        return result.failure if result else None
    # Where an earlier drill has failed, one that could not be made does not clear the way.
    return None if _may_retry(fleet, check) else job.proof.failed_on.get(node)


def _about_a_file(failure: Failure | None) -> bool:
    return failure is not None and fallback.is_mendable(failure)


def _drill(fleet: Fleet, job: Job, run: Run, check: MoveCheck, checkpoint: Checkpoint) -> bool:
    """Begin the drills that are due, and say whether none is left to wait for."""
    awaited, own = [], set(run.nodes)
    busy = {chore.node for chore in drills.under_way(job) if checkpoint.number in chore.numbers}
    for rank, (member, seat) in enumerate(zip(run.members, job.berth or run.members, strict=True)):
        if job.berth and seat.node in own:
            continue  # This member of a gang stays among its nodes.
        node = seat.node
        if _about_a_file(_failure_on(fleet, job, check, checkpoint, node)):
            node = member.node
        result = checkpoint.drills.get(node)
        if node not in busy:
            if result and (result.conclusive or not _may_retry(fleet, check)):
                continue
            if result and fleet.now < result.at + _RETRY_DRILL_AFTER:
                fleet.wake(job, result.at + _RETRY_DRILL_AFTER)
            else:
                drills.start(fleet, job, checkpoint, node, check.intent.cause, rank)
        awaited.append(seat)
    reason = f"drilling checkpoint {checkpoint.number} on {name_nodes(awaited)} before it stops"
    if awaited and job.reason != reason:
        fleet.set_state(job, job.state, reason)
    return not awaited


def _may_retry(fleet: Fleet, check: MoveCheck) -> bool:
    """A drill that could not be made is tried again only briefly. Then the move goes on without."""
    return fleet.now < check.saved_at + _RETRY_DRILL_FOR


def _why_refuse(
    intent: Intent, checkpoint: Checkpoint, failures: dict[str, Failure], found: PlacementResult
) -> str | None:
    if checkpoint.fault or (failures and not found.seats):
        cause = checkpoint.fault or PlacementResult(refusals=failures).summary
        verb = "move" if intent.action == "migrate" else "suspend"
        return (
            f"its checkpoint did not restore in a drill ({cause}); "
            f"`decamp {verb} --force` goes ahead regardless"
        )
    if (intent.cause, intent.action) == ("manual", "migrate") and not found.seats:
        return f"no node can take it any more: {found.summary}"
    return None


def _refuse(fleet: Fleet, job: Job, run: Run, check: MoveCheck, why: str) -> None:
    check.stage, check.reason, job.berth = "refused", why, []
    check.retry_at = fleet.now + min(_FIRST_RETRY * 2 ** min(check.refusals, 10), _SLOWEST_RETRY)
    check.refusals += 1
    refused = {check.intent.action}
    if job.order and job.order.saves and job.order.leaves and not job.order.force:
        job.order = None
        refused.add("migrate")  # A suspend may have taken the place of a move.
    message = f"stays on {run.where}: {check.reason}"
    fleet.say(job, "refused", message, intent=check.intent)
    outcomes.answer(fleet, job, False, message, lambda waiter: waiter.want in refused)
    fleet.touch(job)
