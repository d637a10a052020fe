"""Keeps the totals of what decamp has done for the fleet."""

from decamp.policy.core.state.durable import Stats
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job


def fired(fleet: Fleet, rule: str | None) -> None:
    if rule:
        counts = _changing(fleet).fired
        counts[rule] = counts.get(rule, 0) + 1


def forget_old_rules(fleet: Fleet) -> None:
    for name in [name for name in fleet.state.stats.fired if fleet.rules.get(name) is None]:
        del _changing(fleet).fired[name]


def dropped_call(fleet: Fleet, rule: str) -> int:
    """Count a call for which the outbox had no room, and return how many that makes."""
    counts = _changing(fleet).dropped_calls
    counts[rule] = counts.get(rule, 0) + 1
    return counts[rule]


def forget_dropped_calls(fleet: Fleet, rule: str) -> int:
    return (
        _changing(fleet).dropped_calls.pop(rule) if rule in fleet.state.stats.dropped_calls else 0
    )


def moved(fleet: Fleet, job: Job, intent: Intent | None, kept: float, lost: float) -> None:
    """Count a move. The last run's time splits into kept and lost, so none is counted twice."""
    if intent and intent.action == "checkpoint":  # The job only exited to save itself.
        return
    totals = _changing(fleet)
    totals.moves += 1
    totals.lost += lost * job.total_gpus
    if intent and intent.cause != "manual":
        totals.saved += max(kept - job.start_progress, 0.0) * job.total_gpus


def set_deadline(fleet: Fleet, job: Job, intent: Intent | None) -> None:
    """Note the deadline by which a running job is to be saved, or that it has none any more."""
    deadline = intent.deadline if intent and intent.saves else None
    if deadline is None:
        clear_deadline(fleet, job, met=in_time(fleet, job))
    elif deadline != job.save_deadline:
        job.save_deadline = deadline
        fleet.journal("jobs", job.uid)


def in_time(fleet: Fleet, job: Job) -> bool:
    return job.save_deadline is None or fleet.now <= job.save_deadline


def clear_deadline(fleet: Fleet, job: Job, *, met: bool) -> None:
    if job.save_deadline is not None:
        job.save_deadline = None
        fleet.journal("jobs", job.uid)
        _changing(fleet).missed += not met


def _changing(fleet: Fleet) -> Stats:
    """Return the totals, which are about to change."""
    totals = fleet.state.stats
    totals.since = totals.since or fleet.now
    fleet.journal("tally")
    return totals
