"""Writes the contents of a job's files into an image, and reads them back.

Each group of small files is one stream, so that a hundred thousand make a few hundred chunks. It
is named after the versions of its files, so one that an earlier image holds is not even read.
"""

import base64
import bisect
import contextlib
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from blake3 import blake3

from decamp.events.manifest import Manifest, Stream
from decamp.events.model import Owner
from decamp.executors.files.index import Entry, Index, Json, reading
from decamp.executors.images import chunks, transfer
from decamp.executors.images.store import Store
from decamp.executors.linux import as_user
from decamp.executors.linux.descriptors import opened

FOLDER = ".decamp-files"
"""The image's folder for the groups and the index."""

TakeFiles = Callable[[Sequence[transfer.Source]], None]
"""Reads these files before it returns, and adds them to the image then or later."""

_INDEX = f"{FOLDER}/index.json"
_ALONE_FROM = 1024**2
_FILES_IN_A_GROUP = 512
_JSON = Json(Index)


def capture(
    into: transfer.Upload, index: Index, carried: Iterable[Entry], owner: Owner, take: TakeFiles
) -> None:
    """Add these files to the upload, and then the index, which says where each of them is."""
    groups = [_Group(f"{FOLDER}/{_name(files)}", files, owner) for files in _group(carried)]
    for group in groups:
        offset = 0
        for file in group.files:
            file.stream, file.offset, offset = group.name, offset, offset + file.size
    into.add([(Stream(name=FOLDER, kind="folder", mode=0o700), iter(()))])
    take([group for group in groups if not into.reuse(group.name)])
    take([transfer.Bytes(_INDEX, _JSON.encode(index))])


def read_index(store: Store, manifest: Manifest) -> Index | None:
    """Read an image's file index, or return None if it has none, as in version 2."""
    if any(stream.name == _INDEX for stream in manifest.streams):
        return _JSON.decode(transfer.read(store, manifest, _INDEX))
    return None


def download(
    store: Store, manifest: Manifest, files: Mapping[str, Entry], owner: Owner | None
) -> None:
    """Create each file at the path that it is keyed by, with the owner's rights.

    A file whose content is in no image is left full of zeros.
    """
    groups = defaultdict[str, list[Entry]](list)
    with as_user.of(owner):
        for path, file in files.items():
            with opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as new:
                os.ftruncate(new, file.size)
                if file.content:
                    _write(new, memoryview(base64.b64decode(file.content)), 0)
            if file.stream:
                groups[file.stream].append(Entry(path, "file", size=file.size, offset=file.offset))
    sinks = {
        name: _Group(name, sorted(members, key=lambda each: each.offset), owner)
        for name, members in groups.items()
    }
    transfer.fill(store, manifest, sinks)


@dataclass
class _Group:
    """Several files concatenated into one stream, as both a `Source` and a `Sink`."""

    name: str
    files: Sequence[Entry]
    owner: Owner | None

    def __post_init__(self) -> None:
        self.size = sum(file.size for file in self.files)

    def read(self, offset: int, into: memoryview) -> None:
        with as_user.of(self.owner):
            for file, start, part in self._parts(offset, into):
                if not _read(file, start, part):
                    part[:] = bytes(len(part))
                    file.stream = file.version = ""

    def write(self, offset: int, data: memoryview) -> None:
        with as_user.of(self.owner):
            for file, start, part in self._parts(offset, data):
                with opened(file.path, os.O_WRONLY | os.O_NOFOLLOW) as descriptor:
                    _write(descriptor, part, start)

    def zero(self, offset: int, size: int) -> None:
        """Do nothing, which leaves a hole in the file."""

    def _parts(self, offset: int, data: memoryview) -> Iterator[tuple[Entry, int, memoryview]]:
        """Yield each file that these bytes overlap, the offset in it, and its part of the bytes."""
        first = max(bisect.bisect_right(self.files, offset, key=lambda each: each.offset) - 1, 0)
        for file in self.files[first:]:
            start, end = max(file.offset, offset), min(file.offset + file.size, offset + len(data))
            if start < end:
                yield file, start - file.offset, data[start - offset : end - offset]


def _group(files: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Group files by age and cut at name hashes, so that a change alters two groups."""
    read, written = list[Entry](), list[Entry]()
    for file in files:
        if file.size >= _ALONE_FROM:
            yield [file]
        elif file.size:
            (written if file.written_in else read).append(file)
    read.sort(key=lambda each: each.path)
    written.sort(key=lambda each: (each.mtime_ns, each.path))
    for small in (read, written):
        group, size = list[Entry](), 0
        for file in small:
            group.append(file)
            size += file.size
            is_cut = zlib.crc32(os.fsencode(file.path)) % _FILES_IN_A_GROUP == 0
            if is_cut or size > chunks.SIZE - _ALONE_FROM or file is small[-1]:
                yield group
                group, size = [], 0


def _name(files: Sequence[Entry]) -> str:
    return blake3(" ".join(file.version for file in files).encode()).hexdigest(16)


def _read(file: Entry, start: int, into: memoryview) -> bool:
    """Read part of a file, and return whether it is usable, as another process may be writing."""
    with contextlib.suppress(OSError), reading(file.path) as descriptor:
        done = 0
        while done < len(into) and (got := os.preadv(descriptor, [into[done:]], start + done)):
            done += got
        now = os.fstat(descriptor)
        if now.st_mtime_ns != file.mtime_ns:
            file.version = ""  # Keep later images from reusing this copy.
        # A file that the job only reads may change constantly, like SSSD's cache, so accept it.
        sound = file.version or now.st_size > file.size or not file.written_in
        return bool(sound) and done == len(into) and now.st_ino == file.inode
    return False


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)
