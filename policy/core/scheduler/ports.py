"""Ports and addresses, which two jobs can no more share than a card."""

from decamp.events.model import JobSpec
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.state import Assignment, Job, Node, Run, Step
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.index import hosts, machine, node_port


def refuse_port(fleet: Fleet, job: Job, node: Node, taken: list[Assignment]) -> Failure | None:
    """A job may reserve the port that it is leaving, but not one that an old copy still holds."""
    if (port := node_port(job.spec)) is None:
        return None
    names = fleet.index.machines[machine(node.info)]
    for other in (job, *(each for name in names for each in fleet.jobs_at(fleet.nodes[name]))):
        seats = [*taken, *job.strays] if other is job else other.seats
        if node_port(other.spec) == port and any(seat.node in names for seat in seats):
            message = f"port {port} is taken there, by {other.name}"
            return Failure(code="port_busy", message=message, kind=FailureKind.TRANSIENT)
    return None


def check_addresses(fleet: Fleet, spec: JobSpec) -> None:
    """Before a job is submitted or resumed."""
    for address, other in _users(fleet, spec):
        if not other.state.ended:
            raise Refused(
                f"the address {address} belongs to {other.name}, which is {other.state}; "
                "choose another, or cancel that job"
            )


def address_in_use(fleet: Fleet, job: Job) -> str | None:
    for address, other in _users(fleet, job.spec):
        if other is not job and other.seats:
            return f"its address {address} is still in use by {other.name}"
    return None


def peers(fleet: Fleet, job: Job, run: Run) -> tuple[str, ...]:
    """Where each member is reached, by rank."""
    return hosts(job.spec) or tuple(fleet.nodes[name].info.address or name for name in run.nodes)


def endpoint(fleet: Fleet, job: Job) -> str | None:
    run, port = job.run, job.spec.server and job.spec.server.port
    if not (run and port) or run.started is None or run.step is Step.STOPPING:
        return None
    host = peers(fleet, job, run)[0]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _users(fleet: Fleet, spec: JobSpec) -> list[tuple[str, Job]]:
    users = fleet.index.addresses
    return [(address, fleet.jobs[uid]) for address in hosts(spec) for uid in users.get(address, ())]
