"""The sandbox: the host's files, with a /proc of the job's own and the node's secrets covered.

The shim takes a mount namespace, binds the whole host under ROOT and confines the job there. CRIU
runs in that same namespace, so it records no mounts, only paths under ROOT. The target builds its
sandbox from its own mounts, which may be quite different, and automounts keep working.
"""

import contextlib
import errno
import os
import subprocess
from collections.abc import Container, Iterable
from pathlib import Path
from typing import BinaryIO

from decamp.events.model import JobSpec, Owner
from decamp.executors.isolation.launch import INIT, INIT_ENV
from decamp.executors.linux import as_user, init, privileges
from decamp.executors.linux.descriptors import opened
from decamp.executors.protocol.failures import Failed

HOME = Path("/run/decamp-sandbox")
"""The sandbox's folder, empty on the host. A job sees its handshake here. Images hold this path."""
ROOT = HOME / "root"
HOST_SHM, SHM = Path("/dev/shm"), HOME / "shm"
"""`SHM` is the job's /dev/shm by a path outside ROOT, which a container's owner cannot redirect."""
_TERMINALS, _TTY_GROUP = Path("/dev/pts"), 5


def obstacle() -> str | None:
    """Return why jobs cannot be sandboxed on this machine, or None if they can."""
    if os.geteuid() != 0:
        return "namespaces need root; run the executor as root"
    if not privileges.may_change_user():
        return "root has lost its capabilities here; in a container, give it full privileges"
    try:
        HOME.mkdir(exist_ok=True)
    except OSError as error:
        return f"cannot create {HOME}: {error.strerror}; make {HOME.parent} writable"
    probe = subprocess.run([*INIT, "probe"], capture_output=True, text=True, env=INIT_ENV)
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("] ")[2]
        return f"cannot create namespaces ({cause}); in a container, give it full privileges"
    return None


def enter() -> None:
    """Move the calling thread to a mount namespace in which ROOT is an empty folder."""
    HOME.mkdir(exist_ok=True)
    init.call("unshare", init.CLONE_NEWNS)
    mount(None, Path("/"), None, init.MS_REC | init.MS_SLAVE)
    mount("tmpfs", HOME, "tmpfs", 0, "mode=700")
    mount(None, HOME, None, init.MS_UNBINDABLE)
    ROOT.mkdir()


def build(handshake: Path, hidden: Iterable[Path], log: Path, earlier_shm: Container[int]) -> None:
    """Move the calling thread to a mount namespace that has the sandbox under ROOT."""
    try:
        enter()
        mount("/", ROOT, None, init.MS_BIND | init.MS_REC)
        for path in hidden:
            cover(inside(path))
        mount(str(handshake), inside(HOME), None, init.MS_BIND)
        if HOST_SHM.is_dir() and not HOST_SHM.is_symlink():
            give_shm(earlier_shm)
        if _TERMINALS.is_dir() and not log.is_relative_to(_TERMINALS):
            _give_terminals()
    except OSError as error:
        raise Failed("sandbox_failed", f"cannot build the job's sandbox: {error}") from error


def give_shm(not_on: Container[int]) -> None:
    """Give the job a /dev/shm of its own, on none of these devices."""
    SHM.mkdir()
    _mount_shm()
    while SHM.stat().st_dev in not_on:  # The covered one keeps its device in use.
        _mount_shm()
    mount(str(SHM), ROOT / "dev/shm", None, init.MS_BIND)


def _mount_shm() -> None:
    mount("tmpfs", SHM, "tmpfs", init.MS_NOSUID_NODEV, "mode=1777")


def _give_terminals() -> None:
    """Mount a private devpts, since CRIU restores a terminal under a number that may be taken."""
    options = f"newinstance,ptmxmode=666,mode=620,gid={_TTY_GROUP}"
    mount("devpts", inside(_TERMINALS), "devpts", 0, options)
    # A plain /dev/ptmx serves the `pts` beside it, but a bound one serves the host's.
    if (ptmx := inside(Path("/dev/ptmx"))).stat().st_dev == _TERMINALS.stat().st_dev:
        mount(str(inside(_TERMINALS) / "ptmx"), ptmx, None, init.MS_BIND)


def share_shm() -> None:
    """Remove the job's private /dev/shm, so that it sees the host's."""
    if has_own_shm():
        init.call("umount", str(ROOT / "dev/shm"))
        while SHM.is_mount():
            init.call("umount", str(SHM))
        SHM.rmdir()


def has_own_shm() -> bool:
    return SHM.exists()


def bind(source: int, path: str, owner: Owner) -> None:
    """Bind-mount an open file or folder over a sandbox path that the owner can write to."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, place := os.open(inside(Path(path)), os.O_PATH))
        point = Path(f"/proc/self/fd/{place}")
        with as_user.of(owner):  # Over /etc, say, it would fool set-id programs.
            if not os.access(point, os.W_OK, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        mount(f"/proc/self/fd/{source}", point, None, init.MS_BIND)


def inside(path: Path) -> Path:
    # Resolved out here, since an absolute link under ROOT would lead back out of it.
    return ROOT / path.resolve().relative_to("/")


def outside(path: str) -> str:
    """The host's name for a path that /proc shows for a sandboxed process."""
    return "/" + path.removeprefix(f"{ROOT}/").lstrip("/")


def mount_proc(pid: int) -> None:
    """Give the sandbox the /proc of an init that CRIU has made."""
    command = [*INIT, "mount_proc", str(ROOT), str(pid)]
    done = subprocess.run(command, capture_output=True, text=True, env=INIT_ENV)
    if done.returncode:
        cause = done.stderr.strip().rpartition("] ")[2]
        raise Failed("sandbox_failed", f"cannot mount the job's /proc: {cause}")


def open_log(spec: JobSpec, confined: bool = False) -> BinaryIO:
    """Open or create the log as its owner, in the sandbox if `confined`. CRIU never creates it."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    mode = 0o666 & ~spec.umask
    try:
        with opened(ROOT if confined else "/", os.O_PATH) as root, as_user.of(spec.owner):
            path = os.path.realpath(spec.log).lstrip("/")
            try:
                log = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=root)
            except FileExistsError:
                log = os.open(path, flags | os.O_CREAT, mode, dir_fd=root)
            else:
                with contextlib.suppress(OSError):  # Not every file system has modes.
                    os.fchmod(log, mode)  # The shim's own umask must not count.
    except OSError as error:
        message = f"user {spec.owner.uid} cannot append to the log {spec.log!r} on this node"
        raise Failed("bad_log", f"{message}: {error.strerror}") from None
    os.set_blocking(log, True)
    return os.fdopen(log, "ab", buffering=0)


def cover(path: Path) -> None:
    if path.is_dir():
        mount("tmpfs", path, "tmpfs", init.MS_RDONLY, "mode=0")
    elif path.exists():
        mount(os.devnull, path, None, init.MS_BIND)


def mount(source: str | None, at: Path, kind: str | None, flags: int, data: str = "") -> None:
    init.call("mount", source, str(at), kind, flags, data)
