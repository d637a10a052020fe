"""What executors' reports, and the loss of a node, do to a run."""

from decamp.events.model import JobState
from decamp.events.reports import MemberReport, Phase
from decamp.events.values import format_duration
from decamp.policy.core.intents import budgets
from decamp.policy.core.nodes import leases
from decamp.policy.core.recovery import adoption
from decamp.policy.core.runs import arrival, endings, gangs, saves, starts, transitions
from decamp.policy.core.state import Intent, Job, Loss, Node, Run, Step, lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.rules import EventFacts


def observe(fleet: Fleet, report: MemberReport) -> None:
    job, node = fleet.jobs.get(report.member.job), fleet.nodes.get(report.node)
    if node is None or node.info.incarnation != report.incarnation:
        return
    if job is None or adoption.outdates(job, report):
        adoption.catch_up(fleet, job, node, report)
        if job is None or not report.phase.gone:
            return
    leases.observe_member(fleet, job, report)
    for stray in job.strays:
        if report.phase.gone and (stray.id, stray.node) == (report.member, report.node):
            job.strays.remove(stray)
            fleet.touch(job)
            return
    adoption.observe(fleet, job, report)
    run, rank = job.run, report.member.rank
    if run is None or run.epoch != report.member.epoch or rank >= len(run.members):
        return
    member = run.members[rank]
    if member.node != report.node or member.gone:
        return
    report = endings.as_interruption(fleet, node, report)
    if report.usage and not report.phase.gone:
        member.measure(report.usage)
    answers = report.answered == run.serial and run.step not in (Step.RUNNING, Step.STOPPING)
    if (
        answers and report.remark and not (member.report or report.image)
    ):  # `commit` tells a save's.
        where = f"rank {rank} on {member.node}" if job.is_gang else f"on {member.node}"
        fleet.say(job, "remark", f"{where}: {report.remark}", node=member.node)
    if answers or report.phase.gone:
        member.report = report
        fleet.touch(job)
        if job.is_gang:
            gangs.observe(fleet, job, run, member, report)
        else:
            _conclude(fleet, job, run, report)


def activate(fleet: Fleet, job: Job, run: Run) -> None:
    """The point after which no other node may be chosen."""
    prepared = all(member.report for member in run.members)
    fleet.wake(job, job.hush_until)
    alone = fleet.now >= job.hush_until and not any(stray.until for stray in job.strays)
    if prepared and alone:
        run.laps = transitions.laps(member.report for member in run.members)
        transitions.take_step(fleet, job, run, Step.ACTIVATING)
        lease_records.forget_closed(job)
        job.borrowed = False
        if (server := job.spec.server) and server.ready:
            patience = format_duration(server.patience)
            reason = f"starting on {run.where}; its readiness URL has {patience} to answer 2xx"
            fleet.set_state(job, job.state, reason)


def stop(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    """End a run without saving it."""
    budgets.count(fleet, intent)
    if intent.fence:
        _fence(fleet, job, run, intent)
        return
    if not intent.saves:
        saves.disappoint(fleet, job, f"was not saved: told to {intent.action} ({intent.cause})")
    job.berth, job.litter = [], run.draft.store if run.draft else job.litter
    transitions.take_step(fleet, job, run, Step.STOPPING, intent)
    fleet.say(job, "stop", f"stopping without a save, to {intent.action}", intent=intent)
    fleet.set_state(job, JobState.RUNNING, f"stopping, to {intent.action} ({intent.cause})")


def lose(fleet: Fleet, job: Job, run: Run, node: Node, event: EventFacts) -> None:
    """A member's node is gone."""
    loss = Loss(node.name, event, f"{node.name} was lost: {event.reason}")
    if job.is_gang:
        gangs.lose(fleet, job, run, loss)
        gangs.advance(fleet, job, run)
    elif run.started is None and run.step is not Step.STOPPING:
        transitions.give_up(fleet, job, run)
    else:
        endings.interrupt(fleet, job, run, loss)


def _fence(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    """Give up the members that are out of touch."""
    event = intent.event or EventFacts(kind="node.silent", since=fleet.now)
    for name in intent.at:
        message = f"giving up on {name}; the copy there is stopped if the node comes back"
        fleet.say(job, "fenced", message, intent=intent, node=name)
        if job.is_gang:
            gangs.lose(fleet, job, run, Loss(name, event, f"{name} is silent, and given up"))
    if intent.action == "recover" and job.is_gang and gangs.may_yet_be_saved(run):
        gangs.advance(fleet, job, run)
        return
    saves.disappoint(fleet, job, f"was not saved: told to {intent.action} ({intent.cause})")
    if job.is_gang:
        gangs.stop(fleet, job, run, intent)
        gangs.advance(fleet, job, run)
    else:
        job.berth = []
        endings.cut_short(fleet, job, run, struck=run.node)
        transitions.follow(fleet, job, run, intent, fleet.now)


def _conclude(fleet: Fleet, job: Job, run: Run, report: MemberReport) -> None:
    """The only member has answered, or is gone."""
    image = report.image
    if image and report.phase is Phase.SAVED and run.step is not Step.PREPARING:
        # A stop calls off the save that we ordered, but not one that the node had made alone.
        called_off = run.step is Step.STOPPING and image.checkpoint != run.offline_checkpoint
        if run.step is Step.ACTIVATING:
            arrival.arrive(fleet, job, run)
        if not called_off:
            saves.finish(fleet, job, run, (image,), report)
            return
    loss = endings.loss_in(fleet, report) if report.phase.gone else None

    if run.step in (Step.PREPARING, Step.ACTIVATING) and loss and loss.failure:
        starts.failed(fleet, job, run, run.node, loss.failure)
        return
    if run.step is Step.ACTIVATING:
        arrival.arrive(fleet, job, run)
    elif run.draft and image and report.answered == run.serial:
        saves.commit(fleet, job, run.draft, (image,), report)
        transitions.go_on(fleet, job, run)
    elif run.draft and not loss:
        saves.failed(fleet, job, run, run.draft, report.failure or endings.VANISHED)
    if loss:
        endings.conclude(fleet, job, run, loss)
