"""Checks the paths that CRIU is about to open, create and remove as root.

CRIU follows no link (see `symlinks`). So sockets are given their real paths, and a link on any
other path is refused here, where the message can name it.
"""

import contextlib
import errno
import fcntl
import os
import socket
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from decamp.events.manifest import escape
from decamp.events.model import Owner
from decamp.events.reports import FailureKind
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, processes, tcp
from decamp.executors.linux.descriptors import opened
from decamp.executors.methods.criu import protobuf
from decamp.executors.protocol.failures import Failed

_SIOCUNIXFILE = 0x89E0
_LONGEST_NAME = 107
_ANOTHERS = 1
"""CRIU's flag for an external socket, which the job only sends to."""
_SHORTCUTS = sandbox.HOME / "sockets"
"""Our own links, to folders whose real paths are too long for a socket's name."""
_DELETED_SOCKET = sandbox.HOME / "deleted-socket"
"""The path for a deleted socket whose folder the owner cannot write. Nothing uses its name."""


def confine_sockets(images: Path, pids: Iterable[int]) -> None:
    """Rename a container's Unix sockets in a dump to their paths under ROOT.

    CRIU binds by host paths, so they would otherwise be restored where no client finds them.
    """
    holders = {
        target: (pid, fd) for pid in pids for fd, target in processes.descriptors(pid).items()
    }
    with protobuf.amending(images / "files.img") as entries:
        for sock in protobuf.files(entries, "usk"):
            name, holder = sock.name.partition(b"\0")[0], holders.get(f"socket:[{sock.ino}]")
            if name.startswith(b"/") and holder and (found := _bound_elsewhere(name, *holder)):
                (real, status), rights = found, sock.file_perms
                rights.mode, rights.uid, rights.gid = status.st_mode, status.st_uid, status.st_gid
                sock.name = real + b"\0"
                sock.ClearField("deleted")
            elif (path := Path(os.fsdecode(name))).is_relative_to(_SHORTCUTS):
                _move(sock, _real(path))


def refuse_links(images: Path, existing: Collection[str], replaced: Collection[str]) -> None:
    """Raise if a link is on a path that CRIU opens. `existing` has the undeleted ones, escaped."""
    paths = set()
    for file in protobuf.files(protobuf.read_all(images / "files.img"), "reg"):
        path = Path(os.fsdecode(file.name))
        if str(path) not in replaced and not path.is_relative_to(sandbox.ROOT / "proc"):
            may_be_a_link = file.flags & os.O_PATH
            paths |= {*path.parents}
            paths |= {path} if escape(file.name) in existing and not may_be_a_link else set()
    if links := sorted(filter(os.path.islink, map(str, paths))):
        names = ", ".join(map(sandbox.outside, links[:5]))
        message = f"on this node, links lie on paths that the job had open: {names}; remove them"
        raise Failed("paths_redirected", message)


def admit_sockets(images: Path, owner: Owner) -> None:
    """Check and resolve the Unix socket paths, since CRIU replaces whatever it finds at one."""
    with protobuf.amending(images / "files.img") as entries:
        for sock in protobuf.files(entries, "usk"):
            if name := sock.name.partition(b"\0")[0]:
                path = Path(os.fsdecode(sock.name_dir), os.fsdecode(name))
                real = _admit(path, sock, owner)
                if real != path or len(name) > _LONGEST_NAME:
                    _move(sock, _shortened(real))


def _admit(path: Path, sock: protobuf.Message, owner: Owner) -> Path:
    """Return a path without links, at which CRIU is to find or make the socket."""
    if sock.uflags & _ANOTHERS:
        return Path(os.path.realpath(path))
    real = _real(path)
    if sock.deleted:
        if not _may_write(next(filter(os.path.exists, real.parents)), owner):
            return _DELETED_SOCKET
    else:
        _provide_folder(real, owner)
        if not _may_write(real.parent, owner):
            known = sandbox.outside(str(path))
            message = f"the job listens on {known}, which user {owner.uid} cannot make on this node"
            raise Failed("paths_redirected", message)
    _refuse_taken(real, owner)
    return real


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path.parent), path.name)


def _move(sock: protobuf.Message, path: Path) -> None:
    sock.ClearField("name_dir")
    sock.name = bytes(path) + b"\0"


def _shortened(path: Path) -> Path:
    if len(bytes(path)) <= _LONGEST_NAME:
        return path
    _SHORTCUTS.mkdir(exist_ok=True)
    (shortcut := _SHORTCUTS / str(len(list(_SHORTCUTS.iterdir())))).symlink_to(path.parent)
    return shortcut / path.name


def _bound_elsewhere(name: bytes, pid: int, fd: int) -> tuple[bytes, os.stat_result] | None:
    """Return a socket's real path and status, if its name does not lead there on the host."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        sock = stack.enter_context(tcp.borrow(pid, fd))
        stack.callback(os.close, file := fcntl.ioctl(sock, _SIOCUNIXFILE))
        real, status = Path(f"/proc/self/fd/{file}").readlink(), os.fstat(file)
        with contextlib.suppress(OSError):
            if os.path.samestat(Path(os.fsdecode(name)).stat(), status):
                return None
        if os.path.samestat(real.lstat(), status) and len(bytes(real)) <= _LONGEST_NAME:
            return bytes(real), status
    return None


def _provide_folder(path: Path, owner: Owner) -> None:
    """Create a socket's missing folder, such as Python's multiprocessing makes under /tmp."""
    with _as_owner(path.parent, owner) as folder, contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True)


def _may_write(folder: Path, owner: Owner) -> bool:
    with _as_owner(folder, owner) as reached:
        return os.access(reached, os.W_OK, effective_ids=True)


@contextlib.contextmanager
def _as_owner(path: Path, owner: Owner) -> Iterator[Path]:
    """Take the owner's rights, and yield another name for the path: ROOT is closed to the owner."""
    start = sandbox.ROOT if path.is_relative_to(sandbox.ROOT) else Path("/")
    with opened(start, os.O_PATH) as root, as_user.of(owner):
        yield Path(f"/proc/self/fd/{root}", path.relative_to(start))


def _refuse_taken(path: Path, owner: Owner) -> None:
    listens = f"the job listens on {sandbox.outside(str(path))}, and on this node"
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError),
        opened(path, os.O_PATH | os.O_NOFOLLOW) as found,
    ):
        status = os.fstat(found)
        if not stat.S_ISSOCK(status.st_mode) or status.st_uid != owner.uid:
            message = f"{listens} something else lies there; move it away"
            raise Failed("paths_redirected", message)
        # A datagram probe sends nothing and is never accepted.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex(f"/proc/self/fd/{found}") != errno.ECONNREFUSED:
                raise Failed(
                    "restore_failed", f"{listens} another process does", FailureKind.TRANSIENT
                )
