"""Takes a stopped job's bytes: straight to the store, or as a copy so that it resumes sooner."""

import contextlib
import mmap
import os
from collections.abc import Callable, Sequence

from decamp.executors.images import chunks, threads
from decamp.executors.images.buffers import copy as copy_bytes
from decamp.executors.images.transfer import Source, Upload
from decamp.executors.linux import inventory
from decamp.executors.runtimes.stopwatch import Stopwatch

_Add = Callable[[Sequence[Source], Callable[[], None]], None]


class Taker:
    def __init__(
        self,
        upload: Upload,
        watch: Stopwatch,
        keeps_still: Callable[[], bool],
        check: Callable[[], None],
    ) -> None:
        """`check` raises if the save is no longer wanted."""
        self._upload, self._watch = upload, watch
        self._keeps_still, self._check = keeps_still, check
        self._copies: list[tuple[_Add, list[_Copy]]] = []

    def memory(self, ranges: Sequence[Source], check: Callable[[], None]) -> None:
        def check_both() -> None:
            check()
            self._check()

        if not (copied := self._copy(self._upload.add_ranges, ranges)):
            self._upload.add_ranges(ranges, check_both)
        self._watch.lap("copy" if copied else "memory")

    def blocks(self, blocks: Sequence[Source], buffers: Sequence[memoryview]) -> None:
        if not self._copy(self._upload.add_blocks, blocks):
            self._upload.add_blocks(blocks, self._check, buffers)

    def files(self, files: Sequence[Source], *, may_copy: bool) -> None:
        if not (may_copy and self._copy(self._upload.add_files, files)):
            self._upload.add_files(files, self._check)

    def upload_copies(self) -> None:
        for add, copies in self._copies:
            add(copies, self._check)

    def close(self) -> None:
        while self._copies:
            for copy in self._copies.pop()[1]:
                copy.discard()

    def _copy(self, add: _Add, sources: Sequence[Source]) -> bool:
        """Copy for later, given room for the copy, an in-memory store and the job's growth."""
        copied = sum(copy.size for _, copies in self._copies for copy in copies)
        needed = 3 * sum(source.size for source in sources) + 2 * copied
        if self._keeps_still() or needed > inventory.host_free(os.getpid()):
            return False
        self._copies.append((add, copies := _allot(sources)))
        _make(copies)
        return True


class _Copy:
    """An in-memory copy of a `Source`, so that the job can resume during the upload."""

    def __init__(self, original: Source, block: mmap.mmap, start: int) -> None:
        self.name, self.size = original.name, original.size
        self._original = original
        self._block, self._start = block, start
        self._memory = memoryview(block)[start : start + self.size]

    def make(self, offset: int) -> None:
        self._original.read(offset, self._memory[offset : offset + chunks.LARGE])

    def read(self, offset: int, into: memoryview) -> None:
        copy_bytes(self._memory[offset : offset + len(into)], into)

    def discard(self) -> None:
        """Free the copy's pages now, since after an error the traceback keeps this object alive."""
        self._block.madvise(mmap.MADV_DONTNEED, self._start, self.size)


def _allot(sources: Sequence[Source]) -> list[_Copy]:
    if not sources:
        return []
    pages = [source.size // mmap.PAGESIZE + 1 for source in sources]
    memory = mmap.mmap(-1, sum(pages) * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    copies, start = [], 0
    for source, count in zip(sources, pages, strict=True):
        copies.append(_Copy(source, memory, start))
        start += count * mmap.PAGESIZE
    return copies


def _make(copies: Sequence[_Copy]) -> None:
    pieces = ((copy, offset) for copy in copies for offset in range(0, copy.size, chunks.LARGE))
    threads.share_out(pieces, [lambda piece: _Copy.make(*piece)] * threads.CORES)
