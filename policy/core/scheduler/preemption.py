"""When a preempted job may go back to the node that it was told to leave.

No notice says that a scheduler is done with the place. So it is given back when a job ends there,
or else after an hour, once nothing outside the fleet is using the node's GPUs.
"""

from decamp.events.values import Instant
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import StartPlan
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node

_RESERVED_FOR = 3600.0
_IDLE_SHARE = 0.95
"""The share of a GPU's memory that is free when only the driver uses it."""


def bars(fleet: Fleet, job: Job, plan: StartPlan, name: str) -> bool:
    """Whether the job must still keep off this node, which it has left."""
    if job.spec.pod and reserved_until(plan):  # Kubernetes knows when the place is free again.
        return False
    node, until = fleet.nodes.get(name), reserved_until(plan)
    return plan.intent.exclude_origin and not (
        node and until and fleet.now >= until and _is_idle(fleet, node)
    )


def reserved_until(plan: StartPlan) -> Instant | None:
    return plan.since + _RESERVED_FOR if plan.intent.cause == "job.preempt" else None


def job_ended_on(fleet: Fleet, name: str | None) -> None:
    if (node := fleet.nodes.get(name or "")) is None:
        return
    for job in fleet.jobs_at(node):
        if (plan := job.plan) and reserved_until(plan) and plan.leaves(node.name):
            plan.intent.exclude_origin = False
            fleet.update(job)


def _is_idle(fleet: Fleet, node: Node) -> bool:
    free = fleet.liveness[node.name].gpu_free
    return all(
        gpu.uuid in fleet.index.holder or free.get(gpu.uuid, gpu.memory) >= _IDLE_SHARE * gpu.memory
        for gpu in node.info.host.gpus
    )
