"""Decides which of the wanted saves start now. It runs again whenever one ends.

Saves compete in a group: their node's, or their store's if its bandwidth is the shared limit. A
gang waits in the group of the node that it must leave, and then takes up room in all its members'
groups.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from decamp.events.reports import Failure
from decamp.events.values import Instant, format_duration
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import budgets
from decamp.policy.core.runs import deadline_selection, saves
from decamp.policy.core.runs.deadline_selection import Selector
from decamp.policy.core.state import index
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Run, Running, Saving

_POLL = 5.0


class _Urgency(IntEnum):
    """A save never waits for a less urgent one."""

    RACING = 0
    UNLIKELY = 1
    """It races over shared bandwidth, and is expected to need more than twice the time left."""
    WANTED = 2
    PERIODIC = 3


@dataclass(slots=True)
class _Save:
    job: Job
    run: Run
    nodes: list[Node]
    """Those of its members that save in this group."""
    intent: Intent
    choice: methods.Choice | None
    """None once it has started."""
    seconds: float
    """Still to go."""
    value: float
    urgency: _Urgency

    @property
    def node(self) -> Node:
        return self.nodes[0]


def add(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    """Queue a save that is wanted, or note one that is running."""
    names = run.present if isinstance(run.phase, Saving) else [run.node_for(intent)]
    fleet.saves.add(job, intent, (_group(fleet.nodes[name]) for name in names))


def admit(fleet: Fleet, group: str, select: Selector) -> None:
    """Start those of a group's saves that should run now, and say why the others wait."""
    wanted = fleet.saves.in_group(group)
    entries = [_entry(fleet, fleet.jobs[uid], intent, group) for uid, intent in wanted.items()]
    running = [each for each in entries if each and each.choice is None]
    waiting = [each for each in entries if each and each.choice is not None]
    if not waiting:
        return
    racing = [each for each in waiting if each.urgency is _Urgency.RACING]
    chosen = _in_time(
        fleet, racing, [it for it in running if it.urgency is _Urgency.RACING], select
    )
    chosen_uids = {each.job.uid for each in chosen}
    rest = [each for each in waiting if each.job.uid not in chosen_uids]
    rest.sort(key=lambda each: (each.urgency, -each.value / max(each.seconds, 1e-6)))

    bandwidth = _Bandwidth(fleet, running)
    blocked = False
    for save in chosen:
        if not bandwidth.start(save):
            blocked = True
            fleet.hold(save.job, "its save will be in time, and waits its turn", save.intent)
    for save in rest:
        if save.urgency < _Urgency.WANTED:
            # It will probably be late, but with the bandwidth idle there is nothing to lose.
            if blocked or not bandwidth.start(save):
                _report_late(fleet, save)
        elif (blocked or not bandwidth.start(save)) and save.urgency is _Urgency.WANTED:
            fleet.hold(save.job, "its save waits for another to finish", save.intent)


def admit_by_deadline(fleet: Fleet, group: str) -> None:
    """Start the earliest deadlines first, with no estimates, in a group whose planning is
    quarantined.
    """
    wanted = fleet.saves.in_group(group)
    running: Counter[tuple[str, bool]] = Counter()

    def place(uid: str) -> tuple[bool, float]:
        run = fleet.jobs[uid].run
        return not (run and isinstance(run.phase, Saving)), wanted[uid].deadline or math.inf

    for uid in fleet.each("job", sorted(wanted, key=place)):
        job, intent = fleet.jobs[uid], wanted[uid]
        if (run := job.run) is None:
            continue
        node = fleet.nodes[run.node_for(intent)]
        queue = node.name, intent.deadline is not None  # A rescue waits only for other rescues.
        if isinstance(run.phase, Running):
            choice = methods.choose(fleet, job, run, intent)
            if running[queue] >= node.info.parallel_saves or isinstance(choice, Failure):
                continue
            if budgets.why_held(fleet, job, run, intent):
                fleet.due.jobs[uid] = None
                continue
            saves.begin(fleet, job, run, intent, choice)
        running[queue] += 1


class _Bandwidth:
    """Counts the saves that are running, to know where there is room for another."""

    def __init__(self, fleet: Fleet, running: list[_Save]) -> None:
        self._fleet = fleet
        self._on_node: Counter[tuple[str, _Urgency]] = Counter()
        self._bandwidth = dict.fromkeys(_Urgency, 0.0)
        for save in running:
            self._take(save)

    def start(self, save: _Save) -> bool:
        fleet, info = self._fleet, save.node.info
        if self._on_node[info.name, save.urgency] >= info.parallel_saves:
            return False
        # Start while most of it fits: bandwidth left half idle wastes more than a slight crowding.
        used, limit = self._bandwidth[save.urgency], info.store_bandwidth or math.inf
        if used and used + estimates.save_rate(fleet, save.node) / 2 > limit:
            return False
        if save.urgency is not _Urgency.RACING and _would_crowd_a_rescue(fleet, save):
            fleet.wake(save.job, fleet.now + _POLL)
            return False
        if budgets.why_held(fleet, save.job, save.run, save.intent):
            fleet.due.jobs[save.job.uid] = None
        elif save.choice:
            saves.begin(fleet, save.job, save.run, save.intent, save.choice)
            self._take(save)
            _spare_second_pass(fleet, save)
        return True

    def _take(self, save: _Save) -> None:
        for node in save.nodes:
            rate = estimates.save_rate(self._fleet, node) if node.info.store_bandwidth else 0
            for urgency in _Urgency:
                if urgency >= save.urgency:
                    self._on_node[node.name, urgency] += 1
                    self._bandwidth[urgency] += rate


def _spare_second_pass(fleet: Fleet, save: _Save) -> None:
    """Skip reconciling a job whose save has just begun, and so planning its group again.

    Both would come to the same result, unless the save reaches other groups or a silent node.
    """
    job, run = save.job, save.run
    if isinstance(run.phase, Saving) and not (job.is_gang or save.node.silent):
        del fleet.due.jobs[job.uid]
        fleet.due.commands[job.uid] = None
        fleet.wake(job, _overruns_at(run, run.phase))


def _overruns_at(run: Run, saving: Saving) -> Instant:
    return run.since + 2 * saving.estimate + 2.0


def _group(node: Node) -> str:
    return index.bandwidth_group(node.info)


def _would_crowd_a_rescue(fleet: Fleet, save: _Save) -> bool:
    """Whether a gang's save would slow a rescue in one of the groups that it does not wait in."""
    others = {_group(fleet.nodes[name]) for name in save.run.nodes} - {_group(save.node)}
    return any(map(fleet.saves.has_deadline, others))


def _entry(fleet: Fleet, job: Job, intent: Intent, group: str) -> _Save | None:
    if (run := job.run) is None:
        return None
    names = dict.fromkeys((run.node_for(intent), *run.nodes))
    if not (nodes := [fleet.nodes[name] for name in names if _group(fleet.nodes[name]) == group]):
        return None
    choice = None
    if isinstance(run.phase, Saving):
        # One that overruns this far is stuck, or waits on its job. It is not using the bandwidth.
        if (overrun := _overruns_at(run, run.phase)) <= fleet.now:
            return None
        fleet.wake(job, overrun)
        seconds = max(run.since + run.phase.estimate - fleet.now, 0.0)
    else:
        chosen = methods.choose(fleet, job, run, intent)
        if isinstance(chosen, Failure):
            return None
        choice, seconds = chosen, estimates.save_seconds(fleet, job, run, chosen.method)
    urgency = _Urgency.PERIODIC if intent.cause == "periodic" else _Urgency.WANTED
    if intent.deadline is not None:
        left = intent.deadline - fleet.now
        unlikely = nodes[0].info.store_bandwidth and 0 < 2 * left < seconds
        urgency = _Urgency.UNLIKELY if unlikely else _Urgency.RACING
    value = estimates.value(fleet, job)
    return _Save(job, run, nodes, intent, choice, seconds, value, urgency)


def _in_time(
    fleet: Fleet, racing: list[_Save], running: list[_Save], select: Selector
) -> list[_Save]:
    """Select the most valuable saves that fit their own node's bandwidth, and then the store's."""
    by_node: defaultdict[str, tuple[list[_Save], list[_Save]]] = defaultdict(lambda: ([], []))
    for save in (*racing, *running):
        if save.choice is None or save.seconds <= _left(fleet, save) + 1e-6:
            by_node[save.node.name][save.choice is None].append(save)
    chosen = [
        save
        for waiting, started in by_node.values()
        for save in _select(fleet, waiting, started, _node_share, select)
    ]
    if chosen and chosen[0].node.info.store_bandwidth:
        return _select(fleet, chosen, running, _store_share, select)
    return chosen


def _select(
    fleet: Fleet,
    waiting: list[_Save],
    started: list[_Save],
    share: Callable[[Fleet, _Save], float],
    select: Selector,
) -> list[_Save]:
    busy = sum(each.seconds * share(fleet, each) for each in started)
    by_uid = {each.job.uid: each for each in waiting}
    candidates = [
        deadline_selection.Candidate(
            uid, each.seconds * share(fleet, each), _left(fleet, each) - busy, each.value
        )
        for uid, each in by_uid.items()
    ]
    return [by_uid[each.name] for each in select(candidates)]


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
    fallback = f"falls back on {kept[0]}" if kept else "has no checkpoint"
    why = f"its save is expected to miss the deadline; if the node goes first, it {fallback}"
    if fleet.explain(job, why):
        need, left = format_duration(save.seconds), format_duration(_left(fleet, save))
        message = f"{why} (it needs {need}; {left} is left, for the saves that keep the most work)"
        fleet.record(job, "late", message, intent=save.intent, figures={"estimate": save.seconds})
