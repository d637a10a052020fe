"""Reads the journal. A standby follows it, and so has little left to read when it takes over."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel
import nats.js.errors
from nats.js.api import RawStreamMsg, StreamInfo, StreamState

from decamp.events.bus import Bus, Unanswered
from decamp.events.retry import hedged
from decamp.policy.core.state import records
from decamp.policy.engine.journal import codec
from decamp.policy.engine.journal.codec import LogEntry

_READ_AHEAD = 32


class _Part(NamedTuple):
    sequence: int
    label: str
    """The part header. It is empty for a stray reply, which anyone can cause on an open server."""

    @staticmethod
    def of(message: RawStreamMsg) -> "_Part":
        return _Part(message.seq or 0, (message.headers or {}).get(codec.PART, ""))

    @property
    def writer(self) -> str:
        return self.label.partition(" ")[0].partition(".")[0]


@dataclass(slots=True)
class Reading:
    """The result of reading the journal, without gaps, from sequence `first` on."""

    first: int
    next: int
    whole: bool
    """Whether it has every record: it began at sequence 1, or includes a snapshot or a sweep."""
    last_part: _Part | None = None
    parts: list[bytes] = field(default_factory=list)
    rows: dict[records.Key, Any] = field(default_factory=dict)
    last_entries: list[LogEntry] = field(default_factory=list)
    format: int = records.FORMAT
    sealed: int = 1
    """The first sequence that is needed. If it is purged, the journal lacks some records."""
    authors: set[str] = field(default_factory=set)
    size: int = 0
    entries: int = 0


class Reader:
    """Reads the journal incrementally. A read that is cancelled resumes where it stopped."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._reading: Reading | None = None

    async def finish(self) -> tuple[Reading, StreamState]:
        """Read to the end, and hand over the records, which the caller may then change."""
        reading = await self.catch_up()
        extent = (await describe(self._bus)).state
        self._reading = None
        return reading, extent

    async def catch_up(self) -> Reading:
        extent = (await describe(self._bus)).state
        reading = self._reading
        if reading and reading.last_part and await self._still_stands(reading.last_part):
            reading.next = reading.last_part.sequence + 1  # What followed may have been replaced.
        else:
            first = max(extent.first_seq, 1)
            reading = self._reading = Reading(first, first, whole=first == 1)
        async with contextlib.aclosing(self._read(reading.next)) as messages:
            async for message in messages:
                part = _Part.of(message)
                if not await self._follows(reading, part):
                    self._reading = None
                    raise Unanswered("the journal was purged or replaced while it was being read")
                if part.label:
                    with anyio.CancelScope(shield=True):  # A half-applied batch is corrupt.
                        await _take(reading, part, message.data or b"")
                reading.next = part.sequence + 1
        if extent.messages and reading.next <= extent.last_seq - (extent.num_deleted or 0):
            # An append now would appear to follow batches that were never read.
            raise Unanswered("a server that lags behind has answered for the journal")
        reading.next = max(reading.next, extent.last_seq + 1)
        return reading

    async def _follows(self, reading: Reading, part: _Part) -> bool:
        if part.sequence > reading.next:
            extent = (await describe(self._bus)).state
            if extent.first_seq > reading.next or not extent.num_deleted:
                return False  # A purged batch may have deleted a job.
        # A new writer may have started from a journal that had lost the parts already read.
        last = reading.last_part
        return last is None or last.writer == part.writer or await self._still_stands(last)

    async def _still_stands(self, part: _Part) -> bool:
        """Whether the journal still holds this part. Labels are unique, so a replacement shows."""
        stored = await self._first_from(part.sequence)
        return stored is not None and _Part.of(stored) == part

    async def _read(self, start: int) -> AsyncGenerator[RawStreamMsg, None]:
        """Yield the messages from `start` on, fetching many at once to speed up a takeover."""
        while True:
            asked = map(self._first_from, range(start, start + _READ_AHEAD))
            for message in await asyncio.gather(*asked, return_exceptions=True):
                if isinstance(message, BaseException):
                    raise message
                if message is None:
                    return
                if (message.seq or 0) >= start:  # After a gap, several reads return one message.
                    start = (message.seq or 0) + 1
                    yield message

    async def _first_from(self, sequence: int) -> RawStreamMsg | None:
        stream, subject = self._bus.subjects.stream("journal"), self._bus.subjects.of("journal")
        ask = partial(self._bus.jetstream.get_msg, stream, sequence, subject, next=True)
        try:
            return await hedged(ask)
        except nats.js.errors.NotFoundError:  # If the stream is gone, `describe` will raise.
            return None


async def describe(bus: Bus) -> StreamInfo:
    return await hedged(lambda: bus.jetstream.stream_info(bus.subjects.stream("journal")))


async def _take(reading: Reading, part: _Part, data: bytes) -> None:
    index, count = map(int, part.label.split()[1].split("/"))
    reading.parts = [*reading.parts[: index - 1], data]
    reading.last_part = None  # If decoding fails, the next read must start over.
    if len(reading.parts) == index == count:
        head, changes = codec.decode(reading.parts)
        if head["snapshot"]:
            reading.rows.clear()
        writer = part.writer
        for table, key, value in changes:
            reading.authors.add(writer)
            if value is None:
                reading.rows.pop((table, key), None)
            else:
                reading.rows[table, key] = records.decode(table, value, head["format"])
            reading.entries += 1
            if reading.entries % codec.ROWS_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
        began = head.get("since", part.sequence - count + 1)
        if (head["snapshot"] or head.get("swept")) and began >= reading.first:
            reading.whole, reading.sealed = True, began
        reading.size += sum(map(len, reading.parts))
        reading.entries += len(head["story"])
        reading.format, reading.parts = head["format"], []
        reading.last_entries = [LogEntry(*line) for line in head["story"]]
    reading.last_part = part
