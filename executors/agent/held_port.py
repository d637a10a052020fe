"""The listening sockets that a node holds in place of a suspended job's."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter

from decamp.executors.linux import tcp
from decamp.executors.linux.socket_table import TcpSocket

_BACKLOG = 128


@dataclass(frozen=True, order=True)
class Binding:
    """Where one of a job's sockets listened."""

    host: str
    v6_only: bool = False
    interface: str = ""

    @classmethod
    def of(cls, sock: TcpSocket) -> Self:
        interface = socket.if_indextoname(sock.interface) if sock.interface else ""
        return cls(sock.local[0], sock.v6_only, interface)

    @property
    def is_local(self) -> bool:
        return self.interface == "lo" or tcp.is_loopback((self.host, 0))


BINDINGS: TypeAdapter[tuple[Binding, ...]] = TypeAdapter(tuple[Binding, ...])


def listen(bindings: Iterable[Binding], port: int) -> list[socket.socket]:
    """Listen on all of the addresses, or raise OSError and hold none. It blocks."""
    # The job's closed connections would keep the port for a minute, unless it had SO_REUSEADDR.
    for local, peer in tcp.closed_connections():
        if local[1] == port:
            tcp.could_connect(local, peer)
    with contextlib.ExitStack() as stack:
        socks = []
        for binding in bindings:
            sock = stack.enter_context(socket.socket(tcp.family((binding.host, port))))
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if sock.family == socket.AF_INET6:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, binding.v6_only)
            if binding.interface:
                name = binding.interface.encode()
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, name)
            sock.bind((binding.host, port))
            sock.listen(_BACKLOG)
            socks.append(sock)
        stack.pop_all()
        return socks


def share(socks: Iterable[socket.socket], shared: bool) -> None:
    """Let CRIU bind the port beside us. It sets SO_REUSEPORT on every socket while it binds."""
    for sock in socks:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)


def arrivals(sock: socket.socket) -> Iterator[socket.socket]:
    """Accept the clients that are queued now."""
    for _ in range(2 * _BACKLOG):
        try:
            client, _ = sock.accept()
        except OSError:
            return
        client.setblocking(False)
        yield client
