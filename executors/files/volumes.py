"""Decides whether two runs, perhaps on two machines, had the same file system at a path.

A network file system is known by its source, and a local one by its id. But machines that boot from
one image have disks with one id, and a disk can also be moved to another machine. A `Witness`, a
file that was created after its machine had booted, tells these two cases apart.
"""

import contextlib
import ctypes
import os
import struct
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_AT_FDCWD, _NOFOLLOW = -100, 0x100
_INODE, _BIRTH = 0x100, 0x800
_STATX = struct.Struct("=I28xQ40xqI164x")

_libc = ctypes.CDLL(None)


@dataclass(frozen=True, slots=True)
class Witness:
    path: str
    inode: int
    born_ns: int


@dataclass(frozen=True, slots=True)
class Volume:
    id: str
    boot: str = ""
    """The boot id of the machine that had the volume. It is empty for a network file system."""
    witness: Witness | None = None

    @property
    def shared(self) -> bool:
        return not self.boot


def identify(path: str, start: int = _AT_FDCWD) -> tuple[int, int] | None:
    """Return a file's inode and birth time, or None if the file system does not keep that."""
    status = ctypes.create_string_buffer(_STATX.size)
    if _libc.statx(start, os.fsencode(path), _NOFOLLOW, _INODE | _BIRTH, status):
        return None
    known, inode, seconds, nanoseconds = _STATX.unpack(status.raw)
    return (inode, seconds * 10**9 + nanoseconds) if known & _BIRTH else None


def as_witness(path: str) -> Witness | None:
    found = identify(path)
    return Witness(path, *found) if found and found[1] > _booted_ns() else None


@cache
def _booted_ns() -> int:
    """Return when the kernel booted, without any offset that a time namespace adds."""
    uptime = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    with contextlib.suppress(FileNotFoundError):
        added = Path("/proc/self/timens_offsets").read_text().split()[-2]
        uptime -= int(added) * 10**9
    return time.time_ns() - uptime
