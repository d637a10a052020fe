"""`decamp run`: start a job."""

import contextlib
import math
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from decamp.api.arguments import sendable
from decamp.api.fleet import TIMEOUT, AsyncFleet
from decamp.api.waiting import look_up
from decamp.cli import output, session
from decamp.cli.notices import show_plan
from decamp.cli.options import json_option, option, was_typed
from decamp.cli.output import Toned
from decamp.cli.values import (
    JOB,
    NAME,
    NODE,
    SIGNAL,
    VARIABLE,
    build,
    directory_option,
    exclude_option,
    io_uring_option,
    method_option,
    scheduling_options,
    self_save_options,
    server_options,
    stopping_options,
    timeout_option,
)
from decamp.cli.wait import WaitingCommand, conclude, follow
from decamp.errors import DecampError, Failed, FileError
from decamp.events.api import JobStatus, Outcome
from decamp.events.model import Profile
from decamp.events.unsupported import warnings_for
from decamp.jobfile import JobFile, unsendable_variables

_MAPS = ("labels", "env")
"""Settings whose layers are merged key by key."""


@click.command(cls=WaitingCommand, context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="[--] COMMAND...", nargs=-1)
@option("-f", "--file", type=Path, metavar="FILE", help="A YAML job file. Flags override it.")
@option("--name", type=NAME, help="The job's name.")
@option("--node", type=NODE, help="Where it first starts. It may be moved later.")
@option("--gpus", type=int, metavar="N", help="How many GPUs it needs.  [default: 0]")
@scheduling_options
@option("--env", type=VARIABLE, multiple=True, help="Set a variable, or pass on one of yours.")
@option("--log", metavar="FILE", help="Appended to.  [default: decamp-NAME-UID.log]")
@method_option
@option("--signal", type=SIGNAL, help="Declares that the job saves itself on this signal.")
@self_save_options
@stopping_options
@option("--members", type=int, metavar="N", help="Run it on N nodes, as a gang.  [default: 1]")
@directory_option
@exclude_option
@option("--bundle", metavar="DIR", help="Run this OCI bundle under runc.")
@server_options
@option(
    "--profile",
    type=click.Choice(get_args(Profile)),
    help="`dumpable` switches off what would block a dump.",
)
@io_uring_option
@option(
    "--gpu-library/--no-gpu-library",
    default=True,
    help="Let its node give it the library that shortens its pause.  [default: on]",
)
@option("--warm-from", type=JOB, metavar="JOB", help="Start from that job's pinned checkpoint.")
@option("--no-wait", is_flag=True, help="Return once it is accepted, without waiting for a node.")
@option("--wait", is_flag=True, typed_only=True, help="Return once it ends, with its exit code.")
@option(
    "--plan", is_flag=True, typed_only=True, help="Show what it would cause, and start nothing."
)
@timeout_option
@json_option
def run(
    words: tuple[str, ...],
    file: Path | None,
    warm_from: str | None,
    no_wait: bool,
    wait: bool,
    plan: bool,
    timeout: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Start a job, and return once it runs.

    It runs as you, in this folder, with this umask, these limits and this
    environment less DECAMP_* and NATS_*.

    With --wait it goes on as `decamp wait` does, and has no time limit unless --timeout is given.

    \b
    Examples:
      decamp run --name train --gpus 1 -- python train.py
      decamp run --name prepare --cpus 4 --memory 32GiB --wait -- python prepare.py
      decamp run -f job.yaml
    """
    if sum((wait, plan, no_wait and was_typed("no_wait"))) > 1:
        raise click.UsageError("give only one of --wait, --no-wait and --plan")
    if plan and warm_from:
        raise click.UsageError("--plan cannot allow for --warm-from; leave one of them out")
    job = _describe(words, file, options)
    warnings = [f"the job will not get ${name}: it is not UTF-8" for name in unsendable_variables()]
    try:
        # Report mistakes before connecting to the fleet.
        warnings += warnings_for(sendable(job, "uid"))
    except ValueError as error:
        raise DecampError(str(error)) from None

    if plan:
        _plan(job, as_json)
        _warn(warnings)
        return
    if wait:
        _warn(warnings)
        source = click.get_current_context().get_parameter_source("timeout")
        limit = math.inf if source is ParameterSource.DEFAULT else timeout
        conclude(_run_to_its_end(job, warm_from, limit, as_json), as_json)
        return

    async def submit(fleet: AsyncFleet) -> Outcome:
        outcome = await fleet.run(
            **_fields(job), warm_from=warm_from, wait=not no_wait, timeout=timeout
        )
        with contextlib.suppress(DecampError):  # The job has started even if this query fails.
            warnings.extend((await fleet.job(outcome.ticket)).warnings)
        return outcome

    outcome = session.carry_out(submit, as_json, job=job.name)
    if not as_json:
        output.say(Toned(f"log: {job.spec(outcome.ticket).log}", "faint"))
    _warn(warnings)


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        output.remark(Toned("warning: ", "warn"), warning)


@session.asynchronous
async def _plan(job: JobFile, as_json: bool) -> None:
    async with session.connect() as client:
        decisions = await AsyncFleet(client).plan(**_fields(job))
    if as_json:
        output.say_json({"v": 1, "decisions": [it.model_dump(mode="json") for it in decisions]})
    else:
        show_plan(decisions)


@session.asynchronous
async def _run_to_its_end(
    job: JobFile, warm_from: str | None, limit: float, as_json: bool
) -> list[JobStatus]:
    async with session.connect() as client:
        try:
            outcome = await AsyncFleet(client).run(
                **_fields(job), warm_from=warm_from, wait=False, timeout=min(limit, TIMEOUT)
            )
        except Failed as failure:  # It was refused, or it was accepted and has failed already.
            outcome = failure.outcome
        async with client.waiting(limit, partial(client.describe_job, outcome.ticket)):
            found = await look_up(client, outcome.ticket)
        if found is None:
            raise DecampError(outcome.message)
        if not as_json:
            output.say(Toned(f"log: {found.log}", "faint"))
        return await follow(client, [found], limit, as_json)


def _fields(job: JobFile) -> dict[str, Any]:
    return job.model_dump(exclude={"version"})


def _describe(words: tuple[str, ...], file: Path | None, options: dict[str, Any]) -> JobFile:
    """Merge a job's settings. Flags override the job file, which overrides shared settings."""
    from_file = _read(file) if file else {}
    options |= {key: dict(options[key]) for key in _MAPS}
    options |= {key: list(options[key]) for key in ("directories", "exclude", "saved_codes")}
    typed = {name: value for name, value in options.items() if was_typed(name)}
    layers = (options, from_file, typed)
    fields = {name: value for layer in layers for name, value in layer.items()}
    for key in _MAPS:
        fields[key] = {k: v for layer in layers for k, v in layer.get(key, {}).items()}
    if words:
        fields["command"] = list(words)
    required = {"name": "give --name", "command": "give one after --"}
    if fields.get("bundle"):
        del required["command"]
    for key, how in required.items():
        if not fields.get(key) and file:
            raise FileError(f"{file}:1:1: {key!r} is missing; add it, or {how}")
        if not fields.get(key):
            raise click.UsageError(f"the job has no {key}; {how}")
    return build(JobFile, **fields)


def _read(file: Path) -> dict[str, Any]:
    from decamp.rules.documents import DocumentError, read_document

    try:
        return read_document(file, JobFile).model_dump(exclude_unset=True, exclude_none=True)
    except DocumentError as error:
        raise FileError(str(error)) from None
