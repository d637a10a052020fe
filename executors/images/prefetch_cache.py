"""Packs that a node has fetched ahead of their restore, as they lie in the store.

Nothing depends on it. A chunk that is missing from the cache, or fails its check, is fetched again.
"""

import contextlib
import mmap
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from decamp.executors.linux.descriptors import opened

_LEFT_FREE = 0.1
"""The share of the disk left free for the executor's state and the jobs."""


class PrefetchCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, key: str, data: memoryview, offset: int) -> None:
        """Cache part of a pack, or raise OSError if the disk is nearly full."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        disk = shutil.disk_usage(self._folder)
        if disk.free - len(data) < _LEFT_FREE * disk.total:
            raise OSError(f"the disk of {self._folder} is nearly full")
        with opened(self._path(key), os.O_WRONLY | os.O_CREAT) as file:
            os.pwrite(file, data, offset)

    def take(self, key: str, buffer: memoryview, offset: int) -> memoryview | None:
        """Read part of a pack and free it, so that the cache shrinks as the job's memory grows."""
        with contextlib.suppress(OSError), opened(self._path(key), os.O_RDWR) as file:
            size = os.preadv(file, [buffer], offset)
            # Only whole pages are freed, since the rest of a page is another chunk's.
            start = offset + -offset % mmap.PAGESIZE
            if (whole := (offset + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                with contextlib.suppress(OSError), mmap.mmap(file, whole, offset=start) as pages:
                    pages.madvise(mmap.MADV_REMOVE)
            return buffer[:size]
        return None

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            with contextlib.suppress(OSError):
                self._path(key).unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._folder / key.replace("/", "+")
