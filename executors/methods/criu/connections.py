"""Saves and restores the TCP connections within a job, and those of its own address.

CRIU keeps all of a job's connections or none, and reopens them as it restores. So it closes all,
and these are put back into the same sockets at activation. Until then the job has no connection.
"""

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from decamp.events.reports import FailureKind
from decamp.executors.isolation.network import Network
from decamp.executors.linux import processes, tcp
from decamp.executors.linux.tcp import Address, End
from decamp.executors.protocol.failures import Failed

FILE = "connections.json"
"""The file of saved connections, in an image that has any."""

_GONE = 0
"""The pid given to an end that has closed, leaving unread data at the other end."""
_FIRST_WINDOW = 65535


class Connections(BaseModel):
    v: Literal[1] = 1
    inner: list[tuple[End, End]] = []
    outer: list[End] = []

    @classmethod
    def read(cls, pids: Iterable[int], address: str | None) -> "Connections":
        """Read the connections of stopped processes. With an `address`, its link must be down."""
        try:
            ends = list(_find(pids))
            outer_pids = {end.pid: pid for pid, end in ends}
            by_route = {_route(end.local, end.peer): end for _, end in ends}
            wanted = [end for _, end in ends if _is_kept(end, by_route, address)]
            # Bytes still flow over loopback. In this order, each is seen at one end or at both.
            for read in (tcp.read_sending, tcp.read_receiving):
                for end in wanted:
                    with tcp.borrow(outer_pids[end.pid], end.fd) as sock:
                        read(sock, end)
        except OSError as error:
            if error.errno == errno.ENOSYS:  # Before Linux 5.6.
                return cls()
            raise _failed("read", error) from error
        found = cls()
        for end in wanted:
            if other := by_route.get(_route(end.peer, end.local)):
                if (end.pid, end.fd) < (other.pid, other.fd):
                    found.inner.append((_afresh(end, other), _afresh(other, end)))
            elif _host(end.local) == address != _host(end.peer):
                found.outer.append(end)
            elif end.peer_ended and end.received:
                other = _stand_in(end)
                found.inner.append((_afresh(end, other), _afresh(other, end)))
        return found

    @classmethod
    def take_from(cls, folder: Path) -> "Connections":
        if not (path := folder / FILE).exists():
            return cls()
        found = cls.model_validate_json(path.read_bytes())
        path.unlink()
        return found

    def write_to(self, folder: Path) -> None:
        if self.inner or self.outer:
            (folder / FILE).write_text(self.model_dump_json())

    def keep_only(self, peers: Collection[str | None]) -> None:
        self.outer = [end for end in self.outer if _host(end.peer) in peers]

    def revive(self, pids: Mapping[int, int], network: Network) -> None:
        """Reconnect the sockets of restored, stopped processes, and then bring the link up."""
        try:
            for pair in self.inner:
                with network.entered(), contextlib.ExitStack() as stack:
                    if not all(tcp.could_connect(end.local, end.peer) for end in pair):
                        _reroute(*pair)
                    socks = [stack.enter_context(_socket_of(end, pids)) for end in pair]
                    for step in (tcp.connect, tcp.resume):
                        for sock, end in zip(socks, pair, strict=True):
                            step(sock, end)
            self._each_outer(tcp.connect, pids)
            network.up()
            self._each_outer(tcp.resume, pids)
        except OSError as error:
            raise _failed("restore", error) from error

    def _each_outer(
        self, step: Callable[[socket.socket, End], None], pids: Mapping[int, int]
    ) -> None:
        for end in self.outer:
            with _socket_of(end, pids) as sock:
                step(sock, end)


def _find(pids: Iterable[int]) -> Iterator[tuple[int, End]]:
    seen = set()
    for pid in pids:
        for fd, target in processes.descriptors(pid).items():
            if target.startswith("socket:") and target not in seen:
                seen.add(target)
                with tcp.borrow(pid, fd) as sock:
                    route = tcp.route(sock)
                if route:
                    inner_pid = processes.inner_pid(pid)
                    yield pid, End(pid=inner_pid, fd=fd, local=route[0], peer=route[1])


def _is_kept(end: End, by_route: Collection[tuple[Address, Address]], address: str | None) -> bool:
    """Whether to save this end. A closed local peer counts, as it may have been the job's."""
    here, there = _host(end.local), _host(end.peer)
    return _route(end.peer, end.local) in by_route or here in (address, there)


def _host(address: Address) -> str:
    """Return an address's host, without the prefix that an IPv6 socket gives an IPv4 peer."""
    return address[0].removeprefix("::ffff:") if "." in address[0] else address[0]


def _route(start: Address, to: Address) -> tuple[Address, Address]:
    return (_host(start), start[1]), (_host(to), to[1])


def _afresh(end: End, other: End) -> End:
    """Reset one end of an inner connection, to resend all that the other has not read."""
    arrived = (other.received_to - end.sent_from) % tcp.WRAP
    fresh = {
        "unsent": other.received + (end.sent + end.unsent)[arrived:],
        "sent": b"",
        "received": b"",
        "peer_ended": False,
        "received_to": other.sent_from,
        "window": (other.sent_from, *[_FIRST_WINDOW] * 3, other.sent_from),
    }
    return end.model_copy(update=fresh | ({"unsent": b""} if other.pid == _GONE else {}))


def _stand_in(end: End) -> End:
    scales = end.options[tcp.SCALES]
    return End(
        pid=_GONE,
        fd=0,
        local=end.peer,
        peer=end.local,
        options=end.options | {tcp.SCALES: scales >> 16 | (scales & 0xFFFF) << 16},
        sent_from=end.received_to,
        ended=True,
    )


def _reroute(one: End, other: End) -> None:
    """Move a connection to loopback and new ports, when its address or ports are unavailable."""
    with socket.socket() as first, socket.socket() as second:
        for end, spare in ((one, first), (other, second)):
            spare.bind(("127.0.0.1", 0))
            end.local = end.local[0], spare.getsockname()[1]
    for end, far in ((one, other), (other, one)):
        host = "::1"
        if ipaddress.ip_address(_host(end.local)).version == 4:
            host = "::ffff:127.0.0.1" if ":" in end.local[0] else "127.0.0.1"
        end.local, end.peer = (host, end.local[1]), (host, far.local[1])


def _socket_of(end: End, pids: Mapping[int, int]) -> socket.socket:
    if end.pid == _GONE:
        return socket.socket(tcp.family(end.local))
    return tcp.borrow(pids[end.pid], end.fd)


def _failed(verb: str, error: OSError) -> Failed:
    message = f"cannot {verb} the job's TCP connections: {error.strerror}"
    return Failed("connections_failed", message, FailureKind.TRANSIENT)
