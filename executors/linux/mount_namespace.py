"""Changes to the mounts of another process's namespace."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from decamp.executors.linux import detached_mounts, init
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import AT_FDCWD, checked, libc

T = TypeVar("T")

_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CLONE_TREE = 1
_DETACH_NOFOLLOW = 0x2 | 0x8
_BOTH_BY_DESCRIPTOR = 0x4 | 0x40


def call_in(pid: int, system_calls: Callable[[], T]) -> T:
    """Call a function among a process's mounts. It must import nothing: the files are not ours."""
    with opened(f"/proc/{pid}/ns/mnt", os.O_RDONLY) as namespace:
        return detached_mounts.call_in(namespace, system_calls)


def unmount_in(pid: int, point: Path) -> None:
    """Remove the mount at a point among the process's mounts, if there is one."""
    with contextlib.suppress(OSError):
        call_in(pid, lambda: init.call("umount2", str(point), _DETACH_NOFOLLOW))


def bind_into(pid: int, source: Path, place: int) -> None:
    """Mount a folder of ours on a folder among the process's mounts, which is open as `place`."""
    flags = _CLONE_TREE | os.O_CLOEXEC
    tree = checked(libc.syscall(_OPEN_TREE, AT_FDCWD, bytes(source), flags), "open_tree")

    def attach() -> None:
        checked(libc.syscall(_MOVE_MOUNT, tree, b"", place, b"", _BOTH_BY_DESCRIPTOR), "move_mount")

    try:
        call_in(pid, attach)
    finally:
        os.close(tree)
