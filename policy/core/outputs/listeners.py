"""Has nodes listen in place of the servers that were suspended there for being idle.

A client knows only the address that the server had, so the node keeps that port for as long as the
job lives, and passes connections on to wherever it runs.
"""

from collections.abc import Iterator

from decamp.events.commands import Listen, Listener
from decamp.events.reports import ListenerState
from decamp.policy.core.outputs import commands
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import machine, node_port
from decamp.policy.core.state.job import Job, Suspended
from decamp.policy.core.state.node import Node

_MOST_NODES = 8


def add(fleet: Fleet, job: Job, name: str) -> None:
    """Have a node listen for a job. It takes the place of any other node on its machine."""
    here = machine(fleet.nodes[name].info)
    others = [it for it in _known(fleet, job) if machine(fleet.nodes[it].info) != here]
    _replace(fleet, job, [*others[1 - _MOST_NODES :], name])


def clear(fleet: Fleet, job: Job) -> None:
    _replace(fleet, job, [])


def wakes_on(fleet: Fleet, job: Job) -> str | None:
    """Say where a client would wake a suspended job, once a node says that it holds the port."""
    holders = [node for node, state in _reported(fleet, job) if state.bound]
    if not (holders and isinstance(job.phase, Suspended) and (port := node_port(job.spec))):
        return None
    return commands.join_address(holders[-1].info.address or holders[-1].name, port)


def warnings(fleet: Fleet, job: Job) -> tuple[str, ...]:
    """Say why no client can wake a job that was suspended until one comes."""
    if not (job.listeners and isinstance(job.phase, Suspended)) or wakes_on(fleet, job):
        return ()
    name = job.listeners[-1]
    if name not in fleet.nodes or fleet.nodes[name].absent:
        why = f"{name} is away"
    elif (state := fleet.liveness[name].listeners.get(job.uid)) and state.problem:
        why = f"on {name}, {state.problem}"
    else:
        return ()
    return (f"no request wakes it, but `decamp resume` does: {why}",)


def send(fleet: Fleet, name: str) -> None:
    """Send a node its listeners, unless it has been sent just these."""
    if (node := fleet.nodes.get(name)) is None:
        return
    jobs = map(fleet.jobs.__getitem__, fleet.index.listening.get(name, ()))
    listeners = tuple(_listener(fleet, job, node) for job in jobs)
    if listeners != fleet.liveness[name].listeners_sent:
        fleet.liveness[name].listeners_sent = listeners
        fleet.out.commands.append(Listen(listeners=listeners, **commands.address(fleet, node)))


def _listener(fleet: Fleet, job: Job, node: Node) -> Listener:
    run, here = job.run, machine(node.info)
    places = (*(run.members if run else ()), *job.terminating)
    leaving = run and run.intent and run.intent.leaves
    return Listener(
        job=job.uid,
        port=node_port(job.spec) or 0,
        bind=all(machine(fleet.nodes[place.node].info) != here for place in places),
        endpoint=None if leaving else commands.endpoint(fleet, job),
    )


def _reported(fleet: Fleet, job: Job) -> Iterator[tuple[Node, ListenerState]]:
    for node in map(fleet.nodes.__getitem__, _known(fleet, job)):
        if not node.absent and (state := fleet.liveness[node.name].listeners.get(job.uid)):
            yield node, state


def _known(fleet: Fleet, job: Job) -> list[str]:
    return [name for name in job.listeners if name in fleet.nodes]


def _replace(fleet: Fleet, job: Job, names: list[str]) -> None:
    if names != job.listeners:
        fleet.due.listeners.update(dict.fromkeys(job.listeners))
        job.listeners = names
        fleet.update(job)
