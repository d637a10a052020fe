"""What a condition means: whom it concerns, when it closes its node to jobs, and when it lapses."""

import math

from decamp.events import xids
from decamp.events.values import Instant, format_instant
from decamp.policy.core.state import Condition, Job, Node, Run
from decamp.policy.core.state.fleet import Fleet

# These describe the machine, and stand until withdrawn. Others concern the jobs that were there.
_OF_THE_MACHINE = frozenset(
    ("spot.reclaim", "spot.rebalance", "node.maintenance", "node.drain", "driver.upgrade")
)
_SCHEDULED = frozenset(("node.maintenance", "node.drain", "driver.upgrade"))
_ENDS_IN_SHUTDOWN = frozenset(("spot.reclaim", "node.maintenance"))
_SHUTDOWN_EARLY_BY, _SHUTDOWN_LATE_BY = 120.0, 600.0
_DEFAULT_LEAD = 30 * 60.0
_LAPSE = 3600.0


def stands(kind: str, xid: int) -> bool:
    return kind in _OF_THE_MACHINE or (kind == "gpu.fault" and xids.action(xid) == "distrust")


def concerns(condition: Condition, job: Job, run: Run) -> bool:
    if condition.runs is not None:
        return condition.runs.get(job.uid) == run.epoch
    if condition.job not in (None, job.uid):
        return False
    return not condition.gpu or any(condition.gpu in member.gpus for member in run.members)


def key_for(job: Job, node: Node, key: str) -> str:
    """What a job calls a condition. A gang may be under the same one on several nodes."""
    return f"{key} on {node.name}" if job.is_gang else key


def closes_at(fleet: Fleet, condition: Condition) -> Instant | None:
    """A date weeks ahead closes the node only when the first rule would begin to empty it."""
    if condition.runs is not None or condition.gpu or condition.kind == "node.silent":
        return None
    deadline = condition.deadline
    at_once = min(condition.since, fleet.now)  # An earlier leader's clock may have been ahead.
    if deadline is None or condition.kind not in _SCHEDULED:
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
        each.kind in _ENDS_IN_SHUTDOWN and in_force(fleet, each)
        for each in node.conditions.values()
    )


def shutdown_near(node: Node, at: Instant) -> bool:
    """Whether its processes may have been told to stop by then, unless that is long overdue."""
    return any(
        -_SHUTDOWN_LATE_BY
        <= (each.deadline or each.since) - at
        <= (math.inf if each.labels.get("shutdown") == "begun" else _SHUTDOWN_EARLY_BY)
        for each in node.conditions.values()
        if each.kind in _ENDS_IN_SHUTDOWN
    )


def lapses_at(fleet: Fleet, condition: Condition) -> Instant | None:
    """An hour after the last moment at which a rule might begin to act on it."""
    if condition.runs is None and condition.kind != "spot.rebalance":
        return None
    longest_for = max((rule.for_ or 0.0 for rule in fleet.rules.on(condition.kind)), default=0.0)
    return max(condition.round, condition.since + longest_for, condition.deadline or 0.0) + _LAPSE


def closed(fleet: Fleet, node: Node) -> tuple[str, str] | None:
    """Why a node takes no jobs: a code and a message."""
    if node.lost_at is not None:
        return "node_lost", f"it is lost: {node.lost_why}"
    if node.silent:
        return "node_silent", "it has stopped sending heartbeats"
    for condition in node.conditions.values():
        if in_force(fleet, condition):
            return "under_notice", f"it is under notice: {describe(condition)}"
    if ("node", node.name) in fleet.aside:
        return "set_aside", "it trips a fault in the engine, whose log has more"
    if node.spent:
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
    """Have the passing conditions on a node, or only one of them, let go of a job."""
    for key, condition in list(node.conditions.items()):
        if only in (None, key) and condition.runs and job.uid in condition.runs:
            del condition.runs[job.uid]
            if not condition.runs:
                del node.conditions[key]
            fleet.out.records["nodes", node.name] = None
