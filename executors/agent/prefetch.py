"""Fetching an image's packs while its source still writes them, which shortens the pause."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial

import anyio
from anyio import to_thread

from decamp.events.commands import Prefetch
from decamp.events.reports import FailureKind
from decamp.executors.images import (
    ImageError,
    buffers,
    chunks,
    encryption,
    layout,
    spans,
    threads,
    transfer,
)
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.store import Store, open_store
from decamp.executors.state.member_dir import NodeConfig

log = logging.getLogger(__name__)

TIMEOUT = 120.0
"""How long to wait for the source's next pack, and then for the restore to take them all."""

AT_ONCE = 8
"""The most prefetches at once; more are dropped. Each uses many threads, one of them anyio's."""

_LOOK_EVERY = 0.1
_turns = threading.Semaphore(AT_ONCE)

_Part = tuple[str, int, int]
"""A pack's key, and an offset and a size in it."""


async def prefetch(node_config: NodeConfig, hint: Prefetch) -> None:
    """Fetch an image's packs into the cache, and drop them later. Errors are only logged."""
    if not _turns.acquire(blocking=False):
        return
    fetcher = Fetcher(hint)
    try:
        try:
            await to_thread.run_sync(fetcher.run, node_config, abandon_on_cancel=True)
        finally:
            _turns.release()
        await anyio.sleep(TIMEOUT if fetcher.fetched else 0)
    finally:
        fetcher.over.set()
        if node_config.access.cache and fetcher.fetched:
            threads.run_detached(
                partial(PrefetchCache(node_config.access.cache).drop, list(fetcher.fetched))
            )


class Fetcher:
    def __init__(self, hint: Prefetch) -> None:
        self._hint = hint
        self.fetched: set[str] = set()
        self.over = threading.Event()
        self._wanted = deque[_Part]()
        self._changed = threading.Condition()
        self._watching = True

    def run(self, node_config: NodeConfig) -> None:
        """Fetch packs until the image is committed, then leave the network to its restore."""
        try:
            store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
            if cache := store.cache:
                watcher = threads.run_detached(partial(self._watch, store))
                room = (buffers.new_buffer(chunks.SIZE) for _ in range(store.threads))
                workers = [partial(self._fetch, store, cache, buffer) for buffer in room]
                threads.share_out(self._parts(), list(workers))
                watcher.result()
        except Exception as error:  # The restore fetches whatever is missing.
            self.over.set()
            log.info("fetching ahead for job %s has stopped: %s", self._hint.job, error)

    def _fetch(self, store: Store, cache: PrefetchCache, buffer: memoryview, part: _Part) -> None:
        key, offset, size = part
        try:
            data = store.get_into(key, buffer[:size], offset)
            if not self.over.is_set():
                self.fetched.add(key)
                cache.put(key, data, offset)
        except Exception as error:
            if isinstance(error, ImageError) and error.failure.kind is FailureKind.IMAGE:
                return  # It is gone since it was listed.
            self.over.set()  # Stop the other threads waiting for the source's next pack.
            raise

    def _parts(self) -> Iterator[_Part]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted or not self._watching)
                if not self._watching:
                    return
                part = self._wanted.popleft()
            yield part

    def _watch(self, store: Store) -> None:
        """Ask for the base image's chunks, and for each new pack before those, as it appears."""
        hint = self._hint
        folder = layout.pack_folder(hint.job, hint.checkpoint, hint.rank)
        manifest = layout.manifest(hint.job, hint.checkpoint, hint.rank)
        seen, progress = set[str](), time.monotonic()
        try:
            self._want(self._lent(store))
            while time.monotonic() < progress + TIMEOUT and store.peek(manifest) is None:
                for key, size in store.sizes(folder).items():
                    if key not in seen and layout.pack_folder_of(key):
                        seen.add(key)
                        progress = time.monotonic()
                        self._want(_cut(key, size))
                if self.over.wait(_LOOK_EVERY):
                    break
        finally:
            with self._changed:
                self._watching = False
                self._changed.notify_all()

    def _want(self, parts: list[_Part]) -> None:
        with self._changed:
            self._wanted.extendleft(parts)
            self._changed.notify_all()

    def _lent(self, store: Store) -> list[_Part]:
        """List the base image's chunks, with those already shared last, to be fetched first."""
        if self._hint.base:
            with contextlib.suppress(ImageError):
                held = transfer.read_manifest(store, self._hint.base).chunks
                by_promise = sorted(held, key=lambda chunk: chunk.shared)
                found = spans.covering(by_promise, chunks.SIZE)
                return [
                    (it.key, it.offset, it.size) for it in found if layout.pack_folder_of(it.key)
                ]
        return []


def _cut(key: str, size: int) -> list[_Part]:
    step = chunks.SIZE + encryption.OVERHEAD
    return [(key, offset, min(step, size - offset)) for offset in range(0, size, step)]
