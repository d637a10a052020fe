"""Generates all the events of a run in advance, so that every rule set faces the same ones.

Only the replay reads a script. The core hears of each event when its time comes.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from decamp.policy.core.nodes import leases, liveness
from decamp.policy.core.state import lease_records
from decamp.simulator.arrivals import Arrival, arrivals_of
from decamp.simulator.scenario import Losses, Notices, Pool, Scenario
from decamp.simulator.traces import Trace
from decamp.simulator.traces.trace import Ending
from decamp.simulator.world import Workload
from decamp.simulator.world.hardware import HEARTBEAT

_TRACE_JOB_BYTES = 16 * 10**9
SILENT_AFTER = liveness.MISSED_HEARTBEATS * HEARTBEAT
DEAD_AFTER = SILENT_AFTER + leases.outlasts(lease_records.length(HEARTBEAT))
"""The seconds from a power loss until the node's jobs may start elsewhere, by default."""


class Stint(NamedTuple):
    """One machine, from boot to end."""

    pool: Pool
    name: str
    driver: str
    start: float
    end: float
    ending: Ending | Literal["upgraded"]
    warned: float | None = None
    """When the notice of its end arrives."""


@dataclass(frozen=True, slots=True)
class Script:
    seconds: float
    stints: Sequence[Stint]
    jobs: Sequence[Arrival] = ()
    filler: Workload | None = None
    """The workload to start on a new node if no job is waiting for it."""
    store_bandwidth: float | None = None
    detection: float = DEAD_AFTER
    """How long it takes to be sure that a lost node is dead."""
    busy: bool = False
    """Whether jobs come, end or go idle, so that their waits are worth reporting."""

    @property
    def gpu_seconds(self) -> float:
        return sum((each.end - each.start) * each.pool.gpus for each in self.stints)

    def prices(self) -> dict[str, float]:
        """Return the price of a GPU-second on each node."""
        return {each.name: each.pool.price / 3600 for each in self.stints}


@dataclass(frozen=True, slots=True)
class Costs:
    """The times and the price that a replay needs, but a trace does not record."""

    dump: float = 60.0
    restore: float = 120.0
    notice: float = 0.0
    price: float = 1.0


def script_of_trace(trace: Trace, costs: Costs, seed: int) -> Script:
    pool = Pool(
        name="spot",
        nodes=1,
        price=costs.price,
        link=max(round(_TRACE_JOB_BYTES / max(costs.dump, 1e-3)), 1),
        notice=Notices(ahead=costs.notice),
    )
    stints = []
    seen: Counter[str] = Counter()
    for node, start, end, ending in trace.lives(seed):
        stem = "".join(each if each.isprintable() and each != "#" else "?" for each in node[:200])
        seen[stem] += 1
        name = f"{stem}#{seen[stem]}" if seen[stem] > 1 else stem
        warned = max(end - costs.notice, start) if costs.notice and ending == "lost" else None
        if end > start:
            stints.append(Stint(pool, name, pool.driver, start, end, ending, warned))
    filler = Workload(_TRACE_JOB_BYTES, dump=costs.dump, restore=costs.restore, start=costs.restore)
    return Script(trace.seconds, stints, filler=filler)


def script_of_scenario(scenario: Scenario, seed: int) -> Script:
    stints = [
        stint
        for pool in scenario.pools
        # Each pool has its own generator, so that editing one does not change the others' events.
        for stint in _stints(pool, scenario.duration, random.Random(f"{seed} {pool.name}"))
    ]
    arrivals = arrivals_of(scenario, seed)
    busy = any(it.arrives_every or it.work or it.use or it.urgent for it in scenario.jobs)
    return Script(
        scenario.duration, stints, arrivals, store_bandwidth=scenario.store_bandwidth, busy=busy
    )


def _stints(pool: Pool, seconds: float, rng: random.Random) -> Iterator[Stint]:
    """Yield the lifetimes of a pool's machines. Each slot holds one machine after another."""
    blows: list[list[tuple[float, bool]]] = [[] for _ in range(pool.nodes)]
    for at, places in _bursts(pool.losses, pool.nodes, seconds, rng) if pool.losses else ():
        for place in places:
            blows[place].append((at, False))
    rollout = pool.rollout
    for place, ends in enumerate(blows):
        if rollout and (at := rollout.start + place // rollout.batch * rollout.every) < seconds:
            ends.append((at, True))
        name, driver, start, losses = f"{pool.name}-{place + 1}", pool.driver, 0.0, 0
        for at, upgrade in sorted(ends):
            if upgrade and rollout:
                if at > start:
                    warned = max(at - rollout.ahead, start) if rollout.ahead else None
                    yield Stint(pool, name, driver, start, at, "upgraded", warned)
                driver, start = rollout.driver, max(start, at + rollout.downtime)
            elif at > start and pool.losses:
                warned = _warning(pool.notice, start, at, rng)
                yield Stint(pool, name, driver, start, at, "lost", warned)
                losses += 1
                name = f"{pool.name}-{place + 1}#{losses + 1}"
                start = at + pool.losses.replaced_after
        if start < seconds:
            yield Stint(pool, name, driver, start, seconds, "survived")


def _bursts(
    losses: Losses, nodes: int, seconds: float, rng: random.Random
) -> Iterator[tuple[float, list[int]]]:
    """Yield Poisson-timed bursts of geometric size. The rate allows for the cap at pool size."""
    more = 1 - 1 / losses.burst
    rate = nodes / (losses.every * losses.burst * (1 - more**nodes))
    at = 0.0
    while (at := at + rng.expovariate(rate)) < seconds:
        size = 1 + int(math.log(1 - rng.random(), more)) if more else 1
        yield at, rng.sample(range(nodes), min(size, nodes))


def _warning(notice: Notices, start: float, end: float, rng: random.Random) -> float | None:
    missing, late, left = (rng.random() for _ in range(3))
    if not notice.ahead or missing < notice.missing:
        return None
    return max(end - notice.ahead * (left if late < notice.late else 1), start)
