"""Evaluates the `job.blocking` rules, and has the chosen jobs make room together.

None of them is stopped until all are known to save and restore, so that one does not give up its
place for a job that then cannot start.
"""

from dataclasses import replace

from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import methods
from decamp.policy.core.intents import budgets, calls, proof, targets
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import stats
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.victims import RoomPlan
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import Job, Queued
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Blocking, Run, Running, Saving
from decamp.rules import EventFacts

KIND = "job.blocking"


def would_leave(
    fleet: Fleet, waiting: Job, plan: StartPlan, job: Job, run: Run, node: Node
) -> Intent | None:
    """Say how the rules would have a job make room for one that waits, if it may be made to."""
    if job.spec.priority >= waiting.spec.priority or run.started is None:
        return None
    if not placer_of(job).plans_ahead:
        return None
    if not isinstance(run.phase, Running | Saving) or liveness.silent_nodes(fleet, run):
        return None
    event = EventFacts(
        KIND,
        id=waiting.uid,
        since=plan.since,
        labels=waiting.spec.labels,
        waiting_job=waiting.name,
        waiting_priority=waiting.spec.priority,
    )
    match = fleet.rules.match_for_all(KIND) or fleet.rules.match(
        rule_context.of_job(fleet, job, rule_context.of_node(fleet, node), event)
    )
    fleet.rule_errors.update(each.about for each in match.passed if each.code == "error")
    if (rule := match.rule) is None or rule.do not in ("yield", "suspend", "recover", "restart"):
        return None
    at = max(plan.since + (rule.for_ or 0.0), run.started + fleet.rules.budgets.min_run_time)
    if at > fleet.now:
        fleet.wake(waiting, at)
        return None
    action = "migrate" if rule.do == "yield" else rule.do
    # It is forced past the check of a move, because `_is_ready` has made that check for all.
    intent = Intent(action, KIND, rule.name, event, rule.method, voluntary=True, force=True)
    return intent if not intent.saves or _can_be_saved(fleet, job, run, intent) else None


def may_begin(fleet: Fleet, waiting: Job) -> bool:
    """Whether the budgets let room be made for a job. Room that is being made is finished."""
    if waiting.uid in fleet.index.blocking or not budgets.why_paused(fleet):
        return True
    fleet.awaiting_budget[waiting.uid] = None
    return False


def apply(fleet: Fleet, waiting: Job, plan: RoomPlan | None) -> None:
    """Tell a plan's jobs to make room, and call it off for those of an earlier plan."""
    victims, before = plan.victims if plan else {}, list(fleet.index.blocking.get(waiting.uid, ()))
    for uid in dict.fromkeys((*before, *victims)):
        job = fleet.jobs[uid]
        if (run := job.run) is None:
            continue
        if uid not in victims:
            run.blocking = None
            fleet.update(job)
            if not (run.intent and run.intent.leaves):
                message = f"it no longer has to make room for {waiting.name}"
                fleet.record(job, "withdrawn", message, cause=KIND)
        elif plan and uid not in before:
            at = tuple(name for name in run.nodes if name in plan.nodes)
            run.blocking = Blocking(waiting.uid, replace(victims[uid], at=at))
            fleet.update(job)
            _announce(fleet, waiting, job, run.blocking.intent)
        elif victims.keys() != set(before):
            fleet.due.jobs[uid] = None  # It may have been waiting for one that is now spared.


def intent(fleet: Fleet, job: Job, run: Run) -> Intent | None:
    """Say what a job that is to make room does now: prove its save, wait for the others, or go."""
    if (blocking := run.blocking) is None:
        return None
    waiting = fleet.jobs.get(blocking.job)
    if not (waiting and isinstance(waiting.phase, Queued)):
        return None
    runs = [it.run for it in map(fleet.jobs.__getitem__, fleet.index.blocking[waiting.uid])]
    if blocking.ready != (ready := _is_ready(fleet, job, run, blocking.intent)):
        blocking.ready = ready
        fleet.journal("jobs", job.uid)
        fleet.due.jobs.update(fleet.index.blocking[waiting.uid])
    if not ready and (job.failed_saves or not job.good_checkpoints):
        return replace(blocking.intent, action="checkpoint", voluntary=False)
    all_ready = all(each and each.blocking and each.blocking.ready for each in runs)
    return blocking.intent if all_ready else None


def _announce(fleet: Fleet, waiting: Job, job: Job, intent: Intent) -> None:
    verb = "yield" if intent.action == "migrate" else intent.action
    message = (
        f"rule {intent.rule} says {verb}: {waiting.name}, of priority {waiting.spec.priority}, "
        "waits for what it holds"
    )
    stats.fired(fleet, intent.rule)
    fleet.record(job, "ruled", message, intent=intent)
    if intent.event:
        calls.on_event(fleet, job, intent.event, f"{waiting.uid} {job.epoch}", message)


def _can_be_saved(fleet: Fleet, job: Job, run: Run, intent: Intent) -> bool:
    if fleet.now < job.retry_at or isinstance(methods.choose(fleet, job, run, intent), Failure):
        return False
    return not targets.why_stranded(fleet, job, run, intent)


def _is_ready(fleet: Fleet, job: Job, run: Run, intent: Intent) -> bool:
    """Whether its last save worked, and a checkpoint of it has been drilled if that shows much."""
    if run.checking:
        return False  # Its own move makes the room, and to call that off might free its target.
    if not intent.saves or (run.intent and run.intent.leaves):
        return True
    choice = methods.choose(fleet, job, run, intent)
    if job.failed_saves or job.proof.state == "failed" or isinstance(choice, Failure):
        return False
    if not fleet.rules.proof or choice.method != "criu" or job.proof.state == "restored":
        return True
    # A drill that could not be made does not hold up a move either.
    newest = job.good_checkpoints[:1]
    return any(each.drills or not proof.can_drill(fleet, job, run, each) for each in newest)
