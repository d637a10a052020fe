"""Cuts off many nodes at once, and checks that the engine does not fence their jobs."""

from decamp.policy.core import Output
from decamp.policy.core.state.fleet import Fleet
from decamp.simulator.faults.safety import Violation
from decamp.simulator.world import Machine, World


class Partition:
    def __init__(self, world: World, machines: list[Machine], seconds: float) -> None:
        self._world, fleet = world, world.core.fleet
        self._ends = world.clock.now + seconds
        self._listening_since = fleet.listening_since
        self._last_heard: dict[str, float] = {}
        """The engine's time of the last heartbeat from each node that was healthy until the cut."""
        for machine in machines:
            machine.disconnect()
            name, pulse = machine.info.name, fleet.liveness.get(machine.info.name)
            recent = pulse and fleet.now - pulse.heard <= machine.info.heartbeat
            if pulse and recent and not fleet.nodes[name].silent:
                self._last_heard[name] = pulse.heard
        self._together = set(self._last_heard)
        self._expired: set[tuple[str | None, str | None]] = set()
        """The jobs and nodes whose leases have expired, which the engine may therefore fence."""

    def check_turn(self, output: Output) -> None:
        fleet, now = self._world.core.fleet, self._world.clock.now
        if fleet.listening_since != self._listening_since:
            self._together.clear()  # An engine that was away cannot tell when a silence began.
        # A node that is back still counts for a heartbeat: the others may be just behind it.
        self._together = {
            name
            for name in self._together
            if _unexplained(fleet, name)
            and (
                fleet.liveness[name].heard == self._last_heard[name]
                or self._ends <= now < self._ends + fleet.nodes[name].info.heartbeat
            )
        }
        for decision in output.decisions:
            where = decision.uid, decision.node
            if decision.event == "lease" and decision.code == "expired":
                self._expired.add(where)
            by_rule = decision.event == "fenced" and decision.rule
            if by_rule and where not in self._expired and self._spares(decision.node):
                cut = ", ".join(sorted(self._together))
                raise Violation(f"{decision.job} is given up although {cut} fell silent at once")

    def _spares(self, name: str | None) -> bool:
        fleet, count = self._world.core.fleet, len(self._together)
        if name not in self._together or count < 2:
            return False
        node = fleet.nodes[name]
        told = node.silent and node.conditions["node.silent"].reason.endswith("says so")
        present = sum(each.lost_at is None for each in fleet.nodes.values())
        return not told and 3 * count > present


def _unexplained(fleet: Fleet, name: str) -> bool:
    node = fleet.nodes.get(name)
    if node is None or node.lost_at is not None:
        return False
    return all(each.kind != "spot.reclaim" for each in node.conditions.values())
