"""Tells each node beforehand what the rules would do about a reclaim, so that it can act alone."""

import math

from decamp.events.commands import OfflineSave, OfflineSaves
from decamp.events.model import MemberId, Method
from decamp.events.pods import PODS
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import evaluation
from decamp.policy.core.nodes import allocations, liveness
from decamp.policy.core.outputs import commands
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import SPOT_NOTICE, Node
from decamp.policy.core.state.run import Run, SavingOffline
from decamp.rules import EventFacts, Facts, Rule

_REFRESH = 300.0
_WHILE_HANDLING = -math.inf
"""In place of the time of a command that says `handling`, which is never up to date."""


def kinds_for(node: Node) -> tuple[str, ...]:
    """List the kinds of notice that the node can see for itself, the commonest first."""
    if PODS in node.info.features:
        return "job.preempt", "spot.reclaim"
    return ("job.preempt",) if node.info.allocation else ("spot.reclaim",)


def on_heartbeat(fleet: Fleet, node: Node) -> None:
    stale = fleet.now >= fleet.liveness[node.name].offline_saves_sent + _REFRESH
    if (stale or _is_handling(node)) and _takes_offline_saves(fleet, node):
        fleet.due.offline_saves[node.name] = None


def reconcile(fleet: Fleet, node: Node) -> None:
    """Tell a node at once that its reclaim is over, or it would go on to save its jobs."""
    if fleet.liveness[node.name].offline_saves_sent == _WHILE_HANDLING and not _is_handling(node):
        fleet.due.offline_saves[node.name] = None


def send(fleet: Fleet, name: str) -> None:
    node = fleet.nodes.get(name)
    if node and node.lost_at is None and _takes_offline_saves(fleet, node):
        runs = [(job, job.run) for job in fleet.jobs_at(node) if job.run]
        runs.sort(key=lambda each: -_value_per_second(fleet, *each))
        saves = tuple(filter(None, (_offline_save(fleet, node, job, run) for job, run in runs)))
        handling = _is_handling(node)
        command = OfflineSaves(saves=saves, handling=handling, **commands.address(fleet, node))
        fleet.out.commands.append(command)
        fleet.liveness[name].offline_saves_sent = _WHILE_HANDLING if handling else fleet.now


def intent_after(fleet: Fleet, job: Job, run: Run) -> Intent:
    """Decide what follows a final save that the engine did not ask for."""
    name, certain = _reclaimed(fleet, job, run)
    if name is None or not _watches(node := fleet.nodes[name]):
        fleet.record(
            job,
            "notice",
            f"{run.node} has saved and stopped it, on a command that is no longer on record",
        )
        return Intent("recover", "manual")
    known, event = _facts_of(fleet, job, node, kinds_for(node)[-1 if node.under_reclaim else 0])
    what = "its allocation end" if node.info.allocation else "a reclaim or a shutdown"
    what = "its pod or its machine being taken away" if job.spec.pod else what
    fleet.record(job, "notice", f"{name} saw {what}, and saved it unasked", cause=event.kind)
    intent = evaluation.intent_after_loss(fleet, job, known, event) or Intent("recover", event.kind)
    intent.exclude_origin = certain  # The notice itself may still be on its way.
    intent.at = (name,) if job.is_gang else intent.at
    allocations.vacate(fleet, node.name)
    return intent


def _reclaimed(fleet: Fleet, job: Job, run: Run) -> tuple[str | None, bool]:
    """Name the node that would have begun an offline save, and say whether it can be no other."""
    if not job.is_gang:
        return run.node, True
    if isinstance(run.phase, SavingOffline) and run.phase.asked_by is not None:
        return run.nodes[run.phase.asked_by], True
    unheard = (*(it.node for it in run.members if it.given_up), *liveness.silent_nodes(fleet, run))
    watching = (name for name in unheard if fleet.nodes[name].info.watches)
    return next(watching, None) if run.offline_checkpoint else None, False


def _watches(node: Node) -> bool:
    return node.info.watches or PODS in node.info.features


def _takes_offline_saves(fleet: Fleet, node: Node) -> bool:
    """Whether the node can see a reclaim, or has a member of a gang whose other nodes can."""
    return _watches(node) or any(
        job.is_gang and job.run and job.run.offline_checkpoint and node.name in job.run.nodes
        for job in fleet.jobs_at(node)
    )


def _is_handling(node: Node) -> bool:
    """Whether the engine is acting on a notice that the node may have seen for itself."""
    return any(
        each.kind in kinds_for(node) and (each.job is None or each.kind == "job.preempt")
        for each in node.conditions.values()
    )


def _offline_save(fleet: Fleet, node: Node, job: Job, run: Run) -> OfflineSave | None:
    if node.name not in run.nodes or run.started is None or not _all_can_join(fleet, job, run):
        return None
    armed = {kind: it for kind in kinds_for(node) if (it := _on(fleet, node, job, run, kind))}
    rule, method = next(iter(armed.values()), None) or (None, "application")
    if run.offline_checkpoint is None and rule:
        run.offline_checkpoint = job.next_serial()
        fleet.due.offline_saves.update((name, None) for name in run.nodes if name != node.name)
        fleet.update(job)
    if run.offline_checkpoint is None or not (rule or job.is_gang):
        return None
    return OfflineSave(
        member=MemberId(job=job.uid, epoch=run.epoch, rank=run.nodes.index(node.name)),
        checkpoint=run.offline_checkpoint,
        method=method,
        after=(rule.for_ if rule else None) or 0.0,
        before=rule.before if rule else None,
        gang=job.is_gang,
        only_joins=rule is None,
        kinds=tuple(armed) if job.spec.pod else (),
    )


def _all_can_join(fleet: Fleet, job: Job, run: Run) -> bool:
    infos = (fleet.nodes[name].info for name in run.present)
    return not job.is_gang or all(OfflineSave.GANG_FEATURE in each.features for each in infos)


def _on(fleet: Fleet, node: Node, job: Job, run: Run, kind: str) -> tuple[Rule, Method] | None:
    """Return the rule and the method by which the node is to save the job on such a notice."""
    if not _watches(node):
        return None
    rules = fleet.rules
    rule = (rules.match_for_all(kind) or rules.match(_facts_of(fleet, job, node, kind)[0])).rule
    if rule is None or rule.do not in ("migrate", "suspend"):
        return None
    choice = methods.choose(fleet, job, run, Intent("migrate", kind, rule.name, method=rule.method))
    # A gang's nodes get their lists at different times, so with a choice they might not agree.
    if isinstance(choice, Failure) or (job.is_gang and choice.method != "application"):
        return None
    return rule, choice.method


def _facts_of(fleet: Fleet, job: Job, node: Node, kind: str) -> tuple[Facts, EventFacts]:
    window = node.notice_window or SPOT_NOTICE
    event = EventFacts(kind=kind, since=fleet.now, deadline=fleet.now + window)
    return rule_context.of_job(fleet, job, rule_context.of_node(fleet, node), event), event


def _value_per_second(fleet: Fleet, job: Job, run: Run) -> float:
    return estimates.value(fleet, job) / estimates.save_seconds(fleet, job, run, None)
