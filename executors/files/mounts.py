"""The node's mounts: which file system lies at a path, and what else that path is called."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from decamp.executors.files import volumes
from decamp.executors.files.volumes import Volume
from decamp.executors.isolation import sandbox
from decamp.executors.linux import inventory, mount_table
from decamp.executors.linux.libc import inode_and_birth

T = TypeVar("T")

_LOCAL = {
    *("bcachefs", "btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs", "fuseblk", "jfs"),
    *("ntfs3", "overlay", "ramfs", "rootfs", "squashfs", "tmpfs", "vfat", "xfs", "zfs"),
}
"""Any other kind is taken to be a network file system."""


@dataclass(frozen=True)
class Mount:
    point: str
    root: str
    """The folder of the file system that appears at the mount point."""
    device: str
    kind: str
    fsid: int
    volume: Volume

    @property
    def shared(self) -> bool:
        return self.volume.shared

    def inner(self, path: str) -> str:
        """Translate a path at or below the mount point to its path within the file system."""
        return _rebase(path, self.point, self.root)


class Mounts:
    """A snapshot of the mounts that the calling thread can reach."""

    def __init__(self, below: str = "/") -> None:
        """Only those `below` a folder count as the host's."""
        self._all = {point: self._identified(mount) for point, mount in _visible()}
        self.host = {
            point: mount
            for point, mount in self._all.items()
            if within(point, below) and not within(point, str(sandbox.HOME))
        }
        self.of_sandbox = [
            mount for point, mount in self._all.items() if within(point, str(sandbox.ROOT))
        ]
        self._by_device = defaultdict[str, list[Mount]](list)
        for mount in sorted(self.host.values(), key=lambda each: -len(each.root)):
            self._by_device[mount.device].append(mount)
        self._pinned: dict[str, int] = {}
        self._shown: dict[tuple[Volume, str], bool] = {}

    def _identified(self, mount: Mount) -> Mount:
        """Return the mount with the id by which later runs will know its volume."""
        return mount

    def pin(self) -> None:
        """Open the local mounts, so that `shows` still works after this process leaves them."""
        for point in (point for point, mount in self.host.items() if not mount.shared):
            with contextlib.suppress(OSError):
                self._pinned[point] = os.open(point, os.O_PATH)

    def shows(self, volume: Volume, path: str) -> bool:
        """Whether the path is on this volume, and not on a clone with the same id."""
        mount, witness = self.at(path), volume.witness
        if volume.id != mount.volume.id or volume.boot == mount.volume.boot or not witness:
            return (volume.id, volume.boot) == (mount.volume.id, mount.volume.boot)
        if (key := (volume, mount.point)) not in self._shown:
            if start := self._pinned.get(mount.point):
                found = inode_and_birth(os.path.relpath(witness.path, mount.point), start)
            else:
                found = inode_and_birth(witness.path)
            self._shown[key] = found == (witness.inode, witness.born_ns)
        return self._shown[key]

    def witnessed(self, path: str) -> Volume:
        """Return the volume at a path, with the topmost `Witness` on that path, if there is one."""
        mount = self.at(path)
        steps = (it for it in reversed((path, *ancestors(path))) if within(it, mount.point))
        found = () if mount.shared else filter(None, map(volumes.as_witness, steps))
        return replace(mount.volume, witness=next(iter(found), None))

    def at(self, path: str) -> Mount:
        return covering(self._all, path) or _describe("/", "/", "", "rootfs", "")

    def on_device(self, device: str) -> list[Mount]:
        """Return the host's mounts of a device, those with the deepest root first."""
        return self._by_device.get(device, [])

    def aliases(self, path: str) -> list[str]:
        """Return every host name that bind mounts give a path, which may be a sandbox path."""
        mount = self.at(path)
        inner = mount.inner(path)
        names = (
            (each, _rebase(inner, each.root, each.point))
            for each in self.on_device(mount.device)
            if within(inner, each.root)
        )
        return [name for each, name in names if self.at(name) is each]

    def on_host(self, path: str) -> str | None:
        """Return the host's name for a sandbox path, or None if only the job can see that file."""
        aliases, usual = self.aliases(path), sandbox.outside(path)
        return usual if usual in aliases else next(iter(aliases), None)


def holds_files(path: str) -> bool:
    """Whether a path is outside /dev, /proc, /sys and the sandbox's folder."""
    return not f"{path}/".startswith(("/dev/", "/proc/", "/sys/", f"{sandbox.HOME}/"))


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def ancestors(path: str) -> Iterator[str]:
    """Yield a path's ancestors, nearest first."""
    while path != "/":
        yield (path := parent(path))


def covering(by_point: Mapping[str, T], path: str) -> T | None:
    while (found := by_point.get(path)) is None and path != "/":
        path = parent(path)
    return found


def _rebase(path: str, old: str, new: str) -> str:
    return (new.rstrip("/") + path[len(old.rstrip("/")) :]).rstrip("/") or "/"


def _visible() -> Iterator[tuple[str, Mount]]:
    """Yield the mounts by mount point, skipping those that a later mount covers."""
    mounts, children = {each.id: each for each in mount_table.read()}, defaultdict(list)
    for each in mounts.values():
        children[each.parent if each.parent != each.id else ""].append(each)

    def below(siblings: list[mount_table.Entry]) -> Iterator[tuple[str, Mount]]:
        points = {each.point for each in siblings}
        for it in siblings:
            if points.isdisjoint(ancestors(it.point)):
                yield it.point, _describe(it.point, it.root, it.device, it.kind, it.source)
                yield from below(children.get(it.id, []))

    return below([each for above in children.keys() - mounts.keys() for each in children[above]])


def _describe(point: str, root: str, device: str, kind: str, source: str) -> Mount:
    if kind not in _LOCAL:  # Asking its server anything might hang.
        return Mount(point, root, device, kind, 0, Volume(f"{kind} {source}"))
    fsid = 0
    with contextlib.suppress(OSError):
        fsid = os.statvfs(point).f_fsid
    volume = Volume(f"{fsid or device} {root}", inventory.boot_id())
    return Mount(point, root, device, kind, fsid, volume)
