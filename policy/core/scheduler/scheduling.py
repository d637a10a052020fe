"""Decides what becomes of a queued job: it starts, waits or fails. `runs.queued` applies that.

The job tries its newest checkpoint on each node that fits, then each older checkpoint likewise,
and then what its rule says under `otherwise`. A checkpoint is given up only when it has failed and
no other node could take it, or when the rule's `wait` is over. One that needs only a file put
right is waited for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from decamp.events.api import Reason, WaitCode
from decamp.events.reports import Failure, FailureKind
from decamp.events.values import Instant
from decamp.policy.core.nodes import leases
from decamp.policy.core.scheduler import fallback, placement, ports, preemption, room
from decamp.policy.core.scheduler.placers import placer_of, ready_pod
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import FailedStart, StartPlan
from decamp.policy.core.state.job import Job, Queued
from decamp.policy.core.state.resources import asked_by

DEFAULT_WAIT = 15 * 60.0
NODES_PER_CHECKPOINT = 3
_SHORTEST_STORE_SEARCH = 60.0
_POLL = 5.0
_POD_WAIT = 60.0
"""Those who wait on a job are told if its next pod takes longer."""
_WORTH_KEEPING = 600.0
"""A pod that started by itself is kept if it has done this much more than was saved."""
_PATIENT = ("job.blocking", "while", "client")
_BY_HAND = "`decamp resume --checkpoint N` or `--cold`"


@dataclass(frozen=True, slots=True)
class Start:
    found: PlacementResult
    checkpoint: Checkpoint | None
    passed: list[Reason]
    """The checkpoints that were given up."""
    cold: str = ""
    """Why it starts from the beginning."""


@dataclass(frozen=True, slots=True)
class Wait:
    code: WaitCode
    message: str
    reasons: Sequence[Reason] = ()
    settled: bool = True
    """Nothing is about to change, so those who wait on the job are told."""
    found: PlacementResult | None = None
    checkpoint: Checkpoint | None = None
    """These two are set if it waits for nodes: the search that found none, and what it was for."""
    pod_refusal: Failure | None = None
    """Why no run begins in its pod, although that is ready."""


@dataclass(frozen=True, slots=True)
class Fail:
    message: str


Verdict = Start | Wait | Fail | None
"""None changes nothing."""


def decide(fleet: Fleet, job: Job, plan: StartPlan) -> Verdict:
    """Decide for one job, and set timers for when that may change."""
    if plan.adopt:
        return Fail(f"process {plan.adopt.pid} was not adopted: its node could not take it over")
    due = _due(fleet, plan)
    searched = max(plan.since, plan.reached) + _SHORTEST_STORE_SEARCH
    store_due = max(0.0 if plan.checkpoint else due, searched)
    retries = (each.until for each in plan.attempts)
    for at in (due, store_due, preemption.reserved_until(plan) or 0.0, plan.not_before, *retries):
        fleet.wake(job, at)

    if fleet.now < job.start_blocked_until:
        fleet.wake(job, job.start_blocked_until)
        why = "records of it were lost; listening for a live copy"
        return Wait("lost_records", why, settled=False)
    if job.is_gang and any(not fleet.nodes[old.node].absent for old in job.terminating):
        return None  # Its last members are being stopped, and hold GPUs that it may want again.
    if blocked := _blocked(fleet, job, plan, store_due):
        return blocked
    if job.spec.pod:
        return _in_pod(fleet, job, plan)
    return _choose_checkpoint(fleet, job, plan, overdue=fleet.now >= due)


def likely_checkpoint(fleet: Fleet, job: Job, plan: StartPlan) -> Checkpoint | None:
    """Say what the job would start from, if it could have any node."""
    verdict = _choose_checkpoint(fleet, job, plan, overdue=fleet.now >= _due(fleet, plan))
    if isinstance(verdict, Start) or (isinstance(verdict, Wait) and verdict.found):
        return verdict.checkpoint
    return next(iter(fallback.candidates(fleet, job, plan)), None)


def has_work_to_restore(job: Job) -> bool:
    """Whether a pod that started the command by itself might lose work, or make a second copy."""
    if job.ended or job.why_unwanted:
        return False
    if job.live:
        return bool(job.checkpoints) or not (job.pod and job.pod.ended_by_itself)
    if job.plan and (job.plan.first or job.plan.intent.action == "restart"):
        return False
    leased = any(each.is_open for each in job.leases)
    return bool(job.checkpoints or job.unconfirmed_checkpoint or job.is_listing or leased)


def _due(fleet: Fleet, plan: StartPlan) -> Instant:
    """Say when the rule's `wait` is over."""
    policy = placement.restore_policy(fleet, plan.intent)
    return plan.since + (0.0 if plan.may_start_cold else policy.wait if policy else DEFAULT_WAIT)


def _in_pod(fleet: Fleet, job: Job, plan: StartPlan) -> Start | Wait | Fail:
    """Choose the checkpoint as if any node could be had, and then try the pod's own node."""
    best: Start | Wait | Fail = Start(PlacementResult(), None, [], cold="it is new")
    if not plan.first:
        best = _choose_checkpoint(fleet, job, plan, overdue=fleet.now >= _due(fleet, plan))
    pod, ready = job.next_pod, ready_pod(fleet, job)
    if isinstance(best, Fail) or (isinstance(best, Wait) and not (ready and best.found)):
        return best
    fleet.wake(job, patience := plan.since + _POD_WAIT)
    settled = fleet.now >= patience
    if not (pod and pod.node and ready):
        why = "waiting for its next pod"
        if pod:
            what = f"be ready on {pod.node}" if pod.node else "be given a node"
            why = f"waiting for pod {job.pod_name(pod)} to {what}"
        return Wait("pod", why, settled=settled)

    start = best if isinstance(best, Start) else Start(PlacementResult(), best.checkpoint, [])
    refusal = None
    if ready.started and start.checkpoint:
        done = fleet.now - (pod.began or fleet.now)
        if plan.may_start_cold or done > start.checkpoint.progress + _WORTH_KEEPING:
            start = replace(start, checkpoint=None, cold="its pod has started it by itself")
        else:
            message = f"the pod has started from the beginning, and there is {start.checkpoint}"
            refusal = Failure(code="pod_started", message=message)
    request = fallback.request_for(fleet, job, plan, start.checkpoint)
    found = placement.search(fleet, replace(request, to=pod.node, gpus=ready.gpus))
    if refusal := refusal or found.refusals.get(pod.node):
        why = f"it cannot go on in pod {job.pod_name(pod)} on {pod.node}: {refusal.message}"
        return Wait("pod", why, found.reasons, settled, pod_refusal=refusal)
    return replace(start, found=found)


def might_fit(fleet: Fleet, job: Job, plan: StartPlan, name: str) -> bool:
    """Whether this one node could take any member, which is cheaper to check than to search."""
    if job.spec.pod:  # It need not wait for room, but it may wait for any node that would do.
        return isinstance(job.phase, Queued) and job.phase.waits_for == "node"
    if not job.assignments and room.plainly_lacks(fleet, fleet.nodes[name], asked_by(job.spec)):
        return False
    return any(
        placement.fits(fleet, request, name, image, PlacementResult())
        for checkpoint in (*fallback.candidates(fleet, job, plan), None)
        if (request := fallback.request_for(fleet, job, plan, checkpoint)).to in (None, name)
        or job.is_gang
        for image in request.ranks
    )


def _keeps_checkpoints(fleet: Fleet, job: Job, plan: StartPlan) -> bool:
    """Whether the job must keep its checkpoints, as no person or rule has said otherwise."""
    waits = fallback.otherwise(fleet, plan) == "keep_waiting"
    return waits and not (plan.may_start_cold or job.warm_source)


def _blocked(fleet: Fleet, job: Job, plan: StartPlan, store_due: Instant) -> Wait | None:
    """Say what keeps the job from starting on any node."""
    late = fleet.now >= store_due
    if fleet.now < plan.not_before:
        return Wait("backoff", "pausing before it is started again", settled=False)
    if why := leases.why_blocked(fleet, job):
        return Wait("lease", why, settled=leases.shows_live_copy(fleet, job))
    if job.is_listing and not (plan.may_start_cold and late):
        return Wait("store", "looking in the store for its checkpoints", settled=False)
    chosen = plan.checkpoint is not None or plan.intent.action == "restart"
    unconfirmed = job.unconfirmed_checkpoint
    if unconfirmed and (not late or (_keeps_checkpoints(fleet, job, plan) and not chosen)):
        why = "looking in the store for its last save, which may have finished"
        if late:
            why += f"; it goes on once a node reaches that store, or with {_BY_HAND}"
        return Wait("store", why, settled=late)
    if why := placer_of(job).why_waiting(fleet, job):
        return Wait("allocation", why)
    if why := ports.address_in_use(fleet, job):
        fleet.wake(job, fleet.now + _POLL)
        return Wait("address", why, settled=False)
    return None


def _choose_checkpoint(
    fleet: Fleet, job: Job, plan: StartPlan, *, overdue: bool
) -> Start | Wait | Fail:
    keeps = _keeps_checkpoints(fleet, job, plan)
    passed: list[Reason] = []
    first: tuple[PlacementResult, Checkpoint] | None = None
    for checkpoint in fallback.candidates(fleet, job, plan):
        about = fallback.describe(job, checkpoint.serial)
        if invalid := fallback.why_invalid(job, checkpoint):
            passed.append(Reason(about=about, code="invalid", message=invalid))
            continue
        request = fallback.request_for(fleet, job, plan, checkpoint)
        found = _search(fleet, job, plan, request)
        first = first or (found, checkpoint)
        if found.assignments:
            return Start(found, checkpoint, passed)
        # A replica that starts cold loses no work, so it waits only for a node that is busy.
        expired = overdue or (job.warm_source is not None and not found.hopeful)
        # A job that a rule stopped to free its hardware expects to wait for that, however long.
        expired &= not (keeps and found.hopeful and plan.intent.cause in _PATIENT)
        fixable = [each for each in request.attempts if fallback.needs_file(each.failure)]
        if fixable and (keeps or not (expired or plan.may_start_cold or job.warm_source)):
            return _wait_for_file(about, fixable[-1], found)
        next_may_suit = keeps and not placer_of(job).knows_nodes
        if next_may_suit or not fallback.gives_up(fleet, request, found, overdue=expired):
            return _wait_for_node(fleet, plan, found, checkpoint, about)
        outdated = any(each.code == "version_changed" for each in found.refusals.values())
        # A node that would do once it has room is worth waiting for.
        busy = any(each.kind is FailureKind.TRANSIENT for each in found.refusals.values())
        code = "invalid" if outdated and not busy else "no_node"
        passed.append(Reason(about=about, code=code, message=found.summary))
    return _without_checkpoint(fleet, job, plan, passed, first, overdue=overdue)


def _without_checkpoint(
    fleet: Fleet,
    job: Job,
    plan: StartPlan,
    passed: list[Reason],
    first: tuple[PlacementResult, Checkpoint] | None,
    *,
    overdue: bool,
) -> Start | Wait | Fail:
    otherwise = fallback.otherwise(fleet, plan)
    if plan.intent.action == "restart":
        why = f"rule {plan.intent.rule} says restart"
    elif job.warm_source:
        why = f"{job.warm_source} cannot be used"
    elif not job.checkpoints:
        why = "it has no checkpoint"
    elif fallback.goes_on_by_itself(job) and plan.checkpoint is None:
        why = "its own handler has saved it since its last checkpoint"
    elif plan.may_start_cold:
        why = "no checkpoint can be restored, and it was resumed with --cold"
    elif otherwise == "cold_start":
        why = f"no checkpoint can be restored, and rule {plan.intent.rule} says cold_start"
    elif otherwise == "fail":
        cause = first[0].summary if first else "every one is damaged"
        return Fail(f"no checkpoint can be restored: {cause}")
    elif passed and all(each.code == "invalid" for each in passed) and plan.checkpoint is None:
        why = "its checkpoints are no longer valid"
    elif first:
        return _wait_for_node(fleet, plan, *first, "any of its checkpoints")
    else:
        what = "every checkpoint is damaged"
        if plan.checkpoint:
            what = f"{fallback.describe(job, plan.checkpoint)} cannot be used"
        return Wait("checkpoint", f"{what}; `decamp resume --cold` starts it afresh")
    request = fallback.request_for(fleet, job, plan, None)
    found = _search(fleet, job, plan, request)
    if found.assignments:
        return Start(found, None, passed, cold=why)
    hopeless = plan.first and fallback.gives_up(fleet, request, found, overdue=False)
    if hopeless or (overdue and otherwise == "fail"):
        return Fail(f"no node can start it: {found.summary}")
    return _wait_for_node(fleet, plan, found, None, "it")


def _search(fleet: Fleet, job: Job, plan: StartPlan, request: PlacementRequest) -> PlacementResult:
    failures = {
        each.node: each.failure
        for each in request.attempts
        if each.until > fleet.now and each.failure.kind is not FailureKind.TRANSIENT
    }
    if len(failures) >= NODES_PER_CHECKPOINT:
        return PlacementResult(refusals=failures)
    found = placement.search(fleet, request)
    chosen = [each.node for each in job.reservation] or [plan.intent.to or ""]
    if found.assignments and any(chosen):
        preferred = placement.search(fleet, replace(request, preferred=chosen))
        found.assignments = preferred.assignments or found.assignments
    return found


def _wait_for_node(
    fleet: Fleet, plan: StartPlan, found: PlacementResult, checkpoint: Checkpoint | None, what: str
) -> Wait:
    retrying = any(
        each.failure.kind is FailureKind.TRANSIENT and each.count < 3 and each.until > fleet.now
        for each in plan.attempts
    )
    why = f"no node can take {what}: {found.summary}"
    behind = any(each.code == room.NOMINATED for each in found.refusals.values())
    code: WaitCode = "job_ahead" if behind else "node"
    return Wait(code, why, found.reasons, not retrying, found, checkpoint)


def _wait_for_file(about: str, last: FailedStart, found: PlacementResult) -> Wait:
    why = (
        f"{about} waits for a file on {last.node}: {last.failure.message}; "
        "it is tried again by itself, and `decamp resume --cold` gives it up"
    )
    return Wait("file", why, found.reasons)
