"""Temporary nodes, each of which an outside scheduler has given to one job.

The scheduler places such a job. To move it is to save it, stop it and wait for the next allocation.
"""

from decamp.policy.core.state import Job, Node
from decamp.policy.core.state.fleet import Fleet

WAITING = "it goes on when its scheduler gives it the next allocation"


def awaited(fleet: Fleet, job: Job) -> bool:
    """Whether the job can go nowhere until its scheduler acts."""
    granted = sum(name in fleet.index.open for name in fleet.index.allocations.get(job.name, ()))
    return job.allocated and granted < job.spec.members


def leave(fleet: Fleet, name: str | None) -> None:
    """The job is done with this node, whose executor is about to exit."""
    if (node := fleet.nodes.get(name or "")) and node.info.allocation:
        node.spent = True
        fleet.index.close(node.name)
        fleet.touch_node(node)


def is_over(fleet: Fleet, node: Node) -> bool:
    if node.info.allocation is None or not (node.spent or node.absent):
        return False
    return not any(job.run and node.name in job.run.present for job in fleet.jobs_at(node))


def drop_strays(fleet: Fleet, node: Node) -> None:
    """Nobody is left there to confirm a stop, and the scheduler is giving the cards to others."""
    for job in fleet.jobs_at(node):
        job.strays = [each for each in job.strays if each.node != node.name or each.until]
        fleet.touch(job)
