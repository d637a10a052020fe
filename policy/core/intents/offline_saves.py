"""Tells each node beforehand what the rules would do about a reclaim, so that it can act alone."""

import math

from decamp.events.commands import OfflineSave, OfflineSaves
from decamp.events.model import MemberId
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import evaluation
from decamp.policy.core.nodes import allocations
from decamp.policy.core.outputs import commands
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import SPOT_NOTICE, Node
from decamp.policy.core.state.run import Run
from decamp.rules import EventFacts, Facts

_REFRESH = 300.0
_WHILE_HANDLING = -math.inf
"""In place of the time of a command that says `handling`, which is never up to date."""


def kind_for(node: Node) -> str:
    """Return the kind of notice that the node can see for itself."""
    return "job.preempt" if node.info.allocation else "spot.reclaim"


def on_heartbeat(fleet: Fleet, node: Node) -> None:
    stale = fleet.now >= fleet.liveness[node.name].offline_saves_sent + _REFRESH
    if node.info.watches and (stale or _is_handling(node)):
        fleet.due.offline_saves[node.name] = None


def reconcile(fleet: Fleet, node: Node) -> None:
    """Tell a node at once that its reclaim is over, or it would go on to save its jobs."""
    if fleet.liveness[node.name].offline_saves_sent == _WHILE_HANDLING and not _is_handling(node):
        fleet.due.offline_saves[node.name] = None


def send(fleet: Fleet, name: str) -> None:
    node = fleet.nodes.get(name)
    if node and node.info.watches and node.lost_at is None:
        runs = [(job, job.run) for job in fleet.jobs_at(node) if job.run]
        runs.sort(key=lambda each: -_value_per_second(fleet, *each))
        saves = tuple(filter(None, (_offline_save(fleet, node, job, run) for job, run in runs)))
        handling = _is_handling(node)
        command = OfflineSaves(saves=saves, handling=handling, **commands.address(fleet, node))
        fleet.out.commands.append(command)
        fleet.liveness[name].offline_saves_sent = _WHILE_HANDLING if handling else fleet.now


def intent_after(fleet: Fleet, job: Job, run: Run) -> Intent:
    """Decide what follows a final save that the engine did not ask for."""
    node = fleet.nodes[run.node]
    if job.is_gang or not node.info.watches:
        fleet.record(
            job,
            "notice",
            f"{run.node} has saved and stopped it, on a command that is no longer on record",
        )
        return Intent("recover", "manual")
    known, event = _facts_of_reclaim(fleet, job, node)
    what = "its allocation end" if node.info.allocation else "a reclaim or a shutdown"
    fleet.record(job, "notice", f"{run.node} saw {what}, and saved it unasked", cause=event.kind)
    intent = evaluation.intent_after_loss(fleet, job, known, event) or Intent("recover", event.kind)
    intent.exclude_origin = True  # The notice itself may still be on its way.
    allocations.vacate(fleet, node.name)
    return intent


def _is_handling(node: Node) -> bool:
    """Whether the engine is acting on the end of the whole node, and not of one job."""
    return any(
        each.kind == kind_for(node) and (each.job is None or bool(node.info.allocation))
        for each in node.conditions.values()
    )


def _offline_save(fleet: Fleet, node: Node, job: Job, run: Run) -> OfflineSave | None:
    if job.is_gang or run.node != node.name or run.started is None:
        return None
    rules, kind = fleet.rules, kind_for(node)
    rule = (rules.match_for_all(kind) or rules.match(_facts_of_reclaim(fleet, job, node)[0])).rule
    if rule is None or rule.do not in ("migrate", "suspend"):
        return None
    choice = methods.choose(fleet, job, run, Intent("migrate", kind, rule.name, method=rule.method))
    if isinstance(choice, Failure):
        return None
    if run.offline_checkpoint is None:
        run.offline_checkpoint = job.next_serial()
        fleet.update(job)
    return OfflineSave(
        member=MemberId(job=job.uid, epoch=run.epoch),
        checkpoint=run.offline_checkpoint,
        method=choice.method,
        after=rule.for_ or 0.0,
        before=rule.before,
    )


def _facts_of_reclaim(fleet: Fleet, job: Job, node: Node) -> tuple[Facts, EventFacts]:
    window = node.notice_window or SPOT_NOTICE
    event = EventFacts(kind=kind_for(node), since=fleet.now, deadline=fleet.now + window)
    return rule_context.of_job(fleet, job, rule_context.of_node(fleet, node), event), event


def _value_per_second(fleet: Fleet, job: Job, run: Run) -> float:
    return estimates.value(fleet, job) / estimates.save_seconds(fleet, job, run, None)
