"""Encodes and decodes the journal's batches.

A batch is JSON compressed with zlib: `{"format", "snapshot", "story", "records"}`, with each
`[table, key, value]` on its own line. It may span several messages, and is valid only once the last
is stored. A snapshot holds every record and replaces all earlier batches. The last batch of a sweep
(see `writer`) sets `swept`, and `since` is the sequence at which that sweep began.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import anyio.lowlevel
from pydantic_core import from_json, to_json

from decamp.events.bus import BusError
from decamp.policy.core.state import records
from decamp.policy.core.state.durable import State

PART = "Decamp-Part"
"""The header of each message: `<writer>.<batch> <index>/<count>`."""
ROWS_AT_ONCE = 1024


class LogEntry(NamedTuple):
    """A decision or an outcome, which is journalled with its change and published afterwards."""

    id: str
    subject: str
    body: str


class Unencodable(Exception):
    """A record cannot be encoded for the journal, which only a bug can cause."""

    def __init__(self, key: records.Key) -> None:
        super().__init__(f"cannot encode the record {key}")
        self.key = key


async def encode(
    state: State, keys: Iterable[records.Key], entries: Sequence[LogEntry], **marks: int
) -> bytes:
    """Encode a batch, compressing row by row, since the JSON may be larger than the state."""
    head = {"format": records.FORMAT, "snapshot": False, **marks, "story": entries}
    packer = zlib.compressobj(1)
    packed = [packer.compress(b'%s,"records":[' % to_json(head)[:-1])]
    for count, key in enumerate(keys):
        try:
            row = b"%s,%s]" % (to_json(key)[:-1], records.encode(state, key))
        except Exception as error:
            raise Unencodable(key) from error
        packed.append(packer.compress((b",\n" if count else b"\n") + row))
        if (count + 1) % ROWS_AT_ONCE == 0:
            await anyio.lowlevel.checkpoint()
    return b"".join([*packed, packer.compress(b"\n]}"), packer.flush()])


def decode(parts: list[bytes]) -> tuple[dict[str, Any], Iterator[Any]]:
    """Return a batch's header and an iterator over its records."""
    lines = _lines(parts)
    head: dict[str, Any] = from_json(next(lines) + b"]}")
    if not records.OLDEST_FORMAT <= head["format"] <= records.FORMAT:
        raise BusError(
            f"the journal is in format {head['format']}, and this decamp reads formats "
            f"{records.OLDEST_FORMAT} to {records.FORMAT}; run the engine that wrote it"
        )
    return head, (from_json(line.removesuffix(b",")) for line in lines if line != b"]}")


def _lines(parts: list[bytes]) -> Iterator[bytes]:
    unpacker, begun = zlib.decompressobj(), b""
    for part in parts:
        *ended, begun = (begun + unpacker.decompress(part)).split(b"\n")
        yield from ended
    if not unpacker.eof:
        raise BusError("a batch of the journal is cut off")
    yield begun
