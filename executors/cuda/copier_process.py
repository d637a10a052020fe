"""The process that copies between blocks of GPU memory and a ring of buffers that the shim shares.

It runs as a script under `python -I -S`. Its arguments are the ring's descriptor, and a socket for
each of the ring's slots. It sees one GPU.
"""

import ctypes
import mmap
import os
import socket
import struct
import sys
import threading

REQUEST = struct.Struct("=QQQ")
"""A verb, an address and a size."""
ANSWER = struct.Struct("=QQ")
"""A CUDA result, and the address of a block that was mapped."""
PING, START, IMPORT, CREATE, READ, WRITE, ZERO = range(7)

_PINNED = _ON_DEVICE = _DESCRIPTOR = _NON_BLOCKING = 1
_READ_WRITE, _SUPPORTS_RDMA, _BLOCKING_SYNC = 3, 110, 4
_PROPERTIES = struct.Struct("=iiii8xxB6x")
_ACCESS = struct.pack("=iii", _ON_DEVICE, 0, _READ_WRITE)
_Word = ctypes.c_uint64


class _DriverError(Exception):
    pass


class _Copier:
    def __init__(self, ring: mmap.mmap, slots: int) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._cuda.cuInit(0)  # If it fails, so does the first request.
        self._ring, self._slot_size = ring, len(ring) // slots
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(ring))
        self._context = self._rdma = 0

    def serve(self, slot: int, channel: socket.socket) -> None:
        buffer, stream = self._base + slot * self._slot_size, 0
        while (received := socket.recv_fds(channel, REQUEST.size, 1))[0]:
            verb, address, size = REQUEST.unpack(received[0])
            code, made = 0, list[int]()
            try:
                if verb == START:
                    self._start()
                if self._context and not stream:
                    stream = self._new_stream()
                if verb in (IMPORT, CREATE):
                    handle = (
                        self._import(*received[1]) if verb == IMPORT else self._create(size, made)
                    )
                    address = self._map(handle, size)
                elif verb in (READ, WRITE, ZERO):
                    self._copy(verb, address, size, buffer, stream)
            except _DriverError as error:
                code = error.args[0]
            socket.send_fds(channel, [ANSWER.pack(code, address)], made)
            for descriptor in (*received[1], *made):
                os.close(descriptor)

    def _start(self) -> None:
        self._call(
            "cuDevicePrimaryCtxSetFlags_v2", 0, int(os.environ.get("X_FLAGS", _BLOCKING_SYNC))
        )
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
        if verb == READ:
            self._call("cuMemcpyDtoHAsync_v2", buffer, address, size, stream)
        elif verb == WRITE:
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


def main(ring: int, *sockets: int) -> None:
    copier = _Copier(mmap.mmap(ring, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE), len(sockets))
    threading.excepthook = lambda error: (sys.excepthook(*error[:3]), os._exit(1))
    for slot, number in enumerate(sockets):
        threading.Thread(target=copier.serve, args=(slot, socket.socket(fileno=number))).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
