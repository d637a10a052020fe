"""The process that receives CRIU's pages, and writes all but some ranges to its image.

CRIU passes pages by reference, so those that are dropped here are never copied. In the shim, this
would wait its turn among the threads that read those ranges, and CRIU would wait for it.

It runs as a script under `python -I -S`, with CRIU's socket and the image's folder as arguments.
It reads the ranges to drop on stdin. If it fails, it prints an error number.
"""

import bisect
import contextlib
import errno
import fcntl
import itertools
import marshal
import mmap
import os
import struct
import sys
from collections.abc import Iterator

HEADER = struct.Struct("=HH4xQQQ")
"""A message's header: a command, its flags, a number of pages, their address and their owner."""
OPEN, ADD, CLOSE = 4, 6, 0x1024

Ranges = list[tuple[int, int]]
"""Sorted pairs of start and end addresses."""

_PROCESS = 1
_PRESENT = 4
_NO_PARENT = b"\0"
_PAGEMAP_MAGIC = struct.pack("<II", 0x54564319, 0x56084025)
_FIRST_PAGES_ID = 0x10000  # As in CRIU's own server: clear of those that the dump gives out.
_PIPE_SIZE = 1024**2


class _PageFilter:
    def __init__(self, socket: int, dropped: dict[int, Ranges]) -> None:
        self._socket = socket
        self._dropped = dropped
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self._out, self._in = os.pipe()
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    def run(self) -> None:
        command, _, _, _, target = self._header()
        pages_ids = itertools.count(_FIRST_PAGES_ID)
        while command == OPEN:
            command, target = self._receive(target, next(pages_ids))
        if command != CLOSE:
            raise OSError(errno.EPROTO, "unknown command")

    def _receive(self, target: int, pages_id: int) -> tuple[int, int]:
        """Receive one process's or shared mapping's pages. Return the next command and target."""
        number, kind = divmod(target, 256)
        name = f"pagemap-{number}.img" if kind == _PROCESS else f"pagemap-shmem-{number}.img"
        dropped = self._dropped.get(number, []) if kind == _PROCESS else []
        with open(name, "wb") as pagemap, open(f"pages-{pages_id}.img", "wb") as pages:  # noqa: PTH123
            pagemap.write(_PAGEMAP_MAGIC + _entry({1: pages_id}))
            os.write(self._socket, _NO_PARENT)
            while (header := self._header())[0] == ADD and header[1] & _PRESENT:
                _, flags, count, address, _ = header
                for start, size, kept in _split(address, address + count * mmap.PAGESIZE, dropped):
                    self._move(size, pages.fileno() if kept else self._nowhere)
                    if kept:
                        pagemap.write(_entry({1: start, 2: 0, 4: flags, 5: size // mmap.PAGESIZE}))
        return header[0], header[4]

    def _header(self) -> tuple[int, ...]:
        data = b""
        while len(data) < HEADER.size:
            if not (more := os.read(self._socket, HEADER.size - len(data))):
                raise EOFError
            data += more
        return HEADER.unpack(data)

    def _move(self, size: int, to: int) -> None:
        while size:
            if not (held := os.splice(self._socket, self._in, size)):
                raise EOFError
            size -= held
            while held:
                held -= os.splice(self._out, to, held)


def _split(start: int, end: int, dropped: Ranges) -> Iterator[tuple[int, int, bool]]:
    """Split a range around `dropped`, yielding each part's start, size and whether it is kept."""
    index = bisect.bisect_right(dropped, start, key=lambda each: each[1])
    while index < len(dropped) and dropped[index][0] < end:
        first, last = max(dropped[index][0], start), min(dropped[index][1], end)
        if start < first:
            yield start, first - start, True
        yield first, last - first, False
        start, index = last, index + 1
    if start < end:
        yield start, end - start, True


def _entry(fields: dict[int, int]) -> bytes:
    """Encode integer fields, keyed by number, as a length-prefixed protocol buffer."""
    message = bytearray()
    for number, value in fields.items():
        message.append(number << 3)
        while value > 0x7F:
            message.append(value & 0x7F | 0x80)
            value >>= 7
        message.append(value)
    return struct.pack("<I", len(message)) + message


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    os.umask(0o077)
    try:
        _PageFilter(int(sys.argv[1]), marshal.load(sys.stdin.buffer)).run()
    except (EOFError, ConnectionError):
        pass  # CRIU has given up, and its log says why.
    except OSError as error:
        print(error.errno)
        sys.exit(1)
