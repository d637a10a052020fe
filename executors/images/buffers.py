"""Buffers for chunks and packs."""

import contextlib
import ctypes
import mmap

from decamp.executors.images import encryption
from decamp.executors.linux.libc import libc

_SLACK = encryption.OVERHEAD + 64
"""Extra buffer space, for the cipher's additional block and to detect an oversized chunk."""
_ZEROS = bytes(4096)


def new_buffer(size: int) -> memoryview:
    """Map a buffer that takes memory only where it is used, and frees all of it afterwards."""
    memory = mmap.mmap(-1, size + _SLACK, flags=mmap.MAP_PRIVATE)
    memory.madvise(
        mmap.MADV_DONTFORK
    )  # Starting CRIU would otherwise have it copied, in small pages.
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def is_zero(data: memoryview) -> bool:
    """Say whether a writable buffer holds only zeros. Other threads run meanwhile."""
    head = data[: len(_ZEROS)]
    if not (starts_so := _ZEROS.startswith(head)) or len(head) == len(data):
        return starts_so
    rest = ctypes.c_char * (len(data) - len(head))
    shifted = rest.from_buffer(data, len(head))
    return not libc.memcmp(rest.from_buffer(data), shifted, ctypes.c_size_t(len(shifted)))


def copy(data: memoryview, into: memoryview) -> None:
    """Copy to the start of a buffer. Unlike an assignment, this lets other threads run."""
    array = ctypes.c_char * len(data)
    ctypes.memmove(array.from_buffer(into), array.from_buffer(data), len(data))
