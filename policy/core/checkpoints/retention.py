"""Decides which checkpoints are kept, and when a finished job is forgotten."""

from decamp.events.commands import SPEC_NUMBER
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Discovered, Job
from decamp.policy.core.state.run import Stopping
from decamp.policy.core.state.store_task import (
    DrillTask,
    FindTask,
    PruneTask,
    PutSpecTask,
    VerifyTask,
)

_REMEMBER_AT_LEAST = 3600.0
"""How long an ended job stays known, whatever `max_age` is, so that a stray copy is stopped."""


def apply(fleet: Fleet, job: Job) -> None:
    over = job.ended and not (fleet.is_resumable(job) and job.checkpoints)
    if job.foreign and over and not (fleet.lent_checkpoints(job) or job.waiters):
        _forget_foreign(fleet, job)
        return
    if _records_incomplete(fleet, job):
        fleet.wake(job, job.start_blocked_until)
        return
    # A prune while the writer lives would miss whatever it writes next.
    if job.gc_pending and not (
        job.terminating or (job.run and isinstance(job.run.phase, Stopping))
    ):
        store, job.gc_pending = job.gc_pending, None
        prune(fleet, job, store)
    _back_up_spec(fleet, job, over)
    if over:
        _prune_leases(fleet, job)
    wanted = fleet.saves.intent_of(job)
    if job.plan or (wanted and wanted.leaves):
        return  # Any of them may yet be needed as a fallback.
    max_age = fleet.rules.retention.max_age
    if over:
        fleet.wake(job, job.since + max_age)
    expired = over and fleet.now >= job.since + max_age

    keep = _in_use(job) | fleet.lent_checkpoints(job)
    keep |= set() if expired or job.removed else _worth_keeping(fleet, job)
    if dropped := [each for each in job.checkpoints if each.serial not in keep]:
        job.checkpoints = [each for each in job.checkpoints if each.serial in keep]
        fleet.journal("images", job.uid)
        for store in dict.fromkeys(each.store for each in dropped):
            prune(fleet, job, store)
    in_use = job.terminating or job.leases or not all(pod.over for pod in job.pods)
    if expired and not (job.checkpoints or job.store_tasks or in_use):
        if fleet.now >= job.since + _REMEMBER_AT_LEAST:
            _forget(fleet, job)
        else:
            fleet.wake(job, job.since + _REMEMBER_AT_LEAST)


def prune(fleet: Fleet, job: Job, store: str) -> None:
    """Have all the job's images deleted that are not on record, half-written ones too."""
    fleet.journal("jobs", job.uid)
    if _records_incomplete(fleet, job):
        job.gc_pending = store
        return
    # With no unconfirmed checkpoint, a search is over or is for what the run has left unanswered.
    searches = job.tasks(FindTask) if job.unconfirmed_checkpoint else []
    spec_wanted = job.spec_backup == store or not job.ended  # It may yet be written.
    keep = (
        *(each.serial for each in job.checkpoints),
        *(job.run.unanswered if job.run else ()),
        *(serial for each in searches for serial in each.checkpoints),
        *([SPEC_NUMBER] if spec_wanted else ()),
    )
    job.drop_tasks(PruneTask, store=store)
    job.add_task(PruneTask(store, keep, _ended_leases(job, store) if job.ended else ()))
    fleet.due.commands[job.uid] = None


def _records_incomplete(fleet: Fleet, job: Job) -> bool:
    """Whether records were lost, so that it is unknown which images count or who is writing one."""
    found = isinstance(job.phase, Discovered) or any(each.state == "found" for each in job.leases)
    return found or job.foreign or fleet.now < job.start_blocked_until or job.is_listing


def _forget_foreign(fleet: Fleet, job: Job) -> None:
    """Drop the record of a job that was found in the store and never ran here. Its images stay."""
    if job.checkpoints or job.store_tasks or job.leases:
        job.checkpoints, job.store_tasks, job.leases = [], {}, []
        fleet.out.records.update({("jobs", job.uid): None, ("images", job.uid): None})
    if fleet.now >= job.since + _REMEMBER_AT_LEAST and not job.terminating:
        _forget(fleet, job)
    else:
        fleet.wake(job, job.since + _REMEMBER_AT_LEAST)


def _prune_leases(fleet: Fleet, job: Job) -> None:
    ordered = {name for task in job.tasks(PruneTask) for name in task.leases}
    for store in dict.fromkeys(each.store for each in job.leases):
        if not ordered.issuperset(_ended_leases(job, store)):
            prune(fleet, job, store)


def _ended_leases(job: Job, store: str) -> tuple[str, ...]:
    return tuple(it.lease.name for it in job.leases if (it.state, it.store) == ("ended", store))


def _back_up_spec(fleet: Fleet, job: Job, over: bool) -> None:
    """Keep the spec in the store while the job has images worth restoring, and no longer."""
    store = job.checkpoints[-1].store if job.checkpoints else None
    if job.run and job.run.offline_checkpoint is not None:
        store = fleet.nodes[job.run.node].store
    if over and job.spec_backup:
        store, job.spec_backup = job.spec_backup, None
        job.drop_tasks(PutSpecTask)
        prune(fleet, job, store)
    elif not over and store and store != job.spec_backup:
        job.spec_backup = store
        job.add_task(PutSpecTask(store))
        fleet.journal("jobs", job.uid)


def _in_use(job: Job) -> set[int]:
    keep = {each.serial for each in job.checkpoints if each.pinned}
    if job.run and job.run.source:
        keep.add(job.run.source.serial)
    if job.run and job.run.checking and job.run.check and job.run.check.checkpoint is not None:
        keep.add(job.run.check.checkpoint)
    unsettled = filter(
        None, (job.unconfirmed_checkpoint, job.run.pending_checkpoint if job.run else None)
    )
    keep.update(each.base for each in unsettled if each.base is not None)
    keep.update(task.checkpoint for task in job.tasks(DrillTask))
    return keep.union(*(task.checkpoints for task in job.tasks(VerifyTask)))


def _worth_keeping(fleet: Fleet, job: Job) -> set[int]:
    retention, good = fleet.rules.retention, job.good_checkpoints
    newest = max(map(job.checkpoints.index, good), default=0)
    # Damaged ones stay until a successor is good, to show why the job went back so far.
    keep = {each.serial for each in job.checkpoints[newest:]}
    keep.update(each.serial for each in good[:1])
    keep.update([each.serial for each in good if each.method == "application"][:1])
    keep.update(each.serial for each in good if each.serial == job.restored)
    # Whoever went back may yet want what was given up, so later saves do not push that out.
    passed_over = sorted((it for it in good if it.passed_over), key=lambda it: -it.progress)
    keep.update(each.serial for each in passed_over[: retention.keep_last])
    for each in [it for it in good if not it.passed_over][: retention.keep_last]:
        if each.serial not in keep and fleet.now < each.at + retention.max_age:
            keep.add(each.serial)
            fleet.wake(job, each.at + retention.max_age)
    return keep


def _forget(fleet: Fleet, job: Job) -> None:
    del fleet.jobs[job.uid]
    job.pods = []
    fleet.index.follow_pods(job)
    if fleet.index.named.get(job.name) == job.uid:
        del fleet.index.named[job.name]
    fleet.resend_at.pop(job.uid, None)
    fleet.target_turns.pop(job.uid, None)
    fleet.lease_watches.pop(job.uid, None)
    fleet.timers.cancel(("job", job.uid))
    fleet.out.records.update({("jobs", job.uid): None, ("specs", job.uid): None})
