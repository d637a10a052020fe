"""Builds the variables that the rules' conditions see."""

from decamp.policy.core.state import lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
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
    )
    return Facts(now=fleet.now, job=known, node=node, event=event)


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
