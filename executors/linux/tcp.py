"""One end of a TCP connection, taken from a socket to another by the kernel's repair mode.

A socket under repair sends nothing of its own, and so can be connected without a handshake.
"""

import contextlib
import fcntl
import ipaddress
import select
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from socket import IPPROTO_TCP, SOL_SOCKET

from pydantic import BaseModel, ConfigDict

from decamp.executors.linux.libc import copy_descriptor, libc

Address = tuple[str, int]

WRAP = 2**32

_REPAIR, _QUEUE, _QUEUE_SEQ, _OPTIONS, _TIMESTAMP, _WINDOW = 19, 20, 21, 22, 24, 29
_NOTSENT_LOWAT = 25
_ON, _OFF, _OFF_QUIETLY = 1, 0, -1
_NO_QUEUE, _RECEIVED, _SENT = 0, 1, 2
_SIOCINQ, _SIOCOUTQ, _SIOCOUTQNSD = 0x541B, 0x5411, 0x894B
_SNDBUFFORCE, _RCVBUFFORCE, _BUF_LOCK = 32, 33, 72
_MSS, SCALES, _SACK, _TIMESTAMPS = 2, 3, 4, 8
_ESTABLISHED, _FIN_WAIT1, _FIN_WAIT2, _CLOSE = 1, 4, 5, 7
_CLOSE_WAIT, _LAST_ACK, _CLOSING = 8, 9, 11
_WE_ENDED = {_FIN_WAIT1, _FIN_WAIT2, _LAST_ACK, _CLOSING}
_CONNECTED = {_ESTABLISHED, _CLOSE_WAIT, *_WE_ENDED}
_TIME_WAIT_TIMER = "03:"
_SLACK = 256 * 1024
_AT_ONCE = 32 * 1024


class End(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    pid: int
    """The holder's pid in the job's PID namespace."""
    fd: int
    local: Address
    peer: Address
    options: dict[int, int] = {}
    timestamp: int = 0
    window: tuple[int, ...] = ()
    """The fields of TCP_REPAIR_WINDOW."""
    sent_from: int = 0
    """The sequence number of `sent`, which the peer has not acknowledged."""
    sent: bytes = b""
    unsent: bytes = b""
    ended: bool = False
    received_to: int = 0
    received: bytes = b""
    peer_ended: bool = False


def borrow(pid: int, fd: int) -> socket.socket:
    """Duplicate another process's socket. Its flags are shared, so do not change its blocking."""
    return socket.socket(fileno=copy_descriptor(pid, fd))


def has_input(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))


def route(sock: socket.socket) -> tuple[Address, Address] | None:
    """Return a connection's local and peer addresses. Port 0 is a closed peer with unread data."""
    inet = sock.family in (socket.AF_INET, socket.AF_INET6)
    if not (inet and sock.type == socket.SOCK_STREAM and sock.proto == IPPROTO_TCP):
        return None
    local = sock.getsockname()[:2]
    with contextlib.suppress(OSError):
        return local, sock.getpeername()[:2]
    finished = _info(sock)[0] == _CLOSE and not _events(sock) & select.POLLERR
    return (local, (local[0], 0)) if finished and _count(sock, _SIOCINQ) else None


def read_sending(sock: socket.socket, end: End) -> None:
    with _repairing(sock, _OFF_QUIETLY):
        state, *_, agreed, scales = _info(sock)
        end.ended = state in {*_WE_ENDED, _CLOSE}
        end.options = {
            _MSS: sock.getsockopt(IPPROTO_TCP, socket.TCP_MAXSEG),
            SCALES: (scales & 15) | (scales >> 4) << 16 if agreed & 4 else 0,
        } | {option: 0 for option, bit in ((_TIMESTAMPS, 1), (_SACK, 2)) if agreed & bit}
        end.timestamp = sock.getsockopt(IPPROTO_TCP, _TIMESTAMP)
        last, queued = _peek(sock, _SENT, _SIOCOUTQ)
        # An end of file takes up a sequence number.
        sent = len(queued) - max(0, _count(sock, _SIOCOUTQNSD) - end.ended)
        end.sent_from = (last - end.ended - len(queued)) % WRAP
        end.sent, end.unsent = queued[:sent], queued[sent:]


def read_receiving(sock: socket.socket, end: End) -> None:
    with _repairing(sock, _OFF_QUIETLY):
        end.received_to, end.received = _peek(sock, _RECEIVED, _SIOCINQ)
        end.peer_ended = bool(_events(sock) & select.POLLRDHUP)  # A restored state hides it.
        end.window = struct.unpack("5I", sock.getsockopt(IPPROTO_TCP, _WINDOW, 20))


def could_connect(local: Address, peer: Address) -> bool:
    """Whether this node has that address, and no live connection just like it."""
    with contextlib.suppress(OSError), socket.socket(family(local)) as probe:
        probe.setsockopt(IPPROTO_TCP, _REPAIR, _ON)
        probe.bind(local)
        probe.connect(peer)
        return peer[1] != 0
    return False


def closed_connections() -> Iterator[tuple[Address, Address]]:
    """Yield the connections in TIME_WAIT in the calling thread's network."""
    for table in Path("/proc/thread-self/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            _, local, peer, _, _, timer, *_ = line.split()
            if timer.startswith(_TIME_WAIT_TIMER):
                yield _parse_address(local), _parse_address(peer)


def _parse_address(text: str) -> Address:
    words, port = text.split(":")
    packed = b"".join(
        struct.pack("=I", *it) for it in struct.iter_unpack(">I", bytes.fromhex(words))
    )
    return socket.inet_ntop(socket.AF_INET6 if packed[4:] else socket.AF_INET, packed), int(
        port, 16
    )


def connect(sock: socket.socket, end: End) -> None:
    """Restore `end` into a closed socket, sending no packet. `resume` it once its peer exists."""
    libc.connect(sock.fileno(), bytes(16), 16)  # AF_UNSPEC undoes CRIU's shutdown.
    sock.getsockopt(SOL_SOCKET, socket.SO_ERROR)
    with _repairing(sock, _OFF_QUIETLY), _roomy(sock, end):
        starts = {_RECEIVED: end.received_to - len(end.received), _SENT: end.sent_from}
        for queue, start in starts.items():
            sock.setsockopt(IPPROTO_TCP, _QUEUE, queue)
            sock.setsockopt(IPPROTO_TCP, _QUEUE_SEQ, struct.pack("I", start % WRAP))
        sock.bind(end.local)
        sock.connect(end.peer)
        options = b"".join(struct.pack("II", *each) for each in end.options.items())
        sock.setsockopt(IPPROTO_TCP, _OPTIONS, options)
        sock.setsockopt(IPPROTO_TCP, _TIMESTAMP, end.timestamp)
        for queue, data in ((_RECEIVED, end.received), (_SENT, end.sent)):
            sock.setsockopt(IPPROTO_TCP, _QUEUE, queue)
            _send(sock, data)
        sock.setsockopt(IPPROTO_TCP, _WINDOW, struct.pack("5I", *end.window))


def resume(sock: socket.socket, end: End) -> None:
    """Send a restored socket's unsent data and shutdowns. A reset is left for the job to find."""
    with _repairing(sock, _OFF):  # Leaving repair mode sends a window probe to the peer.
        pass
    with contextlib.suppress(ConnectionError), _roomy(sock, end):
        _send(sock, end.unsent)
    for ended, half in ((end.ended, socket.SHUT_WR), (end.peer_ended, socket.SHUT_RD)):
        if ended and _info(sock)[0] in _CONNECTED:
            sock.shutdown(half)


def plain(address: Address) -> Address:
    """Drop the prefix that an IPv6 socket gives an IPv4 address."""
    return address[0].removeprefix("::ffff:") if "." in address[0] else address[0], address[1]


def is_loopback(address: Address) -> bool:
    return ipaddress.ip_address(plain(address)[0]).is_loopback


def family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


@contextlib.contextmanager
def _repairing(sock: socket.socket, off: int) -> Iterator[None]:
    reuse = sock.getsockopt(SOL_SOCKET, socket.SO_REUSEADDR)  # Repair overwrites it.
    sock.setsockopt(IPPROTO_TCP, _REPAIR, _ON)
    try:
        yield
    finally:
        sock.setsockopt(IPPROTO_TCP, _QUEUE, _NO_QUEUE)
        sock.setsockopt(IPPROTO_TCP, _REPAIR, off)
        sock.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, reuse)


@contextlib.contextmanager
def _roomy(sock: socket.socket, end: End) -> Iterator[None]:
    """Enlarge the socket's buffers for the block, so that `end` fits whatever the job has set."""
    more = len(end.sent) + len(end.unsent) + len(end.received) + _SLACK
    with contextlib.ExitStack() as back:
        with contextlib.suppress(OSError):  # Before Linux 5.14, its buffers stop growing.
            locks = sock.getsockopt(SOL_SOCKET, _BUF_LOCK)
            back.callback(sock.setsockopt, SOL_SOCKET, _BUF_LOCK, locks)
        for option, force in ((socket.SO_SNDBUF, _SNDBUFFORCE), (socket.SO_RCVBUF, _RCVBUFFORCE)):
            size = sock.getsockopt(SOL_SOCKET, option) // 2  # The kernel doubles what it is told.
            back.callback(sock.setsockopt, SOL_SOCKET, force, size)
            sock.setsockopt(SOL_SOCKET, force, size + more)
        limit = sock.getsockopt(IPPROTO_TCP, _NOTSENT_LOWAT)
        back.callback(sock.setsockopt, IPPROTO_TCP, _NOTSENT_LOWAT, limit)
        sock.setsockopt(IPPROTO_TCP, _NOTSENT_LOWAT, more)
        yield


def _peek(sock: socket.socket, queue: int, counter: int) -> tuple[int, bytes]:
    """Return a queue's end sequence number and its bytes, retrying while loopback adds more."""
    sock.setsockopt(IPPROTO_TCP, _QUEUE, queue)
    while True:
        last, data = sock.getsockopt(IPPROTO_TCP, _QUEUE_SEQ), b""
        if size := _count(sock, counter):
            data = sock.recv(size + _SLACK, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        if last == sock.getsockopt(IPPROTO_TCP, _QUEUE_SEQ):
            sock.setsockopt(IPPROTO_TCP, _QUEUE, _NO_QUEUE)
            return last % WRAP, data


def _send(sock: socket.socket, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[sock.send(rest[:_AT_ONCE], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL) :]


def _info(sock: socket.socket) -> bytes:
    """Read the start of `struct tcp_info`: the state first, the options and window scales last."""
    return sock.getsockopt(IPPROTO_TCP, socket.TCP_INFO, 7)


def _events(sock: socket.socket) -> int:
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return sum(events for _, events in poll.poll(0))


def _count(sock: socket.socket, request: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(sock, request, bytes(4)))[0])
