"""Builds the dashboard's data: one screenful of the fleet, filtered, sorted and paged.

The format is private to the dashboard and the engine. Jobs appear only as a `JobStatus`, which
holds neither their command nor their environment.
"""

import bisect
import math
from collections.abc import Callable, Iterable
from typing import Any, Generic, Literal, TypeVar

from pydantic import Field

from decamp.events.api import CallsStatus, Decision, JobStatus, NodeStatus, SourceStatus
from decamp.events.model import JobState, NodeState
from decamp.events.values import Instant, Model, format_duration
from decamp.policy.core.nodes import allocations
from decamp.policy.core.queries import status
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Running
from decamp.policy.engine.background import Scan, steps
from decamp.policy.engine.fleet_stats import FleetStats, is_listed
from decamp.rules import Rule

T = TypeVar("T")
Row = TypeVar("Row", bound=Model)
Place = tuple[Any, ...]
"""A row's sort key, which ends with the job's UID or the node's name."""

_LATEST = 12
_JOB_URGENCY = {
    JobState.RESTORING: 0,
    JobState.WAITING: 2,
    JobState.PENDING: 2,
    JobState.RUNNING: 5,
    JobState.CHECKPOINTING: 5,
    JobState.SUSPENDED: 6,
    JobState.FAILED: 7,
}
_ON_ITS_WAY, _UNDER_NOTICE, _TOO_SLOW, _OVER = 0, 1, 4, 8
_NODE_URGENCY = {NodeState.SILENT: 1, NodeState.DRAINING: 2, NodeState.READY: 4, NodeState.LOST: 5}
_COUNTING_DOWN, _FOREWARNED = 0, 3


class DashboardQuery(Model):
    text: str = Field(default="", max_length=256)
    """The search words, all of which a row must contain."""
    jobs: JobState | Literal["unfit"] | None = None
    nodes: NodeState | None = None
    sort: Literal["urgency", "name", "risk", "gpus", "since"] = "urgency"
    job_page: int = Field(default=0, ge=0, le=10**6)
    node_page: int = Field(default=0, ge=0, le=10**6)
    rows: int = Field(default=12, ge=1, le=100)
    job: str | None = Field(default=None, max_length=253)
    """The job whose history is open."""
    node: str | None = Field(default=None, max_length=253)


class Rows(Model, Generic[Row]):
    rows: tuple[Row, ...]
    matching: int
    page: int


class RuleStatus(Model):
    name: str
    on: str
    when: str | None
    do: str
    fired: int
    errors: int


class DashboardView(Model):
    now: Instant
    cost: float
    """The engine's CPU seconds for this view, from which the dashboard sets its refresh rate."""
    stats: FleetStats = Field(alias="census")
    jobs: Rows[JobStatus]
    nodes: Rows[NodeStatus]
    job: JobStatus | None
    node: NodeStatus | None
    rules: tuple[RuleStatus, ...]
    latest: tuple[Decision, ...]
    deaf: tuple[SourceStatus, ...]
    aside: tuple[str, ...]
    calls: tuple[CallsStatus, ...]
    """Those that are failing or were dropped."""


def jobs(fleet: Fleet, asked: DashboardQuery, too_slow: set[str]) -> Scan[Rows[JobStatus]]:
    words = asked.text.lower().split()

    def place(job: Job) -> Place | None:
        chosen = job.uid in too_slow if asked.jobs == "unfit" else asked.jobs in (None, job.state)
        if not (chosen and is_listed(fleet, job)) or (words and not _holds(_of_job(job), words)):
            return None
        return *_job_order(fleet, job, asked.sort, too_slow), job.spec.name, job.uid

    places, matching, page = yield from _page(fleet.jobs.values(), place, asked.job_page, asked)
    rows = []
    for *_, uid in places:
        if job := fleet.jobs.get(uid):
            rows.append(status.job_status(fleet, job))
        yield
    return Rows[JobStatus](rows=tuple(rows), matching=matching, page=page)


def nodes(fleet: Fleet, asked: DashboardQuery) -> Scan[Rows[NodeStatus]]:
    words = asked.text.lower().split()

    def place(node: Node) -> Place | None:
        state = status.node_state(fleet, node)[0]
        chosen = asked.nodes in (None, state) and not allocations.is_over(fleet, node)
        if not chosen or (words and not _holds(_of_node(node, state), words)):
            return None
        return *_node_order(fleet, node, state), node.name

    places, matching, page = yield from _page(fleet.nodes.values(), place, asked.node_page, asked)
    rows = []
    for *_, name in places:
        if node := fleet.nodes.get(name):
            rows.append(status.node_status(fleet, node))
        yield
    return Rows[NodeStatus](rows=tuple(rows), matching=matching, page=page)


def opened(fleet: Fleet, asked: DashboardQuery) -> Scan[tuple[JobStatus | None, NodeStatus | None]]:
    yield
    job = fleet.jobs.get(fleet.index.named.get(asked.job or "", ""))
    node = fleet.nodes.get(asked.node or "")
    return (
        status.job_status(fleet, job) if job else None,
        status.node_status(fleet, node) if node else None,
    )


def rules(fleet: Fleet) -> tuple[RuleStatus, ...]:
    return tuple(
        RuleStatus(
            name=rule.name,
            on=_occasion(rule),
            when=condition.text if (condition := rule.when or rule.while_) else None,
            do=", ".join(filter(None, (rule.do, "call" if rule.call else None))),
            fired=fleet.state.stats.fired.get(rule.name, 0),
            errors=fleet.rule_errors[rule.name],
        )
        for rule in fleet.rules.rules
    )


def latest(decisions: Iterable[Decision], asked: DashboardQuery) -> Scan[tuple[Decision, ...]]:
    words, found = asked.text.lower().split(), []
    for some in steps(decisions):
        found += [each for each in some if _holds((each.job, each.node, each.cause), words)]
        if len(found) >= _LATEST:
            break
        yield
    return tuple(each.model_copy(update={"reasons": ()}) for each in found[:_LATEST])


def _page(
    rows: Iterable[T], place: Callable[[T], Place | None], page: int, asked: DashboardQuery
) -> Scan[tuple[list[Place], int, int]]:
    """Return a page (at most the last), the match count and the page number, with no full sort."""
    best: list[Place] = []
    most, matching = (page + 1) * asked.rows, 0
    for some in steps(rows):
        for found in filter(None, map(place, some)):
            matching += 1
            if len(best) < most or found < best[-1]:
                bisect.insort(best, found)
                del best[most:]
        yield
    page = min(page, max(matching - 1, 0) // asked.rows)
    return best[page * asked.rows :], matching, page


def _job_order(fleet: Fleet, job: Job, sort: str, too_slow: set[str]) -> Place:
    match sort:
        case "name":
            return ()
        case "gpus":
            return (-job.total_gpus,)
        case "since":
            return (-job.since,)
        case "risk":
            return (_unsaved_since(fleet, job),)
    if (run := job.live) is None:
        return _JOB_URGENCY.get(job.state, _OVER), -job.since
    if not isinstance(run.phase, Running) and (run.intent is None or run.intent.leaves):
        urgency = _ON_ITS_WAY
    elif any(name not in fleet.index.open for name in run.nodes):
        urgency = _UNDER_NOTICE
    else:
        urgency = _TOO_SLOW if job.uid in too_slow else _JOB_URGENCY[JobState.RUNNING]
    return urgency, _unsaved_since(fleet, job)


def _unsaved_since(fleet: Fleet, job: Job) -> Instant:
    """Return a sort key for work at risk that, unlike the amount, stays fixed during a scan."""
    return fleet.now - job.work_at_risk(fleet.now) if job.live else math.inf


def _node_order(fleet: Fleet, node: Node, state: NodeState) -> Place:
    if not node.conditions or state is NodeState.LOST:
        return _NODE_URGENCY[state], math.inf
    due = min(each.deadline or math.inf for each in node.conditions.values())
    if state is NodeState.READY:
        return _FOREWARNED, due
    return _COUNTING_DOWN if fleet.now < due < math.inf else _NODE_URGENCY[state], due


def _of_job(job: Job) -> Iterable[str | None]:
    where = job.run.nodes if job.run else (job.last_node,)
    return job.spec.name, job.state, *where, *map("=".join, job.spec.labels.items())


def _of_node(node: Node, state: NodeState) -> Iterable[str | None]:
    kinds = (each.kind for each in node.conditions.values())
    labels = map("=".join, node.info.labels.items())
    return node.name, state, node.info.instance_id, node.info.capacity, node.pool, *kinds, *labels


def _holds(texts: Iterable[str | None], words: list[str]) -> bool:
    text = " ".join(filter(None, texts)).lower()
    return all(word in text for word in words)


def _occasion(rule: Rule) -> str:
    if rule.every is None:
        waits = (("before", rule.before), ("for", rule.for_))
        timing = (f"{word} {format_duration(time)}" for word, time in waits if time)
        return ", ".join((*(rule.on or ["while"]), *timing))
    return f"every {rule.every if rule.every == 'auto' else format_duration(rule.every)}"
