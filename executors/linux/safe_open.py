"""Descriptors for paths that a user controls, which no later link or rename can redirect."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.linux import as_user
from decamp.executors.linux.libc import AT_FDCWD, libc

_OPENAT2 = 437
_NO_XDEV, _NO_MAGICLINKS, _NO_SYMLINKS, _BENEATH, _IN_ROOT = 0x01, 0x02, 0x04, 0x08, 0x10


class Handle:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.path = Path(f"/proc/self/fd/{descriptor}")
        """A path to the open file, for system calls that take no descriptor."""

    @property
    def real(self) -> Path:
        return self.path.readlink()


@contextlib.contextmanager
def opened(
    path: Path | str, flags: int = os.O_PATH, *, root: Path | None = None, by: Owner | None = None
) -> Iterator[Handle]:
    """Open a path as if `root` were `/`, with the rights of `by`."""
    with contextlib.ExitStack() as stack:
        start = AT_FDCWD
        if root:
            stack.callback(os.close, start := os.open(root, os.O_PATH))
        resolve = _NO_MAGICLINKS | (_IN_ROOT if root else 0)
        with as_user.of(by):
            stack.callback(os.close, descriptor := _open(os.fsencode(path), flags, start, resolve))
        yield Handle(descriptor)


@contextlib.contextmanager
def beneath(folder: int, path: str, flags: int = os.O_PATH) -> Iterator[int]:
    """Open a path that stays below an open folder, and crosses no link or mount point."""
    descriptor = _open(os.fsencode(path), flags, folder, _BENEATH | _NO_SYMLINKS | _NO_XDEV)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _open(path: bytes, flags: int, start: int, resolve: int) -> int:
    how = (ctypes.c_uint64 * 3)(flags | os.O_CLOEXEC, 0, resolve)
    for _ in range(100):  # A rename anywhere on the machine makes the kernel unsure of a `..`.
        result: int = libc.syscall(_OPENAT2, start, path, how, ctypes.c_size_t(ctypes.sizeof(how)))
        if result >= 0:
            return result
        if (number := ctypes.get_errno()) != errno.EAGAIN:
            break
    raise OSError(number, os.strerror(number), os.fsdecode(path))
