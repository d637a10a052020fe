"""Tells SQLite the new inode of a database that a restored process holds open.

SQLite refuses to write to a database whose inode is no longer the one that it opened, and a file
that has travelled or gone back has another. It keeps the device and the inode at the start of a
`unixInodeInfo`, to which a `unixFile` has a pointer just before its descriptor. Memory is changed
only where all three are found together.
"""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from decamp.events.values import Model
from decamp.executors.linux import processes
from decamp.executors.linux.libc import copy_descriptor

_HEADER = b"SQLite format 3\0"
_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_FILE_ID = struct.Struct("=QQ")
_POINTER_AND_DESCRIPTOR = struct.Struct("=Qi")
_READ_SIZE = 16 * 1024**2
_MOST_SEARCHED = 8 * 1024**3


class Database(Model):
    pid: int
    """The pid in the job's PID namespace."""
    descriptors: list[int]
    device: int
    inode: int


def find(pids: Iterable[int]) -> list[Database]:
    found: dict[tuple[int, int, int], list[int]] = {}
    for pid in pids:
        for fd, path in processes.descriptors(pid).items():
            if path.startswith("/") and (status := _as_database(pid, fd, path)):
                key = processes.inner_pid(pid), status.st_dev, status.st_ino
                found.setdefault(key, []).append(fd)
    return [
        Database(pid=pid, descriptors=descriptors, device=device, inode=inode)
        for (pid, device, inode), descriptors in found.items()
    ]


def update(pid: int, database: Database) -> bool:
    """Write the database's new inode into a stopped process. Return whether SQLite now has it."""
    with contextlib.suppress(OSError), Path(f"/proc/{pid}/mem").open("r+b", 0) as memory:
        status = Path(f"/proc/{pid}/fd/{database.descriptors[0]}").stat()
        old = _FILE_ID.pack(database.device, database.inode)
        if (new := _FILE_ID.pack(status.st_dev, status.st_ino)) == old:
            return True
        for address in _search(pid, memory.fileno(), old):
            owners = (_POINTER_AND_DESCRIPTOR.pack(address, fd) for fd in database.descriptors)
            if any(any(_search(pid, memory.fileno(), each)) for each in owners):
                return os.pwrite(memory.fileno(), new, address) == len(new)
    return False


def _as_database(pid: int, fd: int, path: str) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        link = Path(f"/proc/{pid}/fd/{fd}")
        both_ways = ~link.lstat().st_mode & (stat.S_IRUSR | stat.S_IWUSR) == 0
        if both_ways and stat.S_ISREG((status := link.stat()).st_mode) and status.st_nlink:
            with os.fdopen(copy_descriptor(pid, fd), "rb", 0) as file:
                start = os.pread(file.fileno(), len(_HEADER), 0)
            if start == _HEADER or (not start and path.endswith(_SUFFIXES)):
                return status
    return None


def _search(pid: int, memory: int, wanted: bytes) -> Iterator[int]:
    """Yield the addresses of these bytes in the process's heaps."""
    for begin, end in _heaps(pid):
        for at in range(begin, end, _READ_SIZE):
            data = os.pread(memory, min(_READ_SIZE + len(wanted) - 1, end - at), at)
            offset = -1
            while (offset := data.find(wanted, offset + 1)) >= 0:
                yield at + offset


def _heaps(pid: int) -> Iterator[tuple[int, int]]:
    """Yield the main heap, then anonymous mappings from the smallest, as large ones hold arrays."""
    found = []
    for line in processes.read(pid, "maps").splitlines():
        addresses, permissions, _, _, _, *name = line.split(None, 5)
        if permissions == b"rw-p" and name in ([], [b"[heap]"]):
            begin, end = (int(each, 16) for each in addresses.split(b"-"))
            found.append((not name, end - begin, begin))
    searched = 0
    for _, size, begin in sorted(found):
        if searched < _MOST_SEARCHED:
            yield begin, begin + size
        searched += size
