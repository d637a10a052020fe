"""Standing orders: what the rules would do about a reclaim, told to the node beforehand."""

import math

from decamp.events.commands import OfflineSave, OfflineSaves
from decamp.events.model import MemberId
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import evaluation
from decamp.policy.core.outputs import commands
from decamp.policy.core.scheduler import allocations
from decamp.policy.core.state import Intent, Job, Node, Run, facts
from decamp.policy.core.state.fleet import Fleet
from decamp.rules import EventFacts, Facts

_REFRESH = 300.0
_WHILE_HANDLING = -math.inf
"""In place of the time of orders that say `handling`, which are never up to date."""


def kind_for(node: Node) -> str:
    """The notice that the node can see for itself."""
    return "job.preempt" if node.info.allocation else "spot.reclaim"


def heard(fleet: Fleet, node: Node) -> None:
    stale = fleet.now >= fleet.pulses[node.name].orders_sent + _REFRESH
    if node.info.watches and (stale or _is_handling(node)):
        fleet.orders_due[node.name] = None


def review(fleet: Fleet, node: Node) -> None:
    """A node must learn at once that its reclaim is over, or it would go on to save its jobs."""
    if fleet.pulses[node.name].orders_sent == _WHILE_HANDLING and not _is_handling(node):
        fleet.orders_due[node.name] = None


def send(fleet: Fleet, name: str) -> None:
    node = fleet.nodes.get(name)
    if node and node.info.watches and node.lost_at is None:
        runs = [(job, job.run) for job in fleet.jobs_at(node) if job.run]
        runs.sort(key=lambda each: -_worth_per_second(fleet, *each))
        orders = tuple(filter(None, (_order(fleet, node, job, run) for job, run in runs)))
        handling = _is_handling(node)
        command = OfflineSaves(saves=orders, handling=handling, **commands.address(fleet, node))
        fleet.out.commands.append(command)
        fleet.pulses[name].orders_sent = _WHILE_HANDLING if handling else fleet.now


def take_up(fleet: Fleet, job: Job, run: Run) -> Intent:
    """What follows a final save that we did not ask for."""
    node = fleet.nodes[run.node]
    if job.is_gang or not node.info.watches:
        fleet.say(job, "notice", f"{run.node} has saved and stopped it, on an order now forgotten")
        return Intent("recover", "manual")
    known, event = _supposing(fleet, job, node)
    what = "its allocation end" if node.info.allocation else "a reclaim or a shutdown"
    fleet.say(job, "notice", f"{run.node} saw {what}, and saved it unasked", cause=event.kind)
    intent = evaluation.after_the_fact(fleet, job, known, event) or Intent("recover", event.kind)
    intent.shun = True  # The notice itself may still be on its way.
    allocations.leave(fleet, node.name)
    return intent


def _is_handling(node: Node) -> bool:
    """To the end of the whole node. A notice about one of its jobs is no such thing."""
    return any(
        each.kind == kind_for(node) and (each.job is None or bool(node.info.allocation))
        for each in node.conditions.values()
    )


def _order(fleet: Fleet, node: Node, job: Job, run: Run) -> OfflineSave | None:
    if job.is_gang or run.node != node.name or run.started is None:
        return None
    rules, kind = fleet.rules, kind_for(node)
    rule = (rules.match_for_all(kind) or rules.match(_supposing(fleet, job, node)[0])).rule
    if rule is None or rule.do not in ("migrate", "suspend"):
        return None
    choice = methods.choose(fleet, job, run, Intent("migrate", kind, rule.name, method=rule.method))
    if isinstance(choice, Failure):
        return None
    if run.offline_checkpoint is None:
        run.offline_checkpoint = job.next_serial()
        fleet.touch(job)
    return OfflineSave(
        member=MemberId(job=job.uid, epoch=run.epoch),
        checkpoint=run.offline_checkpoint,
        method=choice.method,
        after=rule.for_ or 0.0,
        before=rule.before,
    )


def _supposing(fleet: Fleet, job: Job, node: Node) -> tuple[Facts, EventFacts]:
    window = estimates.notice_window(node) or estimates.SPOT_NOTICE
    event = EventFacts(kind=kind_for(node), since=fleet.now, deadline=fleet.now + window)
    return facts.about(fleet, job, facts.of_node(fleet, node), event), event


def _worth_per_second(fleet: Fleet, job: Job, run: Run) -> float:
    return estimates.worth(fleet, job) / estimates.save_seconds(fleet, job, run, None)
