"""Ends a run that has no final save, and decides what becomes of its job."""

from decamp.events.model import JobState
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase
from decamp.policy.core.intents import calls, evaluation
from decamp.policy.core.nodes import conditions
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import late_faults, saves, transitions
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Loss, Run, Running, Stopping
from decamp.policy.core.state.store_task import FindTask
from decamp.rules import EventFacts

VANISHED = Failure(code="vanished", message="its executor no longer knows of it")
_STEADY = 600.0
"""A run that lasts this long is not part of a crash loop."""
_SLOWEST_RESTART = 300.0


def as_interruption(fleet: Fleet, node: Node, report: MemberReport) -> MemberReport:
    """Turn an exit that the node's shutdown may well have caused into a failure of the node.

    A job that catches the shutdown's SIGTERM chooses its own exit code, and many choose 0.
    """
    if report.phase is not Phase.EXITED or not conditions.shutdown_expected(fleet, node):
        return report
    # The report may have waited for the engine, and the node's clock may be wrong.
    near = any(conditions.shutdown_near(node, at) for at in (fleet.now, report.ended) if at)
    if not (report.exit_code or (report.catches_sigterm and near)):
        return report
    message = f"exited with code {report.exit_code} on {node.name}, which is being shut down"
    failure = Failure(code="shut_down", message=message, kind=FailureKind.TRANSIENT)
    return report.model_copy(update={"phase": Phase.BROKEN, "failure": failure})


def note_own_save(fleet: Fleet, job: Job, report: MemberReport) -> None:
    """Take in what the job's own signal handler has left in its files."""
    if report.own_save == "cut_short":
        job.broken_save = True
    elif report.own_save == "whole" and job.allocated:  # In a fleet, those files do not travel.
        # They may be mere output, which no run reads, so stake only the smaller part of the work.
        job.has_own_save |= job.progress_at(fleet.now) - job.saved_progress > job.saved_progress
    else:
        return
    fleet.update(job)


def loss_in(fleet: Fleet, report: MemberReport) -> Loss:
    """Describe a report that a member is gone as a loss."""
    code, failure = report.exit_code or 0, None
    reason, message = "exited", f"exited with code {code}"
    if report.phase is not Phase.EXITED:
        failure = report.failure or VANISHED
        reason, message = "broken", failure.message
    event = EventFacts(kind="job.failed", since=fleet.now, reason=reason, exit_code=code)
    return Loss(report.node, event, message, failure)


def conclude(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """End a run whose members are all gone."""
    if all(member.done for member in run.members):
        job.exit_code = 0
        if not (run.intent and run.intent.action == "cancel"):
            cut_short(fleet, job, run)
            stats.clear_deadline(fleet, job, met=True)
            transitions.end(fleet, job, JobState.SUCCEEDED, "exited with code 0")
            return
    job.exit_code = loss.event.exit_code or job.exit_code
    interrupt(fleet, job, run, loss)


def interrupt(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """End a run that has not succeeded. What was already decided stands, or else the rules say."""
    event, message = loss.event, loss.message
    intent = run.intent or loss.during
    paused = run.since if not isinstance(run.phase, Running) else fleet.now
    ordered = run.intent if isinstance(run.phase, Stopping) else None
    crashed = event.kind == "job.failed" and not ordered
    failed = crashed or (ordered and ordered.cause == "gpu.fault")
    # A job that exits after each of its own saves gets further with every run.
    saved = (
        loss.failure
        and loss.failure.code == "job_exited"
        and job.saved_progress > job.start_progress
    )
    if failed and run.started is not None and (saved or fleet.now - run.started >= _STEADY):
        job.restarts = 0
    rescue, node = intent, rule_context.of_node(fleet, fleet.nodes[loss.node])
    if not ordered:
        calls.on_event(fleet, job, event, str(run.epoch), message, node=node)
    if (
        job.manual_intent
        and job.manual_intent.action in ("cancel", "suspend")
        and event.reason != "exited"
    ):
        intent = job.manual_intent
    elif _exited_in_its_save(job, run) and not job.checkpoints:
        intent = None  # It would start from the beginning after every try.
    elif intent is None or not intent.leaves or crashed:
        facts = rule_context.of_job(fleet, job, node, event)
        intent = evaluation.intent_after_loss(fleet, job, facts, event)
        if intent is None and event.kind == "job.preempt":  # Its pod's owner still wants it.
            intent = Intent("recover", event.kind, event=event, at=(loss.node,))

    own_doing = event.reason == "exited" or (ordered and ordered.voluntary)
    unwarned = not own_doing and not (intent and intent.action == "cancel")
    cut_short(fleet, job, run, lost_on=loss.node if unwarned else None)
    if ordered and ordered.saves and run.started is None:
        # It had done nothing that a save would have kept.
        stats.clear_deadline(fleet, job, met=True)
    elif not job.unconfirmed_checkpoint or _exited_in_its_save(job, run):
        stats.clear_deadline(fleet, job, met=False)
        outcomes.not_saved(fleet, job, f"was not saved: {message}")
        if rescue and rescue.saves:
            calls.rescue_failed(fleet, job, rescue, "not_saved", f"was not saved: {message}")
    elif intent and intent.action == "suspend":  # It does not wait to hear from the store.
        outcomes.not_saved(fleet, job, f"is suspended, but may not have been saved: {message}")
    if intent is None:
        transitions.end(fleet, job, JobState.FAILED, message, event.reason if crashed else None)
        late_faults.note_crash(fleet, job, run)
        return
    transitions.follow(fleet, job, run, intent, paused)
    if failed and job.plan:
        delay = min(2.0 ** min(job.restarts, 10) - 1, _SLOWEST_RESTART)
        job.plan.not_before = fleet.now + delay
        job.restarts += 1


def _exited_in_its_save(job: Job, run: Run) -> bool:
    failure = run.loss.failure if run.loss and job.spec.saves_and_exits else None
    return failure is not None and failure.code == "exited_on_signal"


def cut_short(fleet: Fleet, job: Job, run: Run, *, lost_on: str | None = None) -> None:
    """End a run without its answer. If it was saving, have the store searched for the result."""
    pending = saves.expected_checkpoint(fleet, job, run)
    graceful = isinstance(run.phase, Stopping) and run.intent and run.intent.is_graceful
    unheard = graceful and any(each.given_up or not each.gone for each in run.members)
    maybe_asked = bool(run.unanswered or unheard) and job.spec.saves_and_exits
    job.broken_save |= maybe_asked or _exited_in_its_save(job, run)
    transitions.end_run(fleet, job, run, lost_on=lost_on)
    if serials := run.unanswered:
        job.unconfirmed_checkpoint, job.gc_pending = pending, pending.store
        job.drop_tasks(FindTask)
        job.add_task(FindTask(pending.store, serials))
