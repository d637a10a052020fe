"""Stores chunks and reads them back. Each thread has its own packer or unpacker."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import zstandard

from decamp.events.manifest import Chunk, hash_of
from decamp.executors.images.buffers import is_zero, new_buffer
from decamp.executors.images.compression import Compressor, Throughput
from decamp.executors.images.encryption import Key
from decamp.executors.images.errors import ImageError, damaged
from decamp.executors.images.packs import Packs
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.spans import Span
from decamp.executors.images.store import Store

SIZE = 4 * 1024**2
"""The chunk size, small enough to stay in the CPU cache while it is hashed and compressed."""

LARGE = 4 * SIZE
"""For a GPU's memory in a local store. That is so fast that Python's cost for a chunk limits it."""


class Piece(NamedTuple):
    """A chunk's worth of bytes that have yet to be read."""

    size: int
    read: Callable[[memoryview], None]


class Packer:
    def __init__(
        self,
        packs: Packs,
        secret: Key | None,
        pace: Throughput,
        held: Mapping[str, Chunk],
        buffer: memoryview | None,
    ) -> None:
        """`held` has the chunks that may be shared, by hash. Pieces are read into `buffer`."""
        self._packs = packs
        self._secret = secret
        self._pace = pace
        self._held = held
        self._compressor = Compressor(pace)
        self._plain, self._spare = buffer or new_buffer(LARGE), new_buffer(LARGE)

    def pack(self, piece: Piece) -> Chunk:
        """Store a piece, unless it is all zeros or is stored already."""
        data, secret = self._plain[: piece.size], self._secret
        piece.read(data)
        if is_zero(data):
            return Chunk(size=piece.size, codec="zero")
        digest = secret.hash(data) if secret else hash_of(data)
        if shared := self._held.get(digest):
            return shared
        compressed = self._compressor.compress(data, self._spare)
        free = self._plain if compressed else self._spare

        def encrypt(data: memoryview, key: str, offset: int) -> memoryview:
            return secret.encrypt(data, _place(key, offset), free) if secret else data

        began = time.monotonic()
        key, offset, stored = self._packs.add(compressed or data, encrypt)
        self._pace.wrote(stored, time.monotonic() - began)
        return Chunk(
            key=key,
            offset=offset,
            hash=digest,
            size=piece.size,
            codec="zstd" if compressed else "raw",
            key_id=secret.id if secret else None,
            stored=stored,
        )


class Unpacker:
    def __init__(
        self,
        store: Store,
        cache: PrefetchCache | None,
        secrets: Mapping[str, Key],
        largest: int,
        buffer: memoryview | None,
    ) -> None:
        """Chunks that are stored as they are get read into `buffer`, if they fit."""
        self._store = store
        self._cache = cache
        self._secrets = secrets
        self._decompressor = zstandard.ZstdDecompressor()
        self._stored, self._decrypted, self._plain = (new_buffer(largest) for _ in range(3))
        if buffer and len(buffer) >= len(self._stored):
            self._stored = buffer

    def unpack(self, span: Span) -> Iterator[memoryview]:
        """Yield the verified bytes of each of a span's chunks, which are valid until the next."""
        buffer, done = self._stored[: span.size], 0
        if self._cache and (early := self._cache.take(span.key, buffer, span.offset)):
            with contextlib.suppress(ImageError):  # Only part of it may have been fetched.
                for chunk in span.chunks:
                    yield self._open(span, chunk, early)
                    done += 1
        if rest := span.chunks[done:]:
            data = self._store.get_into(span.key, buffer, span.offset)
            yield from (self._open(span, chunk, data) for chunk in rest)

    def _open(self, span: Span, chunk: Chunk, read: memoryview) -> memoryview:
        where = self._store.locate(span.key)
        data = read[chunk.offset - span.offset :][: chunk.stored]
        if chunk.stored != len(data):
            raise damaged(where, f"it ends within or before the chunk at byte {chunk.offset}")
        if secret := self._secrets[chunk.key_id] if chunk.key_id else None:
            place = _place(span.key, chunk.offset)
            if (decrypted := secret.decrypt(data, place, self._decrypted)) is None:
                raise damaged(where, "it was altered, or swapped for another chunk")
            data = decrypted
        if chunk.codec == "zstd":
            try:
                with self._decompressor.stream_reader(data) as reader:
                    data = self._plain[: reader.readinto(self._plain[: chunk.size + 1])]
            except zstandard.ZstdError as error:
                raise damaged(where, str(error)) from None
        if len(data) != chunk.size:
            raise damaged(where, f"it does not hold {chunk.size} bytes")
        if (secret.hash(data) if secret else hash_of(data)) != chunk.hash:
            raise damaged(where, "its hash is not the one in the manifest")
        return data


def _place(key: str, offset: int) -> str:
    """Name what a chunk is authenticated with. No key has an `@`, and version 2 has no offsets."""
    return f"{key}@{offset}" if offset else key
