"""Talks to the library in a job's process, which hands over its large blocks of GPU memory.

The library is in `preload/`, and `preload/control.c` is the other side of this. Whatever it says
comes from the job, and is trusted only with that job's own memory.
"""

import contextlib
import ctypes
import fcntl
import logging
import os
import re
import resource
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self

from decamp.events.reports import FailureKind
from decamp.executors.linux import processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import copy_descriptor
from decamp.executors.protocol.failures import Failed

log = logging.getLogger(__name__)

PROTOCOL = 1
"""Images hold their library, so a later release must go on speaking this as well."""

_THREAD = re.compile(rb"decamp([0-9a-f]{1,9})\n")
"""The name of the library's thread, which has the number of the page that holds its status."""
_KIND = (socket.SO_DOMAIN, socket.SO_TYPE)
_PAGE = 4096
_STATUS = struct.Struct("=QQQQ")
_MESSAGE = struct.Struct("=IIQQ")
_NOT_READY, _NOT_SUPPORTED = 600, 801
_MAPPING_TRIES = 3
_MOST_BLOCKS = 2**16
_TIMEOUT = 60.0
_LOOK_EVERY = 0.5
_LARGEST_BLOCK = 2**41
_FD_SETSIZE = 1024


class _Request(IntEnum):
    REST = 1
    EXPORT = 2
    DETACH = 3
    ATTACH = 4
    RESUME = 5


class Unreachable(Failed):
    """The library could not be asked, so it has done nothing."""


@dataclass
class Block:
    """A piece of a job's GPU memory, which stays on the GPU for as long as `descriptor` is open."""

    id: int
    size: int
    descriptor: int | None = None
    """None until a restore has made the memory."""

    def hold(self, descriptor: int) -> None:
        """Take over a descriptor. There may be thousands, so they leave the low numbers free."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        try:
            lowest = min(_FD_SETSIZE, most // 2)
            self.descriptor = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


@dataclass(frozen=True)
class Library:
    pid: int
    thread: int
    tracked_bytes: int
    imported_bytes: int
    """The blocks that the job has been given back, which NVML no longer counts as its own."""
    _socket: int
    _while_waiting: Callable[[], None]

    @classmethod
    def find(cls, pid: int, while_waiting: Callable[[], None] = lambda: None) -> Self | None:
        """Return a process's library if it has ever tracked a block. The job is not disturbed."""
        for thread in processes.threads_named(pid, b"decamp"):
            if name := _THREAD.fullmatch(processes.read(pid, f"task/{thread}/comm")):
                with contextlib.suppress(OSError, struct.error), _memory(pid) as memory:
                    status = os.pread(memory, _STATUS.size, int(name[1], 16) * _PAGE)
                    protocol, number, tracked, imported = _STATUS.unpack(status)
                    if protocol == PROTOCOL and max(tracked, imported) <= _LARGEST_BLOCK:
                        return cls(pid, thread, tracked, imported, number, while_waiting)
        return None

    def rest(self, timeout: float) -> bool:
        """Keep the job out of calls that use its blocks. Return whether those under way ended."""
        with self._connected() as channel:
            return self._ask(channel, _Request.REST, size=round(timeout * 1000)) != _NOT_READY

    def detach(self, into: list[Block]) -> None:
        """Take the blocks from a job at rest. After a failure too, `resume` must be given them.

        Blocks that cannot be exported are left to the driver, unless they have been imported.
        """
        with self._connected() as channel:
            if not (code := self._ask(channel, _Request.EXPORT, blocks=into)):
                self._require(self._ask(channel, _Request.DETACH), "unmap")
                return
        while into:
            into.pop().close()
        if self.imported_bytes and code == _NOT_SUPPORTED:
            raise self._failure("cannot move GPU memory while the job shares it between processes")
        if self.imported_bytes:
            self._require(code, "export")
        log.warning("process %d keeps its blocks for the driver: CUDA error %d", self.pid, code)

    def resume(self, blocks: Iterable[Block]) -> None:
        """Give the job its blocks, and end its rest. The library refuses while any is missing."""
        with self._connected() as channel:
            for block in blocks:
                self._require(self._attach(channel, block), "map")
            self._require(self._ask(channel, _Request.RESUME), "return to")

    def _attach(self, channel: socket.socket, block: Block) -> int:
        """Try more than once, since the job is lost without it."""
        for _ in range(_MAPPING_TRIES):
            if not (
                code := self._ask(channel, _Request.ATTACH, block.id, block.size, block.descriptor)
            ):
                break
            time.sleep(0.05)
        return code

    @contextlib.contextmanager
    def _connected(self) -> Iterator[socket.socket]:
        with self._connect() as channel:
            try:
                yield channel
            except (OSError, struct.error) as error:
                raise self._failure(f"cannot be reached: {error}") from None

    def _connect(self) -> socket.socket:
        with contextlib.suppress(OSError, ctypes.ArgumentError), contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor := copy_descriptor(self.pid, self._socket))
            with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
                kind = (channel.getsockopt(socket.SOL_SOCKET, it) for it in _KIND)
                # Any other socket could lead to a service, which would take root for the sender.
                if tuple(kind) == (channel.family, channel.type) and not channel.getpeername():
                    return channel.dup()
        raise self._failure("has lost its socket", Unreachable)

    def _ask(
        self,
        channel: socket.socket,
        request: _Request,
        block_id: int = 0,
        size: int = 0,
        descriptor: int | None = None,
        blocks: list[Block] | None = None,
    ) -> int:
        """Return a request's CUDA result. The serial tells its answers from an earlier shim's."""
        serial, give_up = secrets.randbits(32), time.monotonic() + _TIMEOUT
        message = _MESSAGE.pack(serial, request, block_id, size)
        channel.settimeout(_LOOK_EVERY)
        socket.send_fds(channel, [message], [] if descriptor is None else [descriptor])
        while True:
            answer, descriptors = self._receive(channel, give_up)
            to, code, block_id, size = _MESSAGE.unpack(answer)
            has_room = blocks is not None and len(blocks) < _MOST_BLOCKS and size <= _LARGEST_BLOCK
            if to == serial and blocks is not None and has_room and descriptors:
                block = Block(block_id, size)
                block.hold(descriptors.pop())
                blocks.append(block)
                continue
            for each in descriptors:
                os.close(each)
            if to == serial:
                if block_id:
                    raise self._failure("sent a block that could not be taken")
                return int(code)

    def _receive(self, channel: socket.socket, give_up: float) -> tuple[bytes, list[int]]:
        while time.monotonic() < give_up and processes.alive(self.pid):
            with contextlib.suppress(TimeoutError):
                return socket.recv_fds(channel, _MESSAGE.size, 1)[:2]
            self._while_waiting()
        raise self._failure("does not answer")

    def _require(self, code: int, verb: str) -> None:
        if code:
            raise self._failure(f"could not {verb} its GPU memory: CUDA error {code}")

    def _failure(self, what: str, kind: type[Failed] = Failed) -> Failed:
        message = f"decamp's library in process {self.pid} {what}"
        return kind("library_failed", message, FailureKind.TRANSIENT)


class GpuMemory(NamedTuple):
    total: int
    in_blocks: int

    @property
    def staged(self) -> int:
        """What a suspend would copy into the job's host memory."""
        return self.total - self.in_blocks


def measure(pids: Iterable[int], by_nvml: Mapping[int, int]) -> GpuMemory:
    """Add up some processes' GPU memory, given what NVML counts for each pid."""
    total = in_blocks = 0
    for pid in by_nvml.keys() & pids:
        library = Library.find(pid)
        total += (own := by_nvml[pid] + (library.imported_bytes if library else 0))
        in_blocks += min(library.tracked_bytes, own) if library else 0
    return GpuMemory(total, in_blocks)


def _memory(pid: int) -> contextlib.AbstractContextManager[int]:
    return opened(f"/proc/{pid}/mem", os.O_RDONLY)
