"""Nodes joining, falling silent, coming back and being lost."""

from collections.abc import Callable

from decamp.events.commands import Reregister
from decamp.events.reports import Heartbeat, Register
from decamp.events.unsupported import refusal_for
from decamp.events.values import format_duration
from decamp.policy.core.intents import offline_saves
from decamp.policy.core.nodes import conditions, liveness
from decamp.policy.core.outputs import commands
from decamp.policy.core.runs import lifecycle
from decamp.policy.core.scheduler import allocations
from decamp.policy.core.scheduler.request import NAMED_UP_TO
from decamp.policy.core.state import Condition, Node, Rate, Step
from decamp.policy.core.state.fleet import Fleet, NodeLiveness
from decamp.rules import EventFacts

RIVAL = (
    "a second executor claims this name and is ignored; give it a name of its own or the first "
    "one's --state-dir, or use `decamp node fence` if the first one's jobs are gone"
)

_SIGN_OF_LIFE = 2.0
"""How long a copy on a node that was only declared lost has to confirm that it stopped."""
_FORGET_LOST = 3600.0
_FORGET_SILENT = 24 * 3600.0
_NOTICEABLE_BYTES = 256 * 2**20


def hello(fleet: Fleet, message: Register) -> None:
    info = message.info
    node = fleet.nodes.get(info.name)
    if node is None:
        node = fleet.nodes[info.name] = Node(info, message.at)
        fleet.pulses[info.name] = NodeLiveness(fleet.now)
        fleet.say(node, "joined", "joined the fleet")
        _let_leavers_return(fleet, node)
    elif info.incarnation != node.info.incarnation:
        if _from_the_past(fleet, node, message) or not _succeed(fleet, node, message):
            return
    elif message.at < node.hello_at and info != node.info:
        return
    fleet.index.remove_node(node.info)
    if info.host.driver != node.info.host.driver:
        _end_conditions(node, lambda each: each.kind == "driver.upgrade")
    if info.host.store != node.info.host.store:
        node.rate = Rate()
    node.info, node.hello_at = info, message.at
    fleet.index.add_node(info)
    fleet.orders_due[info.name] = None
    _hear(fleet, node)
    fleet.touch_node(node)
    commands.resend(fleet, node)
    if uid := fleet.index.named.get(info.allocation or ""):
        fleet.jobs_due[uid] = None
    if len(fleet.nodes) <= NAMED_UP_TO:
        # If it cannot take them, their stories should still say why.
        fleet.jobs_due.update(
            (uid, None) for queue in fleet.queues.values() for *_, uid in queue[:32]
        )
        fleet.look_at(job for job in fleet.jobs.values() if job.live and not job.proof.elsewhere)


def heartbeat(fleet: Fleet, beat: Heartbeat) -> None:
    node = fleet.nodes.get(beat.node)
    if node is None or node.info.incarnation != beat.incarnation:
        if node:
            fleet.pulses[node.name].other = beat.incarnation
        if node is None or beat.incarnation not in node.former or node.absent:
            fleet.out.commands.append(Reregister(node=beat.node))
        return
    _hear(fleet, node)
    pulse = fleet.pulses[node.name]
    pulse.skew = max(beat.at - fleet.now, 0.0)
    _note_refusals(fleet, pulse, beat)
    was, pulse.gpu_free = pulse.gpu_free, dict(beat.gpu_free)
    if any(free - was.get(card, free) > _NOTICEABLE_BYTES for card, free in beat.gpu_free.items()):
        fleet.offer(node.name)
    commands.reconcile(fleet, node, beat)
    offline_saves.heard(fleet, node)


def fall_silent(fleet: Fleet, node: Node, why: str) -> None:
    if not node.silent:
        node.conditions["node.silent"] = Condition(
            "node.silent", fleet.now, fleet.now, {}, reason=why
        )
        fleet.say(node, "silent", f"silent: {why}")
        for job in fleet.jobs_at(node):
            if job.live and node.name in job.live.present:
                fleet.say(job, "notice", f"{node.name} is silent: {why}", cause="node.silent")
        fleet.touch_node(node)


def lose(fleet: Fleet, node: Node, why: str, *, certain: bool = False) -> None:
    """Take every job off a node. Unless its end is `certain`, tell what may be left to stop."""
    if node.lost_at is None:
        node.lost_at, node.lost_why = fleet.now, why
        fleet.say(node, "lost", f"lost: {why}")
    until = fleet.now if certain or node.silent else fleet.now + _SIGN_OF_LIFE
    event = EventFacts(kind="node.lost", since=fleet.now, reason=why)
    for job in fleet.jobs_at(node):
        if job.run and node.name in job.run.present:
            lifecycle.lose(fleet, job, job.run, node, event)
        job.found = {rank: each for rank, each in job.found.items() if each.node != node.name}
        for stray in job.strays:
            if stray.node == node.name:
                over = until if certain else max(until, liveness.lease_ends(fleet, job, node))
                stray.until = min(over, stray.until or over)
        over_here = [each for each in job.strays if each.node == node.name and certain]
        job.strays = [each for each in job.strays if each not in over_here]
        if any(seat.node == node.name for seat in job.berth):
            job.berth = []
        fleet.touch(job)
    fleet.touch_node(node)


def reopen(fleet: Fleet, node: Node) -> str:
    """Withdraw the notices that keep jobs off a node now, and say whether that has opened it."""
    node.lost_at, node.lost_why, node.spent = None, "", False
    _end_conditions(node, lambda each: conditions.in_force(fleet, each) or bool(each.gpu))
    _let_leavers_return(fleet, node)
    fleet.touch_node(node)
    closed = conditions.closed(fleet, node)
    return f"still takes no jobs, as {closed[1]}" if closed else "takes jobs again"


def review(fleet: Fleet, node: Node) -> None:
    """Let time take its effect on a node, and bring the indexes up to date."""
    pulse = fleet.pulses[node.name]
    patience = liveness.MISSED_HEARTBEATS * node.info.heartbeat
    if node.lost_at is None and fleet.now >= pulse.heard + patience:
        fall_silent(fleet, node, f"no heartbeat for {format_duration(patience)}")
    times = [pulse.heard + patience] if node.lost_at is None else []
    for key, condition in list(node.conditions.items()):
        lapses = conditions.lapses_at(fleet, condition)
        if lapses is not None and lapses <= fleet.now:
            del node.conditions[key]
            fleet.touch_node(node)
        times += filter(None, (lapses, conditions.closes_at(fleet, condition), condition.deadline))
    if (forget := _forget_at(fleet, node)) is not None:
        if forget <= fleet.now and allocations.is_over(fleet, node):
            allocations.drop_strays(fleet, node)
        if forget <= fleet.now and not _in_use(fleet, node):
            _forget(fleet, node)
            return
        again = patience if node.info.allocation else _FORGET_LOST
        times.append(forget if forget > fleet.now else fleet.now + again)
    if future := [at for at in times if at > fleet.now]:
        fleet.timers.set(("node", node.name), min(future))
    _reindex(fleet, node)


def _note_refusals(fleet: Fleet, pulse: NodeLiveness, beat: Heartbeat) -> None:
    before, pulse.refusals, pulse.warnings = pulse.refusals, {}, {}
    for member_beat in beat.members:
        who, usage = member_beat.member, member_beat.usage
        key, job = (who.job, who.epoch), fleet.jobs.get(who.job)
        if not (job and job.run and job.run.epoch == who.epoch):
            continue
        refusals = usage.refusals or tuple(map(refusal_for, usage.refusal_codes))
        if job.run.step is not Step.RUNNING:  # A save or a restore changes what processes hold.
            refusals = before.get(key, ())
        if refusals:
            pulse.refusals[key] = refusals
        if usage.warnings:
            pulse.warnings[key] = usage.warnings
        if bool(refusals) != (key in before):
            fleet.jobs_due[job.uid] = fleet.orders_due[beat.node] = None
        if key in before and not refusals:  # A rescue that it held up goes on at once.
            job.run.lasting_failures.pop("criu", None)
            job.failed_saves, job.retry_at = 0, 0.0
            fleet.touch(job)


def _from_the_past(fleet: Fleet, node: Node, message: Register) -> bool:
    """Whether a hello is from an earlier boot. Clocks get set back, so heartbeats outrank them."""
    earlier = message.info.incarnation in node.former or message.at < node.hello_at
    return earlier and not _beats_instead(fleet, node, message)


def _is_news(fleet: Fleet, node: Node, message: Register) -> bool:
    """Whether, by our own clock, it was written since the node was last heard.

    Two boots' clocks may differ by any amount, so their hellos alone do not say which came later.
    """
    return fleet.pulses[node.name].heard <= message.at <= fleet.now + node.info.heartbeat


def _beats_instead(fleet: Fleet, node: Node, message: Register) -> bool:
    return node.absent and fleet.pulses[node.name].other == message.info.incarnation


def _succeed(fleet: Fleet, node: Node, message: Register) -> bool:
    """Whether another executor may have the name. Two at once would run each job twice."""
    info, pulse = message.info, fleet.pulses[node.name]
    rebooted = info.boot_id != node.info.boot_id
    unheard = node.silent or info.state_id == node.info.state_id
    in_use = _in_use(fleet, node)
    if in_use and node.lost_at is None and not (rebooted and unheard):
        if pulse.rival != info.incarnation:
            pulse.rival = info.incarnation
            fleet.say(node, "rival", RIVAL)
        return False
    if in_use and not (_is_news(fleet, node, message) or _beats_instead(fleet, node, message)):
        return False  # If it is alive, its next heartbeat has it asked again.
    pulse.rival = ""
    node.former = (
        [*node.former[-3:], node.info.incarnation] if rebooted and unheard else node.former
    )
    lose(
        fleet,
        node,
        "it has booted again" if rebooted else "its executor was replaced",
        certain=True,
    )
    node.lost_at, node.lost_why, node.spent = None, "", False
    was, now = node.info.instance_id, info.instance_id
    if info.allocation or (was and now and was != now):  # Nothing has been said of this one.
        node.conditions, node.cordoned = {}, False
        _let_leavers_return(fleet, node)
    elif rebooted:
        _end_conditions(node, lambda each: _over_with_a_boot(fleet, each))
        _let_leavers_return(fleet, node)
    fleet.say(node, "joined", "joined the fleet again")
    return True


def _over_with_a_boot(fleet: Fleet, condition: Condition) -> bool:
    if condition.kind == "node.drain":
        return False  # Whoever drained the node says when it is fit again.
    return conditions.closes_at(fleet, condition) is None or conditions.in_force(fleet, condition)


def _let_leavers_return(fleet: Fleet, node: Node) -> None:
    """Whatever drove jobs off the node is over, and it may be the only one that fits them."""
    for job in fleet.jobs_at(node):
        if (way := job.comeback) and way.intent.shun and way.leaves(node.name):
            way.intent.shun = False
            fleet.touch(job)


def _end_conditions(node: Node, over: Callable[[Condition], bool]) -> None:
    node.conditions = {key: each for key, each in node.conditions.items() if not over(each)}


def _hear(fleet: Fleet, node: Node) -> None:
    pulse = fleet.pulses[node.name]
    pulse.heard, pulse.other = fleet.now, ""
    if node.conditions.pop("node.silent", None):
        fleet.say(node, "heard", "sends heartbeats again")
        fleet.touch_node(node)
        commands.resend(fleet, node)


def _in_use(fleet: Fleet, node: Node) -> bool:
    return any(
        seat.node == node.name
        for job in fleet.jobs_at(node)
        for seat in (*(job.run.members if job.run else job.found.values()), *job.strays)
    )


def _forget_at(fleet: Fleet, node: Node) -> float | None:
    if node.info.allocation and node.absent:
        return fleet.pulses[node.name].heard + liveness.MISSED_HEARTBEATS * node.info.heartbeat
    if node.lost_at is not None:
        return max(node.lost_at, fleet.pulses[node.name].heard) + _FORGET_LOST
    if node.silent:
        reclaimed = any(each.kind == "spot.reclaim" for each in node.conditions.values())
        return node.conditions["node.silent"].since + (
            _FORGET_LOST if reclaimed else _FORGET_SILENT
        )
    return None


def _forget(fleet: Fleet, node: Node) -> None:
    fleet.index.remove_node(node.info)
    node.conditions.clear()
    liveness.note(fleet, node)
    fleet.faulty_gpus.pop(node.name, None)
    fleet.timers.cancel(("node", node.name))
    del fleet.nodes[node.name], fleet.pulses[node.name]
    fleet.out.records["nodes", node.name] = None


def _reindex(fleet: Fleet, node: Node) -> None:
    index, name = fleet.index, node.name
    liveness.note(fleet, node)
    reaching = index.reaching[node.info.host.store]
    if node.absent:
        reaching.pop(name, None)
    else:
        reaching[name] = None
        for job in filter(None, map(fleet.jobs.get, fleet.cut_off.pop(node.info.host.store, ()))):
            fleet.owing[job.uid] = None
            if job.comeback and job.doubt:
                job.comeback.reached = fleet.now
                fleet.touch(job)

    faulty = [each.gpu for each in node.conditions.values() if each.gpu and each.runs is None]
    mended = fleet.faulty_gpus.pop(name, []) != faulty
    if faulty:
        fleet.faulty_gpus[name] = faulty
    if conditions.closed(fleet, node):
        if name in index.open or node.conditions:
            fleet.jobs_due.update(index.jobs_at.get(name, {}))
        index.close(name)
    elif name not in index.open or mended:
        index.open[name] = None
        fleet.offer(name)
