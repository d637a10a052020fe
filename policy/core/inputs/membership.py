"""Tracks nodes as they join, fall silent, come back and are lost."""

import itertools
from collections.abc import Callable

from decamp.events.reports import Register
from decamp.events.values import format_duration
from decamp.policy.core.nodes import allocations, conditions, liveness
from decamp.policy.core.outputs import commands
from decamp.policy.core.runs import members
from decamp.policy.core.scheduler.request import NAMED_UP_TO
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Discovered
from decamp.policy.core.state.node import Condition, Node, Rate
from decamp.policy.core.state.observations import NodeLiveness
from decamp.rules import EventFacts

DUPLICATE = (
    "a second executor claims this name and is ignored; give it a name of its own or the first "
    "one's --state-dir, or use `decamp node fence` if the first one's jobs are gone"
)

_SIGN_OF_LIFE = 2.0
"""How long a copy on a node that was only declared lost has to confirm that it stopped."""
_FORGET_LOST = 3600.0
_FORGET_SILENT = 24 * 3600.0

_JOBS_TOLD = 64
"""How many of the queued jobs search again when a small fleet gains a node."""


def register(fleet: Fleet, message: Register) -> None:
    """Take in a node's description of itself, which each executor sends when it connects."""
    info = message.info
    node = fleet.nodes.get(info.name)
    if node is None:
        node = fleet.nodes[info.name] = Node(info, message.at)
        fleet.liveness[info.name] = NodeLiveness(fleet.now)
        fleet.record(node, "joined", "joined the fleet")
        _let_leavers_return(fleet, node)
    elif info.incarnation != node.info.incarnation:
        if _from_the_past(fleet, node, message) or not _replace_executor(fleet, node, message):
            return
    elif message.at < node.registered_at and info != node.info:
        return
    fleet.index.remove_node(node.info)
    if info.host.driver != node.info.host.driver:
        _end_conditions(node, lambda each: each.kind == "driver.upgrade")
    if info.host.store != node.store:
        node.rate = Rate()
    node.info, node.registered_at = info, message.at
    fleet.index.add_node(info)
    fleet.due.offline_saves[info.name] = None
    hear(fleet, node)
    fleet.update_node(node)
    commands.resend(fleet, node)
    if uid := fleet.index.named.get(info.allocation or ""):
        fleet.due.jobs[uid] = None
    if len(fleet.nodes) <= NAMED_UP_TO:
        # If it cannot take them, their decision logs should still say why.
        fleet.due.jobs.update(dict.fromkeys(itertools.islice(fleet.queue, _JOBS_TOLD)))
        fleet.reconcile_soon(
            job for job in fleet.jobs.values() if job.live and not job.proof.elsewhere
        )


def fall_silent(fleet: Fleet, node: Node, why: str) -> None:
    if not node.silent:
        node.conditions["node.silent"] = Condition(
            "node.silent", fleet.now, fleet.now, {}, reason=why
        )
        fleet.record(node, "silent", f"silent: {why}")
        for job in fleet.jobs_at(node):
            if job.live and node.name in job.live.present:
                fleet.record(job, "notice", f"{node.name} is silent: {why}", cause="node.silent")
        fleet.update_node(node)


def lose(fleet: Fleet, node: Node, why: str, *, certain: bool = False) -> None:
    """Take every job off a node. Unless its end is `certain`, tell what may be left to stop."""
    if node.lost_at is None:
        node.lost_at, node.lost_why = fleet.now, why
        fleet.record(node, "lost", f"lost: {why}")
    until = fleet.now if certain or node.silent else fleet.now + _SIGN_OF_LIFE
    event = EventFacts(kind="node.lost", since=fleet.now, reason=why)
    for job in fleet.jobs_at(node):
        if job.run and node.name in job.run.present:
            members.lose(fleet, job, job.run, node, event)
        if isinstance(phase := job.phase, Discovered):
            phase.members = {rank: it for rank, it in phase.members.items() if it.node != node.name}
        for old in job.terminating:
            if old.node == node.name:
                over = until if certain else max(until, liveness.lease_ends(fleet, job, node))
                old.until = min(over, old.until or over)
        over_here = [each for each in job.terminating if each.node == node.name and certain]
        job.terminating = [each for each in job.terminating if each not in over_here]
        if any(place.node == node.name for place in job.reservation):
            job.reservation = []
        fleet.update(job)
    fleet.update_node(node)


def reopen(fleet: Fleet, node: Node) -> str:
    """Withdraw the notices that keep jobs off a node now, and say whether that has opened it."""
    node.lost_at, node.lost_why, node.vacated = None, "", False
    _end_conditions(node, lambda each: conditions.in_force(fleet, each) or bool(each.gpu))
    _let_leavers_return(fleet, node)
    fleet.update_node(node)
    closed = conditions.closed(fleet, node)
    return f"still takes no jobs, as {closed[1]}" if closed else "takes jobs again"


def reconcile(fleet: Fleet, node: Node) -> None:
    """Let time take its effect on a node, and bring the indexes up to date."""
    observed = fleet.liveness[node.name]
    patience = liveness.MISSED_HEARTBEATS * node.info.heartbeat
    if node.lost_at is None and fleet.now >= observed.heard + patience:
        fall_silent(fleet, node, f"no heartbeat for {format_duration(patience)}")
    times = [observed.heard + patience] if node.lost_at is None else []
    for key, condition in list(node.conditions.items()):
        lapses = conditions.lapses_at(fleet, condition)
        if lapses is not None and lapses <= fleet.now:
            del node.conditions[key]
            fleet.update_node(node)
        times += filter(None, (lapses, conditions.closes_at(fleet, condition), condition.deadline))
    if (forget := _forget_at(fleet, node)) is not None:
        if forget <= fleet.now and allocations.is_over(fleet, node):
            allocations.drop_terminating(fleet, node)
        if forget <= fleet.now and not _in_use(fleet, node):
            _forget(fleet, node)
            return
        again = patience if node.info.allocation else _FORGET_LOST
        times.append(forget if forget > fleet.now else fleet.now + again)
    if future := [at for at in times if at > fleet.now]:
        fleet.timers.set(("node", node.name), min(future))
    _reindex(fleet, node)


def _from_the_past(fleet: Fleet, node: Node, message: Register) -> bool:
    """Whether it is from an earlier boot. Clocks get set back, so heartbeats outrank them."""
    earlier = message.info.incarnation in node.past_incarnations or message.at < node.registered_at
    return earlier and not _beats_instead(fleet, node, message)


def _is_recent(fleet: Fleet, node: Node, message: Register) -> bool:
    """Whether, by the engine's clock, it was written since the node was last heard.

    Two boots' clocks may differ by any amount, so their times alone do not say which came later.
    """
    return fleet.liveness[node.name].heard <= message.at <= fleet.now + node.info.heartbeat


def _beats_instead(fleet: Fleet, node: Node, message: Register) -> bool:
    return node.absent and fleet.liveness[node.name].other == message.info.incarnation


def _replace_executor(fleet: Fleet, node: Node, message: Register) -> bool:
    """Let another executor have the name, unless the first may live: both would run each job."""
    info, observed = message.info, fleet.liveness[node.name]
    rebooted = info.boot_id != node.info.boot_id
    unheard = node.silent or info.state_id == node.info.state_id
    in_use = _in_use(fleet, node)
    if in_use and node.lost_at is None and not (rebooted and unheard):
        if observed.duplicate != info.incarnation:
            observed.duplicate = info.incarnation
            fleet.record(node, "rival", DUPLICATE)
        return False
    if in_use and not (_is_recent(fleet, node, message) or _beats_instead(fleet, node, message)):
        return False  # If it is alive, its next heartbeat has it asked again.
    observed.duplicate = ""
    node.past_incarnations = (
        [*node.past_incarnations[-3:], node.info.incarnation]
        if rebooted and unheard
        else node.past_incarnations
    )
    lose(
        fleet,
        node,
        "it has booted again" if rebooted else "its executor was replaced",
        certain=True,
    )
    node.lost_at, node.lost_why, node.vacated = None, "", False
    was, now = node.info.instance_id, info.instance_id
    if info.allocation or (was and now and was != now):  # Nothing has been said of this one.
        node.conditions, node.cordoned = {}, False
        _let_leavers_return(fleet, node)
    elif rebooted:
        _end_conditions(node, lambda each: _over_with_a_boot(fleet, each))
        _let_leavers_return(fleet, node)
    fleet.record(node, "joined", "joined the fleet again")
    return True


def _over_with_a_boot(fleet: Fleet, condition: Condition) -> bool:
    if condition.kind == "node.drain":
        return False  # Whoever drained the node says when it is fit again.
    return conditions.closes_at(fleet, condition) is None or conditions.in_force(fleet, condition)


def _let_leavers_return(fleet: Fleet, node: Node) -> None:
    """Let the jobs that left a node come back, since it may be the only one that fits them."""
    for job in fleet.jobs_at(node):
        if (plan := job.plan) and plan.intent.exclude_origin and plan.leaves(node.name):
            plan.intent.exclude_origin = False
            fleet.update(job)


def _end_conditions(node: Node, over: Callable[[Condition], bool]) -> None:
    node.conditions = {key: each for key, each in node.conditions.items() if not over(each)}


def hear(fleet: Fleet, node: Node) -> None:
    observed = fleet.liveness[node.name]
    observed.heard, observed.other = fleet.now, ""
    if node.conditions.pop("node.silent", None):
        fleet.record(node, "heard", "sends heartbeats again")
        fleet.update_node(node)
        commands.resend(fleet, node)


def _in_use(fleet: Fleet, node: Node) -> bool:
    return any(
        place.node == node.name
        for job in fleet.jobs_at(node)
        for place in (*(job.run.members if job.run else job.discovered.values()), *job.terminating)
    )


def _forget_at(fleet: Fleet, node: Node) -> float | None:
    if node.info.allocation and node.absent:
        return fleet.liveness[node.name].heard + liveness.MISSED_HEARTBEATS * node.info.heartbeat
    if node.lost_at is not None:
        return max(node.lost_at, fleet.liveness[node.name].heard) + _FORGET_LOST
    if node.silent:
        return node.conditions["node.silent"].since + (
            _FORGET_LOST if node.under_reclaim else _FORGET_SILENT
        )
    return None


def _forget(fleet: Fleet, node: Node) -> None:
    fleet.index.remove_node(node.info)
    node.conditions.clear()
    liveness.track_silence(fleet, node)
    fleet.faulty_gpus.pop(node.name, None)
    fleet.timers.cancel(("node", node.name))
    del fleet.nodes[node.name], fleet.liveness[node.name]
    fleet.journal("nodes", node.name)


def _reindex(fleet: Fleet, node: Node) -> None:
    index, name = fleet.index, node.name
    liveness.track_silence(fleet, node)
    reaching = index.reaching[node.store]
    if node.absent:
        reaching.pop(name, None)
    else:
        reaching[name] = None
        for job in filter(None, map(fleet.jobs.get, fleet.awaiting_store.pop(node.store, ()))):
            fleet.due.commands[job.uid] = None
            if job.plan and job.unconfirmed_checkpoint:
                job.plan.reached = fleet.now
                fleet.update(job)

    faulty = [each.gpu for each in node.conditions.values() if each.gpu and each.runs is None]
    changed = fleet.faulty_gpus.pop(name, []) != faulty
    if faulty:
        fleet.faulty_gpus[name] = faulty
    if conditions.closed(fleet, node):
        if name in index.open or node.conditions:
            fleet.due.jobs.update(index.jobs_at.get(name, {}))
        fleet.due.jobs.update(fleet.queue.nominees.get(name, {}))
        index.close(name)
    elif name not in index.open or changed:
        index.open[name] = None
        fleet.offer(name)
        if len(fleet.nodes) <= NAMED_UP_TO:  # It may be the first node that is worth their wait.
            fleet.due.jobs.update(dict.fromkeys(itertools.islice(fleet.queue, _JOBS_TOLD)))
