"""Keeps two jobs from having one port or one address."""

from decamp.events.model import JobSpec
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.index import hosts, machine, node_port
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Assignment


def refuse_port(fleet: Fleet, job: Job, node: Node, taken: list[Assignment]) -> Failure | None:
    """Refuse a port that is taken. A job may reserve the one it leaves, but not an old copy's."""
    if (port := node_port(job.spec)) is None:
        return None
    names = fleet.index.machines[machine(node.info)]
    for other in (job, *(each for name in names for each in fleet.jobs_at(fleet.nodes[name]))):
        places = [*taken, *job.terminating] if other is job else other.assignments
        if node_port(other.spec) == port and any(place.node in names for place in places):
            message = f"port {port} is taken there, by {other.name}"
            return Failure(code="port_busy", message=message, kind=FailureKind.TRANSIENT)
    return None


def check_addresses(fleet: Fleet, spec: JobSpec) -> None:
    """Refuse to submit or resume a job whose address another has."""
    for address, other in _users(fleet, spec):
        if not other.ended:
            raise Refused(
                f"the address {address} belongs to {other.name}, which is {other.state}; "
                "choose another, or cancel that job"
            )


def address_in_use(fleet: Fleet, job: Job) -> str | None:
    for address, other in _users(fleet, job.spec):
        if other is not job and other.assignments:
            return f"its address {address} is still in use by {other.name}"
    return None


def _users(fleet: Fleet, spec: JobSpec) -> list[tuple[str, Job]]:
    users = fleet.index.addresses
    return [(address, fleet.jobs[uid]) for address in hosts(spec) for uid in users.get(address, ())]
