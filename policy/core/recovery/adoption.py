"""Takes charge, where they are, of live members whose records were lost.

A gang is adopted once all its ranks have turned up. Until then it counts as suspended, and those
that were found run on: the others may be on nodes that have yet to be heard from.
"""

from decamp.events.commands import Stop
from decamp.events.model import JobState, MemberId
from decamp.events.reports import MemberDetails, MemberReport, Phase
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import commands, outcomes
from decamp.policy.core.recovery import rescan
from decamp.policy.core.runs import gangs, saves, transitions
from decamp.policy.core.state import (
    Checkpoint,
    DiscoveredMember,
    Intent,
    Job,
    Member,
    Node,
    Run,
    Step,
    lease_records,
)
from decamp.policy.core.state.fleet import Fleet

_BEGUN = (Phase.RUNNING, Phase.SAVING, Phase.HELD)


def outdates(job: Job, report: MemberReport) -> bool:
    """Whether a member has been told more than our records say."""
    who, run = report.member, job.run
    if who.epoch > job.last_epoch or report.answered > job.serial:
        return True
    if report.phase.gone:
        return False
    stops = [each.serial for each in job.strays if (each.id, each.node) == (who, report.node)]
    if run and _is_of(run, who, report.node):
        if run.step is not Step.STOPPING:
            return report.answered > run.serial
        stops.append(run.serial)
    # If it lives on, it had seen another command with the serial of our stop.
    return any(report.answered >= serial for serial in stops)


def catch_up(fleet: Fleet, job: Job | None, node: Node, report: MemberReport) -> None:
    if not report.phase.gone:
        commands.ask_for_claim(fleet, node, report.member)
    elif job:
        # A later run may be about to be claimed elsewhere.
        liveness.hush(fleet, job, liveness.all_heard_by(fleet, node))
        rescan.recall(fleet, job, node.info.host.store, report.answered)
        if job.run is None and report.member.epoch > job.last_epoch:
            rescan.disown(job)
            job.epoch = report.member.epoch


def observe(fleet: Fleet, job: Job, report: MemberReport) -> None:
    """A rank of a gang that is still being gathered is gone."""
    who = report.member
    if report.phase.gone and job.awaits(who) and who.rank < job.spec.members:
        found = job.found.setdefault(who.rank, DiscoveredMember(report.node, ()))
        if found.node == report.node and not found.gone:
            found.report = report
            _gathered(fleet, job)


def adopt(fleet: Fleet, claim: MemberDetails) -> None:
    who, node, job = claim.member, fleet.nodes.get(claim.node), fleet.jobs.get(claim.member.job)
    if node is None or node.info.incarnation != claim.incarnation or claim.phase.gone:
        return
    run = job.run if job else None
    current = run is not None and run.step is not Step.STOPPING and _is_of(run, who, node.name)
    awaited = job is not None and job.awaits(who)
    if (run and current and claim.serial <= run.serial) or who.rank >= claim.spec.members:
        return
    expected = current or awaited or (job and lease_records.is_found(job, who, claim.incarnation))
    superseded = job is not None and who.epoch <= job.last_epoch and not expected
    # If it never ran, nothing says that it is still meant to.
    if superseded or claim.phase not in _BEGUN or node.lost_at is not None:
        stop = Stop(member=who, serial=claim.serial + 1, **commands.address(fleet, node))
        fleet.out.commands.append(stop)
        return
    if _contested(fleet, claim) or (job and awaited and who.rank in job.found):
        return  # One of the two is gone. If it is the other, this one is asked again.

    job = job or rescan.enrol(fleet, who.job, claim.spec)
    job.serial = max(job.serial, claim.serial, who.epoch)
    if not awaited:
        _start_over(fleet, job, who.epoch)
    job.strays = [stray for stray in job.strays if (stray.id, stray.node) != (who, node.name)]
    _take_back_cards(fleet, job, claim.gpus)
    job.allocated = node.info.allocation is not None
    job.found[who.rank] = DiscoveredMember(
        node.name,
        claim.gpus,
        serial=claim.serial,
        saving=claim.saving,
        held=claim.phase is Phase.HELD,
        offline_checkpoint=claim.offline_checkpoint,
    )
    job.noted, job.borrowed = node.info.host.store, False
    if claim.lease:
        lease_records.adopt(job, claim.lease, job.noted)
    rescan.recall(fleet, job, job.noted, claim.offline_checkpoint or 0)
    liveness.hush(fleet, job, fleet.now)
    _gathered(fleet, job)


def _is_of(run: Run, who: MemberId, node: str) -> bool:
    places = [member.node for member in run.members[who.rank : who.rank + 1] if not member.gone]
    return run.epoch == who.epoch and places == [node]


def _contested(fleet: Fleet, claim: MemberDetails) -> bool:
    holders = {fleet.index.holder.get(card) for card in claim.gpus} - {claim.member.job}
    return any(
        member.node == claim.node
        and not member.gone
        and not set(member.gpus).isdisjoint(claim.gpus)
        for job in (fleet.jobs[uid] for uid in holders if uid)
        for member in (job.live.members if job.live else job.found.values())
    )


def _take_back_cards(fleet: Fleet, job: Job, cards: tuple[str, ...]) -> None:
    """They may have been promised to another job while they looked free. The node refuses that."""
    for uid in dict.fromkeys(fleet.index.holder.get(card, job.uid) for card in cards):
        if (other := fleet.jobs[uid]) is not job:
            other.berth = []
            if other.run and other.live is None:
                transitions.give_up(fleet, other, other.run)
            for seat in other.seats:
                seat.gpus = tuple(card for card in seat.gpus if card not in cards)
            fleet.touch(other)


def _start_over(fleet: Fleet, job: Job, epoch: int) -> None:
    """Drop all that our records say of where the job is, and of what it is doing."""
    if job.run:
        transitions.give_up(fleet, job, job.run)
    rescan.disown(job)
    job.strays = [stray for stray in job.strays if stray.id.epoch != epoch]
    saves.disappoint(fleet, job, "was not saved: the engine's records were out of date")
    job.highest_epoch, job.epoch, job.unvouched = job.last_epoch, epoch, True
    job.comeback, job.doubt, job.berth, job.exit_code = None, None, [], None
    job.chores = {serial: each for serial, each in job.chores.items() if each.awaited}


def _gathered(fleet: Fleet, job: Job) -> None:
    if len(job.found) == job.spec.members:
        _begin(fleet, job)
        return
    reason = (
        f"{len(job.found)} of its {job.spec.members} members were found, with no record of this "
        "run, and are left alone; the others may be out of touch. If they are gone, "
        "`decamp resume` takes all back to its last checkpoint"
    )
    job.order = None
    fleet.set_state(job, JobState.SUSPENDED, reason)
    fleet.say(job, "found", reason, cause="manual")
    outcomes.answer(fleet, job, False, reason, lambda waiter: waiter.want != "verify")


def _begin(fleet: Fleet, job: Job) -> None:
    found = [job.found[rank] for rank in range(job.spec.members)]
    latest = max(found, key=lambda each: (each.serial, each.saving is not None, each.held))
    members = [Member(each.node, each.gpus, pool=fleet.nodes[each.node].pool) for each in found]
    job.found, job.unvouched, job.noted = {}, False, None
    job.run = run = Run(
        epoch=job.epoch,
        members=members,
        source=None,
        step=Step.RUNNING,
        serial=latest.serial,
        since=fleet.now,
        started=fleet.now,
        offline_checkpoint=latest.offline_checkpoint,
    )
    estimates.run_began(fleet, run)
    if latest.saving or latest.held:  # Or a sweep would take its image for litter.
        method = latest.saving or methods.usual(job.spec)
        store = fleet.nodes[run.node].info.host.store
        run.step, run.intent = Step.SAVING, Intent("checkpoint", "manual")
        run.draft = Checkpoint(run.serial, fleet.now, run.node, store, method, job.progress)
    elif any(each.saving or each.held for each in found):  # Another has been released.
        gangs.release(fleet, job, run)
    fleet.orders_due[run.node] = None
    fleet.set_state(job, JobState.RUNNING, "")
    message = (
        f"found running on {run.where}, with no record of this run; its earlier story is lost, "
        "and its checkpoints are taken from the store on trust"
    )
    fleet.say(job, "adopted", message)
    outcomes.answer(fleet, job, True, message, lambda waiter: waiter.want in ("start", "recover"))
    for member, each in zip(members, found, strict=True):
        if each.report and job.run is run:
            member.report = each.report
            gangs.observe(fleet, job, run, member, each.report)
