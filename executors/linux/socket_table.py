"""A network's TCP sockets, and those that close, as the kernel's sock_diag describes them."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from decamp.executors.linux import init
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.tcp import Address

_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ERROR, _DONE = 2, 3
_SYN_RECV, _TIME_WAIT, _CLOSE, _LISTEN = 3, 6, 7, 10
_WANTED_STATES = 0xFFF & ~(1 << _SYN_RECV | 1 << _TIME_WAIT | 1 << _CLOSE)
_INFO, _V6_ONLY = 2, 11
_CLOSED_GROUPS = 1 << 0 | 1 << 2
"""The multicast groups for closed TCP sockets over IPv4 and IPv6."""
_ATTACH_FILTER, _LOAD_HALF, _JUMP_IF_EQUAL, _RETURN = 26, 0x28, 0x15, 0x06
_MOST_FILTERED = 200
_HEADER = struct.Struct("=IHH8x")
_SOCKET = struct.Struct("=BB2x2s2s16s16sI24xI")
_LOCAL_PORT_AT = _HEADER.size + 4
_COUNTERS = struct.Struct("=120xQQ16xII")
"""In `struct tcp_info`: the bytes acknowledged and received, and the segments with data."""
_BUFFER = 64 * 1024


@dataclass(frozen=True)
class TcpSocket:
    inode: int
    local: Address
    peer: Address
    listens: bool
    v6_only: bool
    interface: int
    """The index of the one that it is bound to, or 0."""
    traffic: int
    """The bytes that it has sent and received. It is 0 if none of them were data."""


class SocketTables:
    """Reads each network's table once, for all the jobs that share that network."""

    def __init__(self) -> None:
        self._tables: dict[int, dict[int, TcpSocket]] = {}

    def of(self, pid: int) -> dict[int, TcpSocket]:
        """Return the sockets in a process's network by their inodes, or raise OSError."""
        if (network := _network(pid)) not in self._tables:
            with _open(pid) as diag:
                found = [*_dump(diag, socket.AF_INET), *_dump(diag, socket.AF_INET6)]
            self._tables[network] = {each.inode: each for each in found}
        return self._tables[network]


class ClosedConnections:
    """Hears of each connection that ends on some local ports, however briefly it lived."""

    def __init__(self, pid: int, ports: Collection[int]) -> None:
        """Listen in a process's network, or raise OSError."""
        self.ports = ports
        self._diag = _open(pid)
        try:
            if len(ports) <= _MOST_FILTERED:
                _pass_only(self._diag, ports)
            self._diag.bind((0, _CLOSED_GROUPS))
        except OSError:
            self.close()
            raise

    def carried_data(self) -> bool:
        """Whether any of those that ended since the last call did."""
        found = False
        while True:
            try:
                data = self._diag.recv(_BUFFER, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return found
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                found = True  # More have ended than the kernel would keep for us.
            else:
                ended = (_parse(body) for _, body in _messages(data))
                found |= any(each.traffic and each.local[1] in self.ports for each in ended)

    def close(self) -> None:
        self._diag.close()


def _network(pid: int | str) -> int:
    return Path(f"/proc/{pid}/ns/net").stat().st_ino


def _open(pid: int) -> socket.socket:
    def here() -> socket.socket:
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG)

    def there() -> socket.socket:
        with opened(f"/proc/{pid}/ns/net", os.O_RDONLY) as network:
            init.call("setns", network, init.CLONE_NEWNET)
        return here()

    if _network(pid) == _network("thread-self"):
        return here()
    with ThreadPoolExecutor(1) as thread:  # Only that thread moves, and then it ends.
        return thread.submit(there).result()


def _pass_only(diag: socket.socket, ports: Collection[int]) -> None:
    """Filter in the kernel, or the connections of a busy neighbour would fill the buffer."""
    steps = [(_LOAD_HALF, 0, 0, _LOCAL_PORT_AT)]
    steps += [(_JUMP_IF_EQUAL, len(ports) - at, 0, port) for at, port in enumerate(ports)]
    steps += [(_RETURN, 0, 0, 0), (_RETURN, 0, 0, _BUFFER)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    diag.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)


def _dump(diag: socket.socket, family: int) -> Iterator[TcpSocket]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << _INFO - 1, _WANTED_STATES)
    diag.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST) + request)
    while True:
        for kind, body in _messages(diag.recv(_BUFFER)):
            if kind not in (_ERROR, _DONE):
                yield _parse(body)
            elif number := -struct.unpack_from("=i", body)[0]:
                raise OSError(number, f"sock_diag: {os.strerror(number)}")
            else:
                return


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        size, kind, _ = _HEADER.unpack_from(data, at)
        yield kind, data[at + _HEADER.size : at + size]
        at += _aligned(size)


def _parse(body: bytes) -> TcpSocket:
    family, state, port, peer_port, host, peer_host, interface, inode = _SOCKET.unpack_from(body)
    attributes, at = {}, _SOCKET.size
    while at < len(body):
        size, kind = struct.unpack_from("=HH", body, at)
        attributes[kind] = body[at + 4 : at + size]
        at += _aligned(size)
    info = attributes.get(_INFO, b"").ljust(_COUNTERS.size, b"\0")
    acknowledged, received, *segments = _COUNTERS.unpack_from(info)
    return TcpSocket(
        inode=inode,
        local=_address(family, host, port),
        peer=_address(family, peer_host, peer_port),
        listens=state == _LISTEN,
        v6_only=any(attributes.get(_V6_ONLY, b"")),
        interface=interface,
        traffic=acknowledged + received if any(segments) else 0,
    )


def _address(family: int, host: bytes, port: bytes) -> Address:
    packed = host[:4] if family == socket.AF_INET else host
    return socket.inet_ntop(family, packed), int.from_bytes(port)


def _aligned(size: int) -> int:
    return (size + 3) & ~3
