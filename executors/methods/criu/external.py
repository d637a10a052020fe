"""Unix connections and terminals that lead out of the job, and that a restore finds closed.

The other end is a service of the node, such as sssd, or a client, such as tmux's. CRIU refuses
these unless it is told of each. The job that is dumped keeps them.
"""

import contextlib
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.linux import as_user, processes
from decamp.executors.methods.criu import protobuf

_UNIX_SOCKET = 16
_INODE, _TYPE, _FLAGS, _PEER, _NAME, _SHUTDOWN = 2, 3, 6, 8, 11, 12
_OF_ITS_NAME = (13, 14, 15)
_ANOTHERS, _BOTH_WAYS = 1, 3


def sockets(pids: Iterable[int]) -> list[str]:
    """Return CRIU's names for all sockets. It looks up only those whose peer is outside."""
    held = {target for pid in pids for target in processes.open_files(pid)}
    return [each.replace("socket:", "unix") for each in held if each.startswith("socket:")]


def terminals(pids: Iterable[int]) -> list[str]:
    """Return CRIU's names for the terminals that were opened outside the sandbox."""
    names = set()
    for pid in pids:
        for fd, target in processes.descriptors(pid).items():
            if target.startswith("/dev/pts/"):
                with contextlib.suppress(OSError):
                    status = Path(f"/proc/{pid}/fd/{fd}").stat()
                    names.add(f"tty[{status.st_rdev:x}:{status.st_dev:x}]")
    return sorted(names)


def close_connections(images: Path) -> None:
    """Amend a dump, so that each connection to the outside looks as if its peer had closed it."""
    entries = list(protobuf.read_all(images / "files.img"))
    records = [protobuf.part(entry, _UNIX_SOCKET) for entry in entries]
    facts = list(map(protobuf.numbers, records))
    own = {each[_INODE] for each in facts if each and not each[_FLAGS] & _ANOTHERS}
    gone = set()
    for number, each in enumerate(facts):
        if each and each[_TYPE] != socket.SOCK_DGRAM and each[_PEER] and each[_PEER] not in own:
            gone.add(each[_PEER])
            entries[number] = protobuf.replace(
                entries[number], _UNIX_SOCKET, _closed(records[number])
            )
    _write_without(images, entries, gone)


def disconnect_absent(images: Path, owner: Owner) -> None:
    """Amend an image's datagram sockets whose service, such as syslog, this node does not have.

    Call it from a thread in the job's network. The job's next send fails, as after a restart of
    the service. CRIU connects as root, so a service that is closed to the owner counts as absent.
    """
    entries = list(protobuf.read_all(images / "files.img"))
    records = [protobuf.part(entry, _UNIX_SOCKET) for entry in entries]
    facts = list(map(protobuf.numbers, records))
    with as_user.of(owner):
        absent = {
            each[_INODE]
            for record, each in zip(records, facts, strict=True)
            if each and each[_FLAGS] & _ANOTHERS and not _listens(protobuf.part(record, _NAME))
        }
    for number, each in enumerate(facts):
        if each.get(_PEER) in absent:
            record = protobuf.replace(records[number], _PEER, 0)
            entries[number] = protobuf.replace(entries[number], _UNIX_SOCKET, record)
    _write_without(images, entries, absent)


@contextlib.contextmanager
def stand_ins(names: Iterable[str]) -> Iterator[dict[str, int]]:
    """Provide a new terminal for each name, and hang them all up afterwards."""
    with contextlib.ExitStack() as stack:
        opened = {}
        for name in names:
            master, opened[name] = os.openpty()
            stack.callback(os.close, master)
            stack.callback(os.close, opened[name])
        yield opened


def _write_without(images: Path, entries: list[bytes], sockets: set[int]) -> None:
    def is_kept(entry: bytes) -> bool:
        return protobuf.numbers(protobuf.part(entry, _UNIX_SOCKET)).get(_INODE) not in sockets

    if sockets:
        protobuf.write_all(images / "files.img", filter(is_kept, entries))


def _listens(name: bytes) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        probe.connect(name.partition(b"\0")[0] or name)  # An abstract name begins with a NUL.
        return True
    return False


def _closed(record: bytes) -> bytes:
    """An accepted connection bears its listener's name, which it must not bind again."""
    for number in _OF_ITS_NAME:
        record = protobuf.without(record, number)
    record = protobuf.replace(record, _NAME, b"")
    for number, value in ((_PEER, 0), (_SHUTDOWN, _BOTH_WAYS)):
        record = protobuf.replace(record, number, value)
    return record
