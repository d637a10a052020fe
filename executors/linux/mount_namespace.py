"""Changes to the mounts of another process's namespace."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from decamp.executors.linux import init
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import AT_FDCWD, checked, libc

T = TypeVar("T")

_CLONE_FS = 0x200
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CLONE_TREE = 1
_BOTH_BY_DESCRIPTOR = 0x4 | 0x40


def call_in(pid: int, system_calls: Callable[[], T]) -> T:
    """Call a function among a process's mounts. It must import nothing: the files are not ours."""

    def run(namespace: int) -> T:
        init.call("unshare", _CLONE_FS)
        init.call("setns", namespace, init.CLONE_NEWNS)
        return system_calls()

    with opened(f"/proc/{pid}/ns/mnt", os.O_RDONLY) as namespace, ThreadPoolExecutor(1) as thread:
        return thread.submit(run, namespace).result()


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
