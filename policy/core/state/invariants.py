"""What must be true of the state after every turn. Tests and the simulator ask."""

from collections import Counter
from collections.abc import Iterator

from decamp.events.model import JobState
from decamp.policy.core.state import Job, Step
from decamp.policy.core.state.fleet import Fleet

_AT_REST = (JobState.SUSPENDED, JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


def violations(fleet: Fleet) -> Iterator[str]:
    holders: dict[str, str] = {}
    waiters: Counter[str] = Counter()
    for job in fleet.jobs.values():
        for card in (card for seat in job.seats for card in seat.gpus):
            if holders.setdefault(card, job.uid) != job.uid:
                yield f"{card} is promised to both {fleet.jobs[holders[card]].name} and {job.name}"
        waiters.update(waiter.ticket for waiter in job.waiters)
        yield from (f"{job.name} {fault}" for fault in _faults(fleet, job))
    for card in sorted(holders.keys() ^ fleet.index.holder.keys()):
        yield f"{card} is {'held but not reserved' if card in holders else 'reserved for nobody'}"
    for name, ticket in fleet.state.tickets.items():
        if waiters[name] != ticket.open - len(ticket.results):
            yield f"ticket {name} waits on jobs that will never answer"


def _faults(fleet: Fleet, job: Job) -> Iterator[str]:
    run = job.run
    if job.state in _AT_REST:
        if run or job.comeback or job.berth:
            yield f"is {job.state}, yet has or awaits a node"
        if any(waiter.want != "verify" for waiter in job.waiters):
            yield f"is {job.state}, yet someone waits on it"
    elif run is None and job.uid not in fleet.queued:
        yield f"is {job.state}, with no run and no place in the queue"
    if job.berth and run and not (run.step in (Step.SAVING, Step.RELEASING) or run.checking):
        yield "keeps a reservation that no move needs"
    for name in run.present if run else ():
        if fleet.nodes[name].lost_at is not None:
            yield f"has a run on {name}, which is lost"
    for seats in (run.members if run else [], job.berth):
        if seats and len({seat.node for seat in seats}) != job.spec.members:
            yield "lacks a node of its own for each member"
    for checkpoint in job.checkpoints:
        if len(checkpoint.images) != job.spec.members:
            yield f"lacks an image of each member in checkpoint {checkpoint.number}"
    if job.safe and run and run.started is not None and not job.checkpoints:
        yield "counts work as saved, yet has no checkpoint"
