"""Takes charge, where they are, of live members whose records were lost.

A gang is adopted once all its ranks have turned up. Until then it counts as suspended, and those
that were found run on: the others may be on nodes that have yet to be heard from.
"""

from decamp.events.commands import Probe, Stop
from decamp.events.model import JobSpec, MemberId
from decamp.events.reports import MemberDetails, MemberReport, Phase
from decamp.policy.core.checkpoints import estimates, listings, methods
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import commands, outcomes
from decamp.policy.core.outputs.commands import address
from decamp.policy.core.runs import members, pod_claims, transitions
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Discovered, Job, Placed, Suspended
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import (
    DiscoveredMember,
    Member,
    Releasing,
    Run,
    Running,
    RunPhase,
    Saving,
    Stopping,
)
from decamp.policy.core.state.store_task import FindTask, ListTask, PruneTask, PutSpecTask

_BEGUN = (Phase.RUNNING, Phase.SAVING, Phase.HELD)


def is_ahead(job: Job, report: MemberReport) -> bool:
    """Whether a member has been told more than the records say."""
    who, run = report.member, job.run
    if who.epoch > job.last_epoch or report.answered > job.serial:
        return True
    if report.phase.gone:
        return False
    stops = [each.serial for each in job.terminating if (each.id, each.node) == (who, report.node)]
    if run and _is_of(run, who, report.node):
        if not isinstance(run.phase, Stopping):
            return report.answered > run.serial
        stops.append(run.serial)
    # If it lives on, it had seen another command with the serial of our stop.
    return any(report.answered >= serial for serial in stops)


def catch_up(fleet: Fleet, job: Job | None, node: Node, report: MemberReport) -> None:
    """Find out what the records lack, now that a report has shown them to be out of date."""
    if not report.phase.gone:
        ask_for_details(fleet, node, report.member)
    elif job:
        # A later run may be about to be reported elsewhere.
        liveness.block_start(fleet, job, liveness.all_heard_by(fleet, node))
        listings.request(fleet, job, node.store, report.answered)
        if job.run is None and report.member.epoch > job.last_epoch:
            _stop_discovered(job)
            job.epoch = report.member.epoch


def observe(fleet: Fleet, job: Job, report: MemberReport) -> None:
    """Note that a rank is gone of a gang whose other ranks are still being discovered."""
    who = report.member
    awaited = job.awaits(who) and who.rank < job.spec.members
    if report.phase.gone and awaited and isinstance(job.phase, Discovered):
        found = job.phase.members.setdefault(who.rank, DiscoveredMember(report.node, ()))
        if found.node == report.node and not found.gone:
            found.report = report
            _adopt_if_complete(fleet, job)


def adopt(fleet: Fleet, details: MemberDetails) -> None:
    """Take charge of a member that has described itself, or stop it if it has been replaced."""
    who, node, job = (
        details.member,
        fleet.nodes.get(details.node),
        fleet.jobs.get(details.member.job),
    )
    if node is None or node.info.incarnation != details.incarnation or details.phase.gone:
        return
    run = job.run if job else None
    current = (
        run is not None and not isinstance(run.phase, Stopping) and _is_of(run, who, node.name)
    )
    awaited = job is not None and job.awaits(who)
    if (run and current and details.serial <= run.serial) or who.rank >= details.spec.members:
        return
    expected = current or awaited or (job and lease_records.is_found(job, who, details.incarnation))
    superseded = job is not None and who.epoch <= job.last_epoch and not expected
    # If it never ran, nothing says that it is still meant to.
    if superseded or details.phase not in _BEGUN or node.lost_at is not None:
        stop = Stop(member=who, serial=details.serial + 1, **commands.address(fleet, node))
        fleet.out.commands.append(stop)
        return
    if _contested(fleet, details) or (job and awaited and who.rank in job.discovered):
        return  # One of the two is gone. If it is the other, this one is asked again.

    job = job or register(fleet, who.job, details.spec)
    job.serial = max(job.serial, details.serial, who.epoch)
    if not awaited:
        _start_over(fleet, job, who.epoch)
    job.terminating = [old for old in job.terminating if (old.id, old.node) != (who, node.name)]
    _take_back_gpus(fleet, job, () if job.spec.pod else details.gpus)
    job.allocated = node.info.allocation is not None
    assert isinstance(job.phase, Discovered)
    job.phase.members[who.rank] = DiscoveredMember(
        node.name,
        details.gpus,
        serial=details.serial,
        saving=details.saving,
        held=details.phase is Phase.HELD,
        offline_checkpoint=details.offline_checkpoint,
    )
    job.spec_backup, job.foreign = node.store, False
    if job.spec.pod and details.pod:
        pod_claims.adopt(fleet, job, details.pod, node.name)
    if details.lease:
        lease_records.adopt(job, details.lease, job.spec_backup)
    listings.request(fleet, job, job.spec_backup, details.offline_checkpoint or 0)
    liveness.block_start(fleet, job, fleet.now)
    _adopt_if_complete(fleet, job)


def _is_of(run: Run, who: MemberId, node: str) -> bool:
    places = [member.node for member in run.members[who.rank : who.rank + 1] if not member.gone]
    return run.epoch == who.epoch and places == [node]


def _contested(fleet: Fleet, details: MemberDetails) -> bool:
    """Whether another job is on record as running on the same GPUs."""
    if details.spec.pod:  # The kubelet may give a GPU to several pods.
        return False
    holders = {fleet.index.holder.get(gpu) for gpu in details.gpus} - {details.member.job}
    return any(
        member.node == details.node
        and not member.gone
        and not set(member.gpus).isdisjoint(details.gpus)
        for job in (fleet.jobs[uid] for uid in holders if uid)
        for member in (job.live.members if job.live else job.discovered.values())
    )


def _take_back_gpus(fleet: Fleet, job: Job, gpus: tuple[str, ...]) -> None:
    """Take back GPUs that were reserved for another job while they looked free."""
    for uid in dict.fromkeys(fleet.index.holder.get(gpu, job.uid) for gpu in gpus):
        if (other := fleet.jobs[uid]) is not job:
            other.reservation = []
            if other.run and other.live is None:
                transitions.abandon_start(fleet, other, other.run)
            for place in other.assignments:
                place.gpus = tuple(gpu for gpu in place.gpus if gpu not in gpus)
            fleet.update(other)


def _start_over(fleet: Fleet, job: Job, epoch: int) -> None:
    """Drop all that the records say of where the job is, and of what it is doing."""
    if job.run:
        transitions.end_run(fleet, job, job.run)
    _stop_discovered(job)
    transitions.enter(fleet, job, Discovered())
    job.terminating = [old for old in job.terminating if old.id.epoch != epoch]
    outcomes.not_saved(fleet, job, "was not saved: the engine's records were out of date")
    job.highest_epoch, job.epoch = job.last_epoch, epoch
    job.unconfirmed_checkpoint, job.reservation, job.exit_code = None, [], None
    job.drop_tasks(FindTask, ListTask, PruneTask, PutSpecTask)


def _adopt_if_complete(fleet: Fleet, job: Job) -> None:
    if len(job.discovered) == job.spec.members:
        _adopt_run(fleet, job)
        return
    reason = (
        f"{len(job.discovered)} of its {job.spec.members} members were found, with no record of "
        "this run, and are left alone; the others may be out of touch. If they are gone, "
        "`decamp resume` takes all back to its last checkpoint"
    )
    job.manual_intent, job.reason = None, reason
    fleet.update(job)
    fleet.record(job, "found", reason, cause="manual")
    outcomes.fail_all(fleet, job, reason)


def _adopt_run(fleet: Fleet, job: Job) -> None:
    found = [job.discovered[rank] for rank in range(job.spec.members)]
    latest = max(found, key=lambda each: (each.serial, each.saving is not None, each.held))
    adopted = [Member(each.node, each.gpus, pool=fleet.nodes[each.node].pool) for each in found]
    phase: RunPhase = Running()
    if latest.saving or latest.held:  # Otherwise a prune would delete the image being written.
        node, method = fleet.nodes[adopted[0].node], latest.saving or methods.usual(job.spec)
        pending = Checkpoint(latest.serial, fleet.now, node.name, node.store, method, job.progress)
        phase = Saving(Intent("checkpoint", "manual"), pending)
    run = Run(job.epoch, adopted, None, phase, latest.serial, fleet.now, started=fleet.now)
    serials = filter(None, (each.offline_checkpoint for each in found))
    run.offline_checkpoint, job.spec_backup = max(serials, default=None), None
    run.offline_stale_below = min(each.serial for each in found) if job.is_gang else 0
    transitions.enter(fleet, job, Placed(run), "")
    estimates.run_began(fleet, run)
    if isinstance(phase, Running) and any(each.saving or each.held for each in found):
        transitions.step(fleet, job, run, Releasing(None))  # Another has been released already.
    fleet.due.offline_saves.update(dict.fromkeys(run.nodes))
    message = (
        f"found running on {run.where}, with no record of this run; its earlier history is lost, "
        "and its checkpoints are taken from the store on trust"
    )
    fleet.record(job, "adopted", message)
    outcomes.adopted(fleet, job, message)
    for member, each in zip(adopted, found, strict=True):
        if each.report and job.run is run:
            members.observe(fleet, job, run, member, each.report)


def register(fleet: Fleet, uid: str, spec: JobSpec) -> Job:
    """Make a record for a job that was found."""
    namesake = fleet.jobs.get(fleet.index.named.get(spec.name, ""))
    # A job submitted since keeps the name. This one is then reached by its UID.
    keeps_name = namesake is not None and not namesake.ended
    submitted = namesake.submitted - 1 if namesake and keeps_name else fleet.now
    job = fleet.jobs[uid] = Job(uid, spec, submitted, fleet.now, Discovered())
    if not keeps_name:
        fleet.index.named[spec.name] = uid
    fleet.journal("specs", uid)
    return job


def confirm(fleet: Fleet, job: Job) -> None:
    """Take an operator's request about a discovered job as word that no copy of it is wanted."""
    if isinstance(job.phase, Discovered):
        _stop_discovered(job)
        job.epoch = job.serial
        transitions.enter(fleet, job, Suspended())
        if job.spec_backup:  # A copy that is out of touch may have saved since the rescan.
            listings.request(fleet, job, job.spec_backup, job.serial)
        job.spec_backup = None  # It is written again, as a gang that was found alive may have none.


def ask_for_details(fleet: Fleet, node: Node, member: MemberId) -> None:
    """Ask about a member that is newer than the records. It is never stopped: they are wrong."""
    if job := fleet.jobs.get(member.job):
        liveness.block_start(fleet, job, liveness.all_heard_by(fleet, node))
    fleet.out.commands.append(Probe(member=member, details=True, **address(fleet, node)))


def _stop_discovered(job: Job) -> None:
    if isinstance(job.phase, Discovered):
        for rank, member in job.phase.members.items():
            if not member.gone:
                job.terminate(member, job.epoch, rank)
        job.phase.members.clear()
