"""Chooses the jobs that are to make room for one that waits. It changes nothing.

On each node it finds the cheapest set of jobs that frees enough, and then takes the cheapest nodes.
A set is cheaper if the highest priority that it sends to the queue is lower, and then if its saves
keep fewer GPUs still for less long. A job that another node has room for is only moved, so its
priority does not count.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from decamp.policy.core.checkpoints import estimates
from decamp.policy.core.scheduler import nominations, placement, ports, room
from decamp.policy.core.scheduler.request import NAMED_UP_TO, PlacementRequest, PlacementResult
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.job_queue import MOST_NOMINEES, Awaited
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.resources import Resources
from decamp.policy.core.state.run import Run

WouldLeave = Callable[[Job, Run, Node], Intent | None]
"""Says how a job would leave a node, or gives None if it may not be made to."""

_ENOUGH_NODES = 16
_MOST_NODES = 256
_TARGETS_ASKED = 64
_SETS_KEPT = 256


@dataclass(frozen=True, slots=True)
class RoomPlan:
    nodes: list[str]
    """Where the waiting job will fit."""
    victims: dict[str, Intent]
    """What each job has to do for that. Those that are leaving anyway are not among them."""


class _Option(NamedTuple):
    """One job that could leave a node, or a set of them."""

    priority: float = -math.inf
    cost: float = 0.0
    uids: tuple[str, ...] = ()

    def joined(self, other: "_Option") -> "_Option":
        priority = max(self.priority, other.priority)
        return _Option(priority, self.cost + other.cost, self.uids + other.uids)


def outranks_some(fleet: Fleet, job: Job) -> bool:
    return min(fleet.index.by_priority, default=math.inf) < job.spec.priority


def choose(
    fleet: Fleet, job: Job, plan: StartPlan, found: PlacementResult, would_leave: WouldLeave
) -> RoomPlan | None:
    """Plan the room for a job that `found` has no nodes for, or return None if none can be made."""
    wanted = fleet.queue.awaited[job.uid]
    request = nominations.request_if_idle(fleet, job, plan, wanted.checkpoint)
    search = _Search(fleet, request, wanted, would_leave)
    count = job.spec.members
    options: dict[str, _Option] = {}
    for asked, name in enumerate(_candidates(fleet, job, found)):
        enough = len(options) >= max(_ENOUGH_NODES, 2 * count) and len(fleet.nodes) > NAMED_UP_TO
        if enough or asked == max(_MOST_NODES, 4 * count):
            break
        if option := search.cheapest_on(fleet.nodes[name]):
            options[name] = option
    nodes = sorted(options, key=lambda name: (name != request.to, options[name]))[:count]
    leaving = dict.fromkeys(uid for name in nodes for uid in options[name].uids)
    # Counts do not say it all: an image may need particular GPUs, or a rank a particular node.
    check = replace(request, ignore_usage=False, without=leaving, among=nodes)
    if len(nodes) < count or not placement.search(fleet, check).assignments:
        return None
    victims = {uid: intent for uid in leaving if (intent := search.intents.get(uid))}
    return RoomPlan(nodes, victims)


def _candidates(fleet: Fleet, job: Job, found: PlacementResult) -> Iterator[str]:
    """List each node once: those of the plan so far, then those with the lowest priorities."""
    index = fleet.index

    def uids() -> Iterator[str]:
        yield from index.blocking.get(job.uid, ())
        for priority in sorted(it for it in index.by_priority if it < job.spec.priority):
            placed = index.by_priority[priority]
            for _ in range(len(placed)):
                placed.move_to_end(uid := next(iter(placed)))  # The next search goes on from here.
                yield uid

    runs = filter(None, (fleet.jobs[uid].run for uid in uids()))
    their_nodes = (
        (member.node, *(name for gpu in member.gpus for name in index.sharing.get(gpu, ())))
        for run in runs
        for member in run.members
    )
    seen: set[str] = set()
    first = (*fleet.queue.nominations.get(job.uid, ()), *found.partial)
    for name in itertools.chain(first, itertools.chain.from_iterable(their_nodes)):
        if name not in seen:
            seen.add(name)
            yield name


def _gangs_ahead(fleet: Fleet, job: Job) -> Iterator[PlacementRequest]:
    """Describe what the gangs wait for that are ahead of a job."""
    for uid in itertools.islice(fleet.queue, MOST_NOMINEES):
        if uid == job.uid:
            return
        other, wanted = fleet.jobs[uid], fleet.queue.awaited.get(uid)
        if other.is_gang and other.plan and wanted:
            yield nominations.request_if_idle(fleet, other, other.plan, wanted.checkpoint)


class _Search:
    def __init__(
        self, fleet: Fleet, request: PlacementRequest, wanted: Awaited, would_leave: WouldLeave
    ) -> None:
        self._fleet, self._request, self._wanted = fleet, request, wanted
        self._would_leave = would_leave
        self.intents: dict[str, Intent] = {}
        self._gangs_ahead = list(_gangs_ahead(fleet, request.job))
        self._spare: dict[bool, list[tuple[str, Resources]]] = {}

    def cheapest_on(self, node: Node) -> _Option | None:
        """Find the set to stop. A gang ahead gets room first, although it cannot start on that."""
        fleet, kept = self._fleet, Resources()
        option = self._cheapest_beside(node, kept)
        for gang in self._gangs_ahead:
            uid = gang.job.uid
            if option is None or uid in fleet.queue.nominees.get(node.name, ()):
                continue
            freed = room.free_for(fleet, gang.job, node, option.uids).minus(kept)
            wanted = fleet.queue.awaited[uid]
            if freed.covers(gang.need) and nominations.suits(fleet, gang, wanted, node.name):
                kept = kept.plus(gang.need)
                option = self._cheapest_beside(node, kept)
        return option

    def _cheapest_beside(self, node: Node, kept: Resources) -> _Option | None:
        fleet, request = self._fleet, self._request
        if not nominations.suits(fleet, request, self._wanted, node.name):
            return None
        if room.nominees_with_port(fleet, request.job, node):
            return None
        with_port = ports.users(fleet, request.job, node)
        others = {it.uid: it for it in (*room.occupants(fleet, node), *with_port)}
        options = {uid: it for uid, job in others.items() if (it := self._option(job, node))}
        if any(job.uid not in options for job in with_port):
            return None
        must = _Option()
        for job in with_port:
            must = must.joined(options.pop(job.uid))
        lack = room.free_for(fleet, request.job, node, must.uids).minus(kept).lack(request.need)
        for most in sorted({-math.inf, *(each.priority for each in options.values())}):
            choices = [
                (option, room.taken_by(others[uid], node))
                for uid, option in options.items()
                if option.priority <= most
            ]
            if best := _cheapest_cover(lack, choices):
                return must.joined(best)
        return None

    def _option(self, other: Job, node: Node) -> _Option | None:
        job, run = self._request.job, other.run
        blocking = run.blocking if run else None
        if other is job:
            return None
        if blocking and blocking.job != job.uid:
            # What a job ahead is to get is kept for it. This one can count on what is left over.
            ahead = nominations.makes_room_ahead(self._fleet, other, job)
            return _Option(uids=(other.uid,)) if ahead else None
        if room.is_leaving(self._fleet, other, node):
            if blocking:
                self.intents[other.uid] = blocking.intent
            return _Option(uids=(other.uid,))
        if not run or not (intent := self._would_leave(other, run, node)):
            return None
        self.intents[other.uid] = intent
        if blocking:  # A plan that is under way is kept.
            return _Option(uids=(other.uid,))
        seconds = other.work_at_risk(self._fleet.now)
        if intent.saves:
            seconds = estimates.save_seconds(self._fleet, other, run, None)
        moves = intent.action == "migrate" and self._has_target(other, run, intent)
        cost = seconds * max(other.total_gpus, other.spec.members)
        return _Option(-math.inf if moves else other.spec.priority, cost, (other.uid,))

    def _has_target(self, other: Job, run: Run, intent: Intent) -> bool:
        fleet, gpus = self._fleet, other.spec.gpus > 0
        if gpus not in self._spare:
            names = list(
                itertools.islice(
                    fleet.index.with_room if gpus else fleet.index.open, _TARGETS_ASKED
                )
            )
            self._spare[gpus] = [(name, room.free(fleet, fleet.nodes[name])) for name in names]
        request = placement.request_for_running(fleet, other, run, intent, "criu")
        request.among = [name for name, free in self._spare[gpus] if free.covers(request.need)][:4]
        return bool(request.among and placement.search(fleet, request).assignments)


def _cheapest_cover(lack: Resources, choices: list[tuple[_Option, Resources]]) -> _Option | None:
    """Solve the covering knapsack. Sets that leave the same lacking are merged as it goes."""
    best = {lack: _Option()}
    for option, frees in sorted(choices):
        for missing, chosen in list(best.items()):
            less, joined = frees.lack(missing), chosen.joined(option)
            if less != missing and (less not in best or joined.cost < best[less].cost):
                best[less] = joined
        best = dict(sorted(best.items())[:_SETS_KEPT])
    return best.get(Resources())
