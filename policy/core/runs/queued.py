"""Takes jobs from the queue: asks the scheduler about each, and commits what it has planned.

This is the only place where a queued job is given nodes, or has room kept or made for it.
"""

from dataclasses import replace
from functools import partial

from decamp.events.model import JobState
from decamp.events.reports import FailureKind
from decamp.policy.core.intents import blocking, calls
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import pods, transitions
from decamp.policy.core.scheduler import fallback, nominations, room, scheduling, victims
from decamp.policy.core.scheduler.request import PlacementResult
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import StartPlan
from decamp.policy.core.state.job import Job, Queued
from decamp.policy.core.state.job_queue import MOST_NOMINEES, QueueKey, queue_key
from decamp.policy.core.state.resources import Resources, asked_by

_OFFERS_A_TURN = 256
"""A rescue waits for the turn before it, so a turn offers no further node after this many."""
_GANG_POLL = 60.0
_SOONEST_ROOM_POLL, _SLOWEST_ROOM_POLL = 5.0, 60.0
_ROOM_SEARCHES_AT_ONCE = 16
_ROOM_SEARCH_INTERVAL = 0.02
_MOST_RESTARTS = 3


def add(fleet: Fleet, job: Job) -> None:
    fleet.queue.add(job)
    fleet.due.searches[job.uid] = None


def remove(fleet: Fleet, job: Job) -> None:
    fleet.queue.remove(job)
    fleet.due.searches.pop(job.uid, None)
    fleet.due.later_searches.discard(job.uid)


def put_off_searches(fleet: Fleet) -> list[str]:
    """Give the far end of a long queue its places without a search, and list it in order."""
    waiting = (job for job in fleet.jobs.values() if _only_waits_for_nodes(fleet, job))
    far_end = sorted(waiting, key=queue_key)[MOST_NOMINEES:]
    for job in far_end:
        if job.uid not in fleet.queue:
            fleet.queue.add(job)
        fleet.due.later_searches.add(job.uid)
    return [job.uid for job in far_end]


def _only_waits_for_nodes(fleet: Fleet, job: Job) -> bool:
    if not (isinstance(job.phase, Queued) and job.phase.waits_for in ("node", "job_ahead")):
        return False
    return not (job.manual_intent or job.assignments or job.uid in fleet.index.blocking)


def release(fleet: Fleet, job: Job) -> None:
    """Keep no more room for a job, because it no longer waits for busy nodes."""
    if fleet.queue.awaited.pop(job.uid, None) or job.uid in fleet.index.blocking:
        _nominate(fleet, job, {})
        blocking.apply(fleet, job, None)


def has_work(fleet: Fleet) -> bool:
    """Whether `serve` has more to do in this turn."""
    return bool(fleet.due.searches) or _may_offer(fleet)


def serve(fleet: Fleet) -> None:
    """Offer new room to the queue in its order, then search the whole fleet for the newcomers."""
    due = fleet.due
    _offer_all(fleet)
    for uid in fleet.each("job", sorted(due.searches, key=fleet.queue.keys.__getitem__)):
        if uid in due.searches and (plan := fleet.jobs[uid].plan):
            _schedule(fleet, fleet.jobs[uid], plan)
        _offer_all(fleet)  # Room that it has let go is not for the next newcomer first.


def _offer_all(fleet: Fleet) -> None:
    while _may_offer(fleet):
        name = next(iter(fleet.due.vacancies))
        del fleet.due.vacancies[name]
        _offer(fleet, name)


def _may_offer(fleet: Fleet) -> bool:
    return bool(fleet.due.vacancies) and fleet.due.offers_made < _OFFERS_A_TURN


def _offer(fleet: Fleet, name: str, before: QueueKey | None = None) -> bool:
    """Offer a node to the queue, or to the part before a place. Return whether any was asked."""
    if name not in fleet.index.open or not fleet.queue.keys:
        return False
    node, queue, key, asked = fleet.nodes[name], fleet.queue, None, 0
    free = room.free(fleet, node)
    # It is nominated for a job that was overtaken here, even if one thing is all taken.
    last = max(map(queue_key, room.occupants(fleet, node)), default=None)
    while True:
        may_nominate = asked < MOST_NOMINEES
        key = queue.next_for(free, key, last) if may_nominate else queue.next_within(free, key)
        if key is None or (before is not None and key >= before):
            break
        job, asked = fleet.jobs[key[2]], asked + 1
        fleet.due.offers_made += 1
        if not (may_nominate or free.covers(asked_by(job.spec))):
            continue
        for _ in fleet.each("job", [job.uid]):
            undecided = job.uid in fleet.due.searches or job.uid in fleet.due.later_searches
            if job.plan and (undecided or scheduling.might_fit(fleet, job, job.plan, name)):
                _schedule(fleet, job, job.plan)
            if job.plan and job.uid in queue.awaited and may_nominate:
                _nominate(fleet, job, nominations.choose(fleet, job, job.plan, [name]))
        free = room.free(fleet, node).minus(room.nominated(fleet, node, key)[0])
        if own := fleet.queue.nominations.get(job.uid, {}).get(name):
            free = free.minus(own)
    return asked > 0


def _decide(fleet: Fleet, job: Job, plan: StartPlan) -> scheduling.Verdict:
    """Decide for a job. New room that it would take is first offered to those ahead of it."""
    offered: set[str] = set()
    while isinstance(decision := scheduling.decide(fleet, job, plan), scheduling.Start):
        names = [each.node for each in decision.found.assignments if each.node not in offered]
        offered.update(names)
        asked = [_offer(fleet, it, queue_key(job)) for it in names if it in fleet.due.vacancies]
        if not any(asked):
            break
    return decision


def _nominate(fleet: Fleet, job: Job, nodes: dict[str, Resources]) -> None:
    for node in filter(None, map(fleet.nodes.get, fleet.queue.nominate(job.uid, nodes))):
        for name in room.sharing(fleet, node):
            fleet.offer(name)


def _schedule(fleet: Fleet, job: Job, plan: StartPlan) -> None:
    fleet.due.searches.pop(job.uid, None)
    fleet.due.later_searches.discard(job.uid)
    fleet.due.commands[job.uid] = None
    match decision := _decide(fleet, job, plan):
        case scheduling.Start():
            _start(fleet, job, plan, decision)
        case scheduling.Wait():
            _wait(fleet, job, plan, _keep_room(fleet, job, plan, decision))
            if decision.pod_refusal:
                pods.refused(fleet, job, decision.pod_refusal)
        case scheduling.Fail(message):
            remove(fleet, job)
            release(fleet, job)
            calls.rescue_failed(fleet, job, plan.intent, "restore_failed", message)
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
    release(fleet, job)
    message, reasons = f"placed on {run.where}", []
    if checkpoint:
        reasons = fallback.damaged(job, checkpoint.serial) + passed
        verb = "falling back on" if reasons else "to restore"
        message += f", {verb} {fallback.describe(job, checkpoint.serial)}"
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
        damaged = fallback.damaged(job, next((each.serial for each in job.good_checkpoints), 0))
        in_doubt = plan.attempts or damaged or job.unconfirmed_checkpoint
        outcomes.queued(fleet, job, not (in_doubt or fallback.loses_everything(fleet, job, plan)))
    if wait.settled and wait.found:
        calls.job_waits(fleet, job, plan, wait.code)
    elif wait.settled and wait.code in ("checkpoint", "file"):
        calls.rescue_failed(fleet, job, plan.intent, "restore_failed", why)


def _keep_room(fleet: Fleet, job: Job, plan: StartPlan, wait: scheduling.Wait) -> scheduling.Wait:
    """Nominate nodes for a job that waits for busy ones, and make room if the rules allow."""
    found = wait.found
    if found and job.is_gang:  # The fleet may become too small for it, or large enough.
        fleet.wake(job, fleet.now + _GANG_POLL)
    wanted = (
        found
        and (found.hopeful or found.partial)
        and nominations.awaited(fleet, job, plan, wait.checkpoint)
    )
    if not (found and wanted):
        release(fleet, job)
        return wait
    earlier = fleet.queue.awaited.get(job.uid, wanted).cleared
    fleet.queue.awaited[job.uid] = wanted
    if made := _plan_room(fleet, job, plan, found):
        cleared = tuple(name for name in made.nodes if made.victims or name in earlier)
        fleet.queue.awaited[job.uid] = wanted._replace(cleared=cleared)
    blocking.apply(fleet, job, made)
    busy = [name for name, it in found.refusals.items() if it.kind is FailureKind.TRANSIENT]
    names = (*busy, *found.partial, *(made.nodes if made else ()))
    _nominate(fleet, job, nominations.choose(fleet, job, plan, names))
    if not (made and made.victims):
        return wait
    leaving = ", ".join(fleet.jobs[uid].name for uid in made.victims)
    why = f"room is being made on {', '.join(made.nodes)} by {leaving}"
    return replace(wait, code="yield", message=why, reasons=(), settled=False)


def _plan_room(
    fleet: Fleet, job: Job, plan: StartPlan, found: PlacementResult
) -> victims.RoomPlan | None:
    """Search for victims now and then, and less often the further back in the queue the job is."""
    crashing = job.restarts > _MOST_RESTARTS  # Others would yield again after each of its failures.
    if crashing or not fleet.rules.on(blocking.KIND):
        return None
    position = fleet.queue.position(job)
    poll = min(max((fleet.now - plan.since) / 20, _SOONEST_ROOM_POLL), _SLOWEST_ROOM_POLL)
    fleet.wake(job, fleet.now + poll * (1 + position / 2))
    if not (victims.outranks_some(fleet, job) and blocking.may_begin(fleet, job)):
        return None
    delay = max(position - _ROOM_SEARCHES_AT_ONCE, 0) * _ROOM_SEARCH_INTERVAL
    turn = max(plan.since, fleet.listening_since) + delay
    if delay and turn > fleet.now and job.uid not in fleet.index.blocking:
        fleet.wake(job, turn)
        return None
    return victims.choose(fleet, job, plan, found, partial(blocking.would_leave, fleet, job, plan))
