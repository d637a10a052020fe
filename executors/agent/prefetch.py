"""Fetching an image's chunks while its source still writes them, which shortens the pause."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from functools import partial

import anyio
from anyio import to_thread

from decamp.events.commands import Prefetch
from decamp.events.reports import FailureKind
from decamp.executors.images import ImageError, chunks, layout, threads, transfer
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.store import Store, open_store
from decamp.executors.state.member_dir import NodeConfig

log = logging.getLogger(__name__)

TIMEOUT = 120.0
"""How long to wait for the source's next chunk, and then for the restore to take them all."""

AT_ONCE = 8
"""The most prefetches at once; more are dropped. Each uses many threads, one of them anyio's."""

_LOOK_EVERY = 0.2
_turns = threading.Semaphore(AT_ONCE)


async def prefetch(node_config: NodeConfig, hint: Prefetch) -> None:
    """Fetch an image's chunks into the cache, and drop them later. Errors are only logged."""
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
                partial(PrefetchCache(node_config.access.cache).drop, fetcher.fetched)
            )


class Fetcher:
    def __init__(self, hint: Prefetch) -> None:
        self._hint = hint
        self.fetched: list[str] = []
        self.over = threading.Event()

    def run(self, node_config: NodeConfig) -> None:
        """Fetch chunks until the image is committed, then leave the network to its restore."""
        try:
            store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
            if cache := store.cache:
                buffers = (chunks.new_buffer(chunks.SIZE) for _ in range(store.threads))
                workers = [partial(self._fetch, store, cache, buffer) for buffer in buffers]
                threads.share_out(self._wanted(store), list(workers))
        except Exception as error:  # The restore fetches whatever is missing.
            log.info("fetching ahead for job %s has stopped: %s", self._hint.job, error)

    def _fetch(self, store: Store, cache: PrefetchCache, buffer: memoryview, key: str) -> None:
        try:
            data = store.get_into(key, buffer)
            if not self.over.is_set():
                self.fetched.append(key)
                cache.put(key, data)
        except Exception as error:
            if isinstance(error, ImageError) and error.failure.kind is FailureKind.IMAGE:
                return  # It is gone since it was listed.
            self.over.set()  # Stop the other threads waiting for the source's next chunk.
            raise

    def _wanted(self, store: Store) -> Iterator[str]:
        """Yield the keys of new chunks as they appear, and the base image's while waiting."""
        hint = self._hint
        ours = layout.chunks_of(hint.job, hint.checkpoint, hint.rank)
        manifest = layout.manifest(hint.job, hint.checkpoint, hint.rank)
        lent, seen, progress = self._lent(store), set[str](), time.monotonic()
        ready: list[str] = []
        fresh: list[str] = []
        while time.monotonic() < progress + TIMEOUT:
            if manifest in (listed := store.list(layout.job_folder(hint.job))):
                break
            # A directory store lists a chunk before it is complete, so wait for the next poll.
            ready += fresh
            if fresh := [key for key in listed if ours.fullmatch(key) and key not in seen]:
                seen.update(fresh)
                progress = time.monotonic()
            look_again = time.monotonic() + _LOOK_EVERY
            while (ready or lent) and time.monotonic() < look_again:
                yield (ready or lent).pop()
            if self.over.wait(look_again - time.monotonic()):
                break

    def _lent(self, store: Store) -> list[str]:
        """List the base image's chunks, with those already shared last, to be fetched first."""
        if self._hint.base:
            with contextlib.suppress(ImageError):
                held = transfer.read_manifest(store, self._hint.base).chunks
                by_promise = sorted(held, key=lambda chunk: chunk.shared)
                return list(dict.fromkeys(chunk.key for chunk in by_promise if chunk.key))
        return []
