"""Allocations: temporary nodes, each of which an outside scheduler has given to one job."""

from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.node import Node


def vacate(fleet: Fleet, name: str | None) -> None:
    """Close an allocation that its job has left, since its executor is about to exit."""
    if (node := fleet.nodes.get(name or "")) and node.info.allocation:
        node.vacated = True
        fleet.index.close(node.name)
        fleet.update_node(node)


def is_over(fleet: Fleet, node: Node) -> bool:
    if node.info.allocation is None or not (node.vacated or node.absent):
        return False
    return not any(job.run and node.name in job.run.present for job in fleet.jobs_at(node))


def drop_terminating(fleet: Fleet, node: Node) -> None:
    """Forget the members there. Nobody is left to confirm a stop, and the GPUs go to others."""
    for job in fleet.jobs_at(node):
        job.terminating = [each for each in job.terminating if each.node != node.name or each.until]
        fleet.update(job)
