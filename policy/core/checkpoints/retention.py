"""Which checkpoints are kept, and when a finished job is forgotten."""

from decamp.events.commands import SPEC_NUMBER
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import replicas
from decamp.policy.core.state import Job, Step, StoreTask
from decamp.policy.core.state.fleet import Fleet

_REMEMBER_AT_LEAST = 3600.0
"""However short `max_age` is. A copy that turns up is stopped only if its job is still known."""


def apply(fleet: Fleet, job: Job) -> None:
    over = job.state.ended and not (fleet.is_resumable(job) and job.checkpoints)
    if job.borrowed and over and not (replicas.lent(fleet, job) or job.waiters):
        _give_back(fleet, job)
        return
    if _unsure(fleet, job):
        fleet.wake(job, job.hush_until)
        return
    # A sweep while the writer lives would miss whatever it writes next.
    if job.litter and not (job.strays or (job.run and job.run.step is Step.STOPPING)):
        store, job.litter = job.litter, None
        sweep(fleet, job, store)
    _keep_note(fleet, job, over)
    if over:
        _sweep_leases(fleet, job)
    wanted = fleet.wanted(job)
    if job.comeback or (wanted and wanted.leaves):
        return  # Any of them may yet be needed as a rung of the ladder.
    max_age = fleet.rules.retention.max_age
    if over:
        fleet.wake(job, job.since + max_age)
    expired = over and fleet.now >= job.since + max_age

    keep = _in_use(job) | replicas.lent(fleet, job)
    keep |= set() if expired else _worth_keeping(fleet, job)
    if dropped := [each for each in job.checkpoints if each.number not in keep]:
        job.checkpoints = [each for each in job.checkpoints if each.number in keep]
        fleet.out.records["images", job.uid] = None
        for store in dict.fromkeys(each.store for each in dropped):
            sweep(fleet, job, store)
    if expired and not (job.checkpoints or job.chores or job.strays or job.leases):
        if fleet.now >= job.since + _REMEMBER_AT_LEAST:
            _forget(fleet, job)
        else:
            fleet.wake(job, job.since + _REMEMBER_AT_LEAST)


def sweep(fleet: Fleet, job: Job, store: str) -> None:
    """Have the store rid of all the job's images but those that count, half-written ones too."""
    if _unsure(fleet, job):
        job.litter = store
        fleet.out.records["jobs", job.uid] = None
        return
    # Without a doubt, a search is either over or for what the run itself has left unanswered.
    finds = [each for each in job.chores.values() if each.kind == "find" and job.doubt]
    keep = (
        *(each.number for each in job.checkpoints),
        *(transitions.unanswered(job.run) if job.run else ()),
        *(number for each in finds for number in each.numbers),
        *(
            [SPEC_NUMBER] if job.noted == store or not job.state.ended else ()
        ),  # It may yet be written.
    )
    job.chores = {
        serial: chore
        for serial, chore in job.chores.items()
        if (chore.kind, chore.store) != ("prune", store)
    }
    leases = _ended_leases(job, store) if job.state.ended else ()
    job.chores[job.next_serial()] = StoreTask("prune", store, keep, leases=leases)
    fleet.out.records["jobs", job.uid] = None
    fleet.owing[job.uid] = None


def _unsure(fleet: Fleet, job: Job) -> bool:
    """Records were lost, so we do not know which images count, or who is writing one."""
    found = job.unvouched or job.borrowed or any(each.state == "found" for each in job.leases)
    return found or fleet.now < job.hush_until or job.recalling


def _give_back(fleet: Fleet, job: Job) -> None:
    """It was found in the store and has never run here. Only our record of it is dropped."""
    if job.checkpoints or job.chores or job.leases:
        job.checkpoints, job.chores, job.leases = [], {}, []
        fleet.out.records.update({("jobs", job.uid): None, ("images", job.uid): None})
    if fleet.now >= job.since + _REMEMBER_AT_LEAST and not job.strays:
        _forget(fleet, job)
    else:
        fleet.wake(job, job.since + _REMEMBER_AT_LEAST)


def _sweep_leases(fleet: Fleet, job: Job) -> None:
    ordered = {name for chore in job.chores.values() for name in chore.leases}
    for store in dict.fromkeys(each.store for each in job.leases):
        if not ordered.issuperset(_ended_leases(job, store)):
            sweep(fleet, job, store)


def _ended_leases(job: Job, store: str) -> tuple[str, ...]:
    return tuple(it.lease.name for it in job.leases if (it.state, it.store) == ("ended", store))


def _keep_note(fleet: Fleet, job: Job, over: bool) -> None:
    """A spec lies in the store while the job has images worth coming back from, and no longer."""
    store = job.checkpoints[-1].store if job.checkpoints else None
    if job.run and job.run.offline_checkpoint is not None:
        store = fleet.nodes[job.run.node].info.host.store
    if over and job.noted:
        store, job.noted = job.noted, None
        job.chores = {serial: each for serial, each in job.chores.items() if each.kind != "note"}
        sweep(fleet, job, store)
    elif not over and store and store != job.noted:
        job.noted = store
        job.chores[job.next_serial()] = StoreTask("note", store, ())
        fleet.out.records["jobs", job.uid] = None


def _in_use(job: Job) -> set[int]:
    keep = {each.number for each in job.checkpoints if each.pinned}
    if job.run and job.run.source:
        keep.add(job.run.source.number)
    if job.run and job.run.checking and job.run.check and job.run.check.checkpoint is not None:
        keep.add(job.run.check.checkpoint)
    unsettled = filter(None, (job.doubt, job.run.draft if job.run else None))
    keep.update(each.base for each in unsettled if each.base is not None)
    return keep.union(*(chore.numbers for chore in job.chores.values() if chore.awaited))


def _worth_keeping(fleet: Fleet, job: Job) -> set[int]:
    retention, good = fleet.rules.retention, job.good_checkpoints
    newest = max(map(job.checkpoints.index, good), default=0)
    # Damaged ones stay until a successor is good, to show why the job went back so far.
    keep = {each.number for each in job.checkpoints[newest:]}
    keep.update(each.number for each in good[:1])
    keep.update([each.number for each in good if each.method == "application"][:1])
    keep.update(each.number for each in good if each.number == job.restored)
    # Whoever went back may yet want what was given up, so later saves do not push that out.
    passed_over = sorted((it for it in good if it.passed_over), key=lambda it: -it.progress)
    keep.update(each.number for each in passed_over[: retention.keep_last])
    for each in [it for it in good if not it.passed_over][: retention.keep_last]:
        if each.number not in keep and fleet.now < each.at + retention.max_age:
            keep.add(each.number)
            fleet.wake(job, each.at + retention.max_age)
    return keep


def _forget(fleet: Fleet, job: Job) -> None:
    del fleet.jobs[job.uid]
    if fleet.index.named.get(job.name) == job.uid:
        del fleet.index.named[job.name]
    fleet.resend_at.pop(job.uid, None)
    fleet.lease_watches.pop(job.uid, None)
    fleet.timers.cancel(("job", job.uid))
    fleet.out.records.update({("jobs", job.uid): None, ("specs", job.uid): None})
