"""`decamp rules`: tools for those who write rules. None needs a fleet."""

import dataclasses
from pathlib import Path

import click

from decamp.cli import output
from decamp.cli.command import group
from decamp.cli.options import json_option, option
from decamp.cli.output import Toned
from decamp.events.values import format_duration
from decamp.rules import check_rules, json_schema
from decamp.simulator.ruletests import HistoryLine, Result, run_tests

_HISTORY_LINES = 40


@group()
def rules() -> None:
    """Check and test rule files, offline.

    \b
    Example:
      decamp rules check /etc/decamp/rules
    """


@rules.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@option("--strict", is_flag=True, help="Fail on warnings too.")
@json_option
def check(paths: tuple[Path, ...], strict: bool, as_json: bool) -> None:
    """Report every mistake in these files and folders, as FILE:LINE:COL: message.

    They are read together, as the engine would read them.

    \b
    Example:
      decamp rules check rules.yaml
    """
    problems = check_rules(*paths)
    ok = not any(strict or problem.severity == "error" for problem in problems)
    if as_json:
        output.say_json({"v": 1, "ok": ok, "problems": list(map(dataclasses.asdict, problems))})
    else:
        for problem in problems:
            output.say(str(problem))
        if ok:
            output.say(", ".join(map(str, paths)), ": ", Toned("ok", "good"))
    if not ok:
        raise click.exceptions.Exit(1)


@rules.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=Path)
@json_option
def test(paths: tuple[Path, ...], as_json: bool) -> None:
    """Play the scenarios in these files through the engine's own decisions, in virtual time.

    A folder stands for every *.test.yaml in or below it.

    \b
    Example:
      decamp rules test examples/spot-fleet.test.yaml
    """
    report = run_tests(*paths)
    if as_json:
        problems = list(map(dataclasses.asdict, report.problems))
        tests = list(map(_result_json, report.results))
        output.say_json({"v": 1, "ok": report.ok, "problems": problems, "tests": tests})
    else:
        for problem in report.problems:
            output.say(str(problem))
        for result in report.results:
            _say_result(result)
        if report.results:
            failed = sum(bool(result.failures) for result in report.results)
            tally = f"{len(report.results) - failed} passed, {failed} failed"
            unrun = "; the files with mistakes were not run" if report.problems else ""
            output.say(Toned(tally + unrun, "good" if report.ok else "bad"))
    if not report.ok:
        raise click.exceptions.Exit(1)


def _result_json(result: Result) -> dict[str, object]:
    return {
        "file": result.file,
        "name": result.name,
        "ok": not result.failures,
        "failures": list(map(dataclasses.asdict, result.failures)),
        "story": [
            dataclasses.asdict(line) | {"reasons": [each.model_dump() for each in line.reasons]}
            for line in result.history
        ],
    }


def _say_result(result: Result) -> None:
    output.say(Toned("FAIL", "bad") if result.failures else Toned("ok  ", "good"), " ", result.name)
    for failure in result.failures:
        output.say(str(failure))
    if (hidden := len(result.history) - _HISTORY_LINES) > 0:
        output.say(Toned(f"  ... {hidden} earlier lines; --json has them", "faint"))
    named = len({line.job for line in result.history} - {None}) > 1
    for line in result.history[-_HISTORY_LINES:]:
        _say_line(line, named)


def _say_line(line: HistoryLine, named: bool) -> None:
    margin = f"{format_duration(line.at):>8}  {line.event:<12}  "
    message = f"{line.job}: {line.message}" if named and line.job else line.message
    output.say(
        Toned(margin, "faint"), Toned(message, "strong" if line.event == "step" else "plain")
    )
    for reason in line.reasons:
        code = Toned(f" [{reason.code}]", "faint")
        output.say(" " * (len(margin) + 2), f"{reason.about}: {reason.message}", code)


@rules.command()
@json_option
def schema(as_json: bool) -> None:
    """Print the JSON Schema of a rule file, for editors.

    \b
    Example:
      decamp rules schema > decamp-rules.schema.json
    """
    output.say_json(json_schema())
