"""Private copies of another namespace's mounts, on which root can safely work. Needs Linux 5.12.

A copy has none of the mounts below the original. The kernel follows no link on it, opens no device
and runs no program, whatever is swapped in while it is used.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from decamp.executors.linux import init
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import AT_FDCWD, checked, libc

T = TypeVar("T")

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CLONE, _FROM_EMPTY_PATH, _AT_EMPTY_PATH = 0x1, 0x4, 0x1000
_CLONE_FS, _PRIVATE, _NO_SYMFOLLOW = 0x200, 0x40000, 0x200000


def copy(mount: int, namespace: int, *, writable: bool = False) -> int:
    """Copy the mount whose top is open. It lasts until the returned descriptor is closed."""

    def clone() -> int:
        with opened("/", os.O_PATH) as ours:
            _enter(namespace)
            os.fchdir(ours)  # So that Python can load nothing from the other namespace.
            os.chroot(".")
        flags = _CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC
        return checked(libc.syscall(_OPEN_TREE, mount, b"", flags), "open_tree")

    made = in_new_thread(clone)
    added = init.MS_NOSUID_NODEV_NOEXEC | _NO_SYMFOLLOW
    how = (ctypes.c_uint64 * 4)(added, init.MS_RDONLY * writable, _PRIVATE, 0)
    size = ctypes.c_size_t(ctypes.sizeof(how))
    try:
        checked(libc.syscall(_MOUNT_SETATTR, made, b"", _AT_EMPTY_PATH, how, size), "mount_setattr")
    except OSError:
        os.close(made)
        raise
    return made


def attach(made: int, point: str) -> None:
    """Mount a copy in the calling thread's namespace."""
    moved = libc.syscall(_MOVE_MOUNT, made, b"", AT_FDCWD, os.fsencode(point), _FROM_EMPTY_PATH)
    checked(moved, "move_mount", point)


def call_in(namespace: int, call: Callable[[], T]) -> T:
    """Make a call in a mount namespace of our own. The threads that it starts stay there."""

    def inside() -> T:
        _enter(namespace)
        return call()

    return in_new_thread(inside)


def in_new_thread(call: Callable[[], T]) -> T:
    """Make a call that changes its thread for good, as one that enters a namespace does."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _enter(namespace: int) -> None:
    init.call("unshare", _CLONE_FS)
    init.call("setns", namespace, init.CLONE_NEWNS)
