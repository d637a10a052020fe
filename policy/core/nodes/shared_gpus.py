"""Keeps one executor's jobs off the GPUs that a given-up member of another may still hold."""

from decamp.events.model import MemberId
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import offered
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Assignment


def hold_until_stopped(fleet: Fleet, job: Job, node: Node, member: MemberId) -> bool:
    """Have a member of an earlier run stopped, if its node shares GPUs, and say whether it does.

    Its own executor would refuse its GPUs to others, but a neighbour cannot know of it. The record
    of which GPUs it has is gone, so all the free ones wait for its stop.
    """
    if node.lost_at is not None:  # The report is old, and no stop would be confirmed.
        return False
    gpus = (gpu.uuid for gpu in offered(node.info) if gpu.uuid not in fleet.index.holder)
    shared = tuple(gpu for gpu in gpus if len(fleet.index.sharing.get(gpu, ())) > 1)
    if shared:
        job.terminate(Assignment(node.name, shared), member.epoch, member.rank)
        fleet.update(job)
    return bool(shared)
