"""Finds the large ranges of a process's private memory, which are copied without CRIU.

A page qualifies if it is anonymous, writable, resident and mapped by no other process. The rest
stay with CRIU, so an untouched page stays untouched, and one that a fork shares stays shared.
"""

import ctypes
import itertools
import mmap
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from decamp.events.reports import FailureKind
from decamp.executors.images import chunks
from decamp.executors.linux import processes
from decamp.executors.linux.libc import libc
from decamp.executors.protocol.failures import Failed

PAGE = mmap.PAGESIZE
LEAST = 1024**2

_SPARSEST = 256
"""A mapping that is emptier than one part in this many is not worth a search."""
_MAPPING = re.compile(
    rb"^(\w+)-(\w+) rw-p \w+ 00:00 0 *(?:\[heap\]|\[anon:.*\])?\n"
    rb"(?s:.*?)^Private_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+) kB(?s:.*?)^VmFlags:(.*)",
    re.MULTILINE,
)
_SPECIAL = {b"gd", b"dp", b"ss"}
"""Mappings that grow down, may be dropped, or are shadow stacks."""

_ENTRY = 8
_ENTRIES_AT_ONCE = 2**20
# In the top byte of a /proc/PID/pagemap entry: present, swapped, of a file, and mapped only here.
_PRESENT, _SWAPPED, _OF_A_FILE, _EXCLUSIVE = 0x80, 0x40, 0x20, 0x01
_OWN = bytes(
    top & (_PRESENT | _SWAPPED | _OF_A_FILE | _EXCLUSIVE) == _PRESENT | _EXCLUSIVE
    for top in range(256)
)
_RUN = re.compile(b"\1+")

libc.process_vm_readv.restype = libc.process_vm_writev.restype = ctypes.c_ssize_t


@dataclass(frozen=True)
class Range:
    """A range of a process's memory, as both a `Source` and a `Sink`."""

    pid: int
    inner_pid: int
    start: int
    size: int
    spared: Sequence[range] = ()
    """Addresses that `write` leaves alone."""

    @property
    def name(self) -> str:
        return f"memory-{self.inner_pid}-{self.start:x}"

    @property
    def end(self) -> int:
        return self.start + self.size

    def read(self, offset: int, into: memoryview) -> None:
        self._copy("read", self.start + offset, into)

    def write(self, offset: int, data: memoryview) -> None:
        first = at = self.start + offset
        end = first + len(data)
        for spared in self.spared:
            if spared.start < end and at < spared.stop:
                self._copy("write", at, data[at - first : max(spared.start, at) - first])
                at = spared.stop
        self._copy("write", at, data[at - first :])

    def zero(self, offset: int, size: int) -> None:
        """Do nothing, since CRIU has left these pages untouched and so zero."""

    def _copy(self, verb: str, address: int, data: memoryview) -> None:
        call, one = getattr(libc, f"process_vm_{verb}v"), ctypes.c_ulong(1)
        while data:
            here = ctypes.addressof(ctypes.c_char.from_buffer(data))
            local, remote = ((ctypes.c_size_t * 2)(at, len(data)) for at in (here, address))
            if (done := call(self.pid, local, one, remote, one, ctypes.c_ulong(0))) <= 0:
                cause = os.strerror(ctypes.get_errno())
                message = f"cannot {verb} the memory of process {self.pid} at {address:#x}: {cause}"
                raise Failed("memory_unreachable", message, FailureKind.TRANSIENT)
            address, data = address + done, data[done:]


def parse_name(name: str) -> tuple[int, int]:
    """Return the inner pid and the start address in a range's name."""
    _, inner_pid, start = name.split("-")
    return int(inner_pid), int(start, 16)


def starts(pid: int) -> set[int]:
    """Return the start addresses of a process's mappings."""
    return {int(line.partition(b"-")[0], 16) for line in processes.read(pid, "maps").splitlines()}


def find(pid: int, floating: Collection[int] = ()) -> list[Range]:
    """Return a stopped process's ranges, in order.

    Unchanged memory is shared between images only if it is cut into the same chunks. So ranges
    begin on a fixed grid, which a growing neighbour does not shift. A mapping that begins at one of
    `floating` holds the same bytes wherever it lies, and so has a grid of its own.
    """
    found, inner_pid = [], processes.inner_pid(pid)
    for mapping in _MAPPING.finditer(processes.read(pid, "smaps")):
        start, end = int(mapping[1], 16), int(mapping[2], 16)
        own = (int(mapping[3]) + int(mapping[4])) * 1024
        if own < max(LEAST, (end - start) // _SPARSEST) or _SPECIAL & set(mapping[5].split()):
            continue
        origin = start if start in floating else 0
        for first, last in [(start, end)] if own == end - start else _runs(pid, start, end):
            cuts = sorted({first, min(first + (origin - first) % chunks.SIZE, last), last})
            found += [Range(pid, inner_pid, a, b - a) for a, b in itertools.pairwise(cuts)]
    return found


def _runs(pid: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    own = bytearray()
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:  # noqa: PTH123
        for page in range(start // PAGE, end // PAGE, _ENTRIES_AT_ONCE):
            count = min(_ENTRIES_AT_ONCE, end // PAGE - page)
            entries = os.pread(pagemap.fileno(), count * _ENTRY, page * _ENTRY)
            own += entries[_ENTRY - 1 :: _ENTRY].translate(_OWN).ljust(count, b"\0")
    for run in _RUN.finditer(own):
        if (run.end() - run.start()) * PAGE >= LEAST:
            yield start + run.start() * PAGE, start + run.end() * PAGE
