"""What decamp has done for the fleet, in figures."""

from decamp.policy.core.state import Intent, Job, Tally
from decamp.policy.core.state.fleet import Fleet


def fired(fleet: Fleet, rule: str | None) -> None:
    if rule:
        counts = _open(fleet).fired
        counts[rule] = counts.get(rule, 0) + 1


def keep_to_rules(fleet: Fleet) -> None:
    for name in [name for name in fleet.state.tally.fired if fleet.rules.get(name) is None]:
        del _open(fleet).fired[name]


def moved(fleet: Fleet, job: Job, intent: Intent | None, kept: float, lost: float) -> None:
    """The last run's time splits into what is kept and what is lost, so none counts twice."""
    tally = _open(fleet)
    tally.moves += 1
    tally.lost += lost * job.cards
    if intent and intent.cause != "manual":
        tally.saved += max(kept - job.began_with, 0.0) * job.cards


def race(fleet: Fleet, job: Job, intent: Intent | None) -> None:
    """Note the deadline by which a running job is to be saved."""
    deadline = intent.deadline if intent and intent.saves else None
    if deadline is None:
        end_race(fleet, job, won=in_time(fleet, job))
    elif deadline != job.racing:
        job.racing = deadline
        fleet.out.records["jobs", job.uid] = None


def in_time(fleet: Fleet, job: Job) -> bool:
    return job.racing is None or fleet.now <= job.racing


def end_race(fleet: Fleet, job: Job, *, won: bool) -> None:
    if job.racing is not None:
        job.racing = None
        fleet.out.records["jobs", job.uid] = None
        _open(fleet).missed += not won


def _open(fleet: Fleet) -> Tally:
    tally = fleet.state.tally
    tally.since = tally.since or fleet.now
    fleet.out.records["tally", ""] = None
    return tally
