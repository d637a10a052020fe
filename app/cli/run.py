"""`decamp run`: start a job."""

import contextlib
from pathlib import Path
from typing import Any, get_args

import click

from decamp.api.arguments import sendable
from decamp.api.fleet import AsyncFleet
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import json_option, option, was_typed
from decamp.cli.output import Toned
from decamp.cli.values import (
    DURATION,
    JOB,
    LABEL,
    MEMORY,
    NAME,
    NODE,
    SIGNAL,
    VARIABLE,
    build,
    directory_option,
    exclude_option,
    io_uring_option,
    method_option,
    self_save_options,
    timeout_option,
)
from decamp.errors import DecampError, FileError
from decamp.events.api import Outcome
from decamp.events.model import Profile
from decamp.events.unsupported import warnings_for
from decamp.jobfile import JobFile, unsendable_variables

_MAPS = ("labels", "env")
"""Settings whose layers are merged key by key."""


@command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="[--] COMMAND...", nargs=-1)
@option("-f", "--file", type=Path, metavar="FILE", help="A YAML job file. Flags override it.")
@option("--name", type=NAME, help="The job's name.")
@option("--node", type=NODE, help="Where it first starts. It may be moved later.")
@option("--gpus", type=int, metavar="N", help="How many GPUs it needs.  [default: 0]")
@option("--cpus", type=float, metavar="N", help="The CPUs to set aside for it, such as 4 or 0.5.")
@option("--memory", type=MEMORY, help="The memory to set aside for it, such as 32GiB.")
@option(
    "--priority", type=int, metavar="N", help="Higher starts and is saved first.  [default: 50]"
)
@option("--label", "labels", type=LABEL, multiple=True, help="For rules, and to choose jobs by.")
@option("--env", type=VARIABLE, multiple=True, help="Set a variable, or pass on one of yours.")
@option("--log", metavar="FILE", help="Appended to.  [default: decamp-NAME-UID.log]")
@method_option
@option("--signal", type=SIGNAL, help="Declares that the job saves itself on this signal.")
@self_save_options
@option("--grace", type=DURATION, help="From SIGTERM to SIGKILL in a cancel.  [default: 30s]")
@option(
    "--lease",
    type=DURATION,
    help="Freeze it after this long without the engine, even if the store answers.",
)
@option("--members", type=int, metavar="N", help="Run it on N nodes, as a gang.  [default: 1]")
@directory_option
@exclude_option
@option("--bundle", metavar="DIR", help="Run this OCI bundle under runc.")
@option("--port", type=int, metavar="N", help="The port it serves on, reserved wherever it runs.")
@option("--ready", metavar="URL", help="It counts as running once this answers.")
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
@timeout_option
@json_option
def run(
    words: tuple[str, ...],
    file: Path | None,
    warm_from: str | None,
    no_wait: bool,
    timeout: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Start a job, and return once it runs.

    It runs as you, in this folder, with this umask, these limits and this
    environment less DECAMP_* and NATS_*.

    \b
    Examples:
      decamp run --name train --gpus 1 -- python train.py
      decamp run -f job.yaml
    """
    job = _describe(words, file, options)
    fields = job.model_dump(exclude={"version"})
    warnings = [f"the job will not get ${name}: it is not UTF-8" for name in unsendable_variables()]
    try:
        # Report mistakes before connecting to the fleet.
        warnings += warnings_for(sendable(job, "uid"))
    except ValueError as error:
        raise DecampError(str(error)) from None

    async def submit(fleet: AsyncFleet) -> Outcome:
        outcome = await fleet.run(**fields, warm_from=warm_from, wait=not no_wait, timeout=timeout)
        with contextlib.suppress(DecampError):  # The job has started even if this query fails.
            warnings.extend((await fleet.job(outcome.ticket)).warnings)
        return outcome

    outcome = session.carry_out(submit, as_json, job=job.name)
    if not as_json:
        output.say(Toned(f"log: {job.spec(outcome.ticket).log}", "faint"))
    for warning in warnings:
        output.remark(Toned("warning: ", "warn"), warning)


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
