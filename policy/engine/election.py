"""Elects the leading engine.

Safety does not depend on this: the journal accepts appends from one writer only, and an engine
sends commands only after an append. The election only has to detect, by ping, that nobody leads.
"""

import contextlib
import logging
import random
from collections.abc import AsyncIterator, Callable

import anyio
import nats.errors
from nats.aio.msg import Msg

from decamp.events.bus import Bus, is_inbox

log = logging.getLogger(__name__)

_PING = 0.25
_TIMEOUT = 3.0
"""How long a leader that is still connected may be frozen or busy before it is replaced."""
_GRACE = 1.0
"""How long a leader that has lost its connection has to reach another server."""


class Election:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._grace = 0.0  # An engine that has never heard another does not wait.

    async def wait(self, on_standby: Callable[[], None]) -> None:
        """Return once no leader answers."""
        announced, missed_since = False, None
        while True:
            asked = anyio.current_time()
            answered = await self._ping()
            if answered is False:
                missed_since = missed_since or asked
                if anyio.current_time() - missed_since >= self._grace:
                    return
            else:
                missed_since = None
            if answered and not announced:
                log.info("another engine leads; standing by")
                announced, self._grace = True, _GRACE
                on_standby()
            await anyio.sleep(_PING * random.uniform(0.5, 1.5))

    async def _ping(self) -> bool | None:
        """Return whether a leader answers a ping, or None if our own connection is at fault."""
        client = self._bus.client
        if not client.is_connected:
            return None
        reconnects = client.stats["reconnects"]
        try:
            await client.request(self._bus.subjects.of("leader"), timeout=_TIMEOUT)
        except (nats.errors.Error, TimeoutError):
            steady = client.is_connected and reconnects == client.stats["reconnects"]
            return False if steady else None
        return True


@contextlib.asynccontextmanager
async def leading(bus: Bus) -> AsyncIterator[None]:
    async def on_ping(ping: Msg) -> None:
        if is_inbox(ping.reply):
            await bus.send(ping.reply, b"")

    subscription = await bus.client.subscribe(bus.subjects.of("leader"), cb=on_ping)
    try:
        yield
    finally:
        with anyio.move_on_after(1, shield=True), contextlib.suppress(nats.errors.Error):
            await subscription.unsubscribe()
