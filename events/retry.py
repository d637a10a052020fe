"""Talking to a JetStream cluster that has lost a server, and is choosing new leaders.

That takes it 4 to 9 seconds. Meanwhile a stream seems not to exist to those who publish, and drops
questions without a word.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import nats.errors

T = TypeVar("T")

_ASK_AGAIN = 0.5
_TWO_ELECTIONS = 20.0
_TEMPORARILY_UNAVAILABLE = 10008


async def hedged(ask: Callable[[], Awaitable[T]]) -> T:
    """The first answer or error, of a request that is repeated until there is one.

    Earlier tries stay open, so a server that is merely slow is heard too.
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


async def retry_publish(publish: Callable[[], Awaitable[T]]) -> T:
    """Publish again for as long as an election could explain the failure."""
    give_up = anyio.current_time() + _TWO_ELECTIONS
    while True:
        try:
            return await publish()
        except (nats.errors.Error, TimeoutError) as error:
            code = getattr(error, "err_code", None)
            if code not in (None, _TEMPORARILY_UNAVAILABLE) or anyio.current_time() > give_up:
                raise
        await anyio.sleep(0.1)


def in_words(error: Exception) -> str:
    if getattr(error.__cause__ or error, "err_code", None) == _TEMPORARILY_UNAVAILABLE:
        return "the NATS cluster has no leader; if this lasts, too few of its servers are up"
    return getattr(error, "description", None) or str(error) or "NATS did not answer"
