"""The report as JSON. Its fields are a stable interface."""

from statistics import fmean

from decamp.simulator.comparison import Comparison, Contender
from decamp.simulator.report import sharing
from decamp.simulator.usage import CAUSES


def as_json(comparison: Comparison) -> dict[str, object]:
    return {
        "v": 1,
        "goodput": comparison.contenders[0].goodput,
        "source": comparison.title,
        "notes": comparison.notes,
        "seeds": list(comparison.scripts),
        "gpu_hours": comparison.gpu_hours,
        "results": [
            _result(each) | {"sharing": sharing.as_json(each) if comparison.busy else None}
            for each in comparison.contenders
        ],
        "intervals": [
            {"seconds": seconds, "goodput": goodput}
            for seconds, goodput in sorted(comparison.intervals.items())
        ],
    }


def _result(contender: Contender) -> dict[str, object]:
    return {
        "name": contender.name,
        "model": contender.model or None,
        "interval": contender.interval,
        "goodput": contender.goodput,
        "goodput_by_seed": contender.goodputs,
        "gpu_hours_lost": {cause: contender.hours_lost(cause) for cause in CAUSES},
        "money_lost": {cause: contender.money_lost(cause) for cause in CAUSES},
        "deadlines": contender.deadlines,
        "deadlines_met": contender.deadlines_met,
        "saves": fmean(run.saves for run in contender.runs),
    }
