"""Leases in the store, which tell a dead node from one that has only lost the engine.

A member's shim renews its lease in the store, or else through the engine, and freezes the job if
it can do neither. So a copy on a silent node is frozen or dead once its last renewal has stood for
the lease's length. The engine has no access to a store, and has another node look.

A run starts only when every earlier lease has ended. The node that starts it checks that in the
store too, which covers the copies that a damaged journal does not know.
"""

from decamp.events.commands import CheckLease, Probe
from decamp.events.model import Lease, MemberId, NodeInfo
from decamp.events.reports import LeaseReport, MemberReport
from decamp.events.values import format_duration
from decamp.policy.core import owed, rebuild, silence
from decamp.policy.core.fleet import Fleet, LeaseWatch
from decamp.policy.core.lease_records import end, is_current
from decamp.policy.core.state import Job, LeaseRecord

_CHECKS = 8
"""Within the length of a lease."""
_CLOCK_DRIFT = 1.01
_TIME_TO_FREEZE = 1 / 8
"""Of the lease's length. A restored job is taken off its GPU first."""
_LEAST_TIME_TO_FREEZE = 2.0


def outlasts(seconds: float) -> float:
    """How long after its last renewal the holder of a lease of this length is certainly frozen."""
    return seconds * _CLOCK_DRIFT + max(seconds * _TIME_TO_FREEZE, _LEAST_TIME_TO_FREEZE)


def in_the_way(job: Job) -> str | None:
    """Why a job that has no run may not begin one."""
    for each in job.leases:
        node = each.lease.node
        if each.state == "found" and not _is_revocable(job, each):
            return (
                f"the store shows a copy on {node} that the engine has no record of; it is adopted "
                f"when {node} is heard, and ended by `decamp node fence {node}`, by `decamp resume "
                "--checkpoint N` or when its lease runs out"
            )
        if each.state != "ended":
            wait = format_duration(round(outlasts(each.lease.seconds)))
            return f"its copy on {node} may still run, until its lease has run out ({wait} at most)"
    return None


def review(fleet: Fleet, job: Job) -> None:
    """Watch the leases of silent members, and those of copies that are not the job's run."""
    before = fleet.lease_watches.pop(job.uid, {})
    watches = {}
    for record in [each for each in job.leases if each.state != "ended"]:
        lease, node = record.lease, fleet.nodes.get(record.lease.node)
        current = is_current(job, record)
        if current and not (node and node.silent):
            continue
        heard = fleet.pulses[lease.node].heard if current else fleet.now
        watch = before.get(lease.name) or LeaseWatch(heard)
        if not current and _is_over(fleet, job, record, watch):
            _end(fleet, job, record)
        elif not (job.borrowed and job.state.ended):  # Another fleet may be running that.
            watches[lease.name] = watch
            _check(fleet, job, record, watch)
    if watches:
        fleet.lease_watches[job.uid] = watches


def observe(fleet: Fleet, report: LeaseReport) -> None:
    job = fleet.jobs.get(report.job)
    watch = fleet.lease_watches.get(report.job, {}).get(report.lease)
    record = next((it for it in job.leases if it.lease.name == report.lease), None) if job else None
    if job is None or watch is None or record is None or record.state == "ended":
        return
    lease, current = record.lease, is_current(job, record)
    if report.renewal != watch.renewal:
        if current and watch.renewal is not None and not watch.renewing:
            message = (
                f"{lease.node} is silent, but the job runs on: it renews its lease in the store"
            )
            fleet.say(job, "lease", message, cause="node.silent", node=lease.node)
        watch.renewing, watch.expired = watch.renewal is not None, False
        watch.renewal, watch.since = report.renewal, fleet.now
    elif (
        min(report.asked, fleet.now) >= watch.since + outlasts(lease.seconds) and not watch.expired
    ):
        watch.renewing, watch.expired = False, True
        if current:
            message = f"its lease has run out, so the copy on {lease.node} is frozen or gone"
            fleet.say(job, "lease", message, cause="node.silent", node=lease.node)
    watch.revoked |= report.revoked
    # This renewal was read after the revocation was written, so it is the last that counts.
    if report.revoked and watch.expired and not current:
        _end(fleet, job, record)
    fleet.jobs_due[job.uid] = None


def observe_member(fleet: Fleet, job: Job, report: MemberReport) -> None:
    """A member that is gone needs its lease no more. It may have found others in its way."""
    if not report.phase.gone:
        return
    own = [each for each in job.leases if _is_of(each.lease, report.member, report.incarnation)]
    for record in own:
        _end(fleet, job, record, reported=True)
    for rival in report.rivals if own else ():
        _note_found(fleet, job, rival, own[0].store)


def end_on(fleet: Fleet, job: Job, node: str) -> None:
    """A `node.lost` notice says that the machine is gone."""
    for record in [it for it in job.leases if it.lease.node == node and it.state != "ended"]:
        message = f"its lease on {node} is not waited for, since that node is said to be gone"
        fleet.say(job, "lease", message, cause="node.lost", node=node)
        _end(fleet, job, record)


def _check(fleet: Fleet, job: Job, record: LeaseRecord, watch: LeaseWatch) -> None:
    lease, node = record.lease, fleet.nodes.get(record.lease.node)
    given_up = _is_revocable(job, record) or (node and node.lost_at is not None)
    revoke = not is_current(job, record) and bool(given_up or watch.expired)
    if fleet.now >= watch.next_check or revoke > watch.revoking:
        watch.revoking, watch.next_check = revoke, fleet.now + lease.seconds / _CHECKS
        if fleet.now < (runs_out := watch.since + outlasts(lease.seconds)) < watch.next_check:
            watch.next_check = runs_out
        if to := owed.to_store(fleet, record.store, needs=Lease.FEATURE):
            check = CheckLease(job=job.uid, lease=lease.name, revoke=revoke, asked=fleet.now, **to)
            fleet.out.commands.append(check)
        if record.state == "found" and node and node.info.incarnation == lease.incarnation:
            fleet.out.commands.append(Probe(member=lease.member, **owed.address(fleet, node)))
    fleet.wake(job, watch.next_check)


def _is_over(fleet: Fleet, job: Job, record: LeaseRecord, watch: LeaseWatch) -> bool:
    """Whether we know so without waiting for its renewals to stop."""
    if (node := fleet.nodes.get(record.lease.node)) and _has_rebooted(record.lease, node.info):
        return True
    if job.spec.lease is None or record.state == "found" or not watch.revoked:
        return False
    fleet.wake(job, frozen := silence.lease_outlasted(job, watch.heard))  # Only we renew this one.
    return fleet.now >= frozen


def _is_revocable(job: Job, record: LeaseRecord) -> bool:
    """A copy that was only found may be the best that there is, unless a person says otherwise."""
    way = job.comeback
    chosen = way is not None and (way.may_start_cold or way.checkpoint is not None)
    return record.state == "granted" or job.state.ended or job.live is not None or chosen


def _note_found(fleet: Fleet, job: Job, lease: Lease, store: str) -> None:
    if all(each.lease.name != lease.name for each in job.leases):
        job.leases.append(LeaseRecord(lease, store, "found"))
        job.highest_epoch = max(job.highest_epoch, lease.member.epoch)
        job.strays = [it for it in job.strays if (it.id, it.node) != (lease.member, lease.node)]
        rebuild.recall(fleet, job, store, 0)


def _end(fleet: Fleet, job: Job, record: LeaseRecord, *, reported: bool = False) -> None:
    """Its holder may have written checkpoints that a damaged journal lacks."""
    inherited = record.lease.member.epoch <= fleet.inherited.get(job.uid, 0)
    if record.state == "found" or (record.state == "granted" and inherited and not reported):
        rebuild.recall(fleet, job, record.store, 0)
    end(fleet, job, [record])


def _is_of(lease: Lease, member: MemberId, incarnation: str) -> bool:
    return (lease.member, lease.incarnation) == (member, incarnation)


def _has_rebooted(lease: Lease, info: NodeInfo) -> bool:
    """Another machine may have taken the node's name, but it has not its state folder."""
    boot_id, _, state_id = lease.incarnation.partition("/")
    same_machine = (state_id, lease.instance_id) == (info.state_id, info.instance_id)
    return same_machine and boot_id != info.boot_id
