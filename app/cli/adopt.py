"""`decamp adopt`: make a job of a program that is already running."""

import contextlib
from typing import Any

import click

from decamp.api.fleet import AsyncFleet
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import json_option, option
from decamp.cli.output import Toned
from decamp.cli.values import (
    NAME,
    NODE,
    directory_option,
    exclude_option,
    scheduling_options,
    server_options,
    stopping_options,
    timeout_option,
)
from decamp.errors import DecampError
from decamp.events.api import JobStatus, Outcome


@command()
@click.argument("pid", type=click.IntRange(min=1))
@option("--name", type=NAME, help="The job's name.  [default: PROGRAM-PID]")
@option("--node", type=NODE, help="The node to take it, if this machine has several.")
@scheduling_options
@stopping_options
@directory_option
@exclude_option
@server_options
@timeout_option
@json_option
def adopt(pid: int, timeout: float, as_json: bool, **options: Any) -> None:
    """Take over a running process and its descendants, as a job.

    Run it as the process's user, on its machine, which needs an executor. The process stands still
    while it is copied into a sandbox. If it cannot be adopted, it runs on as it was.

    \b
    Example:
      decamp adopt --name train 4242
    """
    options["labels"] = dict(options["labels"])
    adopted: list[JobStatus] = []

    async def submit(fleet: AsyncFleet) -> Outcome:
        outcome = await fleet.adopt(pid, timeout=timeout, **options)
        with contextlib.suppress(DecampError):  # The job is adopted even if this query fails.
            adopted.append(await fleet.job(outcome.ticket))
        return outcome

    session.carry_out(submit, as_json, job=options["name"])
    for job in adopted:
        if not as_json:
            output.say(Toned(f"log: {job.log}", "faint"))
            output.say(Toned(f"a copy has replaced process {pid}, which shows as killed", "faint"))
            files = f"`decamp explain {job.name}` says which of its earlier files travel with it"
            output.say(Toned(files, "faint"))
        for warning in job.warnings:
            output.remark(Toned("warning: ", "warn"), warning)
