"""Runs a command's async body: finds the fleet, and turns failures and signals into clean exits."""

import contextlib
import functools
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

import anyio
import click

from decamp import client
from decamp.api.fleet import AsyncFleet
from decamp.cli import output
from decamp.cli.options import common
from decamp.cli.output import Toned
from decamp.cli.progress import Progress
from decamp.errors import DecampError, Failed
from decamp.events.api import Outcome
from decamp.events.bus import Address
from decamp.folders import FleetFolder, state_home

P = ParamSpec("P")
R = TypeVar("R")


def local_folder() -> FleetFolder:
    return FleetFolder(state_home(), common().fleet)


def find_address() -> Address | None:
    return common().find_address()


def address() -> Address:
    return common().address()


def connect() -> contextlib.AbstractAsyncContextManager[client.Client]:
    return client.connect(address(), lambda words: output.remark(Toned(words, "faint")))


def asynchronous(body: Callable[P, Awaitable[R]]) -> Callable[P, R]:
    @functools.wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        with client.plain_errors():
            return anyio.run(functools.partial(body, *args, **kwargs))

    return run


@asynchronous
async def carry_out(
    act: Callable[[AsyncFleet], Awaitable[Outcome]],
    as_json: bool,
    *,
    job: str | None = None,
    node: str | None = None,
) -> Outcome:
    """Ask something of the fleet, show the progress of that job or node, and print the outcome."""
    progress = Progress(job=job, node=node)
    async with client.connect(address(), progress.remark) as connection, progress.shown(connection):
        try:
            outcome = await act(AsyncFleet(connection))
        except Failed as failure:
            outcome = failure.outcome
        except ValueError as error:
            raise DecampError(str(error)) from None
    conclude(outcome, as_json)
    return outcome


class Interruptions:
    """Handles stop signals. Each signal cancels one `phase` block, and none interrupts clean-up."""

    def __init__(self, received: AsyncIterator[Any]) -> None:
        self._received = received

    @contextlib.asynccontextmanager
    async def phase(
        self, first: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """Run a block until it ends or the next signal comes.

        With `first`, the signal calls it, and the block runs on until it returns or another signal.
        """

        async def cancel_on_signal() -> None:
            await anext(self._received)
            if first:
                async with self.phase():
                    await first()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_signal)
            yield
            tasks.cancel_scope.cancel()


@contextlib.asynccontextmanager
async def interruptions(*more: signal.Signals) -> AsyncIterator[Interruptions]:
    # What `nohup` has told us to ignore stays ignored.
    handled = [each for each in more if signal.getsignal(each) is not signal.SIG_IGN]
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *handled) as received:
        yield Interruptions(received)


@contextlib.asynccontextmanager
async def until_interrupted(
    first: Callable[[], Awaitable[None]] | None = None,
) -> AsyncIterator[None]:
    async with interruptions() as signals, signals.phase(first):
        yield


def conclude(outcome: Outcome, as_json: bool) -> None:
    """Print an outcome, and exit with 1 unless it is a success."""
    if as_json:
        output.say_json(outcome.model_dump(mode="json"))
    else:
        for job in outcome.jobs:
            output.say(Toned(job.job, "good" if job.ok else "bad"), ": ", job.message)
        if left := [job.job for job in outcome.jobs if job.left_behind]:
            output.say(Toned("left behind: ", "warn"), ", ".join(left))
        if outcome.ok:
            output.say(outcome.message, ": done" if outcome.jobs else "")
    if not outcome.ok:
        failed = ", ".join(job.job for job in outcome.jobs if not job.ok)
        output.remark("Error: ", outcome.message, failed and f": not done for {failed}")
        raise click.exceptions.Exit(1)
