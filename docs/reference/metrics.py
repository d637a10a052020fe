"""The metrics of the `engine`, the `fleet` or an `executor`, as the code declares them."""

from collections.abc import Iterable

from prometheus_client import Metric
from tables import table

from decamp.executors.agent import metrics as executor
from decamp.policy.engine import metrics as engine
from decamp.policy.engine.fleet_stats import FleetStats

_OF_A_HISTOGRAM = {"le"}


def lines(words: str) -> Iterable[str]:
    families = {
        "engine": engine.Metrics().registry.collect(),
        "fleet": engine.of_the_fleet(FleetStats(), {}),
        "executor": executor.Metrics().registry.collect(),
    }[words]
    return table(("Metric", "Type", "Labels", "Meaning"), map(_row, families))


def _row(family: Metric) -> tuple[str, ...]:
    name = family.name + ("_total" if family.type == "counter" else "")
    labels = (f"`{label}`" for label in family.samples[0].labels if label not in _OF_A_HISTOGRAM)
    return f"`{name}`", family.type, ", ".join(labels), family.documentation
