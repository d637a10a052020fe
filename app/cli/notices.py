"""Sending a notice, and asking what one would do."""

from collections.abc import Sequence
from typing import Any

import click

from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.explain import decision_lines
from decamp.cli.options import F, json_option, option
from decamp.cli.output import Toned
from decamp.cli.values import DEADLINE, JOB, KIND, LABEL, NAME, NODE, build, timeout_option
from decamp.events.api import Answer, Decision, Query
from decamp.events.kinds import KINDS
from decamp.events.notices import Notice

_KINDS = f"KIND is one of {', '.join(KINDS)}, or custom.NAME."


def _notice_options(function: F) -> F:
    for decorate in (
        option("--label", "labels", type=LABEL, multiple=True, help="For rules to read."),
        option("--driver", type=NAME, metavar="VERSION", help="What a driver.upgrade installs."),
        option("--gpu", type=NAME, metavar="UUID", help="The GPU of a gpu.fault, or its index."),
        option("--xid", type=int, help="The Xid code of a gpu.fault."),
        option("--reason", help="Why, in words."),
        option("--id", help="The same for each copy of one event. With notice.cancel, which one."),
        option("--deadline", type=DEADLINE, help="A duration such as 2m, or an RFC 3339 time."),
        option("--job", type=JOB, help="The job it is about."),
        option("--node", type=NODE, help="The node it is about, by name or cloud instance id."),
        click.argument("kind", type=KIND),
    ):
        function = decorate(function)
    return function


def _notice(fields: dict[str, Any]) -> Notice:
    if not (fields["node"] or fields["job"]):
        raise click.UsageError("say what the notice is about, with --node or --job")
    return build(Notice, **fields | {"labels": dict(fields["labels"])})


@command(epilog=_KINDS)
@_notice_options
@option("--wait", is_flag=True, help="Return when all that the rules ordered is committed.")
@timeout_option
@json_option
def notify(wait: bool, timeout: float, as_json: bool, **fields: Any) -> None:
    """Send a notice. It is kept until the engine takes it, even if none is running now.

    \b
    Example:
      decamp notify spot.reclaim --node gpu-7 --deadline 2m --wait
    """
    notice = _notice(fields)
    fields["labels"] = notice.labels
    session.carry_out(
        lambda fleet: fleet.notify(**fields, wait=wait, timeout=timeout),
        as_json,
        job=notice.job,
        node=notice.node,
    )


@command(epilog=_KINDS)
@_notice_options
@json_option
@session.asynchronous
async def plan(as_json: bool, **fields: Any) -> None:
    """Show what a notice would do now, and change nothing.

    A driver.upgrade without --node plans a rollout to every node, and names the jobs and
    checkpoints that it would strand. To plan a new job, use `decamp run --plan`.

    \b
    Examples:
      decamp plan spot.reclaim --node gpu-7 --deadline 2m
      decamp plan driver.upgrade --driver 590.48.01
    """
    if fields["kind"] == "driver.upgrade" and not (fields["node"] or fields["job"]):
        query = Query(about="rollout", driver=fields["driver"])
    else:
        query = Query(about="plan", notice=_notice(fields))
    async with session.connect() as client:
        answer = await client.query(query)
    if as_json:
        output.say_json(answer.model_dump(mode="json", include={"v", "decisions", "stranded"}))
        return
    if answer.decisions or query.about == "plan":
        show_plan(answer.decisions)
    if answer.stranded or query.about == "rollout":
        _show_stranded(answer)


def show_plan(decisions: Sequence[Decision]) -> None:
    if decisions:
        output.say(Toned("If it came now (nothing has been changed):", "strong"))
    else:
        output.say("It would change nothing.")
    for decision in decisions:
        for line in decision_lines(decision, timed=False, named=True):
            output.say(*line)


def _show_stranded(answer: Answer) -> None:
    if answer.decisions:
        output.say()
    if not answer.stranded:
        output.say("No job or checkpoint would be stranded.")
        return
    rows = [
        (
            each.job,
            "" if each.checkpoint is None else str(each.checkpoint),
            each.driver,
            each.message,
        )
        for each in answer.stranded
    ]
    output.table(("STRANDED", "CHECKPOINT", "DRIVER", "WHY"), rows)
