"""Checks that a job will restore on its target, before a move that can wait ends it.

The check has these stages. A deadline that comes near, or a stronger intent, ends it in any.

    saving     The target is reserved, and a plain checkpoint is taken.
    drilling   The target drills that checkpoint while the job runs on. If it fails, another does.
    passed     The final save may begin. It shares most of its chunks with the plain one.
    refused    No target will do. The job runs on, and the move is tried again later.

A job with no target, which is to wait in the store, is drilled on its own nodes. A move that
`needs_target` goes no further without one, and has these stages for its reservation's sake even if
there is nothing to drill.
"""

import math
from dataclasses import replace

from decamp.events.kinds import traits
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import drills, estimates, methods
from decamp.policy.core.intents import targets
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.scheduler import fallback, placement
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import PlacementResult
from decamp.policy.core.state.backoff import backoff
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import bandwidth_group
from decamp.policy.core.state.intent import FailedStart, Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import MoveCheck, Run, Running, Stopping, name_nodes
from decamp.policy.core.state.store_task import DrillTask

_SPARE_TIME = 600.0
"""What must be left of a deadline, beyond the time for the saves that share the job's link."""
_MOST_TARGETS = 8
_RETRY_DRILL_AFTER = 5.0
_RETRY_DRILL_FOR = 10.0
_FIRST_RETRY = 300.0
_SLOWEST_RETRY = 3600.0


def advance(fleet: Fleet, job: Job, run: Run, intent: Intent | None) -> Intent | None:
    """Return what to do now: the intent itself, the plain checkpoint, or nothing during a drill."""
    drilled = intent is not None and _needs_check(fleet, job, run, intent)
    if intent is None or not (drilled or (intent.needs_target and not _is_going(run))):
        _call_off(fleet, job, run)
        return intent
    check = run.check
    checkpoint = job.checkpoint(check.checkpoint) if check and run.checking else None
    failures = _failures(fleet, job, run, check, checkpoint) if check and checkpoint else {}
    if check and run.checking and check.intent != intent:
        job.reservation = []
    found = _targets(fleet, job, run, intent, failures)
    if intent.needs_target and not failures:
        targets.note_search(fleet, job, found=bool(found.assignments))
        if not found.assignments:
            _call_off(fleet, job, run)
            return None
    if check is None or check.stage == "refused":
        if isinstance(run.phase, Running) and fleet.now < job.retry_at:
            return intent  # Its last save failed, so nothing is reserved until the next is due.
        check = run.check = MoveCheck(intent, refusals=check.refusals if check else 0)
        fleet.update(job)
    elif check.intent != intent:
        check.intent = intent
        fleet.update(job)

    if found.assignments != job.reservation:
        job.reservation = found.assignments
        fleet.update(job)
    if not drilled:
        return intent
    if checkpoint is None:
        return replace(intent, action="checkpoint", deadline=None, voluntary=False)
    if not isinstance(run.phase, Running):
        return None
    if why := _why_refuse(intent, checkpoint, failures, found):
        _refuse(fleet, job, run, check, why)
        return None
    passed = checkpoint.method != "criu" or _drill(fleet, job, run, check, checkpoint)
    if passed != (check.stage == "passed"):
        check.stage = "passed" if passed else "drilling"
        fleet.update(job)
    return intent if passed else None


def why_held(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Say why this move waits, if a check has lately refused it, and tell those who wait on it."""
    check = run.check
    if not (check and check.stage == "refused" and fleet.now < check.retry_at):
        return None
    if not _needs_check(fleet, job, run, intent):
        return None
    fleet.wake(job, check.retry_at)
    message = f"stays on {run.where}: {check.reason}"
    outcomes.refused(fleet, job, [intent.action], message)
    return check.reason


def _call_off(fleet: Fleet, job: Job, run: Run) -> None:
    if run.checking:
        run.check, job.reservation = None, []
        fleet.update(job)


def _is_going(run: Run) -> bool:
    return isinstance(run.phase, Stopping) or bool(run.intent and run.intent.leaves)


def _needs_check(fleet: Fleet, job: Job, run: Run, intent: Intent) -> bool:
    if not (intent.saves and intent.leaves) or intent.force or traits(intent.cause).rescue:
        return False
    if intent.action == "suspend" and job.proof.state != "failed" and not run.checking:
        return False  # With no target to ask, a drill is worth its time only after one has failed.
    if _is_going(run) or run.started is None:
        return False
    if not (fleet.rules.proof and placer_of(job).plans_ahead):
        return False
    # Only the job itself can load an application checkpoint, so a drill would show next to nothing.
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure) or choice.method != "criu":
        return False
    if intent.deadline is None:
        return True
    info = fleet.nodes[run.node_for(intent)].info
    sharing = max(
        len(fleet.index.jobs_at[info.name]), len(fleet.saves.in_group(bandwidth_group(info)))
    )
    saving = sharing * estimates.save_seconds(fleet, job, run, "criu")
    last_moment = intent.deadline - _SPARE_TIME - 3 * saving
    fleet.wake(job, last_moment)
    return fleet.now < last_moment


def _targets(
    fleet: Fleet, job: Job, run: Run, intent: Intent, failures: dict[str, Failure]
) -> PlacementResult:
    if intent.action != "migrate" or len(failures) >= _MOST_TARGETS:
        return PlacementResult()
    if intent.needs_target:
        request = targets.request_for(fleet, job, run, intent)
    else:
        request = placement.request_for_running(fleet, job, run, intent, "criu")
    request.preferred = [place.node for place in job.reservation]
    request.attempts = [
        FailedStart(None, node, each, math.inf, 1) for node, each in failures.items()
    ]
    return placement.search(fleet, request)


def _failures(
    fleet: Fleet, job: Job, run: Run, check: MoveCheck, checkpoint: Checkpoint
) -> dict[str, Failure]:
    """Return, by node, why the job must not move there.

    The job has run on since the plain checkpoint, so a file that differs may be one that it wrote
    itself, which it cannot do after a final save. The source's own drill then fails in the same
    words. So a target is not blamed for a file until the source has been drilled too.
    """
    failures = {}
    sources = {
        place.node: each.node for place, each in zip(job.reservation, run.members, strict=False)
    }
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
    return failure is not None and fallback.needs_file(failure)


def _drill(fleet: Fleet, job: Job, run: Run, check: MoveCheck, checkpoint: Checkpoint) -> bool:
    """Begin the drills that are due, and say whether none is left to wait for."""
    awaited, own = [], set(run.nodes)
    busy = {task.node for task in job.tasks(DrillTask) if checkpoint.serial == task.checkpoint}
    for rank, (member, place) in enumerate(
        zip(run.members, job.reservation or run.members, strict=True)
    ):
        if job.reservation and place.node in own:
            continue  # This member of a gang stays among its nodes.
        node = place.node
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
        awaited.append(place)
    reason = f"drilling {checkpoint} on {name_nodes(awaited)} before it stops"
    if awaited and fleet.explain(job, reason):
        fleet.update(job)
    return not awaited


def _may_retry(fleet: Fleet, check: MoveCheck) -> bool:
    """Whether to retry an inconclusive drill. After a short time the move goes on without one."""
    return fleet.now < check.saved_at + _RETRY_DRILL_FOR


def _why_refuse(
    intent: Intent, checkpoint: Checkpoint, failures: dict[str, Failure], found: PlacementResult
) -> str | None:
    if checkpoint.fault or (failures and not found.assignments):
        cause = checkpoint.fault or PlacementResult(refusals=failures).summary
        verb = "move" if intent.action == "migrate" else "suspend"
        return (
            f"its checkpoint did not restore in a drill ({cause}); "
            f"`decamp {verb} --force` goes ahead regardless"
        )
    if (intent.cause, intent.action) == ("manual", "migrate") and not found.assignments:
        return f"no node can take it any more: {found.summary}"
    return None


def _refuse(fleet: Fleet, job: Job, run: Run, check: MoveCheck, why: str) -> None:
    check.stage, check.reason, job.reservation = "refused", why, []
    check.retry_at = fleet.now + backoff(_FIRST_RETRY, check.refusals, _SLOWEST_RETRY)
    check.refusals += 1
    refused = {check.intent.action}
    if (
        job.manual_intent
        and job.manual_intent.saves
        and job.manual_intent.leaves
        and not job.manual_intent.force
    ):
        job.manual_intent = None
        refused.add("migrate")  # A suspend may have taken the place of a move.
    message = f"stays on {run.where}: {check.reason}"
    fleet.record(job, "refused", message, code="drill_failed", intent=check.intent)
    outcomes.refused(fleet, job, refused, message)
    fleet.update(job)
