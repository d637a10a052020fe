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
from decamp.executors.linux import as_user, processes, safe_open
from decamp.executors.methods.criu import protobuf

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
                    names.add(name_of_terminal(Path(f"/proc/{pid}/fd/{fd}")))
    return sorted(names)


def name_of_terminal(link: Path) -> str:
    status = link.stat()
    return f"tty[{status.st_rdev:x}:{status.st_dev:x}]"


def close_connections(images: Path) -> None:
    """Amend a dump, so that each connection to the outside looks as if its peer had closed it."""
    with protobuf.amending(images / "files.img") as entries:
        socks = protobuf.files(entries, "usk")
        own, gone = {sock.ino for sock in socks if not sock.uflags & _ANOTHERS}, set()
        for sock in socks:
            if sock.type != socket.SOCK_DGRAM and sock.peer and sock.peer not in own:
                gone.add(sock.peer)
                # An accepted connection has its listener's name, which it must not bind again.
                for field in ("file_perms", "name_dir", "deleted"):
                    sock.ClearField(field)
                sock.name, sock.peer, sock.shutdown = b"", 0, _BOTH_WAYS
        _remove(entries, gone)


def disconnect_absent(images: Path, owner: Owner, root: Path | None = None) -> None:
    """Amend an image's datagram sockets whose service, such as syslog, this node does not have.

    Call it from a thread in the job's network. The job's next send fails, as after a restart of
    the service. CRIU connects as root, so a service that is closed to the owner counts as absent.
    `root` leads to the job's root, if its mounts are not ours.
    """
    with protobuf.amending(images / "files.img") as entries:
        socks = protobuf.files(entries, "usk")
        others = (it for it in socks if it.uflags & _ANOTHERS)
        absent = {it.ino for it in others if not _listens(it.name, owner, root)}
        for sock in socks:
            if sock.peer in absent:
                sock.peer = 0
        _remove(entries, absent)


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


def _remove(entries: list[protobuf.Message], sockets: set[int]) -> None:
    entries[:] = [it for it in entries if not (it.HasField("usk") and it.usk.ino in sockets)]


def _listens(name: bytes, owner: Owner, root: Path | None) -> bool:
    path = name.partition(b"\0")[0]  # An abstract name begins with a NUL.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        if root and path:
            found = stack.enter_context(safe_open.opened(os.fsdecode(path), root=root, by=owner))
            path = bytes(found.path)
        with as_user.of(owner), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(path or name)
        return True
    return False
