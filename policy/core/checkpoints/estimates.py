"""Estimates how long a save will take and how often one is worth taking, from the fleet's past."""

import math

from decamp.events.model import Image, Method
from decamp.events.reports import MemberReport
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node, Pool, Rate
from decamp.policy.core.state.run import Member, Run

SHORTEST_INTERVAL = 60.0
LONGEST_INTERVAL = 6 * 3600.0

# Until a pool has a record of its own, it is taken to have lost one run in this long.
_ASSUMED_LIFE = {"spot": 4 * 3600.0, "on-demand": 14 * 86400.0}
_LOSS_MEMORY = 7 * 86400.0
# An assumed rate weighs as much as one save of this size. Tiny saves are nearly all overhead,
# and so hardly move it.
_ASSUMED_BYTES = 1e9
_RATE_KEPT = 0.7
_QUICKEST_SAVE = 0.25
_DRIVER_RATE = 5e9
"""How many bytes a second the driver copies off a GPU. A node's rate includes that copy."""
_ASSUMED_RESTART = 60.0
"""What it costs a job that exits to save itself to get going again, which no node can see."""


def value(fleet: Fleet, job: Job) -> float:
    """Estimate what saving a job keeps. One with nothing yet to lose still has some value."""
    return (
        (job.work_at_risk(fleet.now) + 1)
        * max(job.total_gpus, job.spec.members)
        * max(job.spec.priority, 1)
    )


def save_rate(fleet: Fleet, node: Node) -> float:
    """Estimate bytes a second from the node's record, then its pool's, then what it declares."""
    rate = node.info.save_rate
    pool = fleet.state.pools.get(node.pool)
    for seen in (pool and pool.rates.get(node.store), node.rate):
        if seen and seen.seconds:
            rate = (seen.size + _ASSUMED_BYTES) / (seen.seconds + _ASSUMED_BYTES / rate)
    return min(rate, node.info.store_bandwidth or rate)


def save_seconds(fleet: Fleet, job: Job, run: Run, method: Method | None) -> float:
    # What a job writes of its own accord has little to do with its size in memory.
    if method == "application" and method in job.save_seconds:
        return job.save_seconds[method]
    total = job.size
    if method != "application" and (rate := _incremental_rate(job, run)):
        return max(total / rate, _QUICKEST_SAVE)
    bandwidth = fleet.nodes[run.node].info.store_bandwidth or math.inf
    seconds = max(total / bandwidth, _QUICKEST_SAVE)
    for member in run.members:  # They save side by side.
        own = max(member.size, total / len(run.members))
        by_driver = own / save_rate(fleet, fleet.nodes[member.node])
        spared = _spared_seconds(member) if method != "application" else 0.0
        # A rate that was learnt from jobs without GPUs has no such copy to be spared.
        seconds = max(seconds, by_driver - spared, by_driver / 4)
    return seconds


def _spared_seconds(member: Member) -> float:
    """Estimate how much sooner a member is saved since its blocks go around the driver."""
    return member.block_bytes / _DRIVER_RATE


def _incremental_rate(job: Job, run: Run) -> float | None:
    """If this run's last two saves each shared most of their bytes, return the slower rate."""
    rates = [
        each.size / each.seconds
        for each in job.checkpoints[-2:]
        if each.seconds
        and each.method == "criu"
        and each.base is not None
        and each.images[0].origin.epoch == run.epoch
        and not each.fault
        and each.size > 2 * each.stored
    ]
    return min(rates) if len(rates) == 2 else None


def learn_save(
    fleet: Fleet, job: Job, run: Run, images: tuple[Image, ...], slowest: MemberReport
) -> None:
    """Learn how long the job stood still, and the node's rate for a whole, final save."""
    method, laps = images[0].method, slowest.laps
    job.save_seconds[method] = slowest.seconds - laps.get("behind", 0.0)
    took = slowest.seconds - laps.get("copy", 0.0) - laps.get("resume", 0.0)
    rank = slowest.member.rank
    size, stored = images[rank].size, images[rank].stored
    # A mostly shared or empty image would suggest a speed that no store has.
    if method == "criu" and 0 < size <= 2 * stored and took > 0 and "overtaken" not in laps:
        took += _spared_seconds(run.members[rank])
        node = fleet.nodes[slowest.node]
        shared = _pool(fleet, _pools(run)[slowest.node]).rates.setdefault(node.store, Rate())
        for rate in (node.rate, shared):
            rate.size = rate.size * _RATE_KEPT + size
            rate.seconds = rate.seconds * _RATE_KEPT + took
        fleet.journal("nodes", node.name)


def run_began(fleet: Fleet, run: Run) -> None:
    for name in _pools(run).values():
        _pool(fleet, name).running += 1


def run_ended(fleet: Fleet, run: Run, lost_on: str | None) -> None:
    for node, name in _pools(run).items():
        pool = _pool(fleet, name)
        pool.running -= 1
        pool.losses += node == lost_on
        # Timers that were set in calmer times would now fire too late.
        lowest = fleet.lowest_loss_rate.get(name, math.inf)
        if node == lost_on and _loss_rate(fleet, node, name) > 1.5 * lowest:
            del fleet.lowest_loss_rate[name]
            jobs = fleet.jobs.values()
            fleet.reconcile_soon(
                job for job in jobs if job.run and name in _pools(job.run).values()
            )


def interval(fleet: Fleet, job: Job, run: Run, method: Method) -> float:
    """Compute the running time between checkpoints that wastes least, by Daly's formula (2006)."""
    rate = 0.0
    for node, name in _pools(run).items():  # A gang is lost with any of its members.
        own = _loss_rate(fleet, node, name)
        fleet.lowest_loss_rate[name] = min(own, fleet.lowest_loss_rate.get(name, own))
        rate += own
    # Until a new job has been measured, its size says little: it may still be loading.
    cost = job.save_seconds.get(method, max(save_seconds(fleet, job, run, method), 5.0))
    cost += _ASSUMED_RESTART if job.spec.exits_to_save(method) else 0.0
    best = 1 / rate
    if (share := cost * rate / 2) < 1:
        best = math.sqrt(2 * cost / rate) * (1 + math.sqrt(share) / 3 + share / 9) - cost
    return min(max(best, SHORTEST_INTERVAL), LONGEST_INTERVAL)


def _pools(run: Run) -> dict[str, str]:
    return {member.node: member.pool for member in run.members}


def _loss_rate(fleet: Fleet, node: str, pool: str) -> float:
    exposure, losses = _experience(fleet, fleet.state.pools[pool])
    return (losses + 1) / (exposure + _ASSUMED_LIFE[fleet.nodes[node].info.capacity])


def _experience(fleet: Fleet, pool: Pool) -> tuple[float, float]:
    kept = math.exp(-max(fleet.now - pool.at, 0.0) / _LOSS_MEMORY)
    return pool.exposure * kept + pool.running * _LOSS_MEMORY * (1 - kept), pool.losses * kept


def _pool(fleet: Fleet, name: str) -> Pool:
    """Return the pool, brought up to now and about to be changed."""
    pool = fleet.state.pools.setdefault(name, Pool(fleet.now))
    pool.exposure, pool.losses = _experience(fleet, pool)
    pool.at = fleet.now
    fleet.journal("pools", name)
    return pool
