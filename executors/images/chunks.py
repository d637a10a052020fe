"""Stores single chunks and reads them back. Each thread has its own packer or unpacker."""

import contextlib
import mmap
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import zstandard

from decamp.events.manifest import Chunk, hash_of
from decamp.executors.images import encryption
from decamp.executors.images.compression import Compressor, Throughput
from decamp.executors.images.encryption import Key
from decamp.executors.images.errors import ImageError, damaged
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.store import Store

SIZE = 4 * 1024**2
"""The chunk size, small enough to stay in the CPU cache while it is hashed and compressed."""

_ZEROS = bytes(SIZE)
_SLACK = encryption.OVERHEAD + 64
"""Extra buffer space, for the cipher's additional block and to detect an oversized chunk."""


class Piece(NamedTuple):
    """A chunk's worth of bytes that have yet to be read."""

    size: int
    read: Callable[[memoryview], None]


class Packer:
    def __init__(
        self, store: Store, secret: Key | None, pace: Throughput, held: Mapping[str, Chunk]
    ) -> None:
        """`held` has the chunks that may be shared, by hash."""
        self._store = store
        self._secret = secret
        self._pace = pace
        self._held = held
        self._compressor = Compressor(pace)
        self._plain, self._compressed, self._encrypted = (new_buffer(SIZE) for _ in range(3))

    def pack(self, piece: Piece, key: str) -> Chunk:
        """Store a piece under `key`, unless it is all zeros or is stored already."""
        data, secret = self._plain[: piece.size], self._secret
        piece.read(data)
        if _ZEROS.startswith(data):
            return Chunk(size=piece.size, codec="zero")
        digest = secret.hash(data) if secret else hash_of(data)
        if shared := self._held.get(digest):
            return shared
        compressed = self._compressor.compress(data, self._compressed)
        data = compressed or data
        if secret:
            data = secret.encrypt(data, key, self._encrypted)
        began = time.monotonic()
        self._store.add(key, data)
        self._pace.wrote(len(data), time.monotonic() - began)
        return Chunk(
            key=key,
            hash=digest,
            size=piece.size,
            codec="zstd" if compressed else "raw",
            key_id=secret.id if secret else None,
            stored=len(data),
        )


class Unpacker:
    def __init__(
        self, store: Store, cache: PrefetchCache | None, secrets: Mapping[str, Key], largest: int
    ) -> None:
        self._store = store
        self._cache = cache
        self._secrets = secrets
        self._decompressor = zstandard.ZstdDecompressor()
        self._stored, self._decrypted, self._plain = (new_buffer(largest) for _ in range(3))

    def unpack(self, chunk: Chunk) -> memoryview | None:
        """Return a chunk's verified bytes, valid until the next call, or None if all are zero."""
        if chunk.key is None:
            return None
        buffer = self._stored[: chunk.size + encryption.OVERHEAD + 1]
        if self._cache and (early := self._cache.take(chunk.key, buffer)):
            with contextlib.suppress(ImageError):  # It may have been fetched half written.
                return self._open(chunk, chunk.key, early)
        return self._open(chunk, chunk.key, self._store.get_into(chunk.key, buffer))

    def _open(self, chunk: Chunk, key: str, data: memoryview) -> memoryview:
        where = self._store.locate(key)
        if chunk.stored != len(data):
            raise damaged(where, f"it is not {chunk.stored} bytes long")
        if secret := self._secrets[chunk.key_id] if chunk.key_id else None:
            if (decrypted := secret.decrypt(data, key, self._decrypted)) is None:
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


def new_buffer(size: int) -> memoryview:
    """Map a buffer that takes memory only where it is used, and frees all of it afterwards."""
    memory = mmap.mmap(-1, size + _SLACK, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
