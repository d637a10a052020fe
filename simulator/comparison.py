"""Compares rule sets with each other, and with baselines, by replaying the same scripts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from decamp.events.values import format_duration
from decamp.rules import RuleSet, parse_rules
from decamp.simulator.preemption_models import models_of, preempts
from decamp.simulator.replay import replay
from decamp.simulator.script import Script
from decamp.simulator.sharing import Sharing
from decamp.simulator.usage import Cause, Tally

Progress = Callable[[str, float], None]
"""A callback that gets the running contender's name, and the share of its runs that is done."""

QUICK_SAVES = 5000
"""The most saves per run at which the baselines, which take about ten runs, count as quick."""

_SHORTEST_INTERVAL = 60.0
_MOST_DOUBLINGS = 8
_REFINEMENTS = (2 ** (1 / 2), 2 ** (1 / 4), 2 ** (1 / 8))

# The baseline without decamp: it ignores notices, and recovers a job once its node is lost.
_UNAIDED = """
defaults: false
proof: false
rules:
  - {name: start-again, on: node.lost, do: recover, restore: {wait: 15m, otherwise: cold_start}}
"""


@dataclass(frozen=True, slots=True)
class Contender:
    name: str
    runs: Sequence[Tally]
    """The result for each seed. Amounts are averaged over the seeds, and counts are summed."""
    model: str = ""
    """What a baseline assumes. Empty for a rule set that could be deployed as it is."""
    interval: float | None = None

    @property
    def label(self) -> str:
        return f"{self.name} (model)" if self.model else self.name

    @property
    def goodputs(self) -> list[float]:
        return [run.goodput for run in self.runs]

    @property
    def goodput(self) -> float:
        return fmean(self.goodputs)

    @property
    def deadlines(self) -> int:
        return sum(run.deadlines for run in self.runs)

    @property
    def deadlines_met(self) -> int:
        return sum(run.deadlines_met for run in self.runs)

    @property
    def sharing(self) -> list[Sharing]:
        return [run.sharing for run in self.runs]

    def hours_lost(self, cause: Cause | None = None) -> float:
        return fmean(_part(run.lost, cause) for run in self.runs) / 3600

    def money_lost(self, cause: Cause | None = None) -> float:
        return fmean(_part(run.money, cause) for run in self.runs)


@dataclass(slots=True)
class Comparison:
    title: str
    notes: list[str]
    """What was replayed, and what was assumed."""
    scripts: dict[int, Script]
    """The script for each seed."""
    contenders: list[Contender] = field(default_factory=list)
    """The rule sets and baselines, starting with the rule set under test."""
    intervals: dict[float, float] = field(default_factory=dict)
    """The goodput of every fixed interval that was tried."""
    without_triage: Contender | None = None

    @property
    def gpu_hours(self) -> float:
        return fmean(script.gpu_seconds for script in self.scripts.values()) / 3600

    @property
    def busy(self) -> bool:
        return any(script.busy for script in self.scripts.values())

    def baselines_are_quick(self, first: RuleSet, interval: float) -> bool:
        saves = self.gpu_hours * 3600 * len(self.scripts) / interval
        # Only one of the models of preemption saves at the interval.
        return saves <= QUICK_SAVES * (10 if self._is_of_preemption(first) else 1)

    def add_rules(self, name: str, rules: RuleSet, progress: Progress) -> None:
        self.contenders.append(Contender(name, self._runs(name, rules, progress)))

    def add_baselines(self, first: RuleSet, interval: float, progress: Progress) -> None:
        if not self._is_of_preemption(first):
            self._add_models_of_saving(first, interval, progress)
            return
        for model in models_of(first, interval):
            runs = self._runs(model.name, model.rules, progress)
            self.contenders.append(Contender(model.name, runs, model.assumes, model.interval))

    def _is_of_preemption(self, first: RuleSet) -> bool:
        return self.busy and preempts(first)

    def _add_models_of_saving(self, first: RuleSet, interval: float, progress: Progress) -> None:
        if any(each.warned is not None for it in self.scripts.values() for each in it.stints):
            runs = self._runs("arrival order", first, progress, in_arrival_order=True)
            about = f"As {self.contenders[0].name}, but saves race a deadline in arrival order."
            self.without_triage = Contender("arrival order", runs, about)
            self.contenders.append(self.without_triage)

        tried: dict[float, list[Tally]] = {}

        def goodput_at(every: float) -> float:
            if every not in tried:
                name = f"every {format_duration(every)}"
                tried[every] = self._runs(name, fixed_interval(every), progress)
                self.intervals[every] = fmean(run.goodput for run in tried[every])
            return self.intervals[every]

        best = _best_interval(goodput_at, interval)
        about = "The best of the fixed intervals tried, chosen in hindsight. It ignores notices."
        name = f"best interval, {format_duration(best)}"
        self.contenders.append(Contender(name, tried[best], about, best))
        about = "Saves at a fixed interval, and ignores notices."
        name = f"every {format_duration(interval)}"
        self.contenders.append(Contender(name, tried[interval], about, interval))
        runs = self._runs("restart from zero", parse_rules(_UNAIDED), progress)
        self.contenders.append(Contender("restart from zero", runs, "Never saves."))

    def refusals(self, min_goodput: float | None, max_drop: float | None) -> list[str]:
        """List the thresholds that the rules under test miss. Baselines are not compared."""
        first, *others = self.contenders
        has = f"{first.name} has a goodput of {first.goodput:.4f}"
        found = []
        if min_goodput is not None and first.goodput < min_goodput:
            found.append(f"{has}, below the minimum of {min_goodput:g}")
        for other in others:
            drop = other.goodput - first.goodput
            if max_drop is not None and not other.model and drop > max_drop + 1e-9:
                found.append(f"{has}, {drop:.4f} below {other.name}; {max_drop:g} is allowed")
        return found

    def _runs(
        self, name: str, rules: RuleSet, progress: Progress, *, in_arrival_order: bool = False
    ) -> list[Tally]:
        runs: list[Tally] = []

        def tell(share: float) -> None:
            progress(name, (len(runs) + share) / len(self.scripts))

        for script in self.scripts.values():
            runs.append(replay(script, rules, in_arrival_order=in_arrival_order, progress=tell))
        return runs


def fixed_interval(seconds: float) -> RuleSet:
    return parse_rules(f"{_UNAIDED}  - {{name: fixed, every: {seconds:f}, do: checkpoint}}\n")


def _best_interval(goodput_at: Callable[[float], float], start: float) -> float:
    """Find a locally best interval by doubling or halving, and then by smaller steps."""

    def best_near(middle: float, factor: float) -> float:
        sides = (
            max(round(middle * each / 60) * 60.0, _SHORTEST_INTERVAL)
            for each in (factor, 1 / factor)
        )
        return max((middle, *sides), key=goodput_at)

    best = start
    for _ in range(_MOST_DOUBLINGS):
        was, best = best, best_near(best, 2.0)
        if best == was:
            break
    for factor in _REFINEMENTS:
        best = best_near(best, factor)
    return best


def _part(amounts: dict[Cause, float], cause: Cause | None) -> float:
    return amounts[cause] if cause else sum(amounts.values())
