"""Evaluates the `while` rules. One that is true of a job is a trigger, until it no longer is.

A job's triggers are brought up to date whenever it is reconciled. If time alone can change them,
`scan` also goes through all jobs, a few at a time.
"""

from collections.abc import Iterator

from decamp.events.values import Instant, format_duration
from decamp.policy.core.intents import calls
from decamp.policy.core.outputs import stats
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import node_port
from decamp.policy.core.state.intent import Intent, Trigger
from decamp.policy.core.state.job import Job, Suspended
from decamp.policy.core.state.run import Run, Running
from decamp.rules import EventFacts, Rule

CAUSE = "while"

_JOBS_A_TURN = 16
_JOBS_A_SECOND = 1000


def update(fleet: Fleet, job: Job) -> None:
    """Test the rules again, and log and call for those whose `for` has just run out."""
    if not (fleet.rules.on_state or job.triggers):
        return
    if (true := _true_now(fleet, job)) != list(job.triggers):
        job.triggers = {name: job.triggers.get(name) or Trigger(fleet.now) for name in true}
        fleet.journal("jobs", job.uid)
    for rule, trigger in _standing(fleet, job):
        if (at := _due_at(rule, trigger)) > fleet.now:
            fleet.wake(job, at)
        elif not trigger.announced:
            trigger.announced = True
            _announce(fleet, job, rule, trigger)


def due(fleet: Fleet, job: Job) -> Iterator[tuple[Rule, Trigger]]:
    """Yield the triggers that have an action, and have stood for long enough."""
    for rule, trigger in _standing(fleet, job):
        if rule.do not in (None, "ignore") and _due_at(rule, trigger) <= fleet.now:
            yield rule, trigger


def intents(fleet: Fleet, job: Job, run: Run) -> Iterator[Intent]:
    saving_for = None if isinstance(run.phase, Running) else run.checking or run.intent
    for rule, trigger in due(fleet, job) if run.started is not None else ():
        # It is not tested during a save, so it waits for the end of one that is not its own.
        if saving_for and saving_for.rule != rule.name and rule.do in ("migrate", "suspend"):
            continue
        saved = any(each.at >= _due_at(rule, trigger) for each in job.checkpoints)
        if rule.do in ("migrate", "suspend", "recover", "restart") or (
            rule.do == "checkpoint" and not saved
        ):
            for_idleness = rule.while_ is not None and rule.while_.reads("job.idle_time")
            yield Intent(
                rule.do,
                CAUSE,
                rule.name,
                method=rule.method,
                voluntary=rule.do != "checkpoint" or job.spec.saves_and_exits,
                needs_target=rule.do == "migrate",
                wakes=rule.do == "suspend" and for_idleness and node_port(job.spec) is not None,
            )


def scan(fleet: Fleet) -> None:
    """Test the next few jobs, and have those reconciled whose triggers have changed."""
    progress, poll = fleet.trigger_scan, fleet.rules.state_poll
    if poll is None or fleet.now < progress.next_at:
        return
    if not progress.uids:
        progress.uids, progress.began = list(fleet.jobs), fleet.now
    few = [progress.uids.pop() for _ in range(min(_JOBS_A_TURN, len(progress.uids)))]
    for job in filter(None, map(fleet.jobs.get, fleet.each("job", few))):
        if _true_now(fleet, job) != list(job.triggers):
            fleet.due.jobs[job.uid] = None
    progress.next_at = fleet.now + _JOBS_A_TURN / _JOBS_A_SECOND
    if not progress.uids:
        progress.next_at = max(progress.next_at, progress.began + poll)


def next_scan(fleet: Fleet) -> Instant | None:
    return fleet.trigger_scan.next_at if fleet.rules.state_poll and fleet.jobs else None


def _true_now(fleet: Fleet, job: Job) -> list[str]:
    run = job.run
    if run and run.started is not None and not isinstance(run.phase, Running):
        return list(job.triggers)  # A save must not begin a `for` anew.
    true, facts, shielded = [], None, False
    exited_to_save = job.plan is not None and not job.plan.intent.leaves
    for rule in fleet.rules.on_state:
        if not _applies(rule, job):
            if exited_to_save and rule.name in job.triggers:  # For it, this is still the save.
                true.append(rule.name)
        elif rule.while_ and (rule.call or not shielded):
            facts = facts or rule_context.of_job(
                fleet, job, rule_context.of_place(fleet, job), None
            )
            if (result := rule.while_.test(facts)) is True:
                true.append(rule.name)
                shielded |= rule.do == "ignore"
            elif result:
                fleet.rule_errors[rule.name] += 1
    return true


def _applies(rule: Rule, job: Job) -> bool:
    """Whether the job is in a state in which the rule's action can be carried out."""
    if rule.do == "resume":
        return isinstance(job.phase, Suspended) and not job.foreign
    if rule.do in (None, "ignore"):
        return not job.ended
    return job.run is not None and job.run.started is not None and not job.allocated


def _standing(fleet: Fleet, job: Job) -> Iterator[tuple[Rule, Trigger]]:
    """Yield the triggers in the rules' order. Those after an `ignore` are left only their calls."""
    shielded = False
    for name, trigger in job.triggers.items():
        if (rule := fleet.rules.get(name)) and rule.while_:
            yield (rule.without_action() if shielded else rule), trigger
            shielded |= rule.do == "ignore"


def _due_at(rule: Rule, trigger: Trigger) -> Instant:
    return trigger.since + (rule.for_ or 0.0)


def _announce(fleet: Fleet, job: Job, rule: Rule, trigger: Trigger) -> None:
    held = f"has held for {format_duration(rule.for_)}" if rule.for_ else "is true"
    why = f"`{rule.while_.text[:200] if rule.while_ else ''}` {held}"
    fleet.journal("jobs", job.uid)
    if rule.do:
        stats.fired(fleet, rule.name)
        message = f"rule {rule.name} says {rule.do}: {why}"
        fleet.record(job, "ruled", message, cause=CAUSE, rule=rule.name)
    if rule.call:
        node = rule_context.of_place(fleet, job).name
        calls.make(fleet, job, rule, EventFacts(CAUSE, since=trigger.since), why, node)
