"""Queues a suspended job again, for a `while` rule or for a client that has connected to it."""

from decamp.events.reports import ListenerState
from decamp.policy.core.intents import budgets, triggers
from decamp.policy.core.runs import transitions
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import Job, Suspended
from decamp.policy.core.state.node import Node
from decamp.rules import NodeFacts, Restore


def plan_for(fleet: Fleet, job: Job, intent: Intent) -> StartPlan:
    """Plan a job's next start. If a rule suspended it, that rule's `restore` applies."""
    plan = StartPlan(intent, fleet.now)
    earlier = job.phase.resume_plan if isinstance(job.phase, Suspended) else None
    if earlier and earlier.intent.rule:
        intent.rule, intent.event = earlier.intent.rule, earlier.intent.event
        plan.origin = earlier.origin
    return plan


def by_rule(fleet: Fleet, job: Job) -> None:
    for rule, _ in triggers.due(fleet, job):
        if rule.do != "resume":
            continue
        intent = Intent("recover", triggers.CAUSE, rule.name)
        if why := budgets.why_resume_held(fleet, job):
            fleet.hold(job, f"its resume is held: {why}", intent)
            return
        budgets.note_rule_action(fleet, job)
        fleet.record(job, "resumed", f"resumed by rule {rule.name}", intent=intent)
        plan = plan_for(fleet, job, intent)
        if rule.restore != Restore():
            intent.rule, plan.origin = rule.name, plan.origin or NodeFacts(name="")
        _enqueue(fleet, job, plan)
        return


def by_client(fleet: Fleet, node: Node, listener: ListenerState) -> None:
    job = fleet.jobs.get(listener.job)
    if not (job and isinstance(job.phase, Suspended) and node.name in job.listeners):
        return
    if listener.waiting and job.manual_intent is None:
        job.rule_actions = []  # Someone wants it, so this is no flapping.
        message = f"resumed, as a client has connected on {node.name}"
        fleet.record(job, "resumed", message, cause="client", node=node.name)
        plan = plan_for(fleet, job, Intent("recover", "client", to=node.name))
        plan.pinned = listener.local
        _enqueue(fleet, job, plan)


def _enqueue(fleet: Fleet, job: Job, plan: StartPlan) -> None:
    job.restarts = 0
    transitions.enqueue(fleet, job, plan)
