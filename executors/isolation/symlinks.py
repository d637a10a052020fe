"""Keeps the kernel from following symbolic links in the shim's mount namespace while CRIU runs.

CRIU opens, makes and removes files as root and by path. No check beforehand can make that safe,
since the job's owner may put a link on a path at any moment.
"""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from decamp.executors.isolation import sandbox
from decamp.executors.linux import mount_namespace, mount_table
from decamp.executors.linux.libc import AT_FDCWD, checked, libc

_MOUNT_SETATTR = 442
_AT_RECURSIVE = 0x8000
_NOSYMFOLLOW = 0x200000
_FOLLOWED = ("/proc", str(sandbox.HOME))
"""The mounts whose links are still followed. The job's /proc and its root are other mounts."""


@contextlib.contextmanager
def not_followed(followed: Sequence[str] = ()) -> Iterator[None]:
    """Disable symlinks for the block. No other thread may use the namespace, or start a program.

    `followed` has more mounts whose links only the kernel makes.
    """
    if not sandbox.ROOT.exists():
        raise RuntimeError("this would change the host's own mounts")
    if not kernel_can():  # Checkpoints must still restore on an old kernel.
        yield
        return
    as_mounted = _mounted_without_links(mount_table.OURS)
    try:
        _disable((*_FOLLOWED, *followed))
        yield
    finally:
        _enable(as_mounted)


@contextlib.contextmanager
def not_followed_by(pid: int) -> Iterator[None]:
    """Disable symlinks in a container for the block, but for those in its /proc."""
    as_mounted = _mounted_without_links(Path(f"/proc/{pid}/mountinfo"))
    try:
        mount_namespace.call_in(pid, lambda: _disable(["/proc"]))
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):  # The container has ended.
            mount_namespace.call_in(pid, lambda: _enable(as_mounted))


def _disable(but_for: Sequence[str]) -> None:
    _change("/", follow=False, flags=_AT_RECURSIVE)
    for point in but_for:
        _change(point, follow=True)


def _enable(but_for: Sequence[str]) -> None:
    _change("/", follow=True, flags=_AT_RECURSIVE)
    for point in but_for:
        with contextlib.suppress(OSError):  # It may have been unmounted or covered.
            _change(point, follow=False)


def kernel_can() -> bool:
    """Whether `mount_setattr` knows nosymfollow (Linux 5.14), probed with an empty path."""
    try:
        _change("", follow=False)
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EINVAL)
    return True


def _mounted_without_links(table: Path) -> list[str]:
    return [it.point for it in mount_table.read(table) if "nosymfollow" in it.options.split(",")]


def _change(point: str, *, follow: bool, flags: int = 0) -> None:
    to_set, to_clear = (0, _NOSYMFOLLOW) if follow else (_NOSYMFOLLOW, 0)
    change = (ctypes.c_uint64 * 4)(to_set, to_clear)
    size = ctypes.c_size_t(ctypes.sizeof(change))
    result = libc.syscall(_MOUNT_SETATTR, AT_FDCWD, os.fsencode(point), flags, change, size)
    checked(result, "mount_setattr", point)
