"""Applies the rules for a GPU fault to a job that crashed before the fault was reported."""

from decamp.policy.core.intents import evaluation
from decamp.policy.core.runs import transitions
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import StartPlan
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Condition, Node
from decamp.policy.core.state.run import Run

_RECENT = 300.0
"""Long enough for a fault to come by way of a scrape and an alert."""


def note_crash(fleet: Fleet, job: Job, run: Run) -> None:
    for member in run.members:
        node = fleet.nodes[member.node]
        node.crashes = {each.uid: node.crashes[each.uid] for each in _still_failed(fleet, node)}
        node.crashes[job.uid] = member.gpus
        fleet.journal("nodes", node.name)


def reconsider(fleet: Fleet, node: Node, fault: Condition) -> None:
    event, origin = rule_context.of_condition(fault), rule_context.of_node(fleet, node)
    for job in _still_failed(fleet, node):
        if fault.job in (None, job.uid) and fault.gpu in ("", *node.crashes[job.uid]):
            del node.crashes[job.uid]
            message = f"a gpu.fault on {node.name} may be why it failed"
            fleet.record(job, "notice", message, cause=fault.kind)
            facts = rule_context.of_job(fleet, job, origin, event)
            intent = evaluation.intent_after_loss(fleet, job, facts, event)
            if intent and intent.action in ("recover", "restart"):
                job.restarts += 1
                transitions.enqueue(fleet, job, StartPlan(intent, fleet.now, origin, job.since))


def _still_failed(fleet: Fleet, node: Node) -> list[Job]:
    """List the jobs that lately crashed here, and were not since resumed, cancelled or replaced."""
    return [
        job
        for job in map(fleet.jobs.get, node.crashes)
        if job
        and fleet.is_resumable(job)
        and (job.is_gang or job.last_node == node.name)
        and fleet.now - job.since <= _RECENT
    ]
