"""Plans the reads of chunks, so that small ones that lie close together take one request."""

from collections.abc import Sequence
from dataclasses import dataclass

from decamp.events.manifest import Chunk


@dataclass(slots=True)
class Span:
    """A stretch of one pack. A chunk of zeros has a span of its own, with an empty key."""

    key: str
    offset: int
    size: int
    chunks: list[Chunk]
    numbers: list[int]
    """Where each of its chunks is among those that were asked for."""


def covering(chunks: Sequence[Chunk], longest: int) -> list[Span]:
    """Return spans for these chunks, in about their order. Only a single chunk's is any longer."""
    spans: list[Span] = []
    for key, offset, number in sorted((it.key or "", it.offset, n) for n, it in enumerate(chunks)):
        chunk = chunks[number]
        end = offset + (chunk.stored or 0)
        if not (key and spans and spans[-1].key == key and end - spans[-1].offset <= longest):
            spans.append(Span(key, offset, 0, [], []))
        span = spans[-1]
        span.size = max(span.size, end - span.offset)
        span.chunks.append(chunk)
        span.numbers.append(number)
    return sorted(spans, key=lambda span: span.numbers[0])
