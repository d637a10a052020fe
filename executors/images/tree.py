"""Reading a folder as streams, and laying streams out as a folder.

The folder being read may belong to a user who changes it meanwhile, while we are root. So each
name is opened in its own parent's descriptor, links are never followed, and nothing waits on a
FIFO.
"""

import contextlib
import errno
import logging
import os
import stat
from collections.abc import Container, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path

from decamp.events.manifest import MAX_PATH, Stream, escape
from decamp.events.model import Owner
from decamp.executors.images.chunks import Piece
from decamp.executors.images.errors import ImageError
from decamp.executors.linux import attributes
from decamp.executors.linux.descriptors import opened

log = logging.getLogger(__name__)

MAX_DEPTH = 100

Entry = tuple[Stream, Iterator[Piece]]
"""A stream that has no chunks yet, and its pieces, which must be drawn before the next entry.

A piece holds its file open until it has been read, which any thread may do, once.
"""

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_WRITE = os.O_WRONLY | os.O_NOFOLLOW


def read_tree(
    folder: Path, piece_size: int, skip: Container[bytes] = (), as_owner: bool = False
) -> Generator[Entry, None, None]:
    """Yield a folder's entries, parents first, without sockets, FIFOs and devices.

    `skip` has relative paths. `as_owner` says that the caller iterates with the owner's rights.
    """
    with _reading(folder), opened(folder, _READ | os.O_DIRECTORY) as root:
        owner = 0 if as_owner else os.fstat(root).st_uid
        yield from _Reader(folder, owner, piece_size, skip).below(root, b"")


class _Reader:
    def __init__(self, folder: Path, owner: int, piece_size: int, skip: Container[bytes]) -> None:
        self._skip = skip
        self._folder = folder
        self._owner = owner
        self._piece_size = piece_size

    def below(self, parent: int, prefix: bytes) -> Iterator[Entry]:
        for name in sorted(map(os.fsencode, os.listdir(parent))):
            if (path := prefix + name) in self._skip:
                continue
            shown = self._folder / os.fsdecode(path)
            if len(path) > MAX_PATH or path.count(b"/") >= MAX_DEPTH:
                raise _unreadable(shown, "it is nested too deeply; use shorter paths")
            with _reading(shown):
                yield from self._entries(parent, name, path, shown)

    def _entries(self, parent: int, name: bytes, path: bytes, shown: Path) -> Iterator[Entry]:
        seen = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if stat.S_ISLNK(seen.st_mode):
            yield _describe(path, seen, target=os.readlink(name, dir_fd=parent)), iter(())
            return
        if not (stat.S_ISDIR(seen.st_mode) or stat.S_ISREG(seen.st_mode)):
            log.warning("%r is left out of the image: it is no file, folder or link", str(shown))
            return
        with opened(name, _READ, parent) as descriptor:
            status = os.fstat(descriptor)
            if stat.S_IFMT(status.st_mode) != stat.S_IFMT(seen.st_mode):
                raise _changed(shown)
            # A hard link or a rename can bring in a file that the folder's owner may not read.
            if self._owner not in (0, status.st_uid) and not status.st_mode & stat.S_IROTH:
                raise _unreadable(shown, "it is another user's private file; remove it, or copy it")
            stream = _describe(path, status, attributes.read(descriptor))
            if stat.S_ISDIR(status.st_mode):
                yield stream, iter(())
                yield from self.below(descriptor, path + b"/")
            else:
                yield stream, self._pieces(descriptor, status, shown)

    def _pieces(self, descriptor: int, status: os.stat_result, shown: Path) -> Iterator[Piece]:
        with _reading(shown):
            for offset in range(0, status.st_size, self._piece_size):
                read = partial(_read_piece, os.dup(descriptor), status, shown, offset)
                yield Piece(min(self._piece_size, status.st_size - offset), read)


def _read_piece(
    descriptor: int, status: os.stat_result, shown: Path, offset: int, into: memoryview
) -> None:
    with _reading(shown):
        try:
            done = 0
            while done < len(into) and (got := os.preadv(descriptor, [into[done:]], offset + done)):
                done += got
            after = os.fstat(descriptor)
        finally:
            os.close(descriptor)
    if done < len(into) or (after.st_size, after.st_mtime_ns) != (
        status.st_size,
        status.st_mtime_ns,
    ):
        raise _changed(shown)


def _describe(
    path: bytes, status: os.stat_result, found: dict[str, str] | None = None, target: bytes = b""
) -> Stream:
    return Stream(
        name=escape(path),
        kind="link" if target else "folder" if stat.S_ISDIR(status.st_mode) else "file",
        mode=status.st_mode & 0o777,
        mtime_ns=status.st_mtime_ns,
        target=escape(target),
        attributes=found,
    )


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "it must be in place, readable and left alone during a save"
        raise _unreadable(path, f"{error.strerror}; {fix}") from error


def _changed(path: Path) -> ImageError:
    return _unreadable(path, "it changed meanwhile; the job must leave it alone during a save")


def _unreadable(path: Path, why: str) -> ImageError:
    return ImageError("folder_unreadable", f"cannot save {str(path)!r}: {why}")


@contextlib.contextmanager
def write_tree(folder: Path, streams: Sequence[Stream], owner: Owner | None) -> Iterator[int]:
    """Create a manifest's streams, full of zeros, for the caller to fill through `File`.

    They stay private to this user until the block ends without an error.
    """
    with contextlib.ExitStack() as stack:
        with _writing(folder):
            folder.mkdir(mode=0o700, exist_ok=True)
            root = stack.enter_context(opened(folder, _READ | os.O_DIRECTORY))
            if os.listdir(root):  # noqa: PTH208
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))
            for stream in streams:
                _create(root, stream)
        yield root
        with _writing(folder):
            # Children first: a folder is handed over only when we are done with all that it holds.
            for stream in reversed(streams):
                _finish(root, stream, owner)


class File:
    """The sink for one of the files that `write_tree` has created."""

    def __init__(self, folder: Path, root: int, stream: Stream) -> None:
        self._folder = folder
        self._root = root
        self._path = stream.path

    def write(self, offset: int, data: memoryview) -> None:
        with _writing(self._folder), opened(self._path, _WRITE, self._root) as descriptor:
            done = 0
            while done < len(data):
                done += os.pwrite(descriptor, data[done:], offset + done)

    def zero(self, offset: int, size: int) -> None:
        """Do nothing, which leaves a hole in the file."""


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ImageError(
            "folder_unwritable",
            f"cannot unpack an image into {folder}: {error.strerror}; "
            "it must be an empty, writable folder with room for the whole image",
        ) from error


def _create(root: int, stream: Stream) -> None:
    match stream.kind:
        case "folder":
            os.mkdir(stream.path, 0o700, dir_fd=root)
        case "link":
            os.symlink(stream.target_path, stream.path, dir_fd=root)
        case "file":
            with opened(stream.path, _WRITE | os.O_CREAT | os.O_EXCL, root) as descriptor:
                os.ftruncate(descriptor, stream.size)


def _finish(root: int, stream: Stream, owner: Owner | None) -> None:
    os.utime(stream.path, ns=(stream.mtime_ns,) * 2, dir_fd=root, follow_symlinks=False)
    if stream.kind != "link":
        with opened(stream.path, _READ, root) as descriptor:
            # With an ACL, the group's bits are the most that anybody named there may do.
            whole = attributes.write(descriptor, stream.attributes or {})
            os.fchmod(descriptor, stream.mode if whole else stream.mode & ~stat.S_IRWXG)
    if owner:
        os.chown(stream.path, owner.uid, owner.gid, dir_fd=root, follow_symlinks=False)
