"""Spot traces made to order, and what theory says of them. None of this is in the product."""

import random
from pathlib import Path

import pytest

from decamp.simulator.traces import Life, Trace, read_trace

PUBLIC = Path(__file__).parents[3] / "shared" / "traces"


def public_trace(name):
    if not (PUBLIC / name).exists():
        pytest.skip("the public traces are not beside this checkout")
    return read_trace(PUBLIC / name)


def spot_trace(seed, *, nodes=28, life=5900.0, burst=2.1, hours=12):
    """Like the P3 trace: whole minutes, bursts, and replacements that take their time."""
    rng, end = random.Random(seed), hours * 3600
    up, due, lives = {}, [60 * rng.randrange(10) for _ in range(nodes)], []
    for now in range(0, end, 60):
        for _ in range(due.count(now)):
            up[f"node{len(lives) + len(up)}"] = now
        if rng.random() < 60 * len(up) / (life * burst):
            size = 1
            while rng.random() > 1 / burst:
                size += 1
            for name in rng.sample(sorted(up), min(size, len(up))):
                lives.append(Life(name, up.pop(name), now, "lost"))
                due.append(now + 60 * rng.randrange(1, 25))
    lives += [Life(name, start, end, "survived") for name, start in up.items()]
    return Trace("events", end, lives)


def fixed_goodput(lives, interval, dump=60, restore=120):
    """Each life keeps its whole periods. One that is not lost also keeps what it has begun."""
    kept = 0.0
    for life in lives:
        periods, rest = divmod(max(life.end - life.start - restore, 0), interval + dump)
        kept += periods * interval
        kept += min(rest, interval) if life.ending != "lost" else 0
    return kept / sum(life.end - life.start for life in lives)


def best_fixed_goodput(lives):
    return max(fixed_goodput(lives, interval) for interval in range(60, 4 * 3600, 60))
