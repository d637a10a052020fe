"""Checks that no node's CPUs, memory or ports are promised twice. `safety` checks the GPUs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from decamp.events.model import JobSpec, NodeInfo
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.faults.fitting import port_of
from decamp.simulator.world import World
from decamp.simulator.world.member import Copy


def check_world(world: World, is_given_up: Callable[[Copy], bool]) -> Iterator[str]:
    """Add up what the copies on each machine have asked for."""
    accounts = world.context.accounts
    for machine in world.machines.values():
        if len(live := machine.live) > 1:
            specs = {it.id.job: accounts[it.id.job].spec for it in live if not is_given_up(it)}
            yield from _excess(machine.info, list(specs.values()), "used")


def check_records(world: World, data_loss: DataLoss) -> Iterator[str]:
    """Add up what the runs and reservations on each node have asked for."""
    fleet = world.core.fleet
    specs: defaultdict[str, dict[str, JobSpec]] = defaultdict(dict)
    for job in fleet.jobs.values():
        members = [it for it in job.run.members if not it.gone] if job.run else []
        for place in (*members, *job.reservation) if job.uid not in data_loss.misled else ():
            specs[place.node][job.uid] = job.spec
    for name, there in specs.items():
        if len(there) > 1:
            yield from _excess(fleet.nodes[name].info, list(there.values()), "promised")


def _excess(info: NodeInfo, specs: list[JobSpec], verb: str) -> Iterator[str]:
    ports = Counter(filter(None, map(port_of, specs)))
    over = {
        "CPUs": sum(each.cpus for each in specs) > (info.cpus or math.inf),
        "memory": sum(each.memory for each in specs) > (info.memory or math.inf),
        "ports": any(count > 1 for count in ports.values()),
    }
    for what in filter(over.get, over):
        names = ", ".join(each.name for each in specs)
        yield f"more of the {what} of {info.name} is {verb} than it has, for {names}"
