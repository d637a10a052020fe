"""Takes in what a node reports of a member, and passes it to the run that it belongs to."""

from decamp.events.reports import MemberReport, Phase
from decamp.policy.core.nodes import leases, shared_gpus
from decamp.policy.core.recovery import adoption
from decamp.policy.core.runs import endings, members
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job


def observe(fleet: Fleet, report: MemberReport) -> None:
    job, node = fleet.jobs.get(report.member.job), fleet.nodes.get(report.node)
    if node is None or node.info.incarnation != report.incarnation:
        return
    if job is None or adoption.is_ahead(job, report):
        adoption.catch_up(fleet, job, node, report)
        if job is None or not report.phase.gone:
            return
    leases.observe_member(fleet, job, report)
    for old in job.terminating:
        if report.phase.gone and (old.id, old.node) == (report.member, report.node):
            job.terminating.remove(old)
            fleet.update(job)
            return
    adoption.observe(fleet, job, report)
    if _is_forgotten(job, report):
        shared_gpus.hold_until_stopped(fleet, job, node, report.member)
    run, rank = job.run, report.member.rank
    if run is None or run.epoch != report.member.epoch or rank >= len(run.members):
        if report.offline and report.phase.gone:  # It may have written since the last prune.
            job.gc_pending = job.gc_pending or node.store
            fleet.update(job)
        return
    member = run.members[rank]
    if member.node != report.node or member.gone:
        return
    members.observe(fleet, job, run, member, endings.as_interruption(fleet, node, report))


def _is_forgotten(job: Job, report: MemberReport) -> bool:
    """Whether it is of a start that was abandoned, and whose stop is no longer awaited."""
    who = report.member
    current = job.run is not None and job.run.epoch == who.epoch
    awaited = current or job.awaits(who) or any(each.id == who for each in job.terminating)
    return report.phase in (Phase.PREPARING, Phase.PREPARED) and not awaited
