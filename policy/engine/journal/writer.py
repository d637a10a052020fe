"""Writes the journal: batches of changed records, appended to a JetStream stream.

A sweep compacts the journal without pausing for a snapshot: it writes every record again, a few
between turns, and then purges everything older than the sweep.
"""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import nats.errors
import nats.js.errors
from nats.js.api import Header

from decamp.events.bus import NO_SUCH_STREAM, Bus, split
from decamp.events.retry import hedged, is_a, keep_trying
from decamp.policy.core.state import records
from decamp.policy.core.state.durable import State
from decamp.policy.engine.journal import codec
from decamp.policy.engine.journal.codec import PART, LogEntry
from decamp.policy.engine.journal.replay import Reader, describe

log = logging.getLogger(__name__)

_WRONG_SEQUENCE = 10071
_SWEEP_AFTER = 2**20
"""A sweep starts once the journal has grown by this many bytes, and by the last sweep's size."""
_SWEPT_AT_ONCE = 64


class Deposed(Exception):
    """The journal was changed or lost, so this engine's state is stale and it must step down."""


@dataclass(slots=True)
class _Sweep:
    first: int
    """The sequence at which it began."""
    keys: Iterator[records.Key]
    size: int = 0


class Journal:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._stream = bus.subjects.stream("journal")
        self._subject = bus.subjects.of("journal")
        self._first, self._last = 1, 0
        self._writer = secrets.token_hex(8)
        self._authors: set[str] = set()
        """The writers whose records were read."""
        self._sweep: _Sweep | None = None
        self._growth = self._swept_size = self._last_rows = 0
        self._outdated = False
        """Whether the stored journal is in an older format, or has lost its beginning."""

    async def replay(self, reader: Reader | None = None) -> tuple[State, list[LogEntry]]:
        """Return the state, and the last batch's log entries, which may be unpublished."""
        reading, extent = await (reader or Reader(self._bus)).finish()
        # It is incomplete if NATS kept a purge but lost the end of the sweep before it.
        rows = reading.rows if reading.whole else {}
        self._first, self._last = max(extent.first_seq, 1), reading.next - 1
        self._authors = reading.authors
        self._outdated = reading.format < records.FORMAT or self._first > reading.sealed
        self._swept_size = reading.size * len(rows) // (reading.entries or 1)
        self._growth = extent.bytes - self._swept_size
        return records.assemble(rows), reading.last_entries

    async def append(
        self, state: State, changed: Iterable[records.Key], entries: Sequence[LogEntry]
    ) -> None:
        """Commit a batch, retrying through any NATS outage. Raise `Deposed` if it is not ours."""
        if self._outdated:
            await self.rewrite(state, entries)
            return
        keys = list(changed)
        self._growth += await self._write(state, keys, entries)
        self._last_rows = len(keys)

    async def sweep(self, state: State) -> None:
        """Advance the sweep, if one is due. Publish the last batch's log entries first."""
        if self._outdated:
            await self.rewrite(state)
        if self._sweep is None and self._growth > max(_SWEEP_AFTER, self._swept_size):
            self._sweep, self._growth = _Sweep(self._last + 1, iter(list(records.keys(state)))), 0
        if (sweep := self._sweep) is None:
            return
        # However busy the engine is, the sweep keeps up with it.
        most, self._last_rows = max(_SWEPT_AT_ONCE, self._last_rows), 0
        keys = list(itertools.islice(sweep.keys, most))
        swept = len(keys) < most
        sweep.size += await self._write(state, keys, (), swept=swept, since=sweep.first)
        if swept:
            await self._purge(sweep.first, sweep.size)

    async def rewrite(self, state: State, entries: Sequence[LogEntry] = ()) -> None:
        """Replace all that the journal holds, in one step."""
        first = self._last + 1
        size = await self._write(state, records.keys(state), entries, snapshot=True)
        self._growth, self._outdated = 0, False
        await self._purge(first, size)

    def is_remnant_of(self, earlier: "Journal") -> bool:
        """Whether NATS has lost batches that it had acknowledged, and holds nothing newer.

        The writers are compared too, since another engine may have started afresh after the loss.
        """
        return self._last < earlier._last and self._authors <= {*earlier._authors, earlier._writer}

    async def confirm(self) -> bool:
        """Return True if the journal is still ours and False if unknown, or raise `Deposed`."""
        try:
            info = await describe(self._bus)
        except nats.js.errors.NotFoundError:
            raise Deposed("the journal is gone") from None
        except (nats.errors.Error, TimeoutError):
            return False
        if info.cluster and not info.cluster.leader:
            return False  # A follower's answer, which may be out of date.
        if info.state.last_seq < self._last:
            raise Deposed("the journal has been cut short or replaced")
        if info.state.last_seq > self._last:
            raise Deposed("another engine has written to the journal")
        if info.state.first_seq > self._first and not self._outdated:
            log.warning("something else has purged the journal; writing it again from memory")
            self._outdated = True
        return True

    async def _write(
        self, state: State, keys: Iterable[records.Key], entries: Sequence[LogEntry], **marks: int
    ) -> int:
        payload = await codec.encode(state, keys, entries, **marks)
        batch, parts = f"{self._writer}.{self._last + 1}", split(payload)
        for index, part in enumerate(parts, start=1):
            await self._put(part, f"{batch} {index}/{len(parts)}")
        return len(payload)

    async def _purge(self, first: int, size: int) -> None:
        self._first, self._sweep, self._swept_size = first, None, size
        with contextlib.suppress(nats.errors.Error, TimeoutError):  # The next purge covers it.
            await self._bus.jetstream.purge_stream(self._stream, seq=first)

    async def _put(self, part: bytes, label: str) -> None:
        headers = {PART: label, Header.EXPECTED_LAST_SEQUENCE.value: str(self._last)}

        async def attempt() -> None:
            try:
                await self._bus.jetstream.publish(self._subject, part, headers=headers, timeout=2)
            except (nats.errors.Error, TimeoutError) as error:
                # This attempt or an earlier one may have stored it anyway, so check.
                refused = getattr(error, "err_code", None) == _WRONG_SEQUENCE
                if not await self._is_next(label, refused):
                    raise

        warn = partial(log.warning, "nothing is decided until the journal takes writes: %s")
        await keep_trying(attempt, is_a(nats.errors.Error, TimeoutError), pause=0.1, warn=warn)
        self._last += 1

    async def _is_next(self, label: str, refused: bool) -> bool:
        try:
            message = await hedged(
                lambda: self._bus.jetstream.get_msg(self._stream, self._last + 1)
            )
        except nats.js.errors.NotFoundError as error:
            # A cluster also refuses a second try while it is still storing the first.
            if refused or error.err_code == NO_SUCH_STREAM:
                await self.confirm()
            return False
        except (nats.errors.Error, TimeoutError):
            return False
        if (message.headers or {}).get(PART) != label:
            raise Deposed("another engine has written to the journal")
        return True
