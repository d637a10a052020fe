"""What holds back a voluntary move. Nothing here touches a rescue or a manual command."""

from decamp.events.values import format_duration, format_instant
from decamp.policy.core.state import Intent, Job, Run
from decamp.policy.core.state.fleet import Fleet


def standing(fleet: Fleet) -> str | None:
    """Why no voluntary move may begin anywhere, short of the budget being spent."""
    brakes = fleet.state.brakes
    if brakes.paused:
        return "voluntary moves are paused; `decamp unpause` lets them go on"
    if fleet.now < brakes.tripped_until:
        fleet.timers.set(("brakes", ""), brakes.tripped_until)
        return (
            f"a storm of moves tripped the breaker until {format_instant(brakes.tripped_until)}; "
            "`decamp unpause` resets it"
        )
    return None


def holding(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Why this intent must wait. The job is looked at again when that may have changed."""
    # A move that is being checked has its place in the budget, but can still be called off.
    counted = job.uid in fleet.index.moving
    if not intent.voluntary or (counted and not run.checking):
        return None
    least = fleet.rules.budgets.min_run_time
    if (ripe := (fleet.now if run.started is None else run.started) + least) > fleet.now:
        fleet.wake(job, ripe)
        return f"it has run for less than min_run_time ({format_duration(least)})"
    spent = not counted and _room(fleet) <= 0
    if why := standing(fleet) or (spent and "the moves_at_once budget is spent"):
        fleet.held[job.uid] = None
        return why
    return None


def count(fleet: Fleet, intent: Intent) -> None:
    """Tell the breaker of a move that has just begun."""
    if not intent.voluntary:
        return
    brakes, breaker = fleet.state.brakes, fleet.rules.budgets.breaker
    brakes.moves = [at for at in brakes.moves if at > fleet.now - breaker.within] + [fleet.now]
    fleet.out.records["brakes", ""] = None
    if len(brakes.moves) >= breaker.moves.of(len(fleet.index.placed)):
        message = f"{len(brakes.moves)} voluntary moves within {format_duration(breaker.within)}"
        brakes.moves, brakes.tripped_until = [], fleet.now + breaker.rest
        fleet.say(None, "breaker", f"{message}: no more for {format_duration(breaker.rest)}")


def set_paused(fleet: Fleet, paused: bool) -> str:
    brakes = fleet.state.brakes
    brakes.paused = paused
    if not paused:
        brakes.moves, brakes.tripped_until = [], 0.0
    fleet.out.records["brakes", ""] = None
    message = "voluntary moves are paused; rescues go on" if paused else "voluntary moves go on"
    fleet.say(None, "paused" if paused else "unpaused", message, cause="manual")
    return message


def release(fleet: Fleet) -> None:
    """Have as many held jobs looked at again as may now move, longest held first."""
    if fleet.held and not standing(fleet):
        for _ in range(min(_room(fleet), len(fleet.held))):
            uid = next(iter(fleet.held))
            del fleet.held[uid]
            fleet.jobs_due[uid] = None


def _room(fleet: Fleet) -> int:
    index = fleet.index
    return fleet.rules.budgets.moves_at_once.of(len(index.placed)) - len(index.moving)
