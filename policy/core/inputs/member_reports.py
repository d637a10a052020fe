"""Takes in what a node reports of a member, and passes it to the run that it belongs to."""

from decamp.events.reports import MemberReport
from decamp.policy.core.nodes import leases
from decamp.policy.core.recovery import adoption
from decamp.policy.core.runs import endings, members
from decamp.policy.core.state.fleet import Fleet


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
    run, rank = job.run, report.member.rank
    if run is None or run.epoch != report.member.epoch or rank >= len(run.members):
        return
    member = run.members[rank]
    if member.node != report.node or member.gone:
        return
    members.observe(fleet, job, run, member, endings.as_interruption(fleet, node, report))
