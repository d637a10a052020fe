"""Finds the place of a job whose processes already run, for `decamp adopt`."""

from decamp.events.model import ADOPT, JobSpec, RunningProcess
from decamp.policy.core.scheduler import feasibility, room
from decamp.policy.core.scheduler.request import PlacementRequest
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.index import offered
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Assignment


def locate(fleet: Fleet, job: Job, process: RunningProcess) -> Assignment:
    """Choose a node on the processes' machine, or refuse. They cannot wait in the queue."""
    spec = job.spec
    _check_spec(spec, process)
    nodes = [fleet.find_node(spec.node)] if spec.node else fleet.nodes.values()
    why = f"{spec.node} is another machine" if spec.node else "no executor runs on its machine"
    for node in (each for each in nodes if each.info.boot_id == process.boot_id):
        if not (refusal := _why_not(fleet, job, process, node)):
            return Assignment(node.name, process.gpus)
        why = f"{node.name} cannot take it: {refusal}"
    raise Refused(f"process {process.pid} is left as it is, because {why}")


def _check_spec(spec: JobSpec, process: RunningProcess) -> None:
    if spec.members > 1 or not spec.gpus == len(process.gpus) == len(set(process.gpus)):
        raise Refused("an adopted job has one member, and exactly the GPUs that it uses")


def _why_not(fleet: Fleet, job: Job, process: RunningProcess, node: Node) -> str | None:
    if ADOPT not in node.info.features:
        return "its executor is too old to adopt a process; upgrade decamp there"
    if node.info.allocation:
        return "it is a scheduler's allocation"
    for gpu in process.gpus:
        if all(each.uuid != gpu for each in offered(node.info)):
            return f"it does not offer {gpu}"
        if holder := fleet.index.holder.get(gpu):
            return f"{gpu} is reserved for {fleet.jobs[holder].name}"
    request = PlacementRequest(job, Intent("recover", "manual"))
    failure = feasibility.refusal(fleet, request, node, []) or room.refuse_busy(
        fleet, request, node
    )
    # The processes have their place already, so it cannot be kept for another job.
    return failure.message if failure and failure.code != room.NOMINATED else None
