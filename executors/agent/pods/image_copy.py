"""Moves the agent into a copy of its image, where its shims can outlive its container.

When a container is removed, so are its files, and in time its image's.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path

from decamp.executors.linux import init, mount_table, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.init import MS_BIND, MS_REC, call
from decamp.executors.linux.libc import AT_FDCWD, checked, libc
from decamp.executors.protocol.failures import ExecutorError
from decamp.executors.state.member_dir import discard

_MS_REMOUNT, _MS_PRIVATE, _MNT_DETACH = 0x20, 0x40000, 2
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_OPEN_TREE_CLONE, _AT_RECURSIVE, _MOVE_MOUNT_F_EMPTY_PATH = 1, 0x8000, 4
_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}
_CGROUPS = Path("/sys/fs/cgroup")
_NODE_NAMESPACES = Path("/proc/1/ns")


def is_entered(state: Path) -> bool:
    return any(each.samefile("/") for each in _folder(state).glob("*"))


def enter(state: Path) -> None:
    """Change the root of this process, which must have one thread and should then start anew."""
    _check(state)
    try:
        mounts = _outermost_mounts()
        _folder(state).mkdir(mode=0o700, exist_ok=True)
        with opened(_folder(state), os.O_RDONLY) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            cgroups = _leave_container()
            remove_unused(state, but=(name := _name_of_build(state)))
            _pivot(_copy(state, name), mounts, cgroups)
    except OSError as error:
        raise ExecutorError(
            f"cannot move into a copy of the image in {state}: {error}; "
            "the agent's pod must be privileged, and that folder needs room for the copy"
        ) from None


def remove_unused(state: Path, but: str = "") -> None:
    """Remove the copies that are no process's root."""
    used = set()
    for process in processes.stats():
        with contextlib.suppress(OSError):
            used.add(_identity(Path(f"/proc/{process.pid}/root")))
    for copy in _folder(state).glob("*"):
        if copy.name != but and _identity(copy) not in used:
            discard(copy.rename(copy.with_suffix(".old")))  # Half a copy must not pass for one.


def _folder(state: Path) -> Path:
    return state / "images"


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _check(state: Path) -> None:
    if os.geteuid() != 0:
        raise ExecutorError("the agent must run as root; give its pod runAsUser: 0")
    if not any(state.is_relative_to(each) for each in _outermost_mounts()):
        raise ExecutorError(f"{state} would go with the container; mount a hostPath there")
    try:
        on_its_own = Path("/proc/self/ns/mnt").samefile(_NODE_NAMESPACES / "mnt")
    except OSError:
        raise ExecutorError("the agent cannot reach the node; make its pod privileged") from None
    if on_its_own:
        raise ExecutorError(
            "the agent must run in a pod with hostPID; outside a pod, run `decamp executor`"
        )
    state.mkdir(mode=0o711, parents=True, exist_ok=True)


def _outermost_mounts() -> list[Path]:
    points = {Path(each.point) for each in mount_table.read()} - {Path("/")}
    return sorted(each for each in points if points.isdisjoint(each.parents))


def _leave_container() -> int:
    """Take the node's cgroup namespace, and a new one for mounts. Return the node's cgroups."""
    with opened("/proc/self/ns/mnt", os.O_RDONLY) as ours:
        for kind in ("cgroup", "mnt"):
            with opened(_NODE_NAMESPACES / kind, os.O_RDONLY) as namespace:
                call("setns", namespace, 0)
        try:
            flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | os.O_CLOEXEC
            tree = checked(libc.syscall(_OPEN_TREE, AT_FDCWD, bytes(_CGROUPS), flags), "open_tree")
        finally:
            call("setns", ours, 0)
    call("unshare", init.CLONE_NEWNS)
    _make_private(Path("/"))
    return tree


@contextlib.contextmanager
def _bare_image(state: Path) -> Iterator[Path]:
    """Show the container's root without what is mounted in it."""
    (view := state / "image-view").mkdir(mode=0o700, exist_ok=True)
    call("mount", "/", str(view), None, MS_BIND, None)
    try:
        yield view
    finally:
        call("umount2", str(view), _MNT_DETACH)


def _name_of_build(state: Path) -> str:
    """Go by the time of the last change, which unlike the others no reproducible build can fix."""
    digest = hashlib.sha256()
    with _bare_image(state) as image:
        for parent, folders, files in os.walk(image):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for name in sorted(files):
                status = (path := Path(parent, name)).lstat()
                # The runtime makes empty files to mount on, and /etc/mtab, for each container.
                if status.st_size and not path.is_symlink():
                    digest.update(b"%s %d %d\0" % (bytes(path), status.st_size, status.st_ctime_ns))
    return digest.hexdigest()[:16]


def _copy(state: Path, name: str) -> Path:
    if not (copy := _folder(state) / name).exists():
        draft = copy.with_suffix(".draft")
        with _bare_image(state) as image:
            done = subprocess.run(["cp", "-a", image, draft], stderr=subprocess.PIPE, text=True)
        if done.returncode:
            discard(draft)
            raise OSError(done.stderr.strip().rpartition("\n")[2])
        with opened(draft, os.O_RDONLY) as folder:
            call("syncfs", folder)  # Or a power cut could leave a copy of empty files.
        draft.rename(copy)
    return copy


def _pivot(root: Path, mounts: list[Path], cgroups: int) -> None:
    call("mount", str(root), str(root), None, MS_BIND, None)
    # This drops `noexec`, which the node's /var may have.
    call("mount", None, str(root), None, _MS_REMOUNT | MS_BIND, None)
    # The new root lies in the state folder, and would otherwise be mounted again inside itself.
    call("mount", None, str(root), None, init.MS_UNBINDABLE, None)
    for source in mounts:
        target = root / source.relative_to("/")
        if source.is_dir():
            target.mkdir(parents=True, exist_ok=True)
        elif not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        call("mount", str(source), str(target), None, MS_BIND | MS_REC, None)
    target = root / _CGROUPS.relative_to("/")
    with contextlib.suppress(OSError):
        call("umount2", str(target), _MNT_DETACH)
    moved = libc.syscall(
        _MOVE_MOUNT, cgroups, b"", AT_FDCWD, bytes(target), _MOVE_MOUNT_F_EMPTY_PATH
    )
    checked(moved, "move_mount")
    _make_private(root)
    os.chdir(root)
    checked(libc.syscall(_PIVOT_ROOT[platform.machine()], b".", b"."), "pivot_root")
    call("umount2", ".", _MNT_DETACH)
    os.chdir("/")


def _make_private(point: Path) -> None:
    call("mount", None, str(point), None, _MS_PRIVATE | MS_REC, None)
