"""A copy-on-write view of the whole host, in which a drill can do no harm.

CRIU reopens files, makes deleted ones anew, binds sockets, fills FIFOs and takes locks, all by the
paths that the live job uses. Behind an overlay each is another inode, and what is written stays in
memory that goes with the mount namespace.
"""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from decamp.executors.isolation import sandbox
from decamp.executors.linux import init
from decamp.executors.runtimes import rootfs

_OF_THE_KERNEL = tuple(map(Path, ("/proc", "/sys", "/dev")))
_SHM = Path("/dev/shm")
_PTMX = os.makedev(5, 2)
_MNT_DETACH = 2
_SMALL = 1024**2


def enter(folder: Path, room: int) -> None:
    """Move this process into an overlay of the host, in which it may write `room` bytes.

    It needs one thread and its own mount namespace. `folder` ends up empty, fit for an upper layer.
    """
    mounts, scratch = rootfs.mount_points(), sandbox.HOME
    sandbox.mount("tmpfs", scratch, "tmpfs", 0, f"mode=700,size={room}")
    (root := scratch / "root").mkdir()
    _shadow(Path("/"), root, scratch / "0")
    sandbox.mount("proc", root / "proc", "proc", 0)
    sandbox.mount("/sys", root / "sys", None, init.MS_BIND | init.MS_REC)
    sandbox.mount("tmpfs", root / "dev", "tmpfs", 0, "mode=755")
    rootfs.fill_dev(root / "dev")
    (ptmx := root / "dev/ptmx").unlink()  # It is a device on a host, and a restore follows no link.
    os.mknod(ptmx, stat.S_IFCHR, _PTMX)
    ptmx.chmod(0o666)
    for number, (path, kind) in enumerate(sorted(mounts.items())[1:], 1):
        of_files = path.is_relative_to(_SHM) or not any(map(path.is_relative_to, _OF_THE_KERNEL))
        if of_files and kind != "autofs":
            with contextlib.suppress(OSError):  # It is left out, and missed only if it is needed.
                _shadow(path, root / path.relative_to("/"), scratch / str(number))
    for each in (plain := scratch / "plain", at := root / folder.relative_to("/")):
        each.mkdir(mode=0o700)
    sandbox.mount(str(plain), at, None, init.MS_BIND)
    os.chdir(root)
    init.call("pivot_root", ".", ".")
    init.call("umount2", ".", _MNT_DETACH)
    os.chdir("/")


def empty(file: Path) -> None:
    """Replace a file by an empty one, since the overlay would copy all of it on a write."""
    with contextlib.suppress(OSError):
        if (real := file.resolve()).is_file():
            (new := real.with_name(f".{os.urandom(8).hex()}")).touch()
            rootfs.take_after(new, real)
            new.replace(real)


def _shadow(path: Path, at: Path, layers: Path) -> None:
    layers.mkdir()
    upper, work = layers / "upper", layers / "work"
    if path.is_dir():
        upper.mkdir()
        work.mkdir()
        rootfs.take_after(upper, path)
        rootfs.overlay(path, upper, work, at)
    elif path.is_file() and path.stat().st_size < _SMALL:  # Such as a container's /etc/hosts.
        shutil.copy2(path, upper)
        rootfs.take_after(upper, path)
        sandbox.mount(str(upper), at, None, init.MS_BIND)
