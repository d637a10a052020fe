"""`decamp checkpoints`: what is in the store."""

import time

import click

from decamp.cli import output, session
from decamp.cli.command import group
from decamp.cli.jobs import ask, job_verb
from decamp.cli.options import json_option, option
from decamp.cli.output import Piece, Toned
from decamp.cli.values import JOB, NODE, build, timeout_option
from decamp.client import stamp
from decamp.events.api import CheckpointStatus, JobRequest, Pin, Query, Rescan
from decamp.events.values import format_duration, format_size


@group()
def checkpoints() -> None:
    """List, verify, drill, pin and rescan stored checkpoints.

    \b
    Example:
      decamp checkpoints list train
    """


@checkpoints.command("list")
@click.argument("job", type=JOB, required=False)
@json_option
@session.asynchronous
async def list_checkpoints(job: str | None, as_json: bool) -> None:
    """List the checkpoints of one job, or of all.

    \b
    Example:
      decamp checkpoints list train
    """
    async with session.connect() as client:
        answer = await client.query(Query(about="checkpoints", job=job))
        if job and not answer.checkpoints:
            await client.job(job)
    if as_json:
        output.say_json(answer.model_dump(mode="json", include={"v", "checkpoints"}))
    elif answer.checkpoints:
        headings = ("JOB", "NUMBER", "AGE", "METHOD", "SIZE", "FROM", "PINNED", "FAULT")
        output.table(headings, map(_row, answer.checkpoints))
    else:
        output.say("No checkpoints.")


def _row(checkpoint: CheckpointStatus) -> list[Piece]:
    fault = checkpoint.fault or checkpoint.restore_failure
    return [
        checkpoint.job,
        str(checkpoint.number),
        format_duration(round(time.time() - checkpoint.at.timestamp())),
        checkpoint.method,
        format_size(checkpoint.size),
        checkpoint.node,
        "yes" if checkpoint.pinned else "",
        Toned(fault, "bad") if fault else "passed over" if checkpoint.passed_over else "",
    ]


@checkpoints.command()
@job_verb
def verify(job: str, timeout: float, as_json: bool) -> None:
    """Read a job's checkpoints whole, and check every hash.

    \b
    Example:
      decamp checkpoints verify train
    """
    ask(build(JobRequest, verb="verify", job=job, **stamp(timeout)), timeout, as_json)


@checkpoints.command()
@option(
    "--to", type=NODE, metavar="NODE", help="Where. By default, any node that could restore it."
)
@job_verb
def drill(job: str, to: str | None, timeout: float, as_json: bool) -> None:
    """Restore a job's newest checkpoint in isolation, and discard it without letting it run.

    The job is not disturbed. A checkpoint that the job saved itself is only fetched and verified.

    \b
    Example:
      decamp checkpoints drill train
    """
    ask(build(JobRequest, verb="drill", job=job, to=to, **stamp(timeout)), timeout, as_json)


@checkpoints.command()
@job_verb
@click.argument("number", type=click.IntRange(min=0), required=False)
def pin(job: str, number: int | None, timeout: float, as_json: bool) -> None:
    """Keep a checkpoint from being deleted: by default, the newest.

    \b
    Example:
      decamp checkpoints pin train 3
    """
    ask(Pin(job=job, checkpoint=number, pinned=True, **stamp(timeout)), timeout, as_json)


@checkpoints.command()
@job_verb
@click.argument("number", type=click.IntRange(min=0), required=False)
def unpin(job: str, number: int | None, timeout: float, as_json: bool) -> None:
    """Let retention delete a pinned checkpoint.

    \b
    Example:
      decamp checkpoints unpin train 3
    """
    ask(Pin(job=job, checkpoint=number, pinned=False, **stamp(timeout)), timeout, as_json)


@checkpoints.command()
@timeout_option
@json_option
def rescan(timeout: float, as_json: bool) -> None:
    """Look in the stores for jobs that the engine has no record of, after NATS has lost its data.

    Running jobs are adopted without this. Those found here come back suspended. One that may be
    another fleet's has its checkpoints pinned, and its data is left alone until you resume it.

    \b
    Example:
      decamp checkpoints rescan
    """
    ask(Rescan(**stamp(timeout)), timeout, as_json)
