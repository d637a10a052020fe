"""The node's own files, which a pod with hostPID reaches through the node's first process."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator
from pathlib import Path, PurePath

from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import checked, libc

NODE_ROOT = Path("/proc/1/root")

_OPENAT2, _RESOLVE_IN_ROOT = 437, 0x10


@contextlib.contextmanager
def resolved(root: Path, path: PurePath | str) -> Iterator[Path]:
    """Yield a short path to a file, whose absolute links are followed from `root` and not ours."""
    how = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT)
    with opened(root, os.O_PATH) as start:
        found = libc.syscall(_OPENAT2, start, os.fsencode(path), how, ctypes.c_size_t(len(how)))
        descriptor = checked(found, "openat2", str(path))
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def exists(root: Path, path: PurePath | str) -> bool:
    with contextlib.suppress(OSError), resolved(root, path):
        return True
    return False
