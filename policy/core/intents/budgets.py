"""Holds back voluntary moves. Nothing here touches a rescue or a request made by hand."""

from decamp.events.values import format_duration, format_instant
from decamp.policy.core.state.backoff import backoff
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Run

_FREE_ACTIONS = 2
_FIRST_REST, _LONGEST_REST = 300.0, 6 * 3600.0
_ACTIONS_COUNT_FOR = 86400.0


def why_paused(fleet: Fleet) -> str | None:
    """Say why no voluntary move may begin anywhere, short of the budget being spent."""
    budget = fleet.state.budget
    if budget.paused:
        return "voluntary moves are paused; `decamp unpause` lets them go on"
    if fleet.now < budget.tripped_until:
        fleet.timers.set(("budgets", ""), budget.tripped_until)
        return (
            f"a storm of moves tripped the breaker until {format_instant(budget.tripped_until)}; "
            "`decamp unpause` resets it"
        )
    return None


def why_held(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Say why this intent must wait. The job is reconciled again when that may have changed."""
    # A move that is being checked has its place in the budget, but can still be called off.
    counted = job.uid in fleet.index.moving
    if not intent.voluntary or (counted and not run.checking):
        return None
    least = fleet.rules.budgets.min_run_time
    if (allowed := (fleet.now if run.started is None else run.started) + least) > fleet.now:
        fleet.wake(job, allowed)
        return f"it has run for less than min_run_time ({format_duration(least)})"
    if intent.cause == "while" and (resting := _why_resting(fleet, job)):
        return resting
    spent = not counted and _room(fleet) <= 0
    if why := why_paused(fleet) or (spent and "the moves_at_once budget is spent"):
        fleet.awaiting_budget[job.uid] = None
        return why
    return None


def why_resume_held(fleet: Fleet, job: Job) -> str | None:
    """Say why a rule may not resume a job now. It stops nothing, so it uses none of the budget."""
    if why := why_paused(fleet):
        fleet.awaiting_budget[job.uid] = None
    return why or _why_resting(fleet, job)


def note_rule_action(fleet: Fleet, job: Job) -> None:
    job.rule_actions = [*_recent_actions(fleet, job), fleet.now]
    fleet.journal("jobs", job.uid)


def _why_resting(fleet: Fleet, job: Job) -> str | None:
    """Keep `while` rules from making a job flap. Each further action in a day waits longer."""
    recent = _recent_actions(fleet, job)
    if len(recent) < _FREE_ACTIONS:
        return None
    until = recent[-1] + backoff(_FIRST_REST, len(recent) - _FREE_ACTIONS, _LONGEST_REST)
    if until <= fleet.now:
        return None
    fleet.wake(job, min(until, recent[0] + _ACTIONS_COUNT_FOR))
    return (
        f"rules have stopped or resumed it {len(recent)} times within a day, "
        f"so it is left alone until {format_instant(until)}"
    )


def _recent_actions(fleet: Fleet, job: Job) -> list[float]:
    return [at for at in job.rule_actions if at + _ACTIONS_COUNT_FOR > fleet.now]


def count(fleet: Fleet, job: Job, intent: Intent) -> None:
    """Count a move that has just begun, for its job and for the breaker."""
    if not intent.voluntary:
        return
    if intent.cause == "while":
        note_rule_action(fleet, job)
    budget, breaker = fleet.state.budget, fleet.rules.budgets.breaker
    budget.moves = [at for at in budget.moves if at > fleet.now - breaker.within] + [fleet.now]
    fleet.journal("brakes")
    if len(budget.moves) >= breaker.moves.of(len(fleet.index.placed)):
        message = f"{len(budget.moves)} voluntary moves within {format_duration(breaker.within)}"
        budget.moves, budget.tripped_until = [], fleet.now + breaker.rest
        fleet.record(None, "breaker", f"{message}: no more for {format_duration(breaker.rest)}")


def set_paused(fleet: Fleet, paused: bool) -> str:
    budget = fleet.state.budget
    budget.paused = paused
    if not paused:
        budget.moves, budget.tripped_until = [], 0.0
    fleet.journal("brakes")
    message = "voluntary moves are paused; rescues go on" if paused else "voluntary moves go on"
    fleet.record(None, "paused" if paused else "unpaused", message, cause="manual")
    return message


def release(fleet: Fleet) -> None:
    """Have as many held jobs reconciled as may now move, the longest held first."""
    if fleet.awaiting_budget and not why_paused(fleet):
        for _ in range(min(_room(fleet), len(fleet.awaiting_budget))):
            uid = next(iter(fleet.awaiting_budget))
            del fleet.awaiting_budget[uid]
            fleet.due.jobs[uid] = None


def _room(fleet: Fleet) -> int:
    index = fleet.index
    return fleet.rules.budgets.moves_at_once.of(len(index.placed)) - len(index.moving)
