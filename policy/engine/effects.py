"""The I/O of one of the engine's turns, over NATS."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial

import nats.errors
from nats.aio.msg import Msg

from decamp.events.bus import Bus, Unanswered
from decamp.events.commands import Command
from decamp.events.retry import is_a, keep_trying
from decamp.policy.core import Output
from decamp.policy.core.state.durable import State
from decamp.policy.engine import decision_log, streams
from decamp.policy.engine.journal.codec import LogEntry
from decamp.policy.engine.journal.writer import Deposed, Journal
from decamp.policy.engine.quarantine import Quarantine

log = logging.getLogger(__name__)

OUTAGE = (nats.errors.Error, TimeoutError, Unanswered)


class NatsEffects:
    def __init__(
        self, bus: Bus, journal: Journal, quarantine: Quarantine, state: State, taken: list[Msg]
    ) -> None:
        self._bus, self._journal, self._quarantine = bus, journal, quarantine
        self._state, self._taken = state, taken
        self._entries: list[LogEntry] = []

    async def journal(self, out: Output) -> None:
        self._entries = self._log_entries(out)
        if out.records or out.commands or self._entries:
            keys = self._quarantine.to_journal(out.records)
            await self._journal.append(self._state, keys, self._entries)

    async def send(self, commands: list[Command]) -> None:
        await self._bus.send_all(self._encoded(commands))

    async def publish(self, out: Output) -> None:
        await publish_entries(self._bus, self._journal, self._entries)

    async def acknowledge(self) -> None:
        await self._bus.send_all((message.reply, b"") for message in self._taken)

    def _log_entries(self, out: Output) -> list[LogEntry]:
        """Build the log entries, skipping any that fail to encode. The changes are still valid."""
        with self._quarantine.suppress("history"):
            return decision_log.lines(self._bus.subjects, out)
        entries: list[LogEntry] = []
        for one in decision_log.one_by_one(out):
            with contextlib.suppress(Exception):
                entries += decision_log.lines(self._bus.subjects, one)
        return entries

    def _encoded(self, commands: list[Command]) -> Iterator[tuple[str, bytes]]:
        """Encode the commands, skipping any that fail. That is safe, since any may be lost."""
        for command in commands:
            encoded = None
            with self._quarantine.suppress("commands"):
                subject = self._bus.subjects.of("command", command.node)
                encoded = subject, command.model_dump_json().encode()
            if encoded:
                yield encoded


async def publish_entries(bus: Bus, journal: Journal, entries: Sequence[LogEntry]) -> None:
    """Publish entries to the decision log, retrying for as long as this engine leads."""

    async def attempt() -> None:
        try:
            await decision_log.publish(bus, entries)
        except OUTAGE:
            if await journal.confirm():
                await expect_stream(bus, "story")
            raise

    if entries:
        warn = partial(log.warning, "nothing is decided until the decision log takes writes: %s")
        await keep_trying(attempt, is_a(*OUTAGE), pause=0.25, warn=warn)


async def expect_stream(bus: Bus, stream: str) -> None:
    """Raise `Deposed` if a stream is gone, since only a newly elected leader recreates it."""
    if await streams.is_gone(bus, stream):
        raise Deposed(f"the {stream} stream is gone")
