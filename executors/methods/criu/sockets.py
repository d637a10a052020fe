"""Sockets that CRIU could not bind again as they were, and what is done about each beforehand."""

import errno
import re
import secrets
import socket
import struct
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from decamp.executors.linux import tcp
from decamp.executors.methods.criu import protobuf

_WORD = struct.Struct("=I")
_INET_SOCKET, _UNIX_SOCKET = 4, 16
_ID, _FAMILY, _PORT, _PEER_PORT, _ADDRESS = 1, 3, 7, 8, 11
_NAME = 11
_NAMESPACE_IN_CUDAS = re.compile(rb"(?<=^\0cuda-uvmfd-)\d+")
_FIRST_NAMESPACE = 0xE0000000
"""The kernel numbers no namespace below this."""
_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


def readdress(images: Path, host: str) -> list[str]:
    """Move to this node those on an address of the last: gloo listens on its host's own.

    Call it from a thread in the job's network. It returns a line for each change.
    """
    changes = list[str]()
    _amend(images, _INET_SOCKET, lambda record: _moved(record, host, changes))
    return changes


def ports(images: Path) -> dict[int, int]:
    """Those that CRIU will bind, by its ids for their sockets."""
    records = (protobuf.part(it, _INET_SOCKET) for it in protobuf.read_all(images / "files.img"))
    sockets = map(protobuf.numbers, filter(None, records))
    return {it[_ID]: it[_PORT] for it in sockets if it[_PORT] and not it[_PEER_PORT]}


def free_ports(images: Path) -> None:
    """A copy that was killed on this machine leaves connections that keep its ports for a minute.

    Call it from a thread in the job's network.
    """
    wanted = set(ports(images).values())
    for local, peer in tcp.closed_connections() if wanted else ():
        if local[1] in wanted:
            tcp.could_connect(local, peer)  # The kernel then gives up the old one.


def rename_cudas(images: Path) -> None:
    """Each CUDA process listens under its pid and the number of its first pid namespace.

    Jobs have the same pids, and the kernel reuses those numbers. So the name may be taken here, or
    later be wanted by a new job, whose CUDA would then not start. It serves only to share GPU
    handles, which no image holds.
    """
    unused = defaultdict[bytes, bytes](lambda: b"%d" % secrets.randbelow(_FIRST_NAMESPACE))

    def renamed(record: bytes) -> bytes | None:
        was = protobuf.part(record, _NAME)
        name, count = _NAMESPACE_IN_CUDAS.subn(lambda space: unused[space[0]], was)
        return protobuf.replace(record, _NAME, name) if count else None

    _amend(images, _UNIX_SOCKET, renamed)


def _amend(images: Path, kind: int, change: Callable[[bytes], bytes | None]) -> None:
    entries = list(protobuf.read_all(path := images / "files.img"))
    for number, entry in enumerate(entries):
        if (old := protobuf.part(entry, kind)) and (new := change(old)):
            entries[number] = protobuf.replace(entry, kind, new)
    protobuf.write_all(path, entries)


def _moved(record: bytes, host: str, changes: list[str]) -> bytes | None:
    facts = protobuf.numbers(record)
    family, port = socket.AddressFamily(facts[_FAMILY]), facts[_PORT]
    if not port or facts[_PEER_PORT]:
        return None
    words = (value for number, value, _ in protobuf.fields(record) if number == _ADDRESS)
    old = socket.inet_ntop(family, b"".join(map(_WORD.pack, words)))
    if not _lacks(family, old):
        return None
    new = _own_address(family, host)
    changes.append(f"port {port} of {old} is now on {new}")
    packed = _WORD.iter_unpack(socket.inet_pton(family, new))
    address = b"".join(protobuf.field(_ADDRESS, *each) for each in packed)
    return protobuf.without(record, _ADDRESS) + address


def _own_address(family: socket.AddressFamily, host: str) -> str:
    try:
        found = socket.getaddrinfo(host, None, family, flags=socket.AI_V4MAPPED)
    except (OSError, UnicodeError):
        found = []
    addresses = (str(address[0]) for *_, address in found)
    return next((each for each in addresses if not _lacks(family, each)), _LOOPBACK[family])


def _lacks(family: socket.AddressFamily, address: str) -> bool:
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind((address, 0))
    except OSError as error:
        return error.errno == errno.EADDRNOTAVAIL
    return False
