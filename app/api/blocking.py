"""The client for code that is not asynchronous.

The connection has a thread and a loop of its own. So it stays alive between calls, any thread may
call, and a loop that the caller already runs is left alone.
"""

import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Concatenate, ParamSpec, Self, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from decamp.api.arguments import Path
from decamp.api.fleet import AsyncFleet, connect_async
from decamp.errors import Unavailable
from decamp.events.api import Decision

P = ParamSpec("P")
R = TypeVar("R")

_Opening = contextlib.AbstractAsyncContextManager[AsyncFleet]
_CLOSED = "this connection is closed, or was made before a fork; call decamp.connect() again"


def _blocking(
    method: Callable[Concatenate[AsyncFleet, P], Awaitable[R]],
) -> Callable[Concatenate["Fleet", P], R]:
    def call(self: "Fleet", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._call(lambda: method(self._fleet, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


class Fleet:
    """A connection to a fleet, from `decamp.connect`. It has the methods of `AsyncFleet`."""

    def __init__(self, opening: _Opening) -> None:
        opened: Future[tuple[BlockingPortal, AsyncFleet]] = Future()
        self._thread = threading.Thread(
            target=anyio.run, args=(_serve, opening, opened), name="decamp client", daemon=True
        )
        self._thread.start()
        self._portal, self._fleet = _result(opened)

    notify = _blocking(AsyncFleet.notify)
    outcome = _blocking(AsyncFleet.outcome)
    run = _blocking(AsyncFleet.run)
    adopt = _blocking(AsyncFleet.adopt)
    plan = _blocking(AsyncFleet.plan)
    wait = _blocking(AsyncFleet.wait)
    checkpoint = _blocking(AsyncFleet.checkpoint)
    move = _blocking(AsyncFleet.move)
    suspend = _blocking(AsyncFleet.suspend)
    resume = _blocking(AsyncFleet.resume)
    cancel = _blocking(AsyncFleet.cancel)
    remove = _blocking(AsyncFleet.remove)
    drain = _blocking(AsyncFleet.drain)
    cordon = _blocking(AsyncFleet.cordon)
    uncordon = _blocking(AsyncFleet.uncordon)
    fence = _blocking(AsyncFleet.fence)
    pause = _blocking(AsyncFleet.pause)
    unpause = _blocking(AsyncFleet.unpause)
    status = _blocking(AsyncFleet.status)
    job = _blocking(AsyncFleet.job)

    def watch(self, job: str | None = None) -> Iterator[Decision]:
        """Every decision made after this returns, or one job's, through any outage."""
        return self._each(self._call(lambda: self._fleet.watch(job)))

    def logs(self, job: str, *, follow: bool = False, tail: int | None = None) -> Iterator[bytes]:
        """A job's output, or its last `tail` lines, in pieces. `follow` goes on until it ends."""
        return self._each(self._call(lambda: self._fleet.logs(job, follow=follow, tail=tail)))

    def close(self) -> None:
        """Disconnect. Calls that other threads are waiting in raise `Unavailable`."""
        with contextlib.suppress(Unavailable):
            self._call(lambda: self._portal.stop(cancel_remaining=True))
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _each(self, items: AsyncIterator[R]) -> Iterator[R]:
        async def take() -> R | None:
            return await anext(items, None)

        while (item := self._call(take)) is not None:
            yield item

    def _call(self, function: Callable[[], Awaitable[R]]) -> R:
        if not self._thread.is_alive():
            raise Unavailable(_CLOSED)
        try:
            future = self._portal.start_task_soon(function)
        except (RuntimeError, CancelledError):
            raise Unavailable(_CLOSED) from None
        return _result(future)


def _result(future: Future[R]) -> R:
    try:
        return future.result()
    except CancelledError:
        raise Unavailable(_CLOSED) from None
    finally:
        future.cancel()  # After Ctrl-C, nobody is waiting for it.


async def _serve(opening: _Opening, opened: Future[tuple[BlockingPortal, AsyncFleet]]) -> None:
    try:
        async with opening as fleet, BlockingPortal() as portal:
            if opened.set_running_or_notify_cancel():
                opened.set_result((portal, fleet))
                await portal.sleep_until_stopped()
    except Exception as error:
        with contextlib.suppress(InvalidStateError):
            opened.set_exception(error)


def connect(
    nats: str | None = None, *, fleet: str | None = None, config: Path | None = None
) -> Fleet:
    """Connect to a fleet. The arguments are the commands' `--nats`, `--fleet` and `--config`.

    What is not given comes from DECAMP_<OPTION>, then the config file, then a running `decamp up`.
    """
    return Fleet(connect_async(nats, fleet=fleet, config=config))
