"""Makes a new pod's layer, ephemeral volumes and /dev/shm hold what an image lists.

Sidecars are running already. So a volume's folders and files keep their inodes where they can, and
sockets, FIFOs and whatever is mounted stay. So does what a sidecar has written, unless the image
has a file of that name that the job may have written or has open.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from decamp.executors.images import transfer
from decamp.executors.linux import attributes, processes, safe_open
from decamp.executors.linux.descriptors import opened
from decamp.executors.runtimes.pod_files.items import TOP, Item, join
from decamp.executors.runtimes.pod_files.mounts import Part

_SET_ID = stat.S_ISUID | stat.S_ISGID
_CHOWN_FOWNER_FSETID = 1 << 0 | 1 << 3 | 1 << 4
_OVER_OTHERS_FILES = 1 << 0 | 1 << 1 | 1 << 3 | 1 << 6 | 1 << 7
"""CHOWN, DAC_OVERRIDE, FOWNER, SETGID and SETUID."""
_BLOCK = 4096
_TYPES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "fifo": stat.S_IFIFO}


@dataclass(frozen=True)
class Rights:
    """What a container's processes may do to files."""

    uid: int
    groups: frozenset[int]
    any_set_id: bool
    any_file: bool

    @classmethod
    def of(cls, pid: int) -> "Rights":
        status = processes.status(pid)
        groups = (status["Gid"].split()[0], *status["Groups"].split())
        capable = int(status["CapEff"], 16) & _CHOWN_FOWNER_FSETID == _CHOWN_FOWNER_FSETID
        # A set-id program would gain what is in the bounding set.
        attainable = status["CapPrm" if status["NoNewPrivs"] == "1" else "CapBnd"]
        any_file = bool(int(attainable, 16) & _OVER_OTHERS_FILES)
        return cls(int(status["Uid"].split()[0]), frozenset(map(int, groups)), capable, any_file)

    def may_write(self, item: Item) -> bool:
        if self.any_file or item.uid == self.uid:
            return True
        if item.kind == "link":
            return False
        in_group = item.gid in self.groups or item.attributes  # An ACL may name the user.
        return bool(item.mode & (stat.S_IWOTH | (stat.S_IWGRP if in_group else 0)))

    def mode_for(self, item: Item) -> int:
        """Return the mode without the set-id bits that the container could not have set."""
        if item.kind == "folder" or self.any_set_id:  # A folder's only passes on its group.
            return item.mode
        if item.uid != self.uid:
            return item.mode & ~_SET_ID
        return item.mode if item.gid in self.groups else item.mode & ~stat.S_ISGID


class Unpacking:
    """Call `lay_out`, fill the sinks that it returns, and call `finish`."""

    def __init__(self, part: Part, items: Sequence[Item], rights: Rights) -> None:
        self._part, self._rights = part, rights
        self._items = [each for each in items if not self._is_covered(each.path)]
        self._wanted = {each.path for each in self._items}
        self._inodes: dict[str, int] = {}
        self.replaced: list[str] = []
        """The container's paths of what a sidecar had written, and the image replaces."""
        if part.sidecars_since is not None:
            linked = {each.target for each in self._items if each.kind == "hard link"}
            self._items = [it for it in self._items if it.path in linked or not self._yields(it)]

    def lay_out(self) -> dict[str, transfer.Sink]:
        sinks: dict[str, transfer.Sink] = {}
        for item in self._items:
            with self._naming(item):
                kept = item.path == TOP or self._make(item)
                if item.kind == "file":
                    with self.open(item, os.O_WRONLY) as file:
                        os.ftruncate(file, item.size)
                if item.stream:
                    sinks[item.stream] = _File(self, item, kept)
                if item.complete:
                    with self.open(item, os.O_DIRECTORY) as folder:
                        self._remove_surplus(folder, item.path, spare=True)
        return sinks

    def finish(self) -> None:
        for item in reversed(self._items):  # A folder's time changes with what it holds.
            if item.kind in _TYPES:
                with self._naming(item), self.open(item, os.O_PATH) as descriptor:
                    self._describe(item, f"/proc/self/fd/{descriptor}")

    @contextlib.contextmanager
    def open(self, item: Item, flags: int) -> Iterator[int]:
        """Open an item, unless something else has been put in its place."""
        with contextlib.ExitStack() as stack:
            found = self._part.top
            if item.path != TOP:
                itself = safe_open.beneath(found, item.path, os.O_PATH | os.O_NOFOLLOW)
                found = stack.enter_context(itself)
            status = os.fstat(found)
            same = self._inodes.get(item.path, status.st_ino) == status.st_ino
            if not same or stat.S_IFMT(status.st_mode) != _TYPES[item.kind]:
                raise OSError(errno.EBUSY, "another process has replaced it meanwhile", item.path)
            if flags != os.O_PATH:
                found = stack.enter_context(opened(f"/proc/self/fd/{found}", flags))
            yield found

    def _is_covered(self, path: str) -> bool:
        """Whether the new pod has a mount at or above the path, which the old one had not."""
        while path and path not in self._part.points:
            path = path.rpartition("/")[0]
        return bool(path)

    def _is_a_sidecars(self, status: os.stat_result) -> bool:
        since = self._part.sidecars_since
        return since is not None and status.st_ctime > since

    def _yields(self, item: Item) -> bool:
        """Whether a sidecar's newer file, such as a renewed token, stays in the item's place."""
        if item.kind not in ("file", "link") or item.path == TOP:
            return False
        try:
            with self._parent(item.path) as (folder, name):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except OSError:
            return False
        if not self._is_a_sidecars(status):
            return False
        if item.held or (not self._part.read_only and self._rights.may_write(item)):
            self.replaced.append(f"{self._part.name}/{item.path}")
            return False
        return True

    def _make(self, item: Item) -> bool:
        """Put an item of the right kind at its path. Return whether it was there already."""
        with self._parent(item.path) as (folder, name):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if self._may_keep(item, status):
                    return True
                if stat.S_ISDIR(status.st_mode):
                    self._remove(folder, name, item.path, spare=False)
                else:
                    os.unlink(name, dir_fd=folder)
            match item.kind:
                case "folder":
                    os.mkdir(name, 0o700, dir_fd=folder)
                case "link":
                    os.symlink(item.target, name, dir_fd=folder)
                case "fifo":
                    os.mkfifo(name, 0o600, dir_fd=folder)
                case "file":
                    with opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as file:
                        self._inodes[item.path] = os.fstat(file).st_ino
                case "hard link":
                    with self._parent(item.target) as (source, first):
                        os.link(
                            first, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False
                        )
        return False

    def _may_keep(self, item: Item, status: os.stat_result) -> bool:
        if stat.S_IFMT(status.st_mode) != _TYPES.get(item.kind) or item.kind == "link":
            return False
        if item.kind != "file":
            return True
        # Writing to a file of the container image would first copy it.
        if self._part.upper is not None or status.st_nlink > 1 or status.st_mode & _SET_ID:
            return False
        self._inodes[item.path] = status.st_ino
        try:
            with self.open(item, os.O_WRONLY):
                return True
        except OSError:  # A sidecar is running it.
            return False

    def _remove_surplus(self, folder: int, path: str, *, spare: bool) -> None:
        for name in os.listdir(folder):
            if (inner := join(path, name)) not in self._wanted:
                self._remove(folder, name, inner, spare=spare)

    def _remove(self, folder: int, name: str, path: str, *, spare: bool) -> None:
        """With `spare`, what a sidecar has written stays."""
        if path in self._part.points:  # From out here, that would detach the container's mount.
            return
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if stat.S_ISDIR(mode := status.st_mode):
                with safe_open.beneath(folder, name, os.O_DIRECTORY) as inner:
                    self._remove_surplus(inner, path, spare=spare)
            if spare and self._is_a_sidecars(status):
                return
            if not (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode) or path in self._part.sources):
                (os.rmdir if stat.S_ISDIR(mode) else os.unlink)(name, dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise

    def _describe(self, item: Item, handle: str) -> None:
        """Set the owner, mode and times. A handle leads to a link itself, not to its target."""
        os.chown(handle, item.uid, item.gid)
        if item.kind != "link":
            whole, mode = True, self._rights.mode_for(item)
            if wanted := item.attributes:
                allowed = {name: wanted[name] for name in filter(attributes.is_the_owners, wanted)}
                with opened(handle, os.O_RDONLY | os.O_NONBLOCK) as file:
                    whole = attributes.write(file, allowed)
            # With an ACL, the group's bits are the most that anybody named there may do.
            os.chmod(handle, mode if whole else mode & ~stat.S_IRWXG)  # noqa: PTH101
        os.utime(handle, ns=(item.atime_ns, item.mtime_ns))

    @contextlib.contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        above, _, name = path.rpartition("/")
        if name in ("", ".", ".."):
            raise OSError(errno.EINVAL, "it is no path inside the image", path)
        with safe_open.beneath(self._part.top, above or TOP, os.O_PATH | os.O_DIRECTORY) as folder:
            yield folder, name

    @contextlib.contextmanager
    def _naming(self, item: Item) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error.filename = os.path.normpath(f"{self._part.name.rstrip('/')}/{item.path}")
            raise


@dataclass(frozen=True)
class _File:
    """The sink for a file. It writes only what differs, which leaves holes as they are."""

    unpacking: Unpacking
    item: Item
    kept: bool

    def write(self, offset: int, data: memoryview) -> None:
        step = _BLOCK if self.item.sparse else len(data)
        with self.unpacking.open(self.item, os.O_RDWR) as file:
            there = os.pread(file, len(data), offset) if self.kept or self.item.sparse else b""
            for at in range(0, len(data), step):
                if not there or there[at : at + step] != bytes(data[at : at + step]):
                    _write_all(file, data[at : at + step], offset + at)

    def zero(self, offset: int, size: int) -> None:
        if self.kept:
            self.write(offset, memoryview(bytes(size)))


def _write_all(file: int, data: memoryview, offset: int) -> None:
    while data:
        done = os.pwrite(file, data, offset)
        offset, data = offset + done, data[done:]
