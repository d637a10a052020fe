"""Stores the files that end with a pod in an image, and measures how much that would be.

A file's stream is named after its version, so one that the base image holds is not even read.
"""

import os
import secrets
import stat
import time
from collections.abc import Container, Iterable, Iterator
from functools import partial
from pathlib import PurePosixPath

from blake3 import blake3

from decamp.events.manifest import Stream
from decamp.executors.images import chunks, transfer, tree
from decamp.executors.linux import attributes
from decamp.executors.linux.descriptors import opened
from decamp.executors.runtimes.pod_files import items
from decamp.executors.runtimes.pod_files.items import Item, Kind
from decamp.executors.runtimes.pod_files.mounts import Part
from decamp.executors.runtimes.pod_files.walk import Found, walk

_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
}
_COARSEST_TIME_NS = 10**9
"""A second change within this long may leave a file's times as they were."""
_SECTOR = 512
_LINKS_TO_A_LIBRARY = 4


def pack(
    parts: Iterable[Part], mapped: Container[str], held: Container[str], upload: transfer.Upload
) -> set[str]:
    """Upload the parts, and return their streams.

    `mapped` has the names of shared mappings, and `held` those of all open and mapped files.
    """
    listed: dict[str, list[Item]] = {}

    def entries() -> Iterator[tree.Entry]:
        yield Stream(name=items.FOLDER, kind="folder", mode=0o700), iter(())
        for part in parts:
            listed[part.name] = []
            for item, found in _items(part):
                item.held = PurePosixPath(item.path).name in held
                listed[part.name].append(item)
                if item.size:
                    steady = _is_steady(part, found, mapped)
                    item.stream = _stream(part, found, "" if steady else secrets.token_hex())
                    if not upload.reuse(item.stream):
                        yield Stream(name=item.stream), _pieces(found, item.size)

    upload.add(entries())
    upload.add_files([transfer.Bytes(items.LIST, items.JSON.encode(listed))])
    return {item.stream for each in listed.values() for item in each}


def unsaved_bytes(parts: Iterable[Part], saved: Container[str]) -> int:
    """Return how much the next save must read, given the streams of the last."""
    sizes = {
        (status.st_dev, status.st_ino): min(status.st_size, status.st_blocks * _SECTOR)
        for part in parts
        for found in walk(part)
        if (status := found.status) and stat.S_ISREG(status.st_mode)
        if _stream(part, found) not in saved
    }
    return sum(sizes.values())


def _items(part: Part) -> Iterator[tuple[Item, Found]]:
    """Describe a part. Sockets and devices do not travel."""
    first_names: dict[tuple[int, int], str] = {}
    for found in walk(part):
        path, status = found.path, found.status
        if not status:
            yield Item(path, "deleted"), found
            continue
        if not (kind := _KINDS.get(stat.S_IFMT(status.st_mode))):
            continue
        item = Item(path, kind, stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)
        item.atime_ns, item.mtime_ns = status.st_atime_ns, status.st_mtime_ns
        if kind == "link":
            item.target = os.readlink("", dir_fd=found.descriptor)
            if _leads_to_injected_library(part, path):
                continue
        if kind == "file":
            identity = status.st_dev, status.st_ino
            if status.st_nlink > 1 and first_names.setdefault(identity, path) != path:
                yield Item(path, "hard link", target=first_names[identity]), found
                continue
            item.size, item.sparse = status.st_size, status.st_blocks * _SECTOR < status.st_size
        if kind in ("file", "folder"):
            with opened(found.handle, os.O_RDONLY) as readable:
                item.attributes, item.complete = attributes.read(readable), found.complete
        yield item, found


def _leads_to_injected_library(part: Part, link: str) -> bool:
    """Whether the GPU runtime made this link. It makes others for the next node's driver."""
    if part.upper is None or ".so" not in (path := PurePosixPath(link)).name:
        return False
    for _ in range(_LINKS_TO_A_LIBRARY):
        try:
            target = os.readlink(path, dir_fd=part.top)
        except OSError:
            return False
        path = PurePosixPath(os.path.normpath("/" / path.parent / target).lstrip("/"))
        if str(path) in part.injected:
            return True
    return False


def _is_steady(part: Part, found: Found, mapped: Container[str]) -> bool:
    """Whether any later write will change the file's times. One through a mapping may not."""
    assert found.status
    if part.in_memory or found.status.st_nlink > 1 or found.path == items.TOP:
        return False
    settled = found.status.st_ctime_ns < time.time_ns() - _COARSEST_TIME_NS
    return settled and PurePosixPath(found.path).name not in mapped


def _stream(part: Part, found: Found, salt: str = "") -> str:
    it = found.status
    assert it
    version = (part.name, found.path, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns, salt)
    return f"{items.FOLDER}/{blake3(ascii(version).encode()).hexdigest(16)}"


def _pieces(found: Found, size: int) -> Iterator[chunks.Piece]:
    for offset in range(0, size, chunks.SIZE):
        read = partial(_read, os.open(found.handle, os.O_RDONLY | os.O_NOATIME), offset)
        yield chunks.Piece(min(chunks.SIZE, size - offset), read)


def _read(descriptor: int, offset: int, into: memoryview) -> None:
    """Read a piece as it is now, since a sidecar that keeps writing must not prevent a save."""
    try:
        done = 0
        while done < len(into) and (got := os.preadv(descriptor, [into[done:]], offset + done)):
            done += got
        into[done:] = bytes(len(into) - done)
    finally:
        os.close(descriptor)
