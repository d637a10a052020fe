"""Keeps two jobs from having one port or one address."""

from collections.abc import Container

from decamp.events.model import JobSpec
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.index import hosts, machine, node_port
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Assignment


def refuse_port(
    fleet: Fleet, job: Job, node: Node, taken: list[Assignment], without: Container[str]
) -> Failure | None:
    """Refuse a port that is taken. A job may reserve the one it leaves, but not an old copy's."""
    if (port := node_port(job.spec)) is None:
        return None
    names = fleet.index.machines[machine(node.info)]
    itself = [job] if any(place.node in names for place in (*taken, *job.terminating)) else []
    for other in (*itself, *(it for it in users(fleet, job, node) if it.uid not in without)):
        message = f"port {port} is taken there, by {other.name}"
        return Failure(code="port_busy", message=message, kind=FailureKind.TRANSIENT)
    return None


def users(fleet: Fleet, job: Job, node: Node) -> list[Job]:
    """List the other jobs that have this job's port on the node's machine."""
    if (port := node_port(job.spec)) is None:
        return []
    index = fleet.index
    names = index.machines[machine(node.info)]
    near = (
        uid for it in names for at in (index.jobs_at, index.listening) for uid in at.get(it, ())
    )
    return [
        other
        for other in map(fleet.jobs.__getitem__, dict.fromkeys(near))
        if other is not job and node_port(other.spec) == port
        if any(it in names for it in (*(at.node for at in other.assignments), *other.listeners))
    ]


def check_addresses(fleet: Fleet, spec: JobSpec) -> None:
    """Refuse to submit or resume a job whose address another has."""
    for address, other in _address_users(fleet, spec):
        if not other.ended:
            raise Refused(
                f"the address {address} belongs to {other.name}, which is {other.state}; "
                "choose another, or cancel that job"
            )


def address_in_use(fleet: Fleet, job: Job) -> str | None:
    for address, other in _address_users(fleet, job.spec):
        if other is not job and other.assignments:
            return f"its address {address} is still in use by {other.name}"
    return None


def _address_users(fleet: Fleet, spec: JobSpec) -> list[tuple[str, Job]]:
    uids = fleet.index.addresses
    return [(address, fleet.jobs[uid]) for address in hosts(spec) for uid in uids.get(address, ())]
