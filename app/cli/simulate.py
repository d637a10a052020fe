"""`decamp simulate`: what rules would have lost, on a trace or in a scenario. It needs no fleet."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from rich import progress as bars
from rich.console import Console

from decamp.cli import output
from decamp.cli.command import command
from decamp.cli.options import json_option, option, was_typed
from decamp.cli.output import Toned
from decamp.cli.values import DURATION, PERIOD
from decamp.errors import DecampError, FileError
from decamp.events.values import did_you_mean, format_duration
from decamp.rules import DocumentError, load_rules, parse_rules
from decamp.simulator import report
from decamp.simulator.comparison import Comparison, Progress
from decamp.simulator.scenario import read_scenario, shipped_scenarios
from decamp.simulator.script import DEAD_AFTER, Costs, script_of_scenario, script_of_trace
from decamp.simulator.traces import read_trace

_FIRST_SCENARIO = "spot"
_FOR_TRACES = ("dump", "restore", "notice", "price", "fleet_size")


class _Figure(click.FloatRange):
    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        figure: float = super().convert(value, param, ctx)
        return self.fail("must be a number", param, ctx) if math.isnan(figure) else figure


@command()
@click.argument("scenario", required=False)
@option("--trace", type=Path, metavar="FILE", help="A record of nodes coming and going.")
@option(
    "--rules", type=click.Path(), multiple=True, help="A rule file or folder. Repeat to compare."
)
@option("--dump", type=DURATION, default="60s", show_default=True, help="A save, on a trace.")
@option("--restore", type=DURATION, default="120s", show_default=True, help="A start, on a trace.")
@option("--notice", type=DURATION, default="0s", show_default=True, help="The warning, on a trace.")
@option("--price", type=_Figure(0, 1e9), default=1.0, metavar="N", help="A GPU-hour, on a trace.")
@option("--fleet-size", type=click.IntRange(1, 10**6), metavar="N", help="For a trace of faults.")
@option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The first seed.")
@option("--seeds", type=click.IntRange(1, 1000), metavar="N", help="How many seeds to run.")
@option(
    "--baselines/--no-baselines", default=None, help="Compare with models. By default, if quick."
)
@option("--interval", type=PERIOD, default="15m", show_default=True, help="The fixed baseline's.")
@option("--html", type=Path, metavar="FILE", help="Write a report with charts and a timeline.")
@option("--min-goodput", type=_Figure(0, 1), metavar="N", help="Fail if goodput is lower.")
@option("--max-drop", type=_Figure(0, 1), metavar="N", help="Fail if this far below other rules.")
@json_option
def simulate(
    scenario: str | None,
    trace: Path | None,
    rules: tuple[str, ...],
    dump: float,
    restore: float,
    notice: float,
    price: float,
    fleet_size: int | None,
    seed: int,
    seeds: int | None,
    baselines: bool | None,
    interval: float,
    html: Path | None,
    min_goodput: float | None,
    max_drop: float | None,
    as_json: bool,
) -> None:
    """Show what rules would lose, on a trace of interruptions or in a scenario.

    SCENARIO is a file, or one that comes with decamp: spot, shared-link, driver-rollout,
    gang or busy. The first --rules is under test, or else the scenario's packs. Alone, it is
    compared with the default rules.

    \b
    Example:
      decamp simulate shared-link --html report.html
      decamp simulate busy --seeds 5
      decamp simulate --trace history.csv --rules rules.yaml --dump 60s --notice 2m
      decamp simulate --trace history.csv --rules new.yaml --rules old.yaml --max-drop 0.005
    """
    if scenario and was_typed("trace"):
        raise click.UsageError("give a scenario or --trace, not both")
    if max_drop is not None and not rules:
        raise click.UsageError("--max-drop needs --rules, to compare with others or the defaults")
    if html:
        _check_destination(html, [Path(each) for each in (scenario, trace, *rules) if each])
    try:
        rule_sets = [(path, load_rules(Path(path))) for path in rules]
        if trace and not scenario:
            costs = Costs(dump, restore, notice, price)
            comparison = _of_trace(trace, costs, fleet_size, range(seed, seed + (seeds or 1)))
        else:
            comparison, packs = _of_scenario(scenario or _FIRST_SCENARIO, seed, seeds)
            if packs and not rules:
                rule_sets.append(("the packs", parse_rules(f"packs: [{', '.join(packs)}]")))
                comparison.notes.append(f"The packs are {', '.join(packs)}.")
    except DocumentError as error:
        raise FileError(str(error)) from None
    if len(rule_sets) < 2:
        rule_sets.append(("default rules", load_rules()))
    first = rule_sets[0][1]
    if baselines is None and not (baselines := comparison.baselines_are_quick(first, interval)):
        comparison.notes.append("The baselines would take a while; --baselines adds them.")

    with _progress_bar() as progress:
        for name, rule_set in rule_sets:
            comparison.add_rules(name, rule_set, progress)
        if baselines:
            comparison.add_baselines(first, interval, progress)

    refusals = comparison.refusals(min_goodput, max_drop)
    if as_json:
        output.say_json(report.as_json(comparison) | {"ok": not refusals, "refusals": refusals})
    else:
        _show(comparison)
    if html:
        html.write_text(report.as_html(comparison), "utf-8")
        output.remark(f"The report is in {html}.")
    elif not (scenario or trace or as_json):
        output.remark(
            Toned("Next: --html FILE for charts, --trace FILE for your own history.", "faint")
        )
    if refusals:
        raise DecampError("; ".join(refusals))


def _check_destination(html: Path, inputs: Sequence[Path]) -> None:
    """Check that the report can be written, before a simulation that may take minutes."""
    if html.is_dir() or not html.absolute().parent.is_dir():
        raise DecampError(f"cannot write {html}; name a file in a folder that exists")
    if html.exists() and any(each.exists() and html.samefile(each) for each in inputs):
        raise DecampError(f"the report would overwrite {html}, which is an input; name another")


def _of_trace(path: Path, costs: Costs, fleet_size: int | None, seeds: range) -> Comparison:
    trace = read_trace(path, fleet_size=fleet_size)
    if was_typed("fleet_size") and trace.format != "faults":
        raise click.UsageError(
            "--fleet-size is for a JSON trace of faults; this one has every node"
        )
    # A trace that names its nodes leaves nothing to chance.
    scripts = {n: script_of_trace(trace, costs, n) for n in (seeds if trace.counts else seeds[:1])}
    notice = f"{format_duration(costs.notice)} of notice" if costs.notice else "no notice"
    assumed = (
        f"Assumed: one job a node, {format_duration(costs.dump)} to save, "
        f"{format_duration(costs.restore)} to start, {notice}, "
        f"{format_duration(round(DEAD_AFTER))} to find a node dead, ${costs.price:g} a GPU-hour."
    )
    fleet = report.describe_fleet(list(scripts.values()))
    return Comparison(path.name, [fleet, assumed, *trace.notes], scripts)


def _of_scenario(name: str, seed: int, seeds: int | None) -> tuple[Comparison, Sequence[str]]:
    """Return the comparison, with no contender yet, and the packs that the scenario names."""
    for flag in filter(was_typed, _FOR_TRACES):
        raise click.UsageError(
            f"--{flag.replace('_', '-')} goes with --trace; a scenario has its own"
        )
    shipped = shipped_scenarios()
    if name not in shipped and not Path(name).exists():
        hint = did_you_mean(name, shipped) or f"; give a file, or one of {', '.join(shipped)}"
        raise DecampError(f"there is no scenario {name!r}{hint}")
    if Path(name).suffix.lower() in (".csv", ".tsv"):
        raise click.UsageError(f"a scenario is YAML; for a trace, write --trace {name}")
    scenario = read_scenario(name)
    wanted = range(seed, seed + (seeds or scenario.seeds))
    scripts = {n: script_of_scenario(scenario, n) for n in wanted}
    notes = [" ".join(scenario.description.split()), report.describe_fleet(list(scripts.values()))]
    title = f"Scenario {Path(name).name}"
    return Comparison(title, list(filter(None, notes)), scripts), scenario.packs


@contextmanager
def _progress_bar() -> Iterator[Progress]:
    """Show a progress bar on a terminal, and remove it when the block ends."""
    with bars.Progress(
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda name, share: bar.update(task, description=output.clean(name), completed=share)


def _show(comparison: Comparison) -> None:
    output.say(Toned(comparison.title, "strong"))
    for note in comparison.notes:
        output.say(note)
    tables = (
        report.summary_table(comparison),
        report.loss_table(comparison),
        report.loss_table(comparison, in_money=True),
        *report.sharing.tables(comparison),
    )
    for table in tables:
        widths = [max(map(len, column)) for column in zip(table.headings, *table.rows, strict=True)]
        headings, first, *rest = (
            [name, *map(str.rjust, figures, widths[1:])]
            for name, *figures in (table.headings, *table.rows)
        )
        output.say()
        output.table(headings, [[Toned(cell, "strong") for cell in first], *rest])
    if findings := report.findings(comparison) + report.sharing.findings(comparison):
        output.say()
    for finding in findings:
        output.say(finding)
