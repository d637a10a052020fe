"""Fixes the sockets that CRIU could not bind again as they were, before a restore."""

import contextlib
import errno
import re
import secrets
import socket
import struct
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from decamp.executors.linux import tcp
from decamp.executors.methods.criu import protobuf

_WORD = struct.Struct("=I")
_NAMESPACE_IN_CUDAS = re.compile(rb"(?<=^\0cuda-uvmfd-)\d+")
_FIRST_NAMESPACE = 0xE0000000
"""The kernel numbers no namespace below this."""
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


def readdress(images: Path, *hosts: str) -> list[str]:
    """Rebind sockets from the old node's address to this one's, as gloo's listeners need.

    Call it from a thread in the job's network. It returns a line for each change.
    """
    changes = []
    with protobuf.amending(images / "files.img") as entries:
        for sock in _bound(entries):
            family = socket.AddressFamily(sock.family)
            old = socket.inet_ntop(family, b"".join(map(_WORD.pack, sock.src_addr)))
            if _lacks(family, old):
                new = _own_address(family, hosts)
                changes.append(f"port {sock.src_port} of {old} is now on {new}")
                words = _WORD.iter_unpack(socket.inet_pton(family, new))
                sock.src_addr[:] = [word for (word,) in words]
    return changes


def ports(images: Path) -> dict[int, int]:
    """Return the ports that CRIU will bind, by its ids for their sockets."""
    return {sock.id: sock.src_port for sock in _bound(protobuf.read_all(images / "files.img"))}


def free_ports(images: Path) -> None:
    """Clear the TIME_WAIT connections by which a killed run keeps the job's ports for a minute.

    Call it from a thread in the job's network.
    """
    wanted = set(ports(images).values())
    for local, peer in tcp.closed_connections() if wanted else ():
        if local[1] in wanted:
            tcp.could_connect(local, peer)  # This evicts the old connection.


def rename_cudas(images: Path) -> None:
    """Give CUDA's abstract sockets new names, so that they collide with no other job's.

    A name has the pid and the number of the first PID namespace, and both get reused. A new job's
    CUDA would not start with its name taken. The socket only shares GPU handles, which no image
    holds.
    """
    unused = defaultdict[bytes, bytes](lambda: b"%d" % secrets.randbelow(_FIRST_NAMESPACE))
    with protobuf.amending(images / "files.img") as entries:
        for sock in protobuf.files(entries, "usk"):
            sock.name = _NAMESPACE_IN_CUDAS.sub(lambda space: unused[space[0]], sock.name)


def _bound(entries: list[protobuf.Message]) -> list[protobuf.Message]:
    return [it for it in protobuf.files(entries, "isk") if it.src_port and not it.dst_port]


def _own_address(family: socket.AddressFamily, hosts: Sequence[str]) -> str:
    addresses: list[str] = []
    for host in hosts:
        with contextlib.suppress(OSError, UnicodeError):
            found = socket.getaddrinfo(host, None, family, flags=socket.AI_V4MAPPED)
            addresses += (str(address[0]) for *_, address in found)
    # Of a pod's two addresses, the one of the socket's own family comes first.
    addresses.sort(key=lambda each: each.startswith("::ffff:"))
    return next((each for each in addresses if not _lacks(family, each)), _LOOPBACK[family])


def _lacks(family: socket.AddressFamily, address: str) -> bool:
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL
    return False
