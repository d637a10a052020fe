"""Chunks that a node has fetched ahead of their restore, as they lie in the store.

Nothing depends on it. A chunk that is missing from the cache, or fails its check, is fetched again.
"""

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

_LEFT_FREE = 0.1
"""The share of the disk left free for the executor's state and the jobs."""


class PrefetchCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, key: str, data: memoryview) -> None:
        """Cache a chunk, or raise OSError if the disk is nearly full."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        disk = shutil.disk_usage(self._folder)
        if disk.free - len(data) < _LEFT_FREE * disk.total:
            raise OSError(f"the disk of {self._folder} is nearly full")
        self._path(key).write_bytes(data)

    def take(self, key: str, buffer: memoryview) -> memoryview | None:
        """Read a chunk and remove it, so that the cache shrinks as the job's memory grows."""
        path = self._path(key)
        with contextlib.suppress(OSError), path.open("rb") as file:
            path.unlink()
            return buffer[: file.readinto(buffer)]
        return None

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            with contextlib.suppress(OSError):
                self._path(key).unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, key: str) -> Path:
        return self._folder / key.replace("/", "+")
