"""What must be true of the state after every turn. The tests and the simulator check it."""

from collections import Counter
from collections.abc import Iterator

from decamp.events.model import JobState
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job, Stopped
from decamp.policy.core.state.run import Releasing, Saving
from decamp.policy.core.state.store_task import DrillTask

_AT_REST = (JobState.SUSPENDED, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


def violations(fleet: Fleet) -> Iterator[str]:
    holders: dict[str, str] = {}
    shared: set[str] = set()  # The kubelet may give a GPU to several pods.
    waiters: Counter[str] = Counter()
    for job in fleet.jobs.values():
        for gpu in (gpu for place in job.assignments for gpu in place.gpus):
            if job.spec.pod:
                shared.add(gpu)
            elif holders.setdefault(gpu, job.uid) != job.uid:
                yield f"{gpu} is promised to both {fleet.jobs[holders[gpu]].name} and {job.name}"
        waiters.update(waiter.ticket for waiter in job.waiters)
        yield from (f"{job.name} {fault}" for fault in _faults(fleet, job))
    for gpu in sorted((holders.keys() ^ fleet.index.holder.keys()) - shared):
        yield f"{gpu} is {'held but not reserved' if gpu in holders else 'reserved for nobody'}"
    for pod, uids in fleet.index.pod_jobs.items():
        if len(uids) > 1:
            yield f"pod {pod} belongs to {len(uids)} jobs"
    for uid in fleet.queue.nominations.keys() | fleet.index.blocking.keys():
        if uid not in fleet.queue:
            yield f"room is kept for {uid}, which is not in the queue"
    for name, ticket in fleet.state.tickets.items():
        if waiters[name] != ticket.open - len(ticket.results):
            yield f"ticket {name} waits on jobs that will never answer"


def _faults(fleet: Fleet, job: Job) -> Iterator[str]:
    run = job.run
    if isinstance(job.phase, Stopped):
        yield "has stopped, and nothing follows"
    if job.state in _AT_REST:
        if job.reservation:
            yield f"is {job.state}, yet has a reservation"
        if any(waiter.want != "verify" for waiter in job.waiters):
            yield f"is {job.state}, yet someone waits on it"
    elif run is None and job.uid not in fleet.queue:
        yield f"is {job.state}, with no run and no place in the queue"
    if job.reservation and run and not (isinstance(run.phase, Saving | Releasing) or run.checking):
        yield "keeps a reservation that no move needs"
    for name in run.present if run else ():
        if fleet.nodes[name].lost_at is not None:
            yield f"has a run on {name}, which is lost"
    for places in (run.members if run else [], job.reservation):
        if places and len({place.node for place in places}) != job.spec.members:
            yield "lacks a node of its own for each member"
    for checkpoint in job.checkpoints:
        if len(checkpoint.images) != job.spec.members:
            yield f"lacks an image of each member in {checkpoint}"
    if len({each.number for each in job.checkpoints} - {0}) != len(job.checkpoints):
        yield "has a checkpoint without a number of its own"
    for drill in job.tasks(DrillTask):
        if job.uid not in fleet.index.drilling.get(drill.node, ()):
            yield f"has a drill on {drill.node} that is not indexed"
    if job.saved_progress and run and run.started is not None and not job.checkpoints:
        yield "counts work as saved, yet has no checkpoint"
