"""The sentences and tables that the terminal and the page share, as plain text."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from decamp.events.values import format_duration
from decamp.simulator.comparison import Comparison, Contender
from decamp.simulator.script import Script
from decamp.simulator.usage import CAUSES, Cause

MEANINGS: dict[Cause, str] = {
    "unwarned": "work lost with a node that gave no notice",
    "late": "work lost although notice was given",
    "discarded": "work given up by a rule, or for want of a node that could restore it",
    "saving": "jobs paused for a dump",
    "restoring": "jobs starting or being restored",
    "idle": "GPUs with no job, or with one that its user has left idle",
}


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    """One row for each contender, in the comparison's order."""


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.1f}"


def money(value: float) -> str:
    return f"${value:,.0f}" if abs(value) >= 1000 else f"${value:.2f}"


def count(number: float, noun: str) -> str:
    return f"{round(number):,} {noun}{'s' * (round(number) != 1)}"


def describe_fleet(scripts: Sequence[Script]) -> str:
    hours = fmean(script.gpu_seconds for script in scripts) / 3600
    gone = [each for it in scripts for each in it.stints if each.ending in ("lost", "upgraded")]
    warned = sum(each.warned is not None for each in gone) / len(scripts)
    text = (
        f"{format_duration(scripts[0].seconds)}, {amount(hours)} GPU-hours, "
        f"{count(len(gone) / len(scripts), 'interruption')}, "
        f"{f'{round(warned):,}' if warned else 'none'} announced"
    )
    return text + (f" (means of {len(scripts)} seeds)." if len(scripts) > 1 else ".")


def causes_in(comparison: Comparison) -> list[Cause]:
    """List the causes to which any contender lost enough time to show."""
    return [
        cause
        for cause in CAUSES
        if any(
            each.hours_lost(cause) > comparison.gpu_hours * 1e-6 for each in comparison.contenders
        )
    ]


def summary_table(comparison: Comparison) -> Table:
    columns: dict[str, Callable[[Contender], str]] = {"": lambda each: each.label}
    columns["goodput"] = lambda each: f"{each.goodput:.3f}"
    if len(comparison.scripts) > 1:
        columns["over seeds"] = lambda each: f"{min(each.goodputs):.3f}-{max(each.goodputs):.3f}"
    columns["GPU-h lost"] = lambda each: amount(each.hours_lost())
    columns["money lost"] = lambda each: money(each.money_lost())
    if any(each.deadlines for each in comparison.contenders):
        columns["deadlines met"] = lambda each: f"{each.deadlines_met:,}/{each.deadlines:,}"
    rows = [[cell(each) for cell in columns.values()] for each in comparison.contenders]
    return Table(list(columns), rows)


def loss_table(comparison: Comparison, *, in_money: bool = False) -> Table:
    causes = causes_in(comparison)

    def cell(each: Contender, cause: Cause) -> str:
        return money(each.money_lost(cause)) if in_money else amount(each.hours_lost(cause))

    rows = [[it.label, *(cell(it, cause) for cause in causes)] for it in comparison.contenders]
    return Table(["money lost to" if in_money else "GPU-hours lost to", *causes], rows)


def findings(comparison: Comparison) -> list[str]:
    """Describe how the rules under test compare with the others, and what triage gained."""
    first, *others = comparison.contenders
    hindsight = [each for each in others if each.interval and comparison.intervals][:1]
    found = [
        f"With {first.name}, {_gain(first, other)} with {other.label}."
        for other in [each for each in others if not each.model] + hindsight
    ]
    if (other := comparison.without_triage) and other.goodputs != first.goodputs:
        found.append(f"With deadline triage, {_gain(first, other)} in arrival order.")
    return found


def _gain(one: Contender, other: Contender) -> str:
    hours, cash = other.hours_lost() - one.hours_lost(), other.money_lost() - one.money_lost()
    if abs(hours) < 0.05:
        return "as many GPU-hours are lost as"
    priced = f" ({money(abs(cash))})" if hours * cash > 0 else ""
    return (
        f"{amount(abs(hours))} {'fewer' if hours > 0 else 'more'} GPU-hours{priced} are lost than"
    )
