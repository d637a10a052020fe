"""Rebuilds lost records from what the stores hold.

A job found only in a store is suspended, since nothing says that it is not running on some node
that has yet to be heard from.
"""

from decamp.events.api import JobOutcome, Outcome
from decamp.events.commands import ListImages, ListJobs
from decamp.events.model import Lease
from decamp.events.reports import JobList, StoreReport
from decamp.policy.core.checkpoints import listings
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import commands
from decamp.policy.core.recovery import adoption
from decamp.policy.core.state.checkpoint import is_whole
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.observations import RescanProgress


def begin(fleet: Fleet, ticket: str) -> None:
    asked = [
        ListJobs(ticket=ticket, **to)
        for store in list(fleet.index.reaching)
        if (to := commands.to_store(fleet, store))
    ]
    if not asked:
        raise Refused("no node is in touch, so no store can be read")
    fleet.out.commands += asked
    for abandoned in list(fleet.rescans)[:-3]:
        del fleet.rescans[abandoned]
    fleet.rescans[ticket] = RescanProgress({each.store for each in asked})


def observe_jobs(fleet: Fleet, job_list: JobList) -> None:
    progress = fleet.rescans.get(job_list.ticket)
    if progress is None or job_list.store not in progress.awaited:
        return
    progress.awaited.remove(job_list.store)
    if failure := job_list.failure:
        progress.results.append(JobOutcome(job="a store", ok=False, message=failure.message))
    for uid in job_list.jobs:
        if uid not in fleet.jobs and (to := commands.to_store(fleet, job_list.store)):
            fleet.out.commands.append(ListImages(job=uid, serial=0, **to))
            progress.awaited.add(uid)
    _conclude(fleet, job_list.ticket, progress)


def observe_images(fleet: Fleet, report: StoreReport) -> None:
    for ticket, progress in list(fleet.rescans.items()):
        if report.serial == 0 and report.job in progress.awaited:
            progress.awaited.remove(report.job)
            if report.job not in fleet.jobs:
                progress.results.append(_recover(fleet, report))
            _conclude(fleet, ticket, progress)


def _recover(fleet: Fleet, report: StoreReport) -> JobOutcome:
    name = report.spec.name if report.spec else report.job
    if report.failure:
        return JobOutcome(job=name, ok=False, message=report.failure.message)
    sets = listings.by_serial(report).values()
    if (spec := report.spec) is None or not any(is_whole(spec, each) for each in sets):
        why = (
            "it has no whole checkpoint"
            if report.spec
            else "it had ended, or the backup of its spec is damaged"
        )
        return JobOutcome(job=name, ok=True, message=f"not brought back: {why}")
    job = adoption.register(fleet, report.job, spec)
    job.foreign = not any(_is_ours(fleet, each) for each in report.leases)
    job.serial = max(each.checkpoint for each in report.found) + listings.SERIAL_GAP
    listings.apply(fleet, job, report)
    job.spec_backup = job.checkpoints[-1].store
    liveness.block_start(fleet, job, fleet.now)
    reason = (
        f"found in the store at {job.checkpoints[-1]}; it may have finished, or "
        "be on a node that is out of touch. If not, `decamp resume` starts it"
    )
    if job.foreign:
        reason += ". It may be another fleet's, so its checkpoints are pinned"
    job.reason = reason
    fleet.update(job)
    fleet.record(job, "found", reason, cause="manual")
    return JobOutcome(job=name, ok=True, message=reason)


def _is_ours(fleet: Fleet, lease: Lease) -> bool:
    """Whether one of our nodes held a lease. Names repeat between fleets, but state ids do not."""
    node = fleet.nodes.get(lease.node)
    return node is not None and node.info.state_id == lease.incarnation.partition("/")[2]


def _conclude(fleet: Fleet, ticket: str, progress: RescanProgress) -> None:
    if not progress.awaited:
        del fleet.rescans[ticket]
        count = len(progress.results)
        message = f"the stores hold {count or 'no'} unknown job{'s' * (count != 1)}"
        ok = all(each.ok for each in progress.results)
        outcome = Outcome(ticket=ticket, ok=ok, message=message, jobs=tuple(progress.results))
        fleet.out.outcomes.append(outcome)
