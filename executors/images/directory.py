"""A store in a folder, local or on a file system that the nodes share.

An unmounted store looks like an empty folder, in which every image would seem lost and every write
would land on the wrong disk. So each operation opens the folder, finds the store's marker in it,
and works from that descriptor. Packs skip the check by using a path that exists only in the store,
and fall back on the check when that path is missing.
"""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from io import FileIO
from pathlib import Path

from decamp.events.manifest import check_key, is_key
from decamp.executors.images import store_id
from decamp.executors.images.errors import missing, unavailable
from decamp.executors.images.layout import JOBS
from decamp.executors.images.threads import CORES
from decamp.executors.linux import mount_table
from decamp.executors.linux.descriptors import opened

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_PUT_ATTEMPTS = 8
NETWORKED = ("nfs", "lustre", "ceph", "cifs", "smb", "gpfs", "beegfs", "wekafs")
"""The file systems worth prefetching from. FUSE is not one: it may cache a half-written chunk."""
_MOUNT_IT = "mount it again, or check --store"
_FIXES = {
    errno.ENOSPC: "free some space there",
    errno.EDQUOT: "free some space there, or raise the quota",
    errno.EROFS: "mount it for writing",
    errno.EACCES: "let the executor's user read and write it",
    errno.EPERM: "let the executor's user read and write it",
    errno.ENOENT: _MOUNT_IT,
    errno.ENOTDIR: _MOUNT_IT,
}


class DirectoryStore:
    # More than the cores, since some of a thread's time goes on waiting for a disk.
    threads = min(32, CORES + 2)
    buffered = False

    def __init__(self, root: Path, *, create: bool, expect: str | None) -> None:
        self._root = root
        with self.explained("open it"):
            if create and not (root / store_id.NAME).exists():
                if point := mount_table.unmounted_above(root):
                    raise unavailable(root, f"/etc/fstab has a file system at {point}; mount it")
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with opened(root, _FOLDER) as folder:
                if create:
                    self._mark(folder)
                self.id = self._identify(folder, expect)
        kind = mount_table.kind_of(root)
        self.in_memory, self.remote = kind == "tmpfs", kind.startswith(NETWORKED)
        if self.in_memory:
            self.threads = min(32, CORES)

    def check(self) -> None:
        with self._entered("write to it") as root:
            os.unlink(_write_draft(root, "check", bytes(4096)), dir_fd=root)

    def put(self, key: str, data: bytes) -> None:
        folder, _, name = check_key(key).rpartition("/")
        for attempts_left in reversed(range(_PUT_ATTEMPTS)):
            with self._entered(f"write {key}") as root:
                try:
                    with _descend(root, folder, create=True) as (*_, parent):
                        _publish(parent, name, data)
                    return
                except FileNotFoundError:
                    # A delete may sweep away the folder in the instant that it is empty.
                    if not attempts_left:
                        raise

    def begin(self, key: str, room: int) -> "_Draft":
        return _Draft(self, check_key(key))

    def sync(self, folder: str) -> None:
        with (
            self._entered(f"sync {folder}") as root,
            contextlib.suppress(FileNotFoundError),
            _descend(root, check_key(folder)) as chain,
        ):
            for each in reversed(chain):
                _sync_folder(each)

    def get(self, key: str) -> bytes:
        with self._entered(f"read {key}") as root, contextlib.suppress(FileNotFoundError):
            return _read(root, check_key(key))
        raise missing(self.locate(key))

    def peek(self, key: str) -> bytes | None:
        with self._entered(f"read {key}") as root, contextlib.suppress(FileNotFoundError):
            return _read(root, check_key(key))
        return None

    def get_into(self, key: str, buffer: memoryview, offset: int) -> int:
        with self.explained(f"read {key}"), contextlib.suppress(FileNotFoundError):
            return _read_into(opened(self.locate(check_key(key)), _READ), buffer, offset)
        with self._entered(f"read {key}") as root, contextlib.suppress(FileNotFoundError):
            return _read_into(_reach(root, key, _READ), buffer, offset)
        raise missing(self.locate(key))

    def list(self, folder: str) -> Iterator[tuple[str, int]]:
        with self._entered(f"list {folder}") as root:
            yield from _keys_below(root, check_key(folder))

    def delete(self, keys: Sequence[str]) -> None:
        with self._entered(f"delete {keys[0]}") as root:
            for key in keys:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(check_key(key), dir_fd=root)
            for parent in {Path(key).parent for key in keys}:
                with contextlib.suppress(OSError):  # Ends at the first folder that holds something.
                    for folder in (parent, *parent.parents)[:-2]:
                        os.rmdir(folder, dir_fd=root)

    def locate(self, key: str) -> str:
        return f"{self._root}/{key}"

    @contextlib.contextmanager
    def _entered(self, action: str) -> Iterator[int]:
        with self.explained(action):
            with opened(self._root, _FOLDER) as root:
                self._identify(root, self.id)
                yield root
            # What was written, or found missing, counts only if the store is still in its place.
            with opened(self._root, _FOLDER) as root:
                self._identify(root, self.id)

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = _FIXES.get(error.errno or 0, "check --store and the file system it is on")
            raise unavailable(self._root, f"cannot {action}: {error.strerror}; {fix}") from error

    def _mark(self, root: int) -> None:
        """Write the store's marker, unless there is one or the folder already holds jobs."""
        if {store_id.NAME, JOBS} & set(os.listdir(root)):
            return
        draft = _write_draft(root, store_id.NAME, store_id.create())
        try:
            # Unlike a rename, a link never replaces: of executors that start together, one wins.
            with contextlib.suppress(FileExistsError):
                os.link(draft, store_id.NAME, src_dir_fd=root, dst_dir_fd=root)
        finally:
            os.unlink(draft, dir_fd=root)
        _sync_folder(root)
        with contextlib.suppress(PermissionError), opened("..", _FOLDER, root) as parent:
            _sync_folder(parent)

    def _identify(self, root: int, expect: str | None) -> str:
        try:
            data = _read(root, store_id.NAME, store_id.LONGEST)
        except FileNotFoundError:
            data = None
        return store_id.identify(data, self._root, expect, _MOUNT_IT)


class _Draft:
    """A file that gets its name once it is whole, so that nobody fetches half of it ahead."""

    def __init__(self, store: DirectoryStore, key: str) -> None:
        self._store, self._key, self._draft = store, key, f"{key}.draft"
        self._file: FileIO | None = None

    def append(self, data: memoryview) -> None:
        with self._store.explained(f"write {self._key}"):
            file = self._file = self._file or self._create()
            while data:
                data = data[file.write(data) :]

    def close(self) -> None:
        store = self._store
        with store.explained(f"write {self._key}"), self._file or self._create() as file:
            os.fsync(file.fileno())
            Path(store.locate(self._draft)).rename(store.locate(self._key))
        self._file = None

    def abandon(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):
                Path(self._store.locate(self._draft)).unlink()

    def _create(self) -> FileIO:
        path = self._store.locate(self._draft)
        try:
            return FileIO(os.open(path, _CREATE, 0o600), "w")
        except FileNotFoundError:
            self._store.put(self._draft, b"")
            return FileIO(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "w")


@contextlib.contextmanager
def _descend(root: int, folder: str, *, create: bool = False) -> Iterator[list[int]]:
    """Open every folder from the root down to this one, and yield their descriptors."""
    with contextlib.ExitStack() as stack:
        chain = [root]
        for name in Path(folder).parts:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=chain[-1])
            chain.append(stack.enter_context(opened(name, _FOLDER | os.O_NOFOLLOW, chain[-1])))
        yield chain


@contextlib.contextmanager
def _reach(root: int, key: str, flags: int) -> Iterator[int]:
    """Open a key after each folder above it.

    NFS remembers that a name is missing for up to a minute, unless its folder is opened.
    """
    folder, _, name = key.rpartition("/")
    with _descend(root, folder) as (*_, parent), opened(name, flags, parent) as descriptor:
        yield descriptor


def _read(root: int, key: str, limit: int | None = None) -> bytes:
    with _reach(root, key, _READ) as descriptor, open(descriptor, "rb", closefd=False) as file:
        return file.read(limit)


def _read_into(file: AbstractContextManager[int], buffer: memoryview, offset: int) -> int:
    done = 0
    with file as descriptor:
        while done < len(buffer) and (
            count := os.preadv(descriptor, [buffer[done:]], offset + done)
        ):
            done += count
    return done


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
    os.fsync(descriptor)


def _write_draft(folder: int, name: str, data: bytes) -> str:
    draft = f"{name}.{secrets.token_hex(8)}.draft"
    with _removed_on_failure(folder, draft), opened(draft, _CREATE, folder) as descriptor:
        _write(descriptor, data)
    return draft


def _publish(folder: int, name: str, data: bytes) -> None:
    draft = _write_draft(folder, name, data)
    with _removed_on_failure(folder, draft):
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


@contextlib.contextmanager
def _removed_on_failure(folder: int, name: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=folder)
        raise


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems have nothing to sync.
            raise


def _keys_below(root: int, folder: str) -> Iterator[tuple[str, int]]:
    with (
        contextlib.suppress(FileNotFoundError),
        _reach(root, folder, _FOLDER | os.O_NOFOLLOW) as descriptor,
    ):
        for entry in list(os.scandir(descriptor)):
            if not is_key(key := f"{folder}/{entry.name}"):
                continue  # Not ours: NFS, for one, leaves `.nfs` files about.
            if entry.is_dir(follow_symlinks=False):
                yield from _keys_below(root, key)
            else:
                with contextlib.suppress(FileNotFoundError):
                    yield key, entry.stat(follow_symlinks=False).st_size
