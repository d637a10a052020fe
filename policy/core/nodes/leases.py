"""Leases in the store, which tell a dead node from one that has only lost the engine.

A member's shim renews its lease in the store, or else through the engine, and freezes the job if
it can do neither. So a copy on a silent node is frozen or dead once its last renewal has stood for
the lease's length. The engine has no access to a store, and has another node look.

A run starts only when every earlier lease has ended. The node that starts it checks that in the
store too, which covers the copies that a damaged journal does not know.
"""

from decamp.events.commands import CheckLease, Probe
from decamp.events.model import Lease, MemberId, NodeInfo
from decamp.events.reports import LeaseReport, MemberReport, Phase
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import listings
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import commands
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job, LeaseRecord
from decamp.policy.core.state.lease_records import is_current
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.observations import LeaseWatch

_CLOCK_DRIFT = 1.01
_LEAST_MARGIN = 2.0
_SLACK = 1e-3


def outlasts(seconds: float) -> float:
    """Say how long after its last renewal the holder of such a lease is certainly frozen.

    The margin is for the freeze itself, before which a restored job is taken off its GPU.
    """
    return seconds * _CLOCK_DRIFT + max(seconds / 8, _LEAST_MARGIN)


def why_blocked(fleet: Fleet, job: Job) -> str | None:
    """Say why a job that has no run may not begin one."""
    for each in (it for it in job.leases if it.is_open):
        node = each.lease.node
        if not _is_given_up(job, each):
            return (
                f"the store shows a copy on {node} that the engine has no record of; it is adopted "
                f"when {node} is heard, and ended by `decamp node fence {node}`, by `decamp resume "
                "--checkpoint N` or when its lease runs out"
            )
        if not fleet.index.reaching[each.store]:
            return (
                f"its copy on {node} may still run, and no node in touch has the store that would "
                "show it; start one or, if that store is gone for good, run "
                f"`decamp notify node.lost --node {node}`"
            )
        wait = format_duration(round(_quiet_needed(each)))
        return f"its copy on {node} may still run; the store must show no sign of it for {wait}"
    return None


def shows_live_copy(fleet: Fleet, job: Job) -> bool:
    """Whether a copy that only the store has told of keeps renewing, so the wait may be long."""
    watches = fleet.lease_watches.get(job.uid, {})
    found = (it.lease.name for it in job.leases if not _is_given_up(job, it))
    return any(name in watches and watches[name].renewing for name in found)


def reconcile(fleet: Fleet, job: Job) -> None:
    """Watch the leases of silent members, and those of copies that are not the job's run."""
    before = fleet.lease_watches.pop(job.uid, {})
    if job.foreign and job.ended:  # Another fleet may be running it.
        return
    watches = {}
    for record in [each for each in job.leases if each.state != "ended"]:
        lease, current = record.lease, is_current(job, record)
        heard = current and not fleet.nodes[lease.node].silent
        if heard or (job.run and not record.is_open):
            continue
        if (watch := before.get(lease.name)) is None:
            watch = LeaseWatch(fleet.liveness[lease.node].heard if current else fleet.now)
            if not record.is_open:  # A start that comes at once will remove it.
                watch.revoking, watch.next_check = True, fleet.now + lease.interval
        if not current and _is_over(fleet, job, record, watch):
            _end(fleet, job, record, "ended")
        else:
            watches[lease.name] = watch
            _check(fleet, job, record, watch)
    if watches:
        fleet.lease_watches[job.uid] = watches


def observe(fleet: Fleet, report: LeaseReport) -> MemberReport | None:
    """Take in a reading of a lease. If its holder has succeeded, return the report of that exit."""
    job = fleet.jobs.get(report.job)
    watch = fleet.lease_watches.get(report.job, {}).get(report.lease)
    record = next((it for it in job.leases if it.lease.name == report.lease), None) if job else None
    if job is None or watch is None or record is None:
        return None
    if report.success and is_current(job, record):
        return MemberReport(
            node=record.lease.node,
            incarnation=record.lease.incarnation,
            member=record.lease.member,
            phase=Phase.EXITED,
            exit_code=0,
            catches_sigterm=report.success.catches_sigterm,
            ended=report.success.ended,
        )
    node, was = record.lease.node, (watch.renewing, watch.expired)
    if report.renewal != watch.renewal:
        watch.renewing = watch.renewal is not None
        watch.renewal, watch.since, watch.expired = report.renewal, fleet.now, False
    quiet = min(report.asked, fleet.now) - watch.since
    if quiet >= outlasts(record.lease.seconds):
        watch.renewing, watch.expired = False, True
    watch.revoked |= report.revoked
    if is_current(job, record) and was != (watch.renewing, watch.expired):
        alive = f"{node} is silent, but the job runs on: it renews its lease in the store"
        dead = f"its lease has run out, so the copy on {node} is frozen or gone"
        state, message = ("expired", dead) if watch.expired else ("renewed", alive)
        fleet.record(job, "lease", message, code=state, cause="node.silent", node=node)
    # This renewal was read after the revocation was written, so it is the last that counts.
    if report.revoked and quiet >= _quiet_needed(record):
        _end(fleet, job, record, "ended")
    fleet.due.jobs[job.uid] = None
    return None


def observe_member(fleet: Fleet, job: Job, report: MemberReport) -> None:
    """End the lease of a member that is gone, and note any other leases that it found."""
    if not report.phase.gone:
        return
    own = [each for each in job.leases if _is_of(each.lease, report.member, report.incarnation)]
    for record in own:
        _end(fleet, job, record, "ended")
    for other in report.other_leases if own else ():
        _note_found(fleet, job, other, own[0].store)


def declare_lost(fleet: Fleet, node: Node, *, by_hand: bool) -> None:
    """Handle a report that the machine is gone, so that its leases need not expire first.

    A notice is trusted at once, unless there is evidence against it. Otherwise a live copy that
    reaches the store gets time to see its lease revoked. A job with `--lease` trusts no report.
    """
    watched = {uid: fleet.jobs[uid] for uid in fleet.lease_watches}
    jobs = watched | {each.uid: each for each in fleet.jobs_at(node)}
    for job in (each for each in jobs.values() if not each.spec.lease):
        watches = fleet.lease_watches.get(job.uid, {})
        for record in [it for it in job.leases if it.is_open and it.lease.node == node.name]:
            watch = watches.get(record.lease.name)
            replaced = record.lease.incarnation != node.info.incarnation
            doubtful = replaced or fleet.liveness[node.name].duplicate or (watch and watch.renewing)
            if not (by_hand or doubtful):
                _end(fleet, job, record, "presumed")
            elif record.declared_lost or (replaced and not by_hand):
                continue
            record.declared_lost = True
            message = f"its lease on {node.name} need not run out, since that node is declared lost"
            fleet.record(job, "lease", message, cause="node.lost", node=node.name)
            fleet.update(job)


def _quiet_needed(record: LeaseRecord) -> float:
    lease = record.lease
    if record.declared_lost:
        return lease.interval + max(lease.interval / 4, _LEAST_MARGIN)
    return outlasts(lease.seconds)


def _check(fleet: Fleet, job: Job, record: LeaseRecord, watch: LeaseWatch) -> None:
    lease, node = record.lease, fleet.nodes.get(record.lease.node)
    revoke = not is_current(job, record) and (watch.expired or _is_given_up(job, record))
    if fleet.now >= watch.next_check or revoke > watch.revoking:
        watch.revoking, watch.next_check = revoke, fleet.now + lease.interval
        if to := commands.to_store(fleet, record.store, needs=Lease.FEATURE):
            check = CheckLease(job=job.uid, lease=lease.name, revoke=revoke, asked=fleet.now, **to)
            fleet.out.commands.append(check)
        if record.state == "found" and node and node.info.incarnation == lease.incarnation:
            fleet.out.commands.append(Probe(member=lease.member, **commands.address(fleet, node)))
    if fleet.now < (enough := watch.since + _quiet_needed(record) + _SLACK) < watch.next_check:
        watch.next_check = enough
    fleet.wake(job, watch.next_check)


def _is_over(fleet: Fleet, job: Job, record: LeaseRecord, watch: LeaseWatch) -> bool:
    """Whether the lease is known to have ended, without waiting for its renewals to stop."""
    if (node := fleet.nodes.get(record.lease.node)) and _has_rebooted(record.lease, node.info):
        return True
    if record.state == "granted" and job.spec.lease and watch.revoked:  # Only we renew this one.
        fleet.wake(job, frozen := liveness.lease_outlasted(job, watch.heard))
        return fleet.now >= frozen
    return record.state == "presumed" and watch.revoked


def _is_given_up(job: Job, record: LeaseRecord) -> bool:
    """Whether nobody wants this copy. One that was only found may be the best that there is."""
    if record.state != "found" or record.declared_lost:
        return True
    plan = job.plan
    chosen = plan is not None and (plan.may_start_cold or plan.checkpoint is not None)
    return chosen or job.ended or job.live is not None


def _note_found(fleet: Fleet, job: Job, lease: Lease, store: str) -> None:
    if all(each.lease.name != lease.name for each in job.leases):
        job.leases.append(LeaseRecord(lease, store, "found"))
        job.highest_epoch = max(job.highest_epoch, lease.member.epoch)
        job.terminating = [
            it for it in job.terminating if (it.id, it.node) != (lease.member, lease.node)
        ]
        listings.request(fleet, job, store, 0)


def _end(fleet: Fleet, job: Job, record: LeaseRecord, state: lease_records.Closed) -> None:
    """Close a lease. A holder that was out of touch may have saved more than the journal knows."""
    inherited = record.lease.member.epoch <= fleet.inherited.get(job.uid, 0)
    in_touch = state == "ended" and is_current(job, record)
    if record.state == "found" or (record.is_open and inherited and not in_touch):
        listings.request(fleet, job, record.store, 0)
    lease_records.close(fleet, job, record, state)


def _is_of(lease: Lease, member: MemberId, incarnation: str) -> bool:
    return (lease.member, lease.incarnation) == (member, incarnation)


def _has_rebooted(lease: Lease, info: NodeInfo) -> bool:
    """Whether the holder's machine has booted again. Only the same machine has its state folder."""
    boot_id, _, state_id = lease.incarnation.partition("/")
    same_machine = (state_id, lease.instance_id) == (info.state_id, info.instance_id)
    return same_machine and boot_id != info.boot_id
