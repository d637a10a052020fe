"""Describes the hardware that a queued job waits for, as an autoscaler needs to know it."""

from decamp.events.api import Need
from decamp.policy.core.scheduler import fallback, placement
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job


def need_of(fleet: Fleet, job: Job) -> Need | None:
    """Describe it with no jobs named, so that the needs of like jobs are equal."""
    if (plan := job.plan) is None or job.run or not placer_of(job).plans_ahead:
        return None
    policy, spec = placement.restore_policy(fleet, plan.intent), job.spec
    need = Need(
        jobs=(),
        count=0,
        gpus=spec.gpus,
        cpus=spec.cpus,
        memory=max(spec.memory, fallback.memory_needed(fleet, job, plan)),
        members=spec.members,
        require=policy and policy.require_text,
    )
    for checkpoint in fallback.candidates(fleet, job, plan)[:1]:
        origin = checkpoint.images[0].origin
        host = origin.host
        bound: dict[str, object] = {"store": checkpoint.store}
        if checkpoint.method == "criu":
            bound["arch"] = host.arch
        if checkpoint.method == "criu" and origin.gpus:
            chip = next(gpu.chip for gpu in host.gpus if gpu.uuid in origin.gpus)
            bound |= {"node_gpus": len(host.gpus), "chip": chip, "driver": host.driver}
        need = need.model_copy(update=bound)
    return need
