"""The leases that a job has in its store: how they are granted, and which of them have ended."""

from typing import Literal

from decamp.events.model import Lease, MemberId
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job, LeaseRecord
from decamp.policy.core.state.run import Run

Closed = Literal["presumed", "ended"]

_HEARTBEATS = 16
_SHORTEST = 10.0
_CLOSED_KEPT = 8
"""How many closed leases of failed starts are kept. Dropping one early only delays a start."""


def length(heartbeat: float) -> float:
    return max(_HEARTBEATS * heartbeat, _SHORTEST)


def grant(fleet: Fleet, job: Job, run: Run) -> None:
    for rank, member in enumerate(run.members):
        info = fleet.nodes[member.node].info
        if Lease.FEATURE in info.features:
            lease = Lease(
                member=MemberId(job=job.uid, epoch=run.epoch, rank=rank),
                granted=round(fleet.now * 1000),
                node=info.name,
                incarnation=info.incarnation,
                instance_id=info.instance_id,
                seconds=max(length(info.heartbeat), job.spec.lease or 0.0),
            )
            job.leases.append(LeaseRecord(lease, info.host.store))


def has_expired(fleet: Fleet, job: Job, node: str) -> bool:
    """Whether its member on this silent node has gone a whole lease without a renewal."""
    watches = fleet.lease_watches.get(job.uid)
    return watches is not None and any(
        each.lease.node == node and is_current(job, each) and watches[each.lease.name].expired
        for each in job.leases
        if each.lease.name in watches
    )


def granted_to(job: Job, member: MemberId) -> Lease | None:
    granted = (each.lease for each in job.leases if each.state == "granted")
    return next((each for each in granted if each.member == member), None)


def is_found(job: Job, member: MemberId, incarnation: str) -> bool:
    """Whether this is a copy that only the store has told of, and that the job waits for."""
    found = (each.lease for each in job.leases if each.state == "found")
    waits = job.live is None and not job.ended
    return waits and any((it.member, it.incarnation) == (member, incarnation) for it in found)


def is_current(job: Job, record: LeaseRecord) -> bool:
    """Whether its holder is a member of the job's run, and is not known to be gone."""
    who, run = record.lease.member, job.run
    if record.state != "granted" or who.epoch != (run.epoch if run else job.epoch):
        return False
    member = run.members[who.rank] if run else job.discovered.get(who.rank)
    return member is not None and member.node == record.lease.node and not member.gone


def is_held_by(job: Job, member: MemberId) -> bool:
    return any(each.lease.member == member and each.is_open for each in job.leases)


def adopt(job: Job, lease: Lease, store: str) -> None:
    job.leases = [each for each in job.leases if each.lease.name != lease.name]
    job.leases.append(LeaseRecord(lease, store))


def close(fleet: Fleet, job: Job, record: LeaseRecord, state: Closed) -> None:
    """Close a lease whose holder will never run again."""
    if record.state != state:
        record.state = state
        fleet.update(job)
    if surplus := _closed(job)[job.spec.members : -_CLOSED_KEPT * job.spec.members]:
        job.leases = [each for each in job.leases if each not in surplus]


def close_run(fleet: Fleet, job: Job, epoch: int) -> None:
    for record in list(job.leases):
        if (record.state, record.lease.member.epoch) == ("granted", epoch):
            close(fleet, job, record, "presumed")


def closed_names(job: Job, rank: int) -> tuple[str, ...]:
    return tuple(each.lease.name for each in _closed(job) if each.lease.member.rank == rank)


def forget_closed(job: Job) -> None:
    """Forget the closed leases, which the members of a new run have removed from the store."""
    job.leases = [each for each in job.leases if each.is_open]


def _closed(job: Job) -> list[LeaseRecord]:
    return [each for each in job.leases if not each.is_open]
