"""Tracks the health of notice sources. It is not journalled, since they soon report again."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import anyio
import nats.errors
from nats.aio.msg import Msg
from pydantic import ValidationError

from decamp.events.api import SourceReport, SourceState, SourceStatus
from decamp.events.bus import Bus
from decamp.events.subjects import token
from decamp.events.values import Instant, as_datetime, format_instant
from decamp.policy.core import Core
from decamp.policy.engine.background import Scan, steps

_VANISHED_AFTER = 20.0
_FORGOTTEN_AFTER = 24 * 3600.0
_AT_MOST = 100_000


@dataclass(slots=True)
class _Heard:
    report: SourceReport
    since: Instant
    at: Instant


class Sources:
    def __init__(self) -> None:
        self._heard: dict[tuple[str, str], _Heard] = {}

    @contextlib.asynccontextmanager
    async def listening(self, bus: Bus) -> AsyncIterator[None]:
        async def on_report(message: Msg) -> None:
            with contextlib.suppress(ValidationError):
                report = SourceReport.model_validate_json(message.data)
                if message.subject.rpartition(".")[2] == token(report.sender):
                    self.hear(report, time.time())

        subscription = await bus.client.subscribe(bus.subjects.under("source"), cb=on_report)
        try:
            yield
        finally:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()

    def hear(self, report: SourceReport, now: Instant) -> None:
        key = report.sender, report.source
        last = self._heard.pop(key, None)
        if not report.leaving and len(self._heard) < _AT_MOST:
            unchanged = last and bool(last.report.trouble) == bool(report.trouble)
            self._heard[key] = _Heard(report, last.since if last and unchanged else now, now)

    def status(self, core: Core, now: Instant) -> tuple[SourceStatus, ...]:
        return tuple(filter(None, (self._judge(core, now, key) for key in sorted(self._heard))))

    def scan(self, core: Core, now: Instant) -> Scan[list[SourceStatus]]:
        found: list[SourceStatus] = []
        for keys in steps(self._heard):
            found += filter(None, (self._judge(core, now, key) for key in keys))
            yield
        return found

    def _judge(self, core: Core, now: Instant, key: tuple[str, str]) -> SourceStatus | None:
        """Return a source's status. Forget a source that is long silent, or gone with its node."""
        if (heard := self._heard.get(key)) is None:
            return None
        report, node = heard.report, core.fleet.nodes.get(heard.report.sender)
        state: SourceState = "deaf" if report.trouble else "listening"
        since, reason = heard.since, report.trouble
        if now - max(heard.at, core.fleet.listening_since) > _VANISHED_AFTER:
            gone = node and (node.silent or node.lost_at is not None)
            if gone or now - heard.at > _FORGOTTEN_AFTER:
                del self._heard[key]
                return None
            state, since = "vanished", heard.at
            reason = f"no report since {format_instant(heard.at)}"
        return SourceStatus(
            source=report.source,
            sender=report.sender,
            state=state,
            since=as_datetime(since),
            reason=reason,
        )
