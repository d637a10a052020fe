"""A run that is over without a final save: why, and what becomes of its job."""

from decamp.events.model import JobState
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase
from decamp.policy.core.intents import evaluation
from decamp.policy.core.nodes import conditions
from decamp.policy.core.outputs import stats
from decamp.policy.core.runs import late_faults, saves, transitions
from decamp.policy.core.state import Job, Loss, Node, Run, Step, StoreTask, facts
from decamp.policy.core.state.fleet import Fleet
from decamp.rules import EventFacts

VANISHED = Failure(code="vanished", message="its executor no longer knows of it")
_STEADY = 600.0
"""A run that lasts this long is not part of a crash loop."""
_SLOWEST_RESTART = 300.0


def as_interruption(fleet: Fleet, node: Node, report: MemberReport) -> MemberReport:
    """The same, unless it tells of an exit that the node's shutdown may well have caused.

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


def loss_in(fleet: Fleet, report: MemberReport) -> Loss:
    """What a report that a member is gone amounts to."""
    code, failure = report.exit_code or 0, None
    reason, story = "exited", f"exited with code {code}"
    if report.phase is not Phase.EXITED:
        failure = report.failure or VANISHED
        reason, story = "broken", failure.message
    event = EventFacts(kind="job.failed", since=fleet.now, reason=reason, exit_code=code)
    return Loss(report.node, event, story, failure)


def conclude(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """Every member is gone."""
    if all(member.done for member in run.members):
        job.exit_code = 0
        if not (run.intent and run.intent.action == "cancel"):
            cut_short(fleet, job, run)
            stats.end_race(fleet, job, won=True)
            transitions.end(fleet, job, JobState.SUCCEEDED, "exited with code 0")
            return
    job.exit_code = loss.event.exit_code or job.exit_code
    interrupt(fleet, job, run, loss)


def interrupt(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """What was already decided stands; else the rules say."""
    event, story = loss.event, loss.story
    intent = run.intent or loss.during
    paused = run.since if run.step is not Step.RUNNING else fleet.now
    ordered = run.intent if run.step is Step.STOPPING else None
    crashed = event.kind == "job.failed" and not ordered
    failed = crashed or (ordered and ordered.cause == "gpu.fault")
    if run.step is not Step.STOPPING:
        fleet.say(job, "notice", story, cause=event.kind)
    # A job that exits after each of its own saves gets further with every run.
    saved = loss.failure and loss.failure.code == "job_exited" and job.safe > job.began_with
    if failed and run.started is not None and (saved or fleet.now - run.started >= _STEADY):
        job.restarts = 0
    if job.order and job.order.action in ("cancel", "suspend") and event.reason != "exited":
        intent = job.order
    elif intent is None or not intent.leaves or crashed:
        known = facts.about(fleet, job, facts.of_node(fleet, fleet.nodes[loss.node]), event)
        intent = evaluation.after_the_fact(fleet, job, known, event)

    own_doing = event.reason == "exited" or (ordered and ordered.voluntary)
    unwarned = not own_doing and not (intent and intent.action == "cancel")
    cut_short(fleet, job, run, struck=loss.node if unwarned else None)
    if ordered and ordered.saves and run.started is None:
        stats.end_race(fleet, job, won=True)  # It had done nothing that a save would have kept.
    elif not job.doubt:
        stats.end_race(fleet, job, won=False)
        saves.disappoint(fleet, job, f"was not saved: {story}")
    elif intent and intent.action == "suspend":  # It does not wait to hear from the store.
        saves.disappoint(fleet, job, f"is suspended, but may not have been saved: {story}")
    if intent is None:
        transitions.end(fleet, job, JobState.FAILED, story)
        late_faults.note_crash(fleet, job, run)
        return
    transitions.follow(fleet, job, run, intent, paused)
    if failed and job.comeback:
        delay = min(2.0 ** min(job.restarts, 10) - 1, _SLOWEST_RESTART)
        job.comeback.not_before = fleet.now + delay
        job.restarts += 1


def cut_short(fleet: Fleet, job: Job, run: Run, *, struck: str | None = None) -> None:
    """Give up a run. If it was saving, the store may know more than we were told."""
    draft = transitions.draft_of(fleet, job, run)
    transitions.give_up(fleet, job, run, struck=struck)
    if numbers := transitions.unanswered(run):
        job.doubt, job.litter = draft, draft.store
        job.chores = {serial: each for serial, each in job.chores.items() if each.kind != "find"}
        job.chores[job.next_serial()] = StoreTask("find", draft.store, numbers)
