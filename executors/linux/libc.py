"""The C library, for the system calls that `os` lacks."""

import ctypes
import os
import struct

AT_FDCWD = -100

_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_STATX_INO, _STATX_BTIME = 0x100, 0x800
_STATX = struct.Struct("=I28xQ40xqI164x")
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int, call: str, path: str | None = None) -> int:
    """Return the result of the call just made, or raise its `errno` as an `OSError`."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}", path)
    return result


def inode_and_birth(path: str, start: int = AT_FDCWD) -> tuple[int, int] | None:
    """Return a file's inode and its birth time in nanoseconds, if its file system keeps that.

    An empty path means the open file `start` itself.
    """
    status = ctypes.create_string_buffer(_STATX.size)
    flags = _AT_SYMLINK_NOFOLLOW if path else _AT_EMPTY_PATH
    if libc.statx(start, os.fsencode(path), flags, _STATX_INO | _STATX_BTIME, status):
        return None
    known, inode, seconds, nanoseconds = _STATX.unpack(status.raw)
    return (inode, seconds * 10**9 + nanoseconds) if known & _STATX_BTIME else None


def open_process(pid: int) -> int:
    """Return a pidfd. A Python built for old kernels, as conda's is, has no `os.pidfd_open`."""
    return checked(libc.syscall(_PIDFD_OPEN, pid, 0), "pidfd_open")


def copy_descriptor(pid: int, descriptor: int) -> int:
    """Return a copy of another process's descriptor."""
    process = open_process(pid)
    try:
        return checked(libc.syscall(_PIDFD_GETFD, process, descriptor, 0), "pidfd_getfd")
    finally:
        os.close(process)
