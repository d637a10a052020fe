"""`decamp wait`, and the exit codes that it shares with `run --wait`."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import click

from decamp.api.selection import Selection
from decamp.api.waiting import until_ended
from decamp.cli import output, session
from decamp.cli.command import Command
from decamp.cli.options import json_option, option
from decamp.cli.output import Toned
from decamp.cli.selectors import selected, selector_options
from decamp.cli.values import PERIOD
from decamp.client import Client
from decamp.errors import DecampError, NotFound, TimedOut
from decamp.events.api import JobStatus
from decamp.events.model import JobState

# 124 and 125 mean the same for timeout(1), and programs seldom use any of these.
NO_EXIT_CODE, TIMED_OUT, OWN_FAILURE, INTERRUPTED = 123, 124, 125, 130


class WaitingCommand(Command):
    """When it exits with a job's code, decamp's own failures get other codes than 1."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = itertools.takewhile(lambda word: word != "--", args)
        with self._own_codes("--wait" in flags):  # The config file is read here.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with self._own_codes(ctx.params.get("wait", False)):
            return super().invoke(ctx)

    @contextlib.contextmanager
    def _own_codes(self, flagged: bool) -> Iterator[None]:
        if not (flagged or self.name == "wait"):
            yield
            return
        try:
            yield
        except KeyboardInterrupt:
            output.remark("Interrupted. Jobs keep running; `decamp cancel` ends one.")
            raise click.exceptions.Exit(INTERRUPTED) from None
        except (DecampError, OSError) as error:
            for line in f"Error: {error}".split("\n"):
                output.remark(line)
            code = TIMED_OUT if isinstance(error, TimedOut) else OWN_FAILURE
            raise click.exceptions.Exit(code) from None


@click.command(cls=WaitingCommand)
@selector_options
@option("--timeout", type=PERIOD, help="How long to wait. By default, there is no limit.")
@json_option
def wait(timeout: float | None, as_json: bool, **selectors: Any) -> None:
    """Wait until jobs have ended, and exit with the code of the first that did not succeed.

    It follows them through moves, suspensions and outages. It exits 123 for a job that was
    cancelled or failed without a code, 124 at the timeout, 125 if decamp itself fails, and 130 on
    Ctrl-C. Ending the wait never ends a job.

    \b
    Examples:
      decamp wait train && decamp run --name eval -- python eval.py
      decamp wait --label sweep=7 --timeout 8h
    """
    conclude(_wait(selected(**selectors), timeout or math.inf, as_json), as_json)


@session.asynchronous
async def _wait(selection: Selection, limit: float, as_json: bool) -> list[JobStatus]:
    async with session.connect() as client:
        await client.await_engine()
        if not (jobs := await selection.find(client)):
            raise NotFound("no job matches; `decamp status` lists them")
        return await follow(client, jobs, limit, as_json)


async def follow(
    client: Client, jobs: Sequence[JobStatus], limit: float, as_json: bool
) -> list[JobStatus]:
    def tell(job: JobStatus) -> None:
        if not as_json:
            name = Toned(job.name, "bad" if exit_code(job) else "good")
            output.say(name, f": {job.state}", job.reason and f": {job.reason}")

    return await until_ended(client, jobs, limit, tell)


def conclude(jobs: Sequence[JobStatus], as_json: bool) -> None:
    if as_json:
        output.say_json({"v": 1, "jobs": [job.model_dump(mode="json") for job in jobs]})
    if code := next(filter(None, map(exit_code, jobs)), 0):
        raise click.exceptions.Exit(code)


def exit_code(job: JobStatus) -> int:
    """The code for an ended job. A cancelled job may have exited with 0, and has not succeeded."""
    if job.state is JobState.SUCCEEDED:
        return 0
    own = job.exit_code if job.state is JobState.FAILED else None
    return own if own and 0 < own < 256 else NO_EXIT_CODE
