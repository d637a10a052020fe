"""Passes a client's connection on to a server, byte for byte."""

import contextlib
import errno
import os
import select
import socket
import struct
from typing import Any

import anyio

from decamp.executors.linux import tcp

_PIECE = 256 * 1024
_CONNECT_WITHIN = 5.0
_PROBE_EVERY = 15
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)


def tune(sock: socket.socket) -> None:
    """Add no delay, and find out when a silent peer has vanished."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        sock.setsockopt(socket.IPPROTO_TCP, option, _PROBE_EVERY)


def has_finished(client: socket.socket) -> bool:
    """Whether it will send no more. Most such clients have gone, but `nc -N` awaits an answer."""
    return bool(_events(client))


def has_gone(client: socket.socket) -> bool:
    """Whether its connection is broken, or it has finished without sending anything."""
    if (events := _events(client)) & (select.POLLERR | select.POLLHUP):
        return True
    try:
        return bool(events) and not client.recv(1, socket.MSG_PEEK)
    except OSError:
        return True


async def connect_here(client: socket.socket) -> socket.socket:
    """Connect to the very address that the client did, now that the job has it again.

    The kernel then takes that address for the source too, so a remote client never comes from
    loopback, which many servers trust.
    """
    host, port, *scope = client.getsockname()
    address = tcp.plain((host, port))
    return await _connect(client, tcp.family(address), (*address, *scope * (":" in address[0])))


async def connect_to(client: socket.socket, endpoint: str) -> socket.socket:
    host, _, port = endpoint.rpartition(":")
    failure = OSError(errno.EHOSTUNREACH, f"{host} has no address")
    found = await anyio.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    for family, *_, address in found:
        try:
            if address[1] == client.getsockname()[1] and _is_own(family, address):
                raise OSError(errno.ELOOP, "that leads back to this node; check its --address")
            return await _connect(client, family, address)
        except OSError as error:
            failure = error
    raise failure


async def pass_on(client: socket.socket, server: socket.socket) -> None:
    """Copy both ways until both have finished, or either fails."""

    async def copy(source: socket.socket, sink: socket.socket) -> None:
        try:
            await _copy(source, sink)
        except OSError:
            for sock in (source, sink):  # Or half of a reply could pass for the whole.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)
            tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(copy, client, server)
        tasks.start_soon(copy, server, client)


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    while True:
        await anyio.wait_readable(source)
        try:
            rest = memoryview(source.recv(_PIECE))
        except BlockingIOError:
            continue
        if not rest:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
            return
        while rest:
            try:
                rest = rest[sink.send(rest, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                await anyio.wait_writable(sink)
            except ConnectionError:  # What the sink has answered so far is still passed on.
                return


async def _connect(client: socket.socket, family: int, address: tuple[Any, ...]) -> socket.socket:
    if tcp.is_loopback(address[:2]) and not tcp.is_loopback(client.getpeername()[:2]):
        raise OSError(errno.EACCES, "a remote client would seem to be a local one")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.socket(family))
        server.setblocking(False)
        tune(server)
        with contextlib.suppress(BlockingIOError):
            server.connect(address)
        with anyio.fail_after(_CONNECT_WITHIN):
            await anyio.wait_writable(server)
        if number := server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(number, os.strerror(number))
        stack.pop_all()
        return server


def _is_own(family: int, address: tuple[Any, ...]) -> bool:
    """Whether an address is this machine's. Connecting a UDP socket sends nothing."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return tcp.is_loopback(address[:2]) or probe.getsockname()[0] == address[0]


def _events(sock: socket.socket) -> int:
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return sum(events for _, events in poll.poll(0))
