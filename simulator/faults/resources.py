"""Checks that no node's CPUs, memory or ports are promised twice. `safety` checks the GPUs."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from decamp.events.model import NodeInfo
from decamp.simulator.faults.exemptions import Exemption, Exemptions
from decamp.simulator.faults.fitting import port_of
from decamp.simulator.world import World
from decamp.simulator.world.member import Copy


class ResourceChecker:
    def __init__(self, world: World, exemptions: Exemptions) -> None:
        self._world, self._exemptions = world, exemptions
        self._forgotten: set[tuple[str, int]] = set()
        """The runs that began before their records were lost, by job and epoch."""

    def lose_records(self, jobs: set[str]) -> None:
        """Excuse these jobs' runs. Until one is found again, its node seems to have room."""
        self._forgotten.update((uid, it.id.epoch) for uid in jobs for it in self._world.copies(uid))

    def check_world(self, is_given_up: Callable[[Copy], bool]) -> Iterator[str]:
        """Add up what the copies on each machine have asked for."""
        for machine in self._world.machines.values():
            if len(live := machine.live) > 1:
                known = [it for it in live if (it.id.job, it.id.epoch) not in self._forgotten]
                counted = {it.id.job for it in known if not is_given_up(it)}
                yield from self._excess(machine.info, counted, "used")
                if any(self._excess(machine.info, everyone := {it.id.job for it in live}, "")):
                    self._exemptions.grant(Exemption.OVERCOMMITTED, min(everyone - counted))

    def check_records(self, misled: set[str]) -> Iterator[str]:
        """Add up what the runs and reservations on each node have asked for."""
        fleet = self._world.core.fleet
        jobs: defaultdict[str, set[str]] = defaultdict(set)
        for job in fleet.jobs.values():
            run = job.run if (job.uid, job.epoch) not in self._forgotten else None
            members = [each for each in run.members if not each.gone] if run else []
            for place in (*members, *job.reservation) if job.uid not in misled else ():
                jobs[place.node].add(job.uid)
        for name, there in jobs.items():
            if len(there) > 1:
                yield from self._excess(fleet.nodes[name].info, there, "promised")

    def _excess(self, info: NodeInfo, jobs: set[str], verb: str) -> Iterator[str]:
        specs = [self._world.context.accounts[uid].spec for uid in sorted(jobs)]
        ports = Counter(filter(None, map(port_of, specs)))
        over = {
            "CPUs": sum(each.cpus for each in specs) > (info.cpus or math.inf),
            "memory": sum(each.memory for each in specs) > (info.memory or math.inf),
            "ports": any(count > 1 for count in ports.values()),
        }
        for what in filter(over.get, over):
            names = ", ".join(each.name for each in specs)
            yield f"more of the {what} of {info.name} is {verb} than it has, for {names}"
