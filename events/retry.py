"""Retries, above all through the election of a JetStream cluster that has lost a server.

An election takes 4 to 9 seconds. Meanwhile a stream seems not to exist to publishers, and
drops requests without an error.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import nats.errors
import tenacity

T = TypeVar("T")

_ASK_AGAIN = 0.5
_TWO_ELECTIONS = 20.0
_TEMPORARILY_UNAVAILABLE = 10008


async def hedged(ask: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request until one attempt ends, and return its answer or raise its error.

    Earlier attempts stay open, so the answer of a server that is only slow still counts.
    """
    tries: list[asyncio.Future[T]] = []
    try:
        while not (ended := [each for each in tries if each.done()]):
            tries.append(asyncio.ensure_future(ask()))
            await asyncio.wait(tries, timeout=_ASK_AGAIN, return_when=asyncio.FIRST_COMPLETED)
        return ended[0].result()
    finally:
        for each in tries:
            each.cancel()
            each.add_done_callback(lambda over: over.cancelled() or over.exception())


async def keep_trying(
    attempt: Callable[[], Awaitable[T]],
    passes: Callable[[BaseException], bool],
    *,
    pause: float,
    longest_pause: float | None = None,
    patience: float = math.inf,
    warn: Callable[[str], None] = lambda _: None,
) -> T:
    """Retry an attempt while `passes` accepts its error, and warn each time the cause changes.

    With a `longest_pause`, the pause doubles up to that. After `patience`, the error is raised.
    """
    said = ""

    def complain(state: tenacity.RetryCallState) -> None:
        nonlocal said
        error = state.outcome.exception() if state.outcome else None
        if error and said != (said := in_words(error)):
            warn(said)

    async def once() -> T:
        return await attempt()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(passes),
        wait=tenacity.wait_exponential(pause, longest_pause or pause),
        stop=tenacity.stop_after_delay(patience),
        before_sleep=complain,
        reraise=True,
    )
    return await retrying(once)


def is_a(*kinds: type[Exception]) -> Callable[[BaseException], bool]:
    return lambda error: isinstance(error, kinds)


async def retry_publish(publish: Callable[[], Awaitable[T]]) -> T:
    """Publish again for as long as an election could explain the failure."""

    def passes(error: BaseException) -> bool:
        unavailable = getattr(error, "err_code", None) in (None, _TEMPORARILY_UNAVAILABLE)
        return isinstance(error, nats.errors.Error | TimeoutError) and unavailable

    return await keep_trying(publish, passes, pause=0.1, patience=_TWO_ELECTIONS)


def in_words(error: BaseException) -> str:
    if getattr(error.__cause__ or error, "err_code", None) == _TEMPORARILY_UNAVAILABLE:
        return "the NATS cluster has no leader; if this lasts, too few of its servers are up"
    return getattr(error, "description", None) or str(error) or "NATS did not answer"
