"""Writes an upload's chunks end to end into packs, each of which is one object in the store."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from queue import LifoQueue

from decamp.executors.images import encryption
from decamp.executors.images.errors import ImageError
from decamp.executors.images.store import Draft, Store
from decamp.executors.images.window import Window

CHUNKS = 4
"""How many whole chunks fill a pack. A bucket needs each pack in memory until it has taken it."""

_OPEN_IN_MEMORY = 4
_QUICK = 1.0
"""Seconds that a pack may take. With less, a link stands idle while the store works on packs."""


@dataclass
class _Pack:
    key: str
    draft: Draft
    size: int = 0


class Packs:
    """Any number of threads may add chunks. Each takes an open pack for itself meanwhile."""

    def __init__(self, store: Store, folder: str, chunk_size: int) -> None:
        self._store, self._folder = store, folder
        self._largest = chunk_size + encryption.OVERHEAD
        self._begun: list[_Pack] = []
        self._window = Window(_QUICK, store.timeout)
        self._places = _OPEN_IN_MEMORY if store.buffered else store.threads
        # The pack used last is used next, so that a few small chunks make one pack.
        self._open = LifoQueue[_Pack | None]()
        for _ in range(self._places):
            self._open.put(None)

    def add(
        self, data: memoryview, encrypt: Callable[[memoryview, str, int], memoryview]
    ) -> tuple[str, int, int]:
        """Append a chunk, encrypted for its key and offset. Return those, and its stored size."""
        pack, kept = self._open.get(), None
        try:
            pack = pack or self._begin()
            offset = pack.size
            data = encrypt(data, pack.key, offset)
            pack.draft.append(data)
            pack.size += len(data)
            if pack.size > (CHUNKS - 1) * max(self._largest, len(data)):
                self._close(pack)
            else:
                kept = pack
            return pack.key, offset, len(data)
        finally:
            self._open.put(kept)

    def flush(self) -> None:
        """Store the packs that are still open, and wait until the store has them all."""
        unfinished = [self._open.get() for _ in range(self._places)]
        for _ in unfinished:
            self._open.put(None)
        for pack in filter(None, unfinished):
            self._window.start(pack.draft.close, pack.size)
        self._window.wait()

    def discard(self) -> None:
        """Try to remove all packs, without keeping the caller long."""
        self._store.discard([pack.key for pack in self._begun], self._abandon)

    def _begin(self) -> _Pack:
        # Random names spread a bucket's load, and a retry never overwrites a listed pack.
        key = f"{self._folder}/{secrets.token_hex(8)}"
        self._begun.append(pack := _Pack(key, self._store.begin(key, CHUNKS * self._largest)))
        return pack

    def _close(self, pack: _Pack) -> None:
        if self._store.buffered:
            self._window.start(pack.draft.close, pack.size)
        else:
            pack.draft.close()

    def _abandon(self) -> None:
        with contextlib.suppress(ImageError):
            self._window.wait()
        for pack in self._begun:
            pack.draft.abandon()
