"""Jobs that start warm, from another job's pinned checkpoint."""

from decamp.events.model import JobSpec
from decamp.policy.core.state import Checkpoint, Job, WarmSource
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.index import node_port


def seed_for(fleet: Fleet, spec: JobSpec, name: str) -> WarmSource:
    donor = fleet.find_job(name)
    pinned = next((each for each in donor.good_checkpoints if each.pinned), None)
    if donor.spec.owner.uid != spec.owner.uid:
        why = f"it belongs to user {donor.spec.owner.uid}, whose memory its checkpoints hold"
    elif pinned is None:
        why = f"it has no good checkpoint that is pinned; use `decamp checkpoints pin {name}`"
    elif not (why := _difference(spec, donor.spec, pinned)):
        return WarmSource(donor.uid, donor.name, pinned.number)
    raise Refused(f"{spec.name} cannot start warm from {donor.name}: {why}")


def checkpoint(fleet: Fleet, seed: WarmSource) -> Checkpoint:
    return next(each for each in fleet.jobs[seed.job].checkpoints if each.number == seed.number)


def lent(fleet: Fleet, donor: Job) -> set[int]:
    """The checkpoints that replicas may still start from, pinned or not."""
    seeds = (fleet.jobs[uid].seed for uid in fleet.index.replicas.get(donor.uid, ()))
    return {seed.number for seed in seeds if seed}


def wean(fleet: Fleet, job: Job) -> None:
    """A replica needs its seed until it has a checkpoint of its own, or has ended."""
    starting = job.run and job.run.started is None
    if job.seed and (job.checkpoints or job.state.ended) and not starting:
        job.seed = None
        fleet.touch(job)


def _difference(spec: JobSpec, donor: JobSpec, pinned: Checkpoint) -> str:
    """What the image settles, and the replica asks to be otherwise."""
    settled: list[tuple[str, object, object]] = [
        ("count of members", donor.members, spec.members),
        ("count of GPUs", donor.gpus, spec.gpus),
        ("directories", " ".join(donor.directories), " ".join(spec.directories)),
    ]
    if pinned.method == "criu":
        if donor.addresses or spec.addresses:
            return "a restored process keeps its address, and no two jobs may share one"
        settled += [
            ("port", node_port(donor), node_port(spec)),
            ("bundle", donor.bundle, spec.bundle),
        ]
    for what, was, asked in settled:
        if was != asked:
            return f"a replica needs the same {what}: {was or 'none'}, and not {asked or 'none'}"
    return ""
