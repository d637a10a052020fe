"""Says what a condition means: whom it concerns, when it closes its node, and when it lapses.

A condition is all the notices that say the same thing about a node, or about a job on it.
"""

import math

from decamp.events import xids
from decamp.events.kinds import traits
from decamp.events.values import Instant, format_instant
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Condition, Node
from decamp.policy.core.state.run import Run

_SHUTDOWN_EARLY_BY, _SHUTDOWN_LATE_BY = 120.0, 600.0
_DEFAULT_LEAD = 30 * 60.0
_LAPSE = 3600.0


def is_about_machine(kind: str, xid: int) -> bool:
    return traits(kind).about_machine or (kind == "gpu.fault" and xids.action(xid) == "distrust")


def concerns(condition: Condition, job: Job, run: Run) -> bool:
    if condition.runs is not None:
        return condition.runs.get(job.uid) == run.epoch
    if condition.job not in (None, job.uid):
        return False
    return not condition.gpu or any(condition.gpu in member.gpus for member in run.members)


def key_for(job: Job, node: Node, key: str) -> str:
    """Name a condition for one job. A gang may be under the same one on several nodes."""
    return f"{key} on {node.name}" if job.is_gang else key


def closes_at(fleet: Fleet, condition: Condition) -> Instant | None:
    """Say from when it keeps jobs off its node. A distant date does so once a rule would act."""
    if condition.runs is not None or condition.gpu or condition.kind == "node.silent":
        return None
    deadline = condition.deadline
    at_once = min(condition.since, fleet.now)  # An earlier leader's clock may have been ahead.
    if deadline is None or not traits(condition.kind).scheduled:
        return at_once
    leads = [rule.before for rule in fleet.rules.on(condition.kind) if rule.do != "ignore"]
    if None in leads:
        return at_once
    return deadline - max((lead for lead in leads if lead is not None), default=_DEFAULT_LEAD)


def in_force(fleet: Fleet, condition: Condition) -> bool:
    """Whether it keeps jobs off its node now."""
    at = closes_at(fleet, condition)
    return at is not None and at <= fleet.now


def shutdown_expected(fleet: Fleet, node: Node) -> bool:
    return any(
        traits(each.kind).shuts_down and in_force(fleet, each) for each in node.conditions.values()
    )


def shutdown_near(node: Node, at: Instant) -> bool:
    """Whether its processes may have been told to stop by then, unless that is long overdue."""
    return any(
        -_SHUTDOWN_LATE_BY
        <= (each.deadline or each.since) - at
        <= (math.inf if each.labels.get("shutdown") == "begun" else _SHUTDOWN_EARLY_BY)
        for each in node.conditions.values()
        if traits(each.kind).shuts_down
    )


def lapses_at(fleet: Fleet, condition: Condition) -> Instant | None:
    """Say when it is dropped: an hour after the last moment at which a rule might begin to act."""
    if condition.runs is None and condition.kind != "spot.rebalance":
        return None
    longest_for = max((rule.for_ or 0.0 for rule in fleet.rules.on(condition.kind)), default=0.0)
    return max(condition.round, condition.since + longest_for, condition.deadline or 0.0) + _LAPSE


def closed(fleet: Fleet, node: Node) -> tuple[str, str] | None:
    """Say why a node takes no jobs, as a code and a message."""
    if node.lost_at is not None:
        return "node_lost", f"it is lost: {node.lost_why}"
    if node.silent:
        return "node_silent", "it has stopped sending heartbeats"
    for condition in node.conditions.values():
        if in_force(fleet, condition):
            return "under_notice", f"it is under notice: {describe(condition)}"
    if ("node", node.name) in fleet.quarantined:
        return "set_aside", "it trips a fault in the engine, whose log has more"
    if node.vacated:
        return "allocation_over", "its job has left it"
    if node.cordoned:
        return "cordoned", "it is cordoned"
    return None


def describe(condition: Condition) -> str:
    text = condition.kind
    if condition.xid:
        text += f" (Xid {condition.xid})"
    if condition.gpu:
        text += f" of {condition.gpu}"
    if (deadline := condition.deadline) is not None:
        text += f", due {format_instant(deadline)}"
    return text


def release(fleet: Fleet, node: Node, job: Job, only: str | None = None) -> None:
    """Take a job out of a node's conditions that concern particular runs, or out of only one."""
    for key, condition in list(node.conditions.items()):
        if only in (None, key) and condition.runs and job.uid in condition.runs:
            del condition.runs[job.uid]
            if not condition.runs:
                del node.conditions[key]
            fleet.journal("nodes", node.name)
