"""Computes fleet-wide statistics for the metrics and the dashboard's header."""

from collections import Counter

from pydantic import Field

from decamp.events.api import ProofState
from decamp.events.model import JobState, NodeState
from decamp.events.values import Model
from decamp.policy.core.intents import budgets, proof
from decamp.policy.core.nodes import allocations
from decamp.policy.core.queries import status
from decamp.policy.core.state.durable import Stats
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.engine.background import Scan, steps


class FleetStats(Model):
    nodes: dict[NodeState, int] = Field(default_factory=dict)
    jobs: dict[JobState, int] = Field(default_factory=dict)
    proofs: dict[ProofState, int] = Field(default_factory=dict)
    """The number of running jobs in each proof state."""
    gpus_in_use: int = 0
    gpus_wanted: int = 0
    at_risk: float = 0.0
    gpu_at_risk: float = 0.0
    unfit: int = 0
    calls: int = 0
    oldest_call: float = 0.0
    """Its age in seconds."""
    brake: str | None = None
    reload_error: str | None = None
    tally: Stats = Field(default_factory=Stats)


def is_listed(fleet: Fleet, job: Job) -> bool:
    """Whether `decamp status` lists the job. A newer job of its name hides an ended one."""
    return fleet.index.named.get(job.spec.name) == job.uid or not job.ended


def take(fleet: Fleet, unfit: set[str]) -> Scan[FleetStats]:
    nodes: Counter[NodeState] = Counter()
    jobs: Counter[JobState] = Counter()
    proofs: Counter[ProofState] = Counter()
    at_risk = gpu_at_risk = 0.0
    in_use = wanted = 0
    for some_nodes in steps(fleet.nodes.values()):
        present = (node for node in some_nodes if not allocations.is_over(fleet, node))
        nodes.update(status.node_state(fleet, node)[0] for node in present)
        yield
    for some_jobs in steps(fleet.jobs.values()):
        for job in some_jobs:
            if is_listed(fleet, job):
                jobs[job.state] += 1
            if job.live:
                proofs[proof.verdict(fleet, job)[0]] += 1
            gpus = job.total_gpus
            if job.run:
                seconds = job.work_at_risk(fleet.now)
                at_risk += seconds
                gpu_at_risk += seconds * gpus
                in_use += gpus
            elif job.uid in fleet.queue:
                wanted += gpus
        yield
    oldest = next(iter(fleet.state.calls.values()), None)
    return FleetStats(
        nodes=nodes,
        jobs=jobs,
        proofs=proofs,
        gpus_in_use=in_use,
        gpus_wanted=wanted,
        at_risk=at_risk,
        gpu_at_risk=gpu_at_risk,
        unfit=len(unfit),
        calls=len(fleet.state.calls),
        oldest_call=max(fleet.now - oldest.at, 0.0) if oldest else 0.0,
        brake=budgets.why_paused(fleet),
        reload_error=fleet.reload_error,
        tally=fleet.state.stats,
    )


def find_too_slow(fleet: Fleet, uids: list[str], unfit: set[str]) -> Scan[None]:
    """Update `unfit` with the jobs too slow to save within their notice. This is expensive."""
    for uid in uids:
        job = fleet.jobs.get(uid)
        fits = (
            job is None or job.live is None or status.job_status(fleet, job).save_fits is not False
        )
        (unfit.discard if fits else unfit.add)(uid)
        yield
