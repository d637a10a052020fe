"""Gets a job that has no run onto a node.

The ladder: its newest checkpoint on each node that fits, then each older checkpoint likewise, then
what its rule says `otherwise`. A rung is left only when it has failed and no other node could take
it, or when the rule's `wait` is over. One that needs only a file put right is waited for.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from decamp.events.api import Reason
from decamp.events.model import JobState
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.checkpoints import drills
from decamp.policy.core.nodes import leases
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import allocations, fallback, placement, ports, preemption
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state import Assignment, Checkpoint, FailedStart, Job, Run, StartPlan
from decamp.policy.core.state.fleet import Fleet

DEFAULT_WAIT = 15 * 60.0

_NODES_PER_CHECKPOINT = 3
_FIRST_RETRY = 2.0
_SLOWEST_RETRY = 300.0
_FORGIVE_AFTER = 1800.0
_SOONEST_FILE_RETRY = 5.0
_SLOWEST_FILE_RETRY = 120.0
_DOUBT_AT_LEAST = 60.0
_LOOK_AGAIN = 5.0
_BY_HAND = "`decamp resume --checkpoint N` or `--cold`"


def enqueue(fleet: Fleet, job: Job, way: StartPlan) -> None:
    place = fleet.queued[job.uid] = (-job.spec.priority, way.since, job.uid)
    bisect.insort(fleet.queues[job.spec.gpus > 0], place)
    fleet.seekers[job.uid] = None


def dequeue(fleet: Fleet, job: Job) -> None:
    if place := fleet.queued.pop(job.uid, None):
        queue = fleet.queues[job.spec.gpus > 0]
        del queue[bisect.bisect_left(queue, place)]
        fleet.seekers.pop(job.uid, None)


def serve(fleet: Fleet) -> None:
    """Offer new room to the queue in its order, then let newcomers look through the whole fleet."""
    while fleet.vacancies:
        vacancies, fleet.vacancies = fleet.vacancies, {}
        for name in vacancies:
            for needs_card, queue in fleet.queues.items():
                at = 0
                while at < len(queue) and _has_room(fleet, name, needs_card):
                    job = fleet.jobs[queue[at][2]]
                    for _ in fleet.each("job", [job.uid]):
                        if job.comeback and _might_fit(fleet, job, job.comeback, name):
                            _seek(fleet, job, job.comeback)
                    at += job.uid in fleet.queued
    for uid in fleet.each("job", sorted(fleet.seekers, key=fleet.queued.__getitem__)):
        if way := fleet.jobs[uid].comeback:
            _seek(fleet, fleet.jobs[uid], way)


def failed(fleet: Fleet, job: Job, run: Run, node: str, failure: Failure) -> None:
    """A start has failed on this node, and left nothing behind there."""
    way, seed = job.comeback, job.seed if run.warm else None
    number = seed.number if seed else run.source.number if run.source else None
    what = f"{fallback.call(job, number)} could not be restored" if number else "it could not start"
    message = f"{what} on {node}: {failure.message}"
    intent = way.intent if way else None
    fleet.say(job, "start_failed", f"{message} [{failure.code}]", intent=intent, node=node)
    transitions.give_up(fleet, job, run)
    if way is None or (failure.kind is FailureKind.JOB and job.state is JobState.PENDING):
        transitions.end(fleet, job, JobState.FAILED, message)
        return
    holder = fleet.jobs[seed.job] if seed else job
    for checkpoint in holder.checkpoints:
        if checkpoint.number == number and failure.kind is FailureKind.IMAGE:
            checkpoint.fault = failure.message
            fleet.touch(holder)
        elif (
            checkpoint.number == number
            and holder is job
            and failure.kind is not FailureKind.TRANSIENT
        ):
            drills.record(fleet, job, checkpoint, node, failure, message)

    same = [each for each in way.attempts if (each.checkpoint, each.node) == (number, node)]
    count = 1 + sum(each.count for each in same)
    passing = failure.kind is FailureKind.TRANSIENT
    rest = (
        min(_FIRST_RETRY * 2 ** min(count - 1, 10), _SLOWEST_RETRY) if passing else _FORGIVE_AFTER
    )
    if fallback.is_mendable(failure):
        # Someone who has just been told is likely to mend it soon.
        rest = min(max((fleet.now - way.since) / 10, _SOONEST_FILE_RETRY), _SLOWEST_FILE_RETRY)
        # The nodes of one round rest together. Otherwise slow tries would follow without a pause.
        for each in way.attempts:
            if fallback.is_mendable(each.failure) and each.until > run.since:
                each.until = fleet.now + rest
    way.attempts = [each for each in way.attempts[-31:] if each not in same]
    way.attempts.append(FailedStart(number, node, failure, fleet.now + rest, count))
    if passing and len(way.attempts) >= _NODES_PER_CHECKPOINT:
        way.not_before = fleet.now + rest  # It is hardly the nodes' fault, so do not try them all.


def _has_room(fleet: Fleet, name: str, needs_card: bool) -> bool:
    if name not in fleet.index.open:
        return False
    return not needs_card or placement.has_free_card(fleet, fleet.nodes[name])


def _might_fit(fleet: Fleet, job: Job, way: StartPlan, name: str) -> bool:
    return any(
        placement.fits(fleet, wish, name, image, PlacementResult())
        for checkpoint in (*fallback.rungs(fleet, job, way), None)
        if (wish := fallback.wish_for(fleet, job, way, checkpoint)).to in (None, name)
        or job.is_gang
        for image in wish.ranks
    )


def _gang_ahead(fleet: Fleet, job: Job, seats: list[Assignment]) -> Job | None:
    """A gang that waits for these nodes among others. Smaller ones could pass it for ever."""
    if not (job.is_gang and job.spec.gpus and job.state is JobState.PENDING):
        return None
    queue = fleet.queues[True]
    for *_, uid in queue[: bisect.bisect_left(queue, fleet.queued[job.uid])]:
        if (other := fleet.jobs[uid]).is_gang and (way := other.comeback):
            wish = fallback.wish_for(
                fleet, other, way, next(iter(fallback.rungs(fleet, other, way)), None)
            )
            wish.patient, wish.first = True, [seat.node for seat in seats][: other.spec.members]
            if any(seat.node in wish.first for seat in placement.search(fleet, wish).seats):
                return other
    return None


def _seek(fleet: Fleet, job: Job, way: StartPlan) -> None:
    fleet.seekers.pop(job.uid, None)
    fleet.owing[job.uid] = None
    policy = placement.restore_policy(fleet, way.intent)
    due = way.since + (0.0 if way.may_start_cold else policy.wait if policy else DEFAULT_WAIT)
    # Unless a person or a rule has said what to do instead, nothing that it has saved is given up.
    patient = fallback.otherwise(fleet, way) == "keep_waiting" and not (
        way.may_start_cold or job.seed
    )
    doubt_due = max(0.0 if way.checkpoint else due, max(way.since, way.reached) + _DOUBT_AT_LEAST)
    returns = preemption.reserved_until(way) or 0.0
    for at in (due, doubt_due, returns, way.not_before, *(each.until for each in way.attempts)):
        fleet.wake(job, at)
    if fleet.now < job.hush_until:
        fleet.wake(job, job.hush_until)
        _wait(fleet, job, way, "records of it were lost; listening for a live copy", settled=False)
        return
    if job.is_gang and any(not fleet.nodes[stray.node].absent for stray in job.strays):
        return  # Its last members are being stopped, and hold cards that it may want again.
    if fleet.now < way.not_before:
        _wait(fleet, job, way, "pausing before it is started again", settled=False)
        return
    if waits_for := leases.in_the_way(fleet, job):
        _wait(fleet, job, way, waits_for, settled=leases.shows_live_copy(fleet, job))
        return
    if job.recalling and not (way.may_start_cold and fleet.now >= doubt_due):
        _wait(fleet, job, way, "looking in the store for its checkpoints", settled=False)
        return
    chosen = way.checkpoint is not None or way.intent.action == "restart"
    if job.doubt and (fleet.now < doubt_due or (patient and not chosen)):
        why = f"looking in the store for checkpoint {job.doubt.number}, which may have finished"
        if late := fleet.now >= doubt_due:
            why += f"; it goes on once a node reaches that store, or with {_BY_HAND}"
        _wait(fleet, job, way, why, settled=late)
        return
    if allocations.awaited(fleet, job):
        moved = f"off the node; {allocations.WAITING}"
        outcomes.answer(fleet, job, True, moved, lambda waiter: waiter.want == "migrate")
        _wait(fleet, job, way, allocations.WAITING)
        return
    if clash := ports.address_in_use(fleet, job):
        fleet.wake(job, fleet.now + _LOOK_AGAIN)
        _wait(fleet, job, way, clash, settled=False)
        return

    passed: list[Reason] = []
    first: PlacementResult | None = None
    for checkpoint in fallback.rungs(fleet, job, way):
        about = fallback.call(job, checkpoint.number)
        if invalid := fallback.invalid(job, checkpoint):
            passed.append(Reason(about=about, code="invalid", message=invalid))
            continue
        wish = fallback.wish_for(fleet, job, way, checkpoint)
        found = _search(fleet, job, way, wish)
        first = first or found
        if found.seats:
            _start(fleet, job, way, found, checkpoint, passed)
            return
        # A replica that starts cold loses no work, so it waits only for a node that is busy.
        overdue = fleet.now >= due or (job.seed is not None and not found.hopeful)
        held = job.allocated and patient  # A scheduler's next node may suit.
        mendable = [each for each in wish.attempts if fallback.is_mendable(each.failure)]
        if mendable and (patient or not (overdue or way.may_start_cold or job.seed)):
            _wait_for_file(fleet, job, way, mendable[-1], found)
            return
        if held or not fallback.leave_rung(fleet, wish, found, overdue=overdue):
            _no_node(fleet, job, way, found, about)
            return
        outdated = any(each.code == "version_changed" for each in found.refusals.values())
        # A node that would do once it has room is worth waiting for.
        busy = any(each.kind is FailureKind.TRANSIENT for each in found.refusals.values())
        code = "invalid" if outdated and not busy else "no_node"
        passed.append(Reason(about=about, code=code, message=found.summary))
    _last_rung(fleet, job, way, passed, first, overdue=fleet.now >= due)


def _search(fleet: Fleet, job: Job, way: StartPlan, wish: PlacementRequest) -> PlacementResult:
    failures = {
        each.node: each.failure
        for each in wish.attempts
        if each.until > fleet.now and each.failure.kind is not FailureKind.TRANSIENT
    }
    if len(failures) >= _NODES_PER_CHECKPOINT:
        return PlacementResult(refusals=failures)
    found = placement.search(fleet, wish)
    chosen = [seat.node for seat in job.berth] or [way.intent.to or ""]
    if found.seats and any(chosen):
        found.seats = placement.search(fleet, replace(wish, first=chosen)).seats or found.seats
    return found


def _last_rung(
    fleet: Fleet,
    job: Job,
    way: StartPlan,
    passed: list[Reason],
    first: PlacementResult | None,
    overdue: bool,
) -> None:
    otherwise = fallback.otherwise(fleet, way)
    if way.intent.action == "restart":
        why = f"rule {way.intent.rule} says restart"
    elif job.seed:
        why = f"{job.seed} cannot be used"
    elif not job.checkpoints:
        why = "it has no checkpoint"
    elif way.may_start_cold:
        why = "no checkpoint can be restored, and it was resumed with --cold"
    elif otherwise == "cold_start":
        why = f"no checkpoint can be restored, and rule {way.intent.rule} says cold_start"
    elif otherwise == "fail":
        cause = first.summary if first else "every one is damaged"
        _fail(fleet, job, f"no checkpoint can be restored: {cause}")
        return
    elif passed and all(each.code == "invalid" for each in passed) and way.checkpoint is None:
        why = "its checkpoints are no longer valid"
    elif first:
        _no_node(fleet, job, way, first, "any of its checkpoints")
        return
    else:
        what = (
            f"checkpoint {way.checkpoint} cannot be used"
            if way.checkpoint
            else "every checkpoint is damaged"
        )
        _wait(fleet, job, way, f"{what}; `decamp resume --cold` starts it afresh")
        return

    wish = fallback.wish_for(fleet, job, way, None)
    found = _search(fleet, job, way, wish)
    if found.seats:
        _start(fleet, job, way, found, None, passed, cold=why)
    elif (overdue and otherwise == "fail") or (
        job.state is JobState.PENDING and fallback.leave_rung(fleet, wish, found, overdue=False)
    ):
        _fail(fleet, job, f"no node can start it: {found.summary}")
    else:
        _no_node(fleet, job, way, found, "it")


def _start(
    fleet: Fleet,
    job: Job,
    way: StartPlan,
    found: PlacementResult,
    checkpoint: Checkpoint | None,
    passed: list[Reason],
    cold: str = "",
) -> None:
    if ahead := _gang_ahead(fleet, job, found.seats):
        fleet.wake(job, fleet.now + _LOOK_AGAIN)
        _wait(fleet, job, way, f"{ahead.name} has waited longer for the same nodes")
        return
    if cold and job.seed:
        job.seed.fault = passed[0].message if passed else cold
    if cold and (job.seed or job.state is not JobState.PENDING):
        message = f"starting from the beginning: {cold}"
        fleet.say(
            job, "cold_start", message, intent=way.intent, reasons=fallback.damaged(job) + passed
        )
    passed = [] if cold else passed
    dequeue(fleet, job)
    run = transitions.begin(fleet, job, found.seats, checkpoint)
    message = f"placed on {run.where}"
    if checkpoint:
        passed = fallback.damaged(job, checkpoint.number) + passed
        verb = "falling back on" if passed else "to restore"
        message += f", {verb} {fallback.call(job, checkpoint.number)}"
    fleet.say(job, "placed", message, intent=way.intent, reasons=passed + found.reasons)


def _fail(fleet: Fleet, job: Job, why: str) -> None:
    dequeue(fleet, job)
    transitions.end(fleet, job, JobState.FAILED, why)


def _no_node(fleet: Fleet, job: Job, way: StartPlan, found: PlacementResult, what: str) -> None:
    retrying = any(
        each.failure.kind is FailureKind.TRANSIENT and each.count < 3 and each.until > fleet.now
        for each in way.attempts
    )
    why = f"no node can take {what}: {found.summary}"
    _wait(fleet, job, way, why, found.reasons, settled=not retrying)


def _wait_for_file(
    fleet: Fleet, job: Job, way: StartPlan, last: FailedStart, found: PlacementResult
) -> None:
    why = (
        f"checkpoint {last.checkpoint} waits for a file on {last.node}: {last.failure.message}; "
        "it is tried again by itself, and `decamp resume --cold` gives it up"
    )
    _wait(fleet, job, way, why, found.reasons)


def _wait(
    fleet: Fleet,
    job: Job,
    way: StartPlan,
    why: str,
    reasons: Sequence[Reason] = (),
    *,
    settled: bool = True,
) -> None:
    """Leave the job in the queue. If nothing is about to change, tell those who wait on it."""
    state = JobState.PENDING if job.state is JobState.PENDING else JobState.WAITING
    if (state, why) != (job.state, job.reason) or (job.berth and settled):
        job.berth = [] if settled else job.berth
        fleet.set_state(job, state, why)
        fleet.jobs_due.pop(job.uid)  # Another look would find the same.
        fleet.say(
            job,
            "waiting",
            why.partition(": ")[0] if reasons else why,
            intent=way.intent,
            reasons=reasons,
        )
    if settled:
        damaged = fallback.damaged(job, next((each.number for each in job.good_checkpoints), 0))
        safe = not (
            way.attempts or damaged or job.doubt or fallback.loses_everything(fleet, job, way)
        )
        outcomes.answer(
            fleet, job, safe, f"off the node, and waiting: {why}", lambda w: w.condition
        )
    if settled and state is JobState.WAITING:
        outcomes.answer(fleet, job, False, f"waiting: {why}", lambda w: w.want != "verify")
