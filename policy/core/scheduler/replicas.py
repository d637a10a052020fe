"""Replicas: jobs that start warm, from another job's pinned checkpoint."""

from decamp.events.model import JobSpec
from decamp.policy.core.state.checkpoint import Checkpoint, WarmSource
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.index import node_port
from decamp.policy.core.state.job import Job


def source_for(fleet: Fleet, spec: JobSpec, name: str) -> WarmSource:
    source_job = fleet.find_job(name)
    pinned = next((each for each in source_job.good_checkpoints if each.pinned), None)
    if source_job.spec.owner.uid != spec.owner.uid:
        why = f"it belongs to user {source_job.spec.owner.uid}, whose memory its checkpoints hold"
    elif pinned is None:
        why = f"it has no good checkpoint that is pinned; use `decamp checkpoints pin {name}`"
    elif not (why := _difference(spec, source_job.spec, pinned)):
        return WarmSource(source_job.uid, source_job.name, pinned.serial, pinned.number)
    raise Refused(f"{spec.name} cannot start warm from {source_job.name}: {why}")


def release_source(fleet: Fleet, job: Job) -> None:
    """Let go of the other job's checkpoint once the replica has one of its own, or has ended."""
    starting = job.run and job.run.started is None
    if job.warm_source and (job.checkpoints or job.ended) and not starting:
        job.warm_source = None
        fleet.update(job)


def _difference(spec: JobSpec, source_job: JobSpec, pinned: Checkpoint) -> str:
    """Say what the replica asks for that the image has already fixed otherwise."""
    settled: list[tuple[str, object, object]] = [
        ("count of members", source_job.members, spec.members),
        ("count of GPUs", source_job.gpus, spec.gpus),
        ("directories", " ".join(source_job.directories), " ".join(spec.directories)),
    ]
    if pinned.method == "criu":
        if source_job.addresses or spec.addresses:
            return "a restored process keeps its address, and no two jobs may share one"
        settled += [
            ("port", node_port(source_job), node_port(spec)),
            ("bundle", source_job.bundle, spec.bundle),
        ]
    for what, was, asked in settled:
        if was != asked:
            return f"a replica needs the same {what}: {was or 'none'}, and not {asked or 'none'}"
    return ""
