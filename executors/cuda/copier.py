"""Reads and writes blocks of GPU memory, through a bounded ring and a process of its own.

That process can be killed if the driver hangs. It needs nothing of the job, so it copies while the
driver and CRIU work on the job's processes.
"""

import contextlib
import ctypes
import mmap
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from decamp.events.reports import FailureKind
from decamp.executors.cuda.copier_process import ANSWER, REQUEST, Verb
from decamp.executors.cuda.library import Block
from decamp.executors.images import buffers, chunks, threads
from decamp.executors.linux import processes
from decamp.executors.linux.libc import checked, libc
from decamp.executors.protocol.failures import Failed

T = TypeVar("T")

_SLOT = chunks.LARGE + mmap.PAGESIZE
_LENT = min(20, threads.CORES)
"""No more than the cores. With a quarter more threads, a fifth of the cores' time went idle."""
_SPARE = min(8, threads.CORES)
_SCRIPT = (
    sys.executable,
    "-I",
    "-S",
    str(Path(__file__).absolute().with_name("copier_process.py")),
)
_TIMEOUT = 60
_OUT_OF_MEMORY = 2


class Copier:
    """Starts its process at once, since the driver is slow to load. Any thread may then use it."""

    def __init__(self, gpu: str) -> None:
        ring = checked(libc.memfd_create(b"decamp-ring", 1), "memfd_create")
        with contextlib.ExitStack() as given_away:
            given_away.callback(os.close, ring)
            os.ftruncate(ring, (_LENT + _SPARE) * _SLOT)
            self._ring = memoryview(mmap.mmap(ring, 0))
            pairs = [socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in range(_LENT + 1)]
            given = [ring, *(given_away.enter_context(far).fileno() for _, far in pairs)]
            self._process = subprocess.Popen(
                [*_SCRIPT, *map(str, given)],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
                pass_fds=given,
                preexec_fn=processes.die_with_parent,
            )
        slots = [self._ring[at : at + _SLOT] for at in range(0, len(self._ring), _SLOT)]
        self.buffers = slots[:_LENT]
        """Slots of the ring for the caller's threads. What lies in them needs no further copy."""
        self._channels = [near for near, _ in pairs]
        self._idle, self._spare = SimpleQueue[socket.socket](), SimpleQueue[memoryview]()
        for channel in self._channels:
            # Unlike Python's own timeout, this costs no second system call for each answer.
            channel.setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _TIMEOUT, 0)
            )
            self._idle.put(channel)
        for slot in slots[_LENT:]:
            self._spare.put(slot)

    def await_driver(self) -> None:
        self._ask(Verb.PING)

    def start(self) -> None:
        """Take the little GPU memory that copying needs. After a failure, it may be tried again."""
        self._ask(Verb.START)

    def map(self, block: Block) -> int:
        """Return the address of a block, which is made first if it has no memory yet."""
        verb = Verb.CREATE if block.descriptor is None else Verb.IMPORT
        return self._ask(verb, size=block.size, block=block)

    def read(self, address: int, into: memoryview) -> None:
        with self._slot_for(into) as slot:
            self._ask(Verb.READ, address, len(into), self._offset(slot))
            if slot is not into:
                buffers.copy(slot[: len(into)], into)

    def write(self, address: int, data: memoryview) -> None:
        with self._slot_for(data) as slot:
            if slot is not data:
                buffers.copy(data, slot)
            self._ask(Verb.WRITE, address, len(data), self._offset(slot))

    def zero(self, address: int, size: int) -> None:
        self._ask(Verb.ZERO, address, size)

    def abandon(self) -> None:
        """Make every request fail, those under way too."""
        self._process.kill()

    def close(self) -> None:
        """End the process, and wait until its GPU memory is free: the job may need all of it."""
        self._process.kill()
        give_up = time.monotonic() + _TIMEOUT  # A hung driver may never let it die.
        while self._process.poll() is None and time.monotonic() < give_up:
            time.sleep(0.002)
        for channel in self._channels:
            channel.close()
        assert isinstance(self._ring.obj, mmap.mmap)
        self._ring.obj.madvise(mmap.MADV_REMOVE)  # A traceback may keep its slots alive.

    def _slot_for(self, buffer: memoryview) -> contextlib.AbstractContextManager[memoryview]:
        in_ring = buffer.obj is self._ring.obj
        return contextlib.nullcontext(buffer) if in_ring else _borrowed(self._spare)

    def _offset(self, slot: memoryview) -> int:
        here, first = (ctypes.c_char.from_buffer(each) for each in (slot, self._ring))
        return ctypes.addressof(here) - ctypes.addressof(first)

    def _ask(
        self,
        verb: Verb,
        address: int = 0,
        size: int = 0,
        offset: int = 0,
        block: Block | None = None,
    ) -> int:
        given = [block.descriptor] if block and block.descriptor is not None else []
        with _borrowed(self._idle) as channel:
            try:
                socket.send_fds(channel, [REQUEST.pack(verb, address, size, offset)], given)
                answer, made, _, _ = socket.recv_fds(channel, ANSWER.size, 1)
                code, mapped = ANSWER.unpack(answer)
            except (OSError, struct.error):
                self.abandon()
                channel.close()  # A late answer must not be taken for that of the next request.
                raise _failure("the driver crashed or hangs; see the member's shim.log") from None
        if block and made:
            block.hold(made[0])
        if code:
            raise _failure(
                "the GPU is out of memory" if code == _OUT_OF_MEMORY else f"error {code}"
            )
        if block and block.descriptor is None:
            raise _failure("the executor may open no more files; raise its hard limit")
        return int(mapped)


class Contents:
    """The bytes of a block, as both a `Source` and a `Sink`."""

    def __init__(self, name: str, block: Block, copier: Copier) -> None:
        self.name, self.size = name, block.size
        self._block, self._copier = block, copier
        self._mapping = threading.Lock()
        self._address = 0

    def map(self) -> int:
        with self._mapping:
            self._address = self._address or self._copier.map(self._block)
        return self._address

    def read(self, offset: int, into: memoryview) -> None:
        self._copier.read(self.map() + offset, into)

    def write(self, offset: int, data: memoryview) -> None:
        self._copier.write(self.map() + offset, data)

    def zero(self, offset: int, size: int) -> None:
        self._copier.zero(self.map() + offset, size)


@contextlib.contextmanager
def _borrowed(pool: SimpleQueue[T]) -> Iterator[T]:
    item = pool.get()
    try:
        yield item
    finally:
        pool.put(item)


def _failure(cause: str) -> Failed:
    message = f"the job's GPU memory could not be copied: {cause}"
    return Failed("gpu_copy_failed", message, FailureKind.TRANSIENT)
