"""Builds the variables that the rules' conditions see."""

from decamp.policy.core.state import lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import node_port
from decamp.policy.core.state.job import Job, Queued, Suspended
from decamp.policy.core.state.node import Condition, Node
from decamp.rules import EventFacts, Facts, JobFacts, NodeFacts


def of_job(fleet: Fleet, job: Job, node: NodeFacts, event: EventFacts | None) -> Facts:
    spec, run = job.spec, job.run
    known = JobFacts(
        name=spec.name,
        priority=spec.priority,
        labels=spec.labels,
        gpus=spec.gpus,
        members=spec.members,
        owner=spec.owner.uid,
        method=spec.method,
        saves_itself=job.saves_itself,
        size=job.size,
        restarts=job.restarts,
        checkpoints=len(job.good_checkpoints),
        run_time=fleet.now - run.started if run and run.started is not None else 0.0,
        work_at_risk=job.work_at_risk(fleet.now),
        lease_expired=lease_records.has_expired(fleet, job, node.name),
        state=job.state,
        cpus=spec.cpus,
        memory=spec.memory,
        port=node_port(spec) or 0,
        idle_time=idle_time(fleet, job),
        gpu_utilization=gpu_utilization(job),
        wait_time=max(fleet.now - job.phase.plan.since, 0) if isinstance(job.phase, Queued) else 0,
        suspended_by=_suspended_by(job),
        is_pod=spec.pod is not None,
    )
    return Facts(now=fleet.now, job=known, node=node, event=event)


def idle_time(fleet: Fleet, job: Job) -> float:
    """Say for how long all its members have been idle. One that is out of touch may be busy."""
    if (run := job.run) is None:
        return 0.0
    return min(0.0 if fleet.nodes[it.node].silent else it.idle_time for it in run.members)


def gpu_utilization(job: Job) -> int:
    members = job.run.members if job.run else []
    return sum(each.gpu_utilization for each in members) // max(len(members), 1)


def _suspended_by(job: Job) -> str:
    if not isinstance(job.phase, Suspended):
        return ""
    return (job.phase.resume_plan and job.phase.resume_plan.intent.rule) or "hand"


def of_place(fleet: Fleet, job: Job) -> NodeFacts:
    """Describe the node that a job is on, or else the one that it last ran on."""
    name = job.run.node if job.run else job.last_node or ""
    return of_node(fleet, node) if (node := fleet.nodes.get(name)) else NodeFacts(name=name)


def of_node(fleet: Fleet, node: Node) -> NodeFacts:
    info, gpus = node.info, node.info.host.gpus
    return NodeFacts(
        name=info.name,
        capacity=info.capacity,
        pool=node.pool,
        labels=info.labels,
        gpus=len(gpus),
        gpu_type=gpus[0].chip if gpus else "",
        driver=info.host.driver or "",
        price=info.price or 0.0,
        reclaimed=any(
            each.kind == "spot.reclaim" and node.taken_at(each) <= fleet.now
            for each in node.conditions.values()
        ),
    )


def of_condition(condition: Condition) -> EventFacts:
    return EventFacts(
        kind=condition.kind,
        id=next(iter(condition.notices), ""),
        since=condition.since,
        deadline=condition.deadline,
        reason=condition.reason,
        xid=condition.xid,
        gpu=condition.gpu,
        driver=condition.driver,
        labels=condition.labels,
    )
