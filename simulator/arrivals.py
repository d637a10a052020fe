"""Draws a scenario's jobs: when each is submitted, how long it works, and when it is idle."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from decamp.events.model import JobSpec
from decamp.simulator.scenario import Jobs, Scenario, Use
from decamp.simulator.world import Workload, job_spec

Interval = tuple[float, float]

_PORTS = range(1024, 65536)


class Arrival(NamedTuple):
    at: float
    spec: JobSpec
    workload: Workload
    urgent: bool = False
    idle: tuple[Interval, ...] = ()
    """When its user leaves it, and when that user connects again."""


def arrivals_of(scenario: Scenario, seed: int) -> list[Arrival]:
    """List the jobs in the order of their submission. The seed shuffles those of the start."""
    ports = itertools.cycle(_PORTS)
    first: list[Arrival] = []
    later: list[Arrival] = []
    for kind in scenario.jobs:
        # Each kind has its own generator, so that editing one does not change the others' jobs.
        rng = random.Random(f"{seed} jobs {kind.name}")
        for number, at in enumerate(_times(kind, scenario.duration, rng), 1):
            spec = _spec(kind, number, next(ports) if kind.use else None)
            workload = Workload(
                kind.size,
                work=kind.work and rng.expovariate(1 / kind.work),
                restore=scenario.restore,
                start=scenario.restore,
                memory=kind.memory,
            )
            idle = tuple(_idle(kind.use, at, scenario.duration, rng)) if kind.use else ()
            (later if at else first).append(Arrival(at, spec, workload, kind.urgent, idle))
    random.Random(seed).shuffle(first)
    return first + sorted(later, key=lambda each: each.at)


def _spec(kind: Jobs, number: int, port: int | None) -> JobSpec:
    return job_spec(
        f"{kind.name}-{number}",
        gpus=kind.gpus,
        cpus=kind.cpus,
        memory=kind.memory,
        port=port,
        members=kind.members,
        reconnects=not kind.saves_itself,
        priority=kind.priority,
        labels=kind.labels,
        signal="USR1" if kind.saves_itself else None,
    )


def _times(kind: Jobs, seconds: float, rng: random.Random) -> Iterator[float]:
    yield from [0.0] * kind.count
    at = 0.0
    while kind.arrives_every and (at := at + rng.expovariate(1 / kind.arrives_every)) < seconds:
        yield at


def _idle(use: Use, at: float, seconds: float, rng: random.Random) -> Iterator[Interval]:
    while (left := at + rng.expovariate(1 / use.busy)) < seconds:
        at = left + rng.expovariate(1 / use.idle)
        yield left, at if at < seconds else math.inf
