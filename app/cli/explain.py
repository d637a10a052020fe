"""`explain` and `watch`: the engine's decisions, for people to read."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from decamp.api.fleet import AsyncFleet
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import json_option, option, was_typed
from decamp.cli.output import Piece, Tone, Toned
from decamp.cli.values import JOB, NODE
from decamp.client import Client
from decamp.errors import DecampError, NotFound
from decamp.events.api import Decision, JobStatus
from decamp.events.bus import BusError
from decamp.events.values import did_you_mean
from decamp.exports import Export

Line = list[Piece]

_TONES: dict[str, Tone] = {
    "notice": "warn",
    "held": "warn",
    "waiting": "warn",
    "saved": "good",
    "running": "good",
    "save_failed": "bad",
    "start_failed": "bad",
    "cold_start": "bad",
    "call_failed": "warn",
    "call_dropped": "bad",
}
_EVENT_WIDTH = max(map(len, _TONES))
_FEWEST_FOLDED = 3


def decision_lines(
    decision: Decision, *, timed: bool = True, named: bool = False, known_rule: str | None = None
) -> list[Line]:
    """Format a decision as one line, then one line for each reason that was considered.

    The rule is named unless it is `known_rule`, which the reader has just seen.
    """
    margin = f"{decision.at.astimezone():%H:%M:%S}  " if timed else "  "
    line: Line = [
        Toned(margin, "faint"),
        Toned(decision.event.ljust(_EVENT_WIDTH), _TONES.get(decision.event, "plain")),
        "  ",
    ]
    if named and (name := decision.job or decision.node):
        line += [Toned(name, "strong"), ": "]
    line.append(decision.message)
    if decision.rule not in (None, known_rule) and f"rule {decision.rule}" not in decision.message:
        line.append(Toned(f" (rule {decision.rule})", "faint"))
    indent = " " * (len(margin) + _EVENT_WIDTH + 4)
    return [line] + [
        [indent, f"{reason.about}: {reason.message}", Toned(f" [{reason.code}]", "faint")]
        for reason in decision.reasons
    ]


def history_lines(decisions: Sequence[Decision], *, fold: bool = True) -> Iterator[Line]:
    """A history under a heading for each day, with long runs of routine checkpoints folded."""
    day = rule = None
    for routine, run in itertools.groupby(decisions, _is_routine):
        told = list(run)
        saves = [index for index, decision in enumerate(told) if decision.event == "saved"]
        if fold and routine and len(saves) > _FEWEST_FOLDED:
            told = told[saves[-2] + 1 :]
            note = f"... {len(saves) - 1} periodic checkpoints, all saved; --all shows them"
            yield [Toned(note, "faint")]
        for decision in told:
            if day != (day := f"{decision.at.astimezone():%Y-%m-%d %Z}"):
                yield [Toned(day, "faint")]
            yield from decision_lines(decision, known_rule=rule)
            rule = decision.rule


def _is_routine(decision: Decision) -> bool:
    return (
        decision.cause == "periodic"
        and decision.event in ("ruled", "save", "saved")
        and not any(reason.code == "error" for reason in decision.reasons)
    )


@command()
@click.argument("job", type=JOB, required=False)
@option("--node", type=NODE, help="Tell a node's history instead.")
@option("--all", "unfolded", is_flag=True, help="Show every periodic checkpoint.")
@option("--journal", type=Path, metavar="FILE", help="Read what `export` wrote, offline.")
@json_option
def explain(
    job: str | None, node: str | None, unfolded: bool, journal: Path | None, as_json: bool
) -> None:
    """Tell what happened to a job or a node, and why.

    JOB is a name or a UID. With neither it nor --node, tell the fleet's own history: malformed
    notices, reloads, pauses and the breaker. It works while the engine is down.

    \b
    Examples:
      decamp explain train
      decamp explain --node gpu-7
      decamp explain train --journal night.jsonl
    """
    if job and was_typed("node"):
        raise click.UsageError("give a job or --node, not both")
    now, decisions = (None, _read(journal, job, node)) if journal else _fetch(job, node)
    if as_json:
        output.say_json({"v": 1, "decisions": [each.model_dump(mode="json") for each in decisions]})
        return
    for line in history_lines(decisions, fold=not unfolded):
        output.say(*line)
    if not decisions:
        output.say("Nothing is on record.")
    if now:
        where = (
            f" on {', '.join(now.nodes) or now.node}" if now.node and not now.state.ended else ""
        )
        where += f" (pod {now.pod})" if now.pod else ""
        output.say()
        output.say(Toned(f"{now.name}: {now.state}{where}", "strong"), _after(now.reason))
        for warning in now.warnings:
            output.say(Toned("warning: ", "warn"), warning)


def _after(reason: str) -> str:
    return f"; {reason}" if reason else ""


@session.asynchronous
async def _fetch(job: str | None, node: str | None) -> tuple[JobStatus | None, list[Decision]]:
    async with session.connect() as client:
        if job:
            return await _job_history(client, job)
        if node:
            return None, await _node_history(client, node)
        decisions = [*await client.history("fleet"), *await client.history("junk")]
    return None, sorted(decisions, key=lambda decision: decision.at)


def _read(journal: Path, job: str | None, node: str | None) -> list[Decision]:
    kind, name = ("job", job) if job else ("node", node) if node else ("fleet", None)
    decisions, names = [], set()
    try:
        with click.open_file(journal, "rb") as file:
            export = Export(file, str(journal))
            for each in export:
                if kind == ("job" if each.job else "node" if each.node else "fleet"):
                    names.add(its_name := each.job or each.node or "")
                    if name is None or name in (its_name, each.uid):
                        decisions.append(each)
    except OSError as error:
        raise DecampError(f"--journal: cannot read {journal}: {error.strerror}") from None
    when = f"{export.header.at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    output.remark(Toned(f"Fleet {export.header.fleet}, as exported at {when}.", "faint"))
    if not export.whole:
        output.remark(Toned("warning: ", "warn"), f"{journal} is not whole; export it again")
    if name and not decisions:
        raise NotFound(f"{journal} has no {kind} {name!r}{did_you_mean(name, names)}")
    return _of_one_job(decisions)


def _of_one_job(decisions: list[Decision], uid: str | None = None) -> list[Decision]:
    """Keep the decisions of one job, by default the newest, since job names are reused."""
    uid = uid or next((each.uid for each in reversed(decisions) if each.uid), None)
    return [decision for decision in decisions if decision.uid in (uid, None)]


async def _job_history(client: Client, name: str) -> tuple[JobStatus | None, list[Decision]]:
    job = None
    with contextlib.suppress(BusError):
        job = await client.find_job(name)
    decisions = await client.history("job", job.name if job else name)
    if not decisions:
        return await client.job(name), []
    return job, _of_one_job(decisions, job.uid if job else None)


async def _node_history(client: Client, name: str) -> list[Decision]:
    if decisions := await client.history("node", name):
        return decisions
    names = [node.name for node in (await client.status()).nodes]
    if name not in names:
        raise NotFound(f"there is no node {name!r}{did_you_mean(name, names)}")
    return []


@command()
@click.argument("job", type=JOB, required=False)
@option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
@session.asynchronous
async def watch(job: str | None, as_json: bool) -> None:
    """Print decisions as they are made, for the fleet or one job, until interrupted.

    \b
    Example:
      decamp watch --json | jq .message
    """
    async with session.until_interrupted(), session.connect() as client:
        decisions = await AsyncFleet(client).watch(job)
        if job:
            try:
                with contextlib.suppress(BusError):
                    await client.job(job)
            except NotFound as error:  # It may yet be run.
                output.remark(Toned("warning: ", "warn"), str(error))
        output.remark(Toned("Watching; Ctrl-C stops.", "faint"))
        async for decision in decisions:
            if as_json:
                output.say_json(decision.model_dump(mode="json"), indent=None)
            else:
                for line in decision_lines(decision, named=True):
                    output.say(*line)
