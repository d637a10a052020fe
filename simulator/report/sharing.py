"""What the report says of a busy fleet: waits, preemptions, and what the rules on state saved."""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from decamp.events.values import format_duration
from decamp.simulator import preemption_models as models
from decamp.simulator.comparison import Comparison, Contender
from decamp.simulator.report.words import Table, amount, count, money
from decamp.simulator.sharing import Saving, Sharing


def p95(values: Sequence[float]) -> float | None:
    """Return the 95th percentile by nearest rank, or None if there are no values."""
    return sorted(values)[math.ceil(0.95 * len(values)) - 1] if values else None


def urgent_wait(contender: Contender) -> float | None:
    return _pooled(contender, lambda run: run.urgent_waits)


def as_json(contender: Contender) -> dict[str, object]:
    runs = contender.sharing
    return {
        "urgent_jobs": sum(len(run.urgent_waits) for run in runs),
        "urgent_wait_p95": urgent_wait(contender),
        "urgent_wait_p95_by_seed": [p95(run.urgent_waits) for run in runs],
        "other_wait_p95": _pooled(contender, lambda run: run.other_waits),
        "user_wait_p95": _pooled(contender, lambda run: run.user_waits),
        "resumed_by_hand": fmean(run.resumed_by_hand for run in runs),
        "finished": fmean(run.finished for run in runs),
        "preemptions": fmean(run.preemptions for run in runs),
        "gpu_hours_lost_to_preemption": _lost_to_preemption(contender),
        "gpu_hours_lost_to_preemption_by_seed": [run.lost_to_preemption / 3600 for run in runs],
        "gpu_hours_lost_in_use": _lost_in_use(contender),
        "parking": _saved([run.parking for run in runs]),
        "return_to_spot": _saved([run.returns for run in runs]),
    }


def tables(comparison: Comparison) -> list[Table]:
    """Return the tables of waits and of preemptions, or none if the fleet's jobs never change."""
    if not comparison.busy:
        return []
    waits: dict[str, Callable[[Contender], str]] = {
        "urgent jobs": lambda it: duration(urgent_wait(it)),
        "other jobs": lambda it: duration(_pooled(it, lambda run: run.other_waits)),
        "returning users": lambda it: duration(_pooled(it, lambda run: run.user_waits)),
    }
    losses: dict[str, Callable[[Contender], str]] = {
        "preemptions": lambda it: f"{fmean(run.preemptions for run in it.sharing):,.0f}",
        "GPU-h lost to them": lambda it: amount(_lost_to_preemption(it)),
        "to all but idle": lambda it: amount(_lost_in_use(it)),
        "jobs finished": lambda it: f"{fmean(run.finished for run in it.sharing):,.0f}",
    }
    return [
        Table(
            [title, *columns],
            [[it.label, *(cell(it) for cell in columns.values())] for it in comparison.contenders],
        )
        for title, columns in (("95th-percentile wait of", waits), ("", losses))
    ]


def findings(comparison: Comparison) -> list[str]:
    return list(_findings(comparison)) if comparison.busy else []


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(round(seconds))


def _findings(comparison: Comparison) -> Iterator[str]:
    first = comparison.contenders[0]
    named = {each.name: each for each in comparison.contenders if each.model}
    if (other := named.get(models.NO_PREEMPTION)) and (without := urgent_wait(other)):
        wait = urgent_wait(first) or 0.0
        yield (
            f"Urgent jobs' 95th-percentile wait is {duration(wait)}, which is "
            f"{wait / without:.2f} of the {duration(without)} with {other.label}."
        )
    for other in filter(None, map(named.get, (models.KILL_AND_RESTART, models.KILL_UNSAVED))):
        if killed := _lost_to_preemption(other):
            yield (
                f"Preemption loses {_lost_to_preemption(first) / killed:.2f} of the GPU-hours that "
                f"it loses with {other.label}; all causes but idle GPUs lose "
                f"{_lost_in_use(first) / _lost_in_use(other):.2f}."
            )
    if (parking := _saved([run.parking for run in first.sharing]))["times"]:
        yield (
            f"Parking frees {amount(parking['gpu_hours'])} GPU-hours, worth "
            f"{money(parking['money'])}, in {count(parking['times'], 'suspension')}."
        )
    if (returns := _saved([run.returns for run in first.sharing]))["times"]:
        yield (
            f"Returning to spot puts {amount(returns['gpu_hours'])} GPU-hours on cheaper nodes, "
            f"and saves {money(returns['money'])}, in {count(returns['times'], 'move')}."
        )
    if by_hand := round(fmean(run.resumed_by_hand for run in first.sharing)):
        yield (
            f"Users had to resume a job by hand {count(by_hand, 'time')}, "
            "as no node listened for it."
        )


def _pooled(contender: Contender, waits: Callable[[Sharing], list[float]]) -> float | None:
    return p95([wait for run in contender.sharing for wait in waits(run)])


def _lost_to_preemption(contender: Contender) -> float:
    return fmean(run.lost_to_preemption for run in contender.sharing) / 3600


def _lost_in_use(contender: Contender) -> float:
    return contender.hours_lost() - contender.hours_lost("idle")


def _saved(runs: Sequence[Saving]) -> dict[str, float]:
    return {
        "times": fmean(run.times for run in runs),
        "gpu_hours": fmean(run.gpu_seconds for run in runs) / 3600,
        "money": fmean(run.money for run in runs),
    }
