"""The process that copies between blocks of GPU memory and a ring of buffers that the shim shares.

It runs as a script under `python -I -S`. Its arguments are the ring's descriptor, and a socket for
each request that may be under way at once. It sees one GPU.
"""

import ctypes
import mmap
import os
import socket
import struct
import sys
import threading
import traceback
from enum import IntEnum

REQUEST = struct.Struct("=QQQQ")
"""A verb, an address on the GPU, a size, and an offset in the ring."""
ANSWER = struct.Struct("=QQ")
"""A CUDA result, and the address of a block that was mapped."""

_PINNED = _ON_DEVICE = _DESCRIPTOR = _NON_BLOCKING = 1
_READ_WRITE, _SUPPORTS_RDMA, _YIELD = 3, 110, 2
_PROPERTIES = struct.Struct("=iiii8xxB6x")
_ACCESS = struct.pack("=iii", _ON_DEVICE, 0, _READ_WRITE)
_Word = ctypes.c_uint64


class Verb(IntEnum):
    PING = 0
    START = 1
    IMPORT = 2
    CREATE = 3
    READ = 4
    WRITE = 5
    ZERO = 6


class _DriverError(Exception):
    pass


class _Copier:
    def __init__(self, ring: int) -> None:
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        self._cuda = ctypes.CDLL("libcuda.so.1")
        # Both are slow. If the driver fails to start, so does the first request.
        (loading := threading.Thread(target=self._cuda.cuInit, args=(0,))).start()
        self._ring = mmap.mmap(ring, 0, flags=flags)
        loading.join()
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._ring))
        self._context = self._rdma = 0

    def serve(self, channel: socket.socket) -> None:
        stream = 0
        while (received := socket.recv_fds(channel, REQUEST.size, 1))[0]:
            verb, address, size, offset = REQUEST.unpack(received[0])
            code, given, made = 0, received[1], list[int]()
            try:
                if verb == Verb.START:
                    self._start()
                elif verb != Verb.PING:
                    stream = stream or self._new_stream()
                if verb == Verb.IMPORT:
                    address = self._map(self._import(*given), size)
                elif verb == Verb.CREATE:
                    address = self._map(self._create(size, made), size)
                elif verb >= Verb.READ:
                    self._copy(verb, address, size, self._base + offset, stream)
            except _DriverError as error:
                code = error.args[0]
            socket.send_fds(channel, [ANSWER.pack(code, address)], made)
            for descriptor in (*given, *made):
                os.close(descriptor)

    def _start(self) -> None:
        # A copy is brief, and the thread that asked for it has left a core free.
        self._call("cuDevicePrimaryCtxSetFlags_v2", 0, _YIELD)
        self._context = self._get("cuDevicePrimaryCtxRetain", 0)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemHostRegister_v2", self._base, len(self._ring), 0)
        self._rdma = self._get("cuDeviceGetAttribute", _SUPPORTS_RDMA, 0)

    def _new_stream(self) -> int:
        self._call("cuCtxSetCurrent", self._context)
        return self._get("cuStreamCreate", _NON_BLOCKING)

    def _import(self, descriptor: int) -> int:
        return self._get("cuMemImportFromShareableHandle", descriptor, _DESCRIPTOR)

    def _create(self, size: int, descriptors: list[int]) -> int:
        properties = _PROPERTIES.pack(_PINNED, _DESCRIPTOR, _ON_DEVICE, 0, self._rdma)
        handle = self._get("cuMemCreate", size, properties, 0)
        descriptors.append(self._get("cuMemExportToShareableHandle", handle, _DESCRIPTOR, 0))
        return handle

    def _map(self, handle: int, size: int) -> int:
        address = self._get("cuMemAddressReserve", size, 0, 0, 0)
        self._call("cuMemMap", address, size, 0, handle, 0)
        self._call("cuMemSetAccess", address, size, _ACCESS, 1)
        return address

    def _copy(self, verb: int, address: int, size: int, buffer: int, stream: int) -> None:
        if verb == Verb.READ:
            self._call("cuMemcpyDtoHAsync_v2", buffer, address, size, stream)
        elif verb == Verb.WRITE:
            self._call("cuMemcpyHtoDAsync_v2", address, buffer, size, stream)
        else:
            self._call("cuMemsetD8Async", address, 0, size, stream)
        self._call("cuStreamSynchronize", stream)

    def _get(self, name: str, *arguments: int | bytes) -> int:
        """Call a function whose first argument receives its result."""
        result = _Word()
        self._call(name, ctypes.addressof(result), *arguments)
        return result.value

    def _call(self, name: str, *arguments: int | bytes) -> None:
        words = (_Word(each) if isinstance(each, int) else each for each in arguments)
        if code := getattr(self._cuda, name)(*words):
            raise _DriverError(code)


def _crash(error: threading.ExceptHookArgs) -> None:
    traceback.print_exception(error.exc_value)
    os._exit(1)


def main(ring: int, *sockets: int) -> None:
    threading.excepthook = _crash
    copier = _Copier(ring)
    for number in sockets:
        threading.Thread(target=copier.serve, args=(socket.socket(fileno=number),)).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
