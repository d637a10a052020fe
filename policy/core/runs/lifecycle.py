"""What executors' reports, and the loss of a node, do to a run."""

from decamp.events.reports import MemberReport, Phase
from decamp.policy.core.intents import budgets
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import endings, gangs, saves, starts, transitions
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Activating, Loss, Member, Preparing, Run, Running, Stopping
from decamp.rules import EventFacts


def stop(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    """End a run without saving it."""
    budgets.count(fleet, intent)
    if intent.fence:
        _fence(fleet, job, run, intent)
        return
    if not intent.saves:
        outcomes.not_saved(fleet, job, f"was not saved: told to {intent.action} ({intent.cause})")
    job.reservation, job.gc_pending = (
        [],
        run.pending_checkpoint.store if run.pending_checkpoint else job.gc_pending,
    )
    transitions.step(
        fleet, job, run, Stopping(intent), f"stopping, to {intent.action} ({intent.cause})"
    )
    fleet.record(job, "stop", f"stopping without a save, to {intent.action}", intent=intent)


def lose(fleet: Fleet, job: Job, run: Run, node: Node, event: EventFacts) -> None:
    """A member's node is gone."""
    loss = Loss(node.name, event, f"{node.name} was lost: {event.reason}")
    if job.is_gang:
        gangs.lose(fleet, job, run, loss)
        gangs.advance(fleet, job, run)
    elif run.started is None and not isinstance(run.phase, Stopping):
        transitions.abandon_start(fleet, job, run)
    else:
        endings.interrupt(fleet, job, run, loss)


def _fence(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    """Give up the members that are out of touch."""
    event = intent.event or EventFacts(kind="node.silent", since=fleet.now)
    for name in intent.at:
        message = f"giving up on {name}; the copy there is stopped if the node comes back"
        fleet.record(job, "fenced", message, intent=intent, node=name)
        if job.is_gang:
            gangs.lose(fleet, job, run, Loss(name, event, f"{name} is silent, and given up"))
    if intent.action == "recover" and job.is_gang and gangs.may_yet_be_saved(run):
        gangs.advance(fleet, job, run)
        return
    outcomes.not_saved(fleet, job, f"was not saved: told to {intent.action} ({intent.cause})")
    if job.is_gang:
        gangs.stop(fleet, job, run, intent)
        gangs.advance(fleet, job, run)
    else:
        job.reservation = []
        endings.cut_short(fleet, job, run, lost_on=run.node)
        transitions.follow(fleet, job, run, intent, fleet.now)


def _conclude(fleet: Fleet, job: Job, run: Run, report: MemberReport) -> None:
    """The only member has answered, or is gone."""
    image = report.image
    if image and report.phase is Phase.SAVED and not isinstance(run.phase, Preparing):
        # A stop calls off the save that we ordered, but not one that the node had made alone.
        called_off = isinstance(run.phase, Stopping) and image.checkpoint != run.offline_checkpoint
        if isinstance(run.phase, Activating):
            starts.succeeded(fleet, job, run, run.phase)
        if not called_off:
            saves.finish(fleet, job, run, (image,), report)
            return
    loss = endings.loss_in(fleet, report) if report.phase.gone else None

    if isinstance(run.phase, Preparing | Activating) and loss and loss.failure:
        starts.failed(fleet, job, run, run.node, loss.failure)
        return
    if isinstance(run.phase, Activating):
        starts.succeeded(fleet, job, run, run.phase)
    elif run.pending_checkpoint and image and report.answered == run.serial:
        saves.commit(fleet, job, run.pending_checkpoint, (image,), report)
        transitions.run_on(fleet, job, run)
    elif run.pending_checkpoint and not loss:
        saves.failed(fleet, job, run, run.pending_checkpoint, report.failure or endings.VANISHED)
    if loss:
        endings.conclude(fleet, job, run, loss)


def observe(fleet: Fleet, job: Job, run: Run, member: Member, report: MemberReport) -> None:
    rank = report.member.rank
    if report.usage and not report.phase.gone:
        member.measure(report.usage)
    answers = report.answered == run.serial and not isinstance(run.phase, Running | Stopping)
    if (
        answers and report.remark and not (member.report or report.image)
    ):  # `commit` tells a save's.
        where = f"rank {rank} on {member.node}" if job.is_gang else f"on {member.node}"
        fleet.record(job, "remark", f"{where}: {report.remark}", node=member.node)
    if answers or report.phase.gone:
        member.report = report
        fleet.update(job)
        if job.is_gang:
            gangs.observe(fleet, job, run, member, report)
        else:
            _conclude(fleet, job, run, report)
