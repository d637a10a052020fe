"""Buffers for chunks and packs."""

import contextlib
import ctypes
import mmap

from decamp.executors.images import encryption

_SLACK = encryption.OVERHEAD + 64
"""Extra buffer space, for the cipher's additional block and to detect an oversized chunk."""


def new_buffer(size: int) -> memoryview:
    """Map a buffer that takes memory only where it is used, and frees all of it afterwards."""
    memory = mmap.mmap(-1, size + _SLACK, flags=mmap.MAP_PRIVATE)
    memory.madvise(
        mmap.MADV_DONTFORK
    )  # Starting CRIU would otherwise have it copied, in small pages.
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def copy(data: memoryview, into: memoryview) -> None:
    """Copy to the start of a buffer. Unlike an assignment, this lets other threads run."""
    array = ctypes.c_char * len(data)
    ctypes.memmove(array.from_buffer(into), array.from_buffer(data), len(data))
