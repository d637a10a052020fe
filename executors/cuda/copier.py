"""Reads and writes blocks of GPU memory, through a bounded ring and a process of its own.

That process can be killed if the driver hangs. It needs nothing of the job, so it copies while the
driver and CRIU work on the job's processes.
"""

import contextlib
import ctypes
import mmap
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from decamp.events.reports import FailureKind
from decamp.executors.cuda import copier_process
from decamp.executors.cuda.copier_process import CREATE, IMPORT, PING, READ, START, WRITE, ZERO
from decamp.executors.cuda.library import Block
from decamp.executors.linux import processes
from decamp.executors.linux.libc import checked, libc
from decamp.executors.protocol.failures import Failed

SLOT_SIZE = 4 * 1024**2

_SLOTS = min(16, 2 * len(os.sched_getaffinity(0)))
_SCRIPT = (sys.executable, "-I", "-S", str(Path(copier_process.__file__).absolute()))
_TIMEOUT = 60.0
_OUT_OF_MEMORY = 2


class _Slot(NamedTuple):
    channel: socket.socket
    address: int


class Copier:
    """Starts its process at once, since the driver is slow to load. Any thread may then use it."""

    def __init__(self, gpu: str) -> None:
        ring = checked(libc.memfd_create(b"decamp-ring", 1), "memfd_create")
        with contextlib.ExitStack() as ours_to_close:
            ours_to_close.callback(os.close, ring)
            os.ftruncate(ring, _SLOTS * SLOT_SIZE)
            self._ring = mmap.mmap(ring, 0)
            pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(_SLOTS)]
            given = [ring, *(ours_to_close.enter_context(far).fileno() for _, far in pairs)]
            self._process = subprocess.Popen(
                [*_SCRIPT, *map(str, given)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
                pass_fds=given,
                preexec_fn=processes.die_with_parent,
            )
        self._channels = [near for near, _ in pairs]
        self._free: SimpleQueue[_Slot] = SimpleQueue()
        for number, channel in enumerate(self._channels):
            channel.settimeout(_TIMEOUT)
            self._free.put(_Slot(channel, _address(memoryview(self._ring)) + number * SLOT_SIZE))

    def await_driver(self) -> None:
        with self._slot() as slot:
            self._ask(slot, PING)

    def start(self) -> None:
        """Take the little GPU memory that copying needs. After a failure, it may be tried again."""
        with self._slot() as slot:
            self._ask(slot, START)

    def map(self, block: Block) -> int:
        """Return the address of a block, which is made first if it has no memory yet."""
        with self._slot() as slot:
            verb = CREATE if block.descriptor is None else IMPORT
            return self._ask(slot, verb, 0, block.size, block)

    def read(self, address: int, into: memoryview) -> None:
        with self._slot() as slot:
            for at in range(0, len(into), SLOT_SIZE):
                size = min(SLOT_SIZE, len(into) - at)
                self._ask(slot, READ, address + at, size)
                ctypes.memmove(_address(into) + at, slot.address, size)

    def write(self, address: int, data: memoryview) -> None:
        with self._slot() as slot:
            for at in range(0, len(data), SLOT_SIZE):
                size = min(SLOT_SIZE, len(data) - at)
                ctypes.memmove(slot.address, _address(data) + at, size)
                self._ask(slot, WRITE, address + at, size)

    def zero(self, address: int, size: int) -> None:
        with self._slot() as slot:
            self._ask(slot, ZERO, address, size)

    def abandon(self) -> None:
        """Make every request fail, those under way too."""
        self._process.kill()

    def close(self) -> None:
        """End the process, and wait until its GPU memory is free: the job may need all of it."""
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A hung driver may never let it die.
            self._process.wait(_TIMEOUT)
        for channel in self._channels:
            channel.close()
        self._ring.close()

    @contextlib.contextmanager
    def _slot(self) -> Iterator[_Slot]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)

    def _ask(
        self, slot: _Slot, verb: int, address: int = 0, size: int = 0, block: Block | None = None
    ) -> int:
        given = [block.descriptor] if block and block.descriptor is not None else []
        try:
            socket.send_fds(slot.channel, [copier_process.REQUEST.pack(verb, address, size)], given)
            answer, made, _, _ = socket.recv_fds(slot.channel, copier_process.ANSWER.size, 1)
        except OSError:
            answer, made = b"", []
        if block and made:
            block.hold(made[0])
        if not answer:
            self._process.kill()  # A late answer must not be taken for that of the next request.
            slot.channel.close()
            raise _failure("the driver crashed or hangs; see the member's shim.log")
        code, address = copier_process.ANSWER.unpack(answer)
        if code == _OUT_OF_MEMORY:
            raise _failure("the GPU is out of memory")
        if code:
            raise _failure(f"CUDA error {code}")
        return address


class Contents:
    """The bytes of a block, as both a `Source` and a `Sink`."""

    def __init__(self, name: str, block: Block, copier: Copier) -> None:
        self.name, self.size = name, block.size
        self._block, self._copier = block, copier
        self._mapping = threading.Lock()
        self._address = 0

    def read(self, offset: int, into: memoryview) -> None:
        self._copier.read(self._at(offset), into)

    def write(self, offset: int, data: memoryview) -> None:
        self._copier.write(self._at(offset), data)

    def zero(self, offset: int, size: int) -> None:
        self._copier.zero(self._at(offset), size)

    def _at(self, offset: int) -> int:
        with self._mapping:
            self._address = self._address or self._copier.map(self._block)
        return self._address + offset


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _failure(cause: str) -> Failed:
    message = f"the job's GPU memory could not be copied: {cause}"
    return Failed("gpu_copy_failed", message, FailureKind.TRANSIENT)
