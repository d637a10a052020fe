"""Compressing a chunk only when that gets it into the store sooner, or saves most of its room."""

import threading
import time

import zstandard

from decamp.executors.images.threads import CORES

# Level 1 takes a fifth off 16-bit weights. Level -1 is five times as fast, and only finds repeats.
_LEVELS = (1, -1)
_WORTH_IT = 0.95
_ALWAYS_WORTH_IT = 0.1
"""The ratio below which to compress even for a fast store, to save space."""
_SAMPLES = 8
_SAMPLE = 4096

_SMALLEST_TELLING = 256 * 1024
"""The smallest write that is timed. A smaller one measures latency rather than bandwidth."""
_MEMORY = 0.9


class Throughput:
    """Estimates the time that an upload thread takes per byte, from the latest writes."""

    def __init__(self, threads: int) -> None:
        self._lock = threading.Lock()
        self._seconds, self._bytes = 0.005, 1e6  # A guess, which the first write outweighs.
        self._crowding = max(1, threads / CORES)

    def wrote(self, size: int, seconds: float) -> None:
        if size >= _SMALLEST_TELLING:
            with self._lock:
                self._seconds = _MEMORY * self._seconds + seconds
                self._bytes = _MEMORY * self._bytes + size

    def cost(self, size: int, computing: float = 0.0) -> float:
        """Estimate the seconds for `computing` on a shared core, plus writing `size` bytes."""
        return computing * self._crowding + size * self._seconds / self._bytes


class Compressor:
    """Compresses chunks at the level that gets them stored soonest. Use one for each thread."""

    def __init__(self, pace: Throughput) -> None:
        self._pace = pace
        self._levels = [zstandard.ZstdCompressor(level=level) for level in _LEVELS]

    def compress(self, data: memoryview, buffer: memoryview) -> memoryview | None:
        """Compress `data` into `buffer`, or return None if that is not worth it."""
        if level := self._choose(data):
            with level.stream_reader(data, size=len(data)) as reader:
                size = reader.readinto(buffer[: len(data)])
            if size < len(data):
                return buffer[:size]
        return None

    def _choose(self, data: memoryview) -> zstandard.ZstdCompressor | None:
        """Pick the best level, or None, from a sample, so that incompressible data costs little."""
        stride = max(_SAMPLE, len(data) // _SAMPLES)
        sample = b"".join(data[at : at + _SAMPLE] for at in range(0, len(data), stride))
        best, least = None, (True, self._pace.cost(len(sample)))
        for level in self._levels:
            began = time.thread_time()
            size = len(level.compress(sample))
            if size > _WORTH_IT * len(sample):
                break  # A faster level would do no better.
            bulky = size > _ALWAYS_WORTH_IT * len(sample)
            if (cost := (bulky, self._pace.cost(size, time.thread_time() - began))) < least:
                best, least = level, cost
        return best
