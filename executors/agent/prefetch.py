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
from decamp.executors.images.window import Window
from decamp.executors.state.member_dir import NodeConfig

log = logging.getLogger(__name__)

TIMEOUT = 120.0
"""How long to wait for the source's next pack, and then for the restore to take them all."""

AT_ONCE = 8
"""The most prefetches at once; more are dropped. Each uses many threads, one of them anyio's."""

_LOOK_EVERY = 0.1
_QUICK = 0.25
"""Seconds that a fetch may take. New packs and the restore's first requests wait behind it."""
_AFTER_COMMIT = 32
"""How many parts are still fetched once the restore can begin."""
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
        self._new, self._lent = deque[_Part](), list[_Part]()
        """What is left to fetch of the image's own packs, and of its base's chunks."""
        self._changed = threading.Condition()
        self._watching = True

    def run(self, node_config: NodeConfig) -> None:
        """Fetch packs until just after the commit, then leave the network to the restore."""
        try:
            store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
            if cache := store.cache:
                watcher = threads.run_detached(partial(self._watch, store))
                window = Window(_QUICK, store.timeout)
                for key, offset, size in self._parts():
                    window.start(partial(self._fetch, store, cache, key, offset, size), size)
                window.wait()
                watcher.result()
        except Exception as error:  # The restore fetches whatever is missing.
            self.over.set()
            log.info("fetching ahead for job %s has stopped: %s", self._hint.job, error)

    def _fetch(self, store: Store, cache: PrefetchCache, key: str, offset: int, size: int) -> None:
        try:
            data = store.get_into(key, buffers.new_buffer(size)[:size], offset)
            if not self.over.is_set():
                self.fetched.add(key)
                cache.put(key, data, offset)
        except Exception as error:
            if isinstance(error, ImageError) and error.failure.kind is FailureKind.IMAGE:
                return  # It is gone since it was listed.
            self.over.set()  # Stop waiting for the source's next pack.
            raise

    def _parts(self) -> Iterator[_Part]:
        """Yield parts of new packs as they appear, and the base image's while waiting."""
        while not self.over.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._new or self._lent or not self._watching)
                if not (self._new or self._lent):
                    return
                part = self._new.popleft() if self._new else self._lent.pop()
            yield part

    def _watch(self, store: Store) -> None:
        """Look for new packs, in a thread of its own so that no fetch waits for a listing."""
        hint = self._hint
        folder = layout.pack_folder(hint.job, hint.checkpoint, hint.rank)
        manifest = layout.manifest(hint.job, hint.checkpoint, hint.rank)
        seen, progress = set[str](), time.monotonic()
        try:
            self._lent = self._lent_by_base(store)
            while time.monotonic() < progress + TIMEOUT:
                committed, sizes = store.peek(manifest), store.sizes(folder)
                if fresh := set(filter(layout.pack_folder_of, sizes.keys() - seen)):
                    seen, progress = seen | fresh, time.monotonic()
                with self._changed:
                    self._new.extend(part for key in fresh for part in _cut(key, sizes[key]))
                    self._changed.notify_all()
                if committed or self.over.wait(_LOOK_EVERY):
                    break
        finally:
            with self._changed:
                # The restore reaches the newest packs last. Any more would be fetched twice.
                self._new, self._lent = deque(self._new, _AFTER_COMMIT), []
                self._watching = False
                self._changed.notify_all()

    def _lent_by_base(self, store: Store) -> list[_Part]:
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
