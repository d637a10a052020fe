"""The commands that act on jobs. Each returns when the action is done."""

from collections.abc import Awaitable, Callable
from typing import Any

import click

from decamp.api.fleet import AsyncFleet
from decamp.api.selection import Selection
from decamp.cli import session
from decamp.cli.command import command
from decamp.cli.options import F, json_option, option
from decamp.cli.selectors import selected, selector_options
from decamp.cli.values import JOB, NODE, accept_files_option, method_option, timeout_option
from decamp.events.api import JobRequest, Outcome, Pin, Rescan
from decamp.events.model import MethodChoice


def job_verb(function: F) -> F:
    decorators: list[Callable[[F], F]] = [
        json_option,
        timeout_option,
        click.argument("job", type=JOB),
    ]
    for decorate in decorators:
        function = decorate(function)
    return function


def _force_option(function: F) -> F:
    words = "Stop the job without first checking that its checkpoint restores."
    return option("--force", is_flag=True, help=words)(function)


@session.asynchronous
async def ask(request: JobRequest | Pin | Rescan, timeout: float, as_json: bool) -> None:
    """Send a request that the public client does not offer, and print its outcome."""

    async def describe() -> str:
        if isinstance(request, Rescan):
            return "the nodes are reading their stores"
        return await client.describe_job(request.job)

    async with session.connect() as client:
        outcome = await client.request(request, timeout, describe)
    session.conclude(outcome, as_json)


@command()
@method_option
@job_verb
def checkpoint(job: str, method: MethodChoice, timeout: float, as_json: bool) -> None:
    """Save a job, which keeps running.

    \b
    Example:
      decamp checkpoint train
    """
    session.carry_out(
        lambda fleet: fleet.checkpoint(job, method=method, timeout=timeout), as_json, job=job
    )


@command()
@option("--to", type=NODE, help="Where to. By default, the best node that fits.")
@method_option
@_force_option
@job_verb
def move(
    job: str, to: str | None, method: MethodChoice, force: bool, timeout: float, as_json: bool
) -> None:
    """Save a job, stop it, and continue it on another node.

    The target first drills a checkpoint. If that does not restore, the job runs on where it is.

    \b
    Example:
      decamp move train --to node-2
    """
    session.carry_out(
        lambda fleet: fleet.move(job, to=to, method=method, force=force, timeout=timeout),
        as_json,
        job=job,
    )


@command()
@method_option
@_force_option
@job_verb
def suspend(job: str, method: MethodChoice, force: bool, timeout: float, as_json: bool) -> None:
    """Save a job and stop it, freeing its GPUs until it is resumed.

    \b
    Example:
      decamp suspend train
    """
    session.carry_out(
        lambda fleet: fleet.suspend(job, method=method, force=force, timeout=timeout),
        as_json,
        job=job,
    )


@command()
@option("--to", type=NODE, help="Where. By default, the best node that fits.")
@option("--cold", is_flag=True, help="Start from nothing if no checkpoint can be used.")
@option("--checkpoint", type=int, metavar="N", help="Restore this checkpoint, and no other.")
@accept_files_option
@job_verb
def resume(job: str, as_json: bool, **options: Any) -> None:
    """Continue a job that is suspended, waiting or has failed.

    It exits 1 if the job has to wait, or goes on from further back than was asked for.

    \b
    Example:
      decamp resume train
    """
    session.carry_out(
        lambda fleet: fleet.resume(job, **options),
        as_json,
        job=job,
    )


@command()
@selector_options
@timeout_option
@json_option
def cancel(timeout: float, as_json: bool, **selectors: Any) -> None:
    """End jobs, without saving them.

    Each gets SIGTERM first, and its --grace to exit. A label alone chooses only jobs that have not
    ended. Credentials that are bound to a user choose only that user's jobs.

    \b
    Examples:
      decamp cancel train
      decamp cancel --label sweep=7 --state pending
    """
    _on_each(AsyncFleet.cancel, selected(**selectors), timeout, as_json)


@command()
@selector_options
@timeout_option
@json_option
def rm(timeout: float, as_json: bool, **selectors: Any) -> None:
    """Forget jobs that have ended, and delete their checkpoints.

    It refuses a job whose checkpoints are pinned or used by a replica. A label alone chooses only
    jobs that have ended. Log files stay.

    \b
    Examples:
      decamp rm train
      decamp rm --label sweep=7 --state succeeded
    """
    _on_each(AsyncFleet.remove, selected(**selectors), timeout, as_json)


def _on_each(
    method: Callable[..., Awaitable[Outcome]], chosen: Selection, timeout: float, as_json: bool
) -> None:
    filters = {"labels": chosen.labels or None, "states": chosen.states or None}
    session.carry_out(
        lambda fleet: method(fleet, chosen.names, **filters, timeout=timeout),
        as_json,
        job=chosen.sole_name,
    )
