"""A faulty card often crashes its job before the fault is reported. The rules still apply."""

from decamp.events.model import JobState
from decamp.policy.core.intents import evaluation
from decamp.policy.core.state import Condition, Job, Node, Run, StartPlan, facts
from decamp.policy.core.state.fleet import Fleet

_RECENT = 300.0
"""Long enough for a fault to come by way of a scrape and an alert."""


def note_crash(fleet: Fleet, job: Job, run: Run) -> None:
    for member in run.members:
        node = fleet.nodes[member.node]
        node.crashes = {each.uid: node.crashes[each.uid] for each in _still_failed(fleet, node)}
        node.crashes[job.uid] = member.gpus
        fleet.out.records["nodes", node.name] = None


def reconsider(fleet: Fleet, node: Node, fault: Condition) -> None:
    event, origin = facts.of_condition(fault), facts.of_node(fleet, node)
    for job in _still_failed(fleet, node):
        if fault.job in (None, job.uid) and fault.gpu in ("", *node.crashes[job.uid]):
            del node.crashes[job.uid]
            message = f"a gpu.fault on {node.name} may be why it failed"
            fleet.say(job, "notice", message, cause=fault.kind)
            known = facts.about(fleet, job, origin, event)
            intent = evaluation.after_the_fact(fleet, job, known, event)
            if intent and intent.action in ("recover", "restart"):
                job.comeback = StartPlan(intent, fleet.now, origin, job.since)
                job.restarts += 1
                fleet.set_state(job, JobState.RESTORING, "looking for a node")


def _still_failed(fleet: Fleet, node: Node) -> list[Job]:
    """Not those that someone has since resumed, cancelled or submitted again."""
    return [
        job
        for job in map(fleet.jobs.get, node.crashes)
        if job
        and fleet.is_resumable(job)
        and (job.is_gang or job.last_node == node.name)
        and fleet.now - job.since <= _RECENT
    ]
