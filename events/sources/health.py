"""Keeps a watcher's loops going through any failure, and tells the engine when one fails."""

import contextlib
import logging
from collections.abc import Awaitable, Callable

import anyio
import nats.errors

from decamp.events.api import SourceName, SourceReport
from decamp.events.bus import Bus
from decamp.events.sources.decoding import Undecodable, prose
from decamp.events.sources.delivery import pauses

log = logging.getLogger(__name__)

REPORT_EVERY = 5.0
_FAILURES_TILL_DEAF = 3


class SourceError(Exception):
    """A source does not answer as it should. The message names the cause and the fix."""


class Health:
    def __init__(self, bus: Bus, source: SourceName, sender: str) -> None:
        self._bus = bus
        self._blank = SourceReport(source=source, sender=sender)
        self._failures: dict[str, int] = {}
        self._troubles: dict[str, str] = {}
        self._changed = anyio.Event()

    async def keep(self, part: str, step: Callable[[], Awaitable[None]], pause: float) -> None:
        """Repeat one part of a watcher's work for ever."""
        retries = pauses(0.25, 2)
        while True:
            try:
                await step()
            except Exception as error:  # Retry any error, since a reclaim may be a second away.
                if part not in self._failures:
                    retries = pauses(0.25, 2)
                self.failed(part, error)
                await anyio.sleep(next(retries))
            else:
                self.heard(part)
                await anyio.sleep(pause)

    def heard(self, part: str) -> None:
        self._failures.pop(part, None)
        if self._troubles.pop(part, None):
            log.info("%s hears %s again", self._blank.source, part)
            self._changed.set()

    def failed(self, part: str, error: Exception) -> None:
        failures = self._failures[part] = self._failures.get(part, 0) + 1
        foreseen = isinstance(error, SourceError | Undecodable)
        trouble = prose(part, str(error) if foreseen else repr(error))
        if failures == 1 and not foreseen:
            log.error("%s trips a fault on %s", self._blank.source, part, exc_info=error)
        if failures >= _FAILURES_TILL_DEAF and self._troubles.get(part) != trouble:
            log.warning("%s is deaf to %s", self._blank.source, trouble)
            self._troubles[part] = trouble
            self._changed.set()

    async def report(self) -> None:
        try:
            while True:
                self._changed = anyio.Event()
                await self._send(trouble=next(iter(self._troubles.values()), ""))
                with anyio.move_on_after(REPORT_EVERY):
                    await self._changed.wait()
        finally:
            with anyio.move_on_after(1, shield=True):
                await self._send(leaving=True)

    async def _send(self, **fields: object) -> None:
        subject = self._bus.subjects.of("source", self._blank.sender)
        if self._bus.client.is_connected:  # Otherwise old reports would pile up for later.
            with contextlib.suppress(nats.errors.Error):
                await self._bus.send(subject, self._blank.model_copy(update=fields))
