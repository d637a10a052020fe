"""Nominates nodes for the jobs that wait, so that those behind them cannot starve them.

The room on a nominated node is kept for its job. Those are the nodes that are nearest to having
room for it, one for each member, and jobs behind it may still start on the others. Every node on
which only such jobs are in its way is nominated too, so that it does not wait for one long job
while the rest of the fleet turns over.

So a job waits at most until those that were there before it, or are ahead of it, have left enough
of a node for each member, and then for the jobs that run there at that moment.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from decamp.events.reports import FailureKind
from decamp.policy.core.scheduler import fallback, placement, ports, room
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import node_port
from decamp.policy.core.state.intent import StartPlan
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.job_queue import Awaited, queue_key
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.resources import Resources

_TRIES = 3
"""A node keeps being waited for until a start has failed there this often."""


def awaited(
    fleet: Fleet, job: Job, plan: StartPlan, checkpoint: Checkpoint | None
) -> Awaited | None:
    """Say what the job waits to start from, unless it could not start even on idle nodes."""
    if not placer_of(job).plans_ahead:
        return None
    if not job.is_gang:
        return Awaited(checkpoint, None)  # Each node is asked before it is nominated.
    found = placement.search(fleet, request_if_idle(fleet, job, plan, checkpoint)).assignments
    return Awaited(checkpoint, fleet.nodes[found[0].node].store) if found else None


def request_if_idle(
    fleet: Fleet, job: Job, plan: StartPlan, checkpoint: Checkpoint | None
) -> PlacementRequest:
    request = fallback.request_for(fleet, job, plan, checkpoint)
    request.ignore_usage = True
    request.attempts = [
        replace(each, until=math.inf)
        for each in request.attempts
        if each.count >= _TRIES or each.failure.kind is not FailureKind.TRANSIENT
    ]
    return request


def suits(fleet: Fleet, request: PlacementRequest, wanted: Awaited, name: str) -> bool:
    """Whether a member could start on this node once it has room."""
    if name not in fleet.index.open or wanted.store not in (None, fleet.nodes[name].store):
        return False
    if request.to not in (None, name) and not request.job.is_gang:
        return False
    return any(placement.fits(fleet, request, name, it, PlacementResult()) for it in request.ranks)


def choose(fleet: Fleet, job: Job, plan: StartPlan, names: Iterable[str]) -> dict[str, Resources]:
    """Choose which of these nodes, and of those that it has already, to nominate for a job."""
    if (wanted := fleet.queue.awaited.get(job.uid)) is None:
        return {}
    request = request_if_idle(fleet, job, plan, wanted.checkpoint)
    need, before = request.need, fleet.queue.nominations.get(job.uid, {})
    ranked = sorted(
        (distance, name not in before, name)
        for name in {*before, *names}
        if name in fleet.index.open and (any(need) or node_port(job.spec))
        if (distance := _distance(fleet, job, plan, need, fleet.nodes[name]))
    )
    chosen: dict[str, Resources] = {}
    for (lasting, _), _, name in ranked:
        if lasting and len(chosen) >= job.spec.members:
            break
        # Others would have been stopped in vain, for a job that cannot start there anyway.
        spoils = lasting and name not in before and _is_cleared(fleet, job, fleet.nodes[name])
        if not spoils and suits(fleet, request, wanted, name):
            chosen[name] = need
    return chosen


def _is_cleared(fleet: Fleet, job: Job, node: Node) -> bool:
    """Whether room is being made on the node for a job other than this one."""
    queue = fleet.queue
    return any(
        uid != job.uid and uid in queue.awaited and name in queue.awaited[uid].cleared
        for name in room.sharing(fleet, node)
        for uid in queue.nominees.get(name, ())
    )


def _distance(
    fleet: Fleet, job: Job, plan: StartPlan, need: Resources, node: Node
) -> tuple[float, float] | None:
    """Say what a node lacks without the jobs that leave or owe their place, and what it lacks now.

    None means that a nomination would only leave resources idle, as one of them is all taken.
    The job is asked again when some of that is freed.
    """
    with_port = ports.users(fleet, job, node)
    others = (*room.occupants(fleet, node), *with_port)
    owing = {
        it.uid
        for it in others
        if _owes_its_place(fleet, it, job, plan, node) or room.is_leaving(fleet, it, node)
    }
    if any(it.uid not in owing or it.listeners for it in with_port):
        return None  # A port that is kept for a parked job's clients may never be free.
    if need.gpus and not (owing or job.assignments or fleet.index.free_gpus[node.name]):
        return None  # The commonest case in a full fleet, told without counting.
    now = room.free_for(fleet, job, node)
    lasting = _missing(room.free_for(fleet, job, node, owing) if owing else now, need)
    useful = now.has_some(need) and not with_port
    return (lasting, _missing(now, need) + bool(with_port)) if useful or not lasting else None


def makes_room_ahead(fleet: Fleet, other: Job, job: Job) -> bool:
    """Whether the other job is to make room for this one, or for one that is ahead of it."""
    waiting = other.run and other.run.blocking and fleet.jobs.get(other.run.blocking.job)
    return bool(waiting and queue_key(waiting) <= queue_key(job))


def _owes_its_place(fleet: Fleet, other: Job, job: Job, plan: StartPlan, node: Node) -> bool:
    """Whether the other job has overtaken this one, or has been told to make room."""
    run = other.run
    if makes_room_ahead(fleet, other, job):
        return True
    if queue_key(other) <= queue_key(job):
        return False
    if run is None or run.started is None or run.started > plan.since:
        return True
    return set(run.nodes).isdisjoint(room.sharing(fleet, node))  # It has only reserved the node.


def _missing(has: Resources, need: Resources) -> float:
    return sum(lack / whole for lack, whole in zip(has.lack(need), need, strict=True) if whole)
