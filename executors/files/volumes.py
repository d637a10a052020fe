"""Decides whether two runs, perhaps on two machines, had the same file system at a path.

A network file system is known by its source, and a local one by its id. But machines that boot from
one image have disks with one id, and a disk can also be moved to another machine. A `Witness`, a
file that was created after its machine had booted, tells these two cases apart.
"""

import contextlib
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from decamp.executors.linux.libc import inode_and_birth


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


def as_witness(path: str) -> Witness | None:
    found = inode_and_birth(path)
    return Witness(path, *found) if found and found[1] > _booted_ns() else None


@cache
def _booted_ns() -> int:
    """Return when the kernel booted, without any offset that a time namespace adds."""
    uptime = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    with contextlib.suppress(FileNotFoundError):
        added = Path("/proc/self/timens_offsets").read_text().split()[-2]
        uptime -= int(added) * 10**9
    return time.time_ns() - uptime
