"""Decides which of the wanted saves start now. It runs again whenever one ends.

Saves compete in a lane: their node's, or their store's if its bandwidth is the shared limit. A
gang waits in the lane of the node that it must leave, and then takes up room in all its members'.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from decamp.events.reports import Failure
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import budgets
from decamp.policy.core.runs import deadline_selection, saves
from decamp.policy.core.state import Intent, Job, Node, Run, Step, index
from decamp.policy.core.state.fleet import Fleet

_LOOK_AGAIN = 5.0


class _Rank(IntEnum):
    """A save never waits for one of a later rank."""

    RACING = 0
    UNLIKELY = 1
    """It races over a shared link, and is expected to need more than twice the time left."""
    WANTED = 2
    PERIODIC = 3


@dataclass(slots=True)
class _Save:
    job: Job
    run: Run
    nodes: list[Node]
    """Those of its members that save in this lane."""
    intent: Intent
    choice: methods.Choice | None
    """None once it has started."""
    seconds: float
    """Still to go."""
    worth: float
    rank: _Rank

    @property
    def node(self) -> Node:
        return self.nodes[0]


def enter(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    names = run.present if run.step is Step.SAVING else [run.node_for(intent)]
    lanes = fleet.lanes_of[job.uid] = list({_lane(fleet.nodes[name]): None for name in names})
    for lane in lanes:
        fleet.lanes.setdefault(lane, {})[job.uid] = intent
        fleet.lanes_due[lane] = None


def leave(fleet: Fleet, job: Job) -> None:
    for lane in fleet.lanes_of.pop(job.uid, ()):
        del fleet.lanes[lane][job.uid]
        if fleet.lanes[lane]:
            fleet.lanes_due[lane] = None
        else:
            del fleet.lanes[lane]


def admit(fleet: Fleet, lane: str) -> None:
    wanted = fleet.lanes.get(lane, {})
    entries = [_entry(fleet, fleet.jobs[uid], intent, lane) for uid, intent in wanted.items()]
    running = [each for each in entries if each and each.choice is None]
    waiting = [each for each in entries if each and each.choice is not None]
    if not waiting:
        return
    racing = [each for each in waiting if each.rank is _Rank.RACING]
    chosen = _in_time(fleet, racing, [each for each in running if each.rank is _Rank.RACING])
    chosen_uids = {each.job.uid for each in chosen}
    rest = [each for each in waiting if each.job.uid not in chosen_uids]
    rest.sort(key=lambda each: (each.rank, -each.worth / max(each.seconds, 1e-6)))

    link = _Link(fleet, running)
    blocked = False
    for save in chosen:
        if not link.start(save):
            blocked = True
            fleet.hold(save.job, "its save will be in time, and waits its turn", save.intent)
    for save in rest:
        if save.rank < _Rank.WANTED:
            # It will probably be late, but with the link idle there is nothing to lose.
            if blocked or not link.start(save):
                _report_late(fleet, save)
        elif (blocked or not link.start(save)) and save.rank is _Rank.WANTED:
            fleet.hold(save.job, "its save waits for another to finish", save.intent)


def admit_plainly(fleet: Fleet, lane: str) -> None:
    """For a lane whose planning trips a fault: the earliest deadline first, with no estimates."""
    wanted = fleet.lanes.get(lane, {})
    running: Counter[tuple[str, bool]] = Counter()

    def place(uid: str) -> tuple[bool, float]:
        run = fleet.jobs[uid].run
        return not (run and run.step is Step.SAVING), wanted[uid].deadline or math.inf

    for uid in fleet.each("job", sorted(wanted, key=place)):
        job, intent = fleet.jobs[uid], wanted[uid]
        if (run := job.run) is None:
            continue
        node = fleet.nodes[run.node_for(intent)]
        queue = node.name, intent.deadline is not None  # A rescue waits only for other rescues.
        if run.step is Step.RUNNING:
            choice = methods.choose(fleet, job, run, intent)
            if running[queue] >= node.info.parallel_saves or isinstance(choice, Failure):
                continue
            if budgets.holding(fleet, job, run, intent):
                fleet.jobs_due[uid] = None
                continue
            saves.begin(fleet, job, run, intent, choice)
        running[queue] += 1


class _Link:
    """Counts the saves that are running, to know where there is room for another."""

    def __init__(self, fleet: Fleet, running: list[_Save]) -> None:
        self._fleet = fleet
        self._on_node: Counter[tuple[str, _Rank]] = Counter()
        self._bandwidth = dict.fromkeys(_Rank, 0.0)
        for save in running:
            self._take(save)

    def start(self, save: _Save) -> bool:
        fleet, info = self._fleet, save.node.info
        if self._on_node[info.name, save.rank] >= info.parallel_saves:
            return False
        # Start while most of it fits: a link left half idle wastes more than a slight crowding.
        used, bandwidth = self._bandwidth[save.rank], info.store_bandwidth or math.inf
        if used and used + estimates.save_rate(fleet, save.node) / 2 > bandwidth:
            return False
        if save.rank is not _Rank.RACING and _would_crowd_a_rescue(fleet, save):
            fleet.wake(save.job, fleet.now + _LOOK_AGAIN)
            return False
        if budgets.holding(fleet, save.job, save.run, save.intent):
            fleet.jobs_due[save.job.uid] = None
        elif save.choice:
            saves.begin(fleet, save.job, save.run, save.intent, save.choice)
            self._take(save)
        return True

    def _take(self, save: _Save) -> None:
        for node in save.nodes:
            rate = estimates.save_rate(self._fleet, node) if node.info.store_bandwidth else 0
            for rank in _Rank:
                if rank >= save.rank:
                    self._on_node[node.name, rank] += 1
                    self._bandwidth[rank] += rate


def _lane(node: Node) -> str:
    return index.lane(node.info)


def _would_crowd_a_rescue(fleet: Fleet, save: _Save) -> bool:
    """In a lane that a gang does not wait in."""
    others = {_lane(fleet.nodes[name]) for name in save.run.nodes} - {_lane(save.node)}
    return any(each.deadline for lane in others for each in fleet.lanes.get(lane, {}).values())


def _entry(fleet: Fleet, job: Job, intent: Intent, lane: str) -> _Save | None:
    if (run := job.run) is None:
        return None
    names = dict.fromkeys((run.node_for(intent), *run.nodes))
    if not (nodes := [fleet.nodes[name] for name in names if _lane(fleet.nodes[name]) == lane]):
        return None
    choice = None
    if run.step is Step.SAVING:
        # One that overruns this far is stuck, or waits on its job. It is not using the link.
        if (overrun := run.since + 2 * run.estimate + 2.0) <= fleet.now:
            return None
        fleet.wake(job, overrun)
        seconds = max(run.since + run.estimate - fleet.now, 0.0)
    else:
        chosen = methods.choose(fleet, job, run, intent)
        if isinstance(chosen, Failure):
            return None
        choice, seconds = chosen, estimates.save_seconds(fleet, job, run, chosen.method)
    rank = _Rank.PERIODIC if intent.cause == "periodic" else _Rank.WANTED
    if intent.deadline is not None:
        left = intent.deadline - fleet.now
        unlikely = nodes[0].info.store_bandwidth and 0 < 2 * left < seconds
        rank = _Rank.UNLIKELY if unlikely else _Rank.RACING
    worth = estimates.worth(fleet, job)
    return _Save(job, run, nodes, intent, choice, seconds, worth, rank)


def _in_time(fleet: Fleet, racing: list[_Save], running: list[_Save]) -> list[_Save]:
    """The saves worth most that fit their own node's link, and then the store's."""
    by_node: defaultdict[str, tuple[list[_Save], list[_Save]]] = defaultdict(lambda: ([], []))
    for save in (*racing, *running):
        if save.choice is None or save.seconds <= _left(fleet, save) + 1e-6:
            by_node[save.node.name][save.choice is None].append(save)
    chosen = [
        save
        for waiting, started in by_node.values()
        for save in _triage(fleet, waiting, started, _node_share)
    ]
    if chosen and chosen[0].node.info.store_bandwidth:
        return _triage(fleet, chosen, running, _store_share)
    return chosen


def _triage(
    fleet: Fleet, waiting: list[_Save], started: list[_Save], share: Callable[[Fleet, _Save], float]
) -> list[_Save]:
    busy = sum(each.seconds * share(fleet, each) for each in started)
    by_uid = {each.job.uid: each for each in waiting}
    candidates = [
        deadline_selection.Candidate(
            uid, each.seconds * share(fleet, each), _left(fleet, each) - busy, each.worth
        )
        for uid, each in by_uid.items()
    ]
    return [by_uid[each.name] for each in fleet.triage(candidates)]


def _node_share(fleet: Fleet, save: _Save) -> float:
    return 1 / save.node.info.parallel_saves


def _store_share(fleet: Fleet, save: _Save) -> float:
    rate = sum(estimates.save_rate(fleet, node) for node in save.nodes)
    return min(rate / (save.node.info.store_bandwidth or math.inf), 1.0)


def _left(fleet: Fleet, save: _Save) -> float:
    return (save.intent.deadline or fleet.now) - fleet.now


def _report_late(fleet: Fleet, save: _Save) -> None:
    job = save.job
    kept = job.good_checkpoints
    fallback = f"falls back on checkpoint {kept[0].number}" if kept else "has no checkpoint"
    why = f"its save is expected to miss the deadline; if the node goes first, it {fallback}"
    if job.reason != why:
        job.reason = why
        fleet.out.records["jobs", job.uid] = None
        need, left = format_duration(save.seconds), format_duration(_left(fleet, save))
        message = f"{why} (it needs {need}; {left} is left, for the saves that keep the most work)"
        fleet.say(job, "late", message, intent=save.intent, figures={"estimate": save.seconds})
