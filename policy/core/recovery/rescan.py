"""Rebuilds lost records from what the stores hold.

A job found only in a store is suspended, since nothing says that it is not running on some node
that has yet to be heard from.
"""

import itertools

from decamp.events.api import JobOutcome, Outcome
from decamp.events.commands import ListImages, ListJobs
from decamp.events.model import Image, JobSpec, JobState, Lease, MemberId
from decamp.events.reports import JobList, StoreReport
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import commands
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import replicas
from decamp.policy.core.state import Checkpoint, Job, StoreTask, TerminatingMember
from decamp.policy.core.state.fleet import Fleet, Refused, Scan

_SERIAL_GAP = 1000
"""More than the lost records can have used beyond the highest that is still to be seen."""
_OUTDATED = ("recall", "prune")


def recalled(fleet: Fleet, job: Job, report: StoreReport, asked: StoreTask | None = None) -> None:
    """Add the checkpoints that our records lack, and drop those on record that the store lacks."""
    stored = _by_number(report)
    expected, drafts = (asked.numbers, asked.drafts) if asked else ((), ())
    source = job.run and job.run.source
    drilled = (each.numbers[0] for each in job.chores.values() if each.kind == "drill")
    spared = {
        *report.damaged,
        *drilled,
        *replicas.lent(fleet, job),
        source.number if source else None,
    }
    job.checkpoints = [
        each
        for each in job.checkpoints
        if each.number not in expected
        or each.number in spared
        or _digests(each.images) == _digests(stored.get(each.number, ()))
    ]
    known = {each.number for each in job.checkpoints}
    unsettled = {*(transitions.unanswered(job.run) if job.run else ())}
    unsettled.update(it for it in drafts if not transitions.is_final(job, stored.get(it, ())))
    for number, images in stored.items():
        if (
            number not in known
            and number not in unsettled
            and transitions.is_whole(job.spec, images)
        ):
            store, at = images[0].origin.host.store, report.created.get(number, fleet.now)
            method = images[0].method
            job.checkpoints.append(Checkpoint(number, at, "", store, method, 0.0, images))
            job.checkpoints[-1].pinned = job.borrowed  # Another fleet may count on it.
        job.serial = max(job.serial, number)
    job.checkpoints.sort(key=_place_in_history)
    # A gang's images may be whole and yet not of one instant. Such a set is deleted at once, so
    # only the last in the store is in doubt.
    for last in job.checkpoints[1:][-1:] if job.is_gang else ():
        if (
            last.number not in known
            and last.number == max(stored)
            and not transitions.is_final(job, last.images)
        ):
            job.checkpoints.pop()
    job.safe = job.safe if job.checkpoints else 0.0
    fleet.out.records["images", job.uid] = None


def vouch(fleet: Fleet, job: Job) -> None:
    """An operator has decided a found job's fate. A copy that turns up now is an old one."""
    if job.unvouched:
        disown(job)
        job.unvouched, job.epoch = False, job.serial
        if job.noted:  # A copy that is out of touch may have saved since the rescan.
            recall(fleet, job, job.noted, job.serial)
        job.noted = None  # It is written again, as a gang that was found alive may have none.


def disown(job: Job) -> None:
    """Have the members that were found of a gang stopped."""
    for rank, each in job.found.items():
        if not each.gone:
            who = MemberId(job=job.uid, epoch=job.epoch, rank=rank)
            job.strays.append(TerminatingMember(each.node, each.gpus, who, job.next_serial()))
    job.found = {}


def rescan(fleet: Fleet, ticket: str) -> None:
    surveys = [
        ListJobs(ticket=ticket, **to)
        for store in list(fleet.index.reaching)
        if (to := commands.to_store(fleet, store))
    ]
    if not surveys:
        raise Refused("no node is in touch, so no store can be read")
    fleet.out.commands += surveys
    for abandoned in list(fleet.scans)[:-3]:
        del fleet.scans[abandoned]
    fleet.scans[ticket] = Scan({survey.store for survey in surveys})


def surveyed(fleet: Fleet, job_list: JobList) -> None:
    scan = fleet.scans.get(job_list.ticket)
    if scan is None or job_list.store not in scan.awaited:
        return
    scan.awaited.remove(job_list.store)
    if failure := job_list.failure:
        scan.results.append(JobOutcome(job="a store", ok=False, message=failure.message))
    for uid in job_list.jobs:
        if uid not in fleet.jobs and (to := commands.to_store(fleet, job_list.store)):
            fleet.out.commands.append(ListImages(job=uid, serial=0, **to))
            scan.awaited.add(uid)
    _conclude(fleet, job_list.ticket, scan)


def scanned(fleet: Fleet, report: StoreReport) -> None:
    for ticket, scan in list(fleet.scans.items()):
        if report.serial == 0 and report.job in scan.awaited:
            scan.awaited.remove(report.job)
            if report.job not in fleet.jobs:
                scan.results.append(_revive(fleet, report))
            _conclude(fleet, ticket, scan)


def _revive(fleet: Fleet, report: StoreReport) -> JobOutcome:
    name = report.spec.name if report.spec else report.job
    if report.failure:
        return JobOutcome(job=name, ok=False, message=report.failure.message)
    sets = _by_number(report).values()
    if (spec := report.spec) is None or not any(transitions.is_whole(spec, each) for each in sets):
        why = (
            "it has no whole checkpoint" if report.spec else "it had ended, or its note is damaged"
        )
        return JobOutcome(job=name, ok=True, message=f"not brought back: {why}")
    job = enrol(fleet, report.job, spec)
    job.borrowed = not any(_is_ours(fleet, each) for each in report.leases)
    recalled(fleet, job, report)
    job.serial += _SERIAL_GAP
    job.unvouched, job.noted = True, job.checkpoints[-1].store
    liveness.hush(fleet, job, fleet.now)
    reason = (
        f"found in the store at checkpoint {job.checkpoints[-1].number}; it may have finished, or "
        "be on a node that is out of touch. If not, `decamp resume` starts it"
    )
    if job.borrowed:
        reason += ". It may be another fleet's, so its checkpoints are pinned"
    fleet.set_state(job, JobState.SUSPENDED, reason)
    fleet.say(job, "found", reason, cause="manual")
    return JobOutcome(job=name, ok=True, message=reason)


def _is_ours(fleet: Fleet, lease: Lease) -> bool:
    """Names repeat from one fleet to another, but the id of a node's state folder does not."""
    node = fleet.nodes.get(lease.node)
    return node is not None and node.info.state_id == lease.incarnation.partition("/")[2]


def _conclude(fleet: Fleet, ticket: str, scan: Scan) -> None:
    if not scan.awaited:
        del fleet.scans[ticket]
        count = len(scan.results)
        message = f"the stores hold {count or 'no'} unknown job{'s' * (count != 1)}"
        ok = all(each.ok for each in scan.results)
        outcome = Outcome(ticket=ticket, ok=ok, message=message, jobs=tuple(scan.results))
        fleet.out.outcomes.append(outcome)


def enrol(fleet: Fleet, uid: str, spec: JobSpec) -> Job:
    namesake = fleet.jobs.get(fleet.index.named.get(spec.name, ""))
    # A job submitted since keeps the name. This one is then reached by its UID.
    keeps_name = namesake is not None and not namesake.state.ended
    submitted = namesake.submitted - 1 if namesake and keeps_name else fleet.now
    job = fleet.jobs[uid] = Job(uid, spec, submitted, fleet.now)
    if not keeps_name:
        fleet.index.named[spec.name] = uid
    fleet.out.records["specs", uid] = None
    return job


def recall(fleet: Fleet, job: Job, store: str, highest_seen: int) -> None:
    job.serial = max(job.serial, highest_seen) + _SERIAL_GAP
    drafts = {number for each in job.chores.values() for number in each.drafts}
    if job.is_gang:
        drafts.update(it.number for it in (job.doubt, job.run and job.run.draft) if it)
    job.chores = {serial: each for serial, each in job.chores.items() if each.kind not in _OUTDATED}
    expected = tuple(each.number for each in job.checkpoints if each.store == store)
    job.chores[job.next_serial()] = StoreTask(
        "recall", store, expected, drafts=tuple(sorted(drafts))
    )
    job.litter = store
    fleet.touch(job)


def _by_number(report: StoreReport) -> dict[int, tuple[Image, ...]]:
    found = sorted(report.found, key=lambda image: (image.checkpoint, image.rank))
    groups = itertools.groupby(found, lambda image: image.checkpoint)
    return {number: tuple(group) for number, group in groups}


def _digests(images: tuple[Image, ...]) -> list[str]:
    return [image.digest for image in images]


def _place_in_history(checkpoint: Checkpoint) -> tuple[int, bool, int]:
    """Clocks differ, and a standing order's number is set aside when its run begins."""
    image = checkpoint.images[0]
    return image.origin.epoch, all(each.final for each in checkpoint.images), checkpoint.number
