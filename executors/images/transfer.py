"""Folders and ranges of bytes into a store as images, and back.

A range is bytes that are no file, such as a process's memory. `upload` reads each `Source` in the
same parallel pass as the folder's files, and lists it as a stream of kind `range`. `download`
unpacks the folder, and in the same pass fills the `Sink` that it is given for any stream. Ranges
without one stay in the store, for a later `fill`.

Sources and sinks are called from many threads, in any order, and never after the call that was
given them has ended. What they raise comes out of that call unchanged.
"""

import contextlib
import itertools
import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, Self

from decamp.events.manifest import Chunk, Manifest, Stream
from decamp.events.model import Image, Owner
from decamp.executors.images import chunks, layout, threads, tree
from decamp.executors.images.chunks import Packer, Piece, Unpacker
from decamp.executors.images.compression import Throughput
from decamp.executors.images.errors import ImageError
from decamp.executors.images.manifests import commit, find, read_manifest
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.store import Store

__all__ = [
    "Bytes",
    "Sink",
    "Source",
    "Upload",
    "commit",
    "download",
    "fill",
    "find",
    "read",
    "read_manifest",
    "upload",
    "verify",
]

log = logging.getLogger(__name__)


class Source(Protocol):
    @property
    def name(self) -> str:
        """The stream's name, which has no `/` or `%` and is not a name at the folder's top."""

    @property
    def size(self) -> int:
        """The size in bytes. Chunks are cut from the start, so equal starts share the most."""

    def read(self, offset: int, into: memoryview) -> None:
        """Fill all of `into`, a writable buffer that still holds an earlier chunk."""


class Sink(Protocol):
    def write(self, offset: int, data: memoryview) -> None:
        """Take verified bytes, from a writable buffer that is used again afterwards."""

    def zero(self, offset: int, size: int) -> None:
        """Take a stretch of zeros. Fresh memory needs nothing done."""


@dataclass(frozen=True)
class Bytes:
    """A `Source` that reads from bytes in memory."""

    name: str
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, into: memoryview) -> None:
        into[:] = self.data[offset : offset + len(into)]


class Upload:
    """Uploads one image's streams to a store. They become an image only at `commit`.

    What `base` holds is not stored again, so nobody may prune that image before the commit. An
    error that leaves the `with` block discards what was stored. Several threads may add streams at
    once, and all must have returned before anything else is called.
    """

    def __init__(
        self, store: Store, job: str, checkpoint: int, rank: int, base: Image | None = None
    ) -> None:
        self._store, self._job, self.checkpoint = store, job, checkpoint
        self._key = partial(layout.chunk, job, checkpoint, rank, secrets.token_hex(8))
        self._begun: list[str] = []
        self._numbers = itertools.count()
        self._listed: list[tuple[Stream, list[str]]] = []
        """Each stream with the keys of its pieces, or with none if it has its chunks already."""
        self._done: dict[str, Chunk] = {}
        self._reusable, self._held = _held_by(store, job, base) if base else ({}, {})
        secret, pace = store.keyring.writer(job), Throughput(store.threads)
        self._packer = partial(Packer, store, secret, pace, self._held)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self._store.discard(self._begun)

    def add_folder(self, folder: Path, check: Callable[[], None] = lambda: None) -> None:
        """Upload a folder's tree. `check` is called between chunks, and may raise."""
        with contextlib.closing(tree.read_tree(folder, chunks.SIZE)) as files:
            self.add(files, check)

    def add_ranges(
        self, sources: Iterable[Source], check: Callable[[], None] = lambda: None
    ) -> None:
        self.add(map(_entry, sources), check)

    def add_files(
        self, sources: Iterable[Source], check: Callable[[], None] = lambda: None
    ) -> None:
        """Upload sources as files. Their names may be inside a folder that has been added."""
        self.add((_entry(source, "file") for source in sources), check)

    def reuse(self, name: str) -> bool:
        """Add the base's stream of this name as it is, if it has one and its chunks are there."""
        stream = self._reusable.get(name)
        if stream:
            self._listed.append((stream, []))
        return bool(stream)

    def start_over(self) -> None:
        """Forget the streams so far. Their chunks are reused where the bytes are the same."""
        self._listed.clear()
        self._held.update((chunk.hash, chunk) for chunk in self._done.values() if chunk.hash)

    def finish(self) -> tuple[Stream, ...]:
        """Make the uploaded chunks durable, and return the streams for the manifest."""
        streams = tuple(
            stream.model_copy(update={"chunks": tuple(map(self._done.get, part))})
            if part
            else stream
            for stream, part in self._listed
        )
        _settle(self._store, self._job, (chunk for each in streams for chunk in each.chunks))
        return streams

    def add(self, entries: Iterable[tree.Entry], check: Callable[[], None] = lambda: None) -> None:
        def tasks() -> Iterator[tuple[Piece, str]]:
            for stream, pieces in entries:
                keys: list[str] = []
                for piece in pieces:
                    keys.append(self._key(next(self._numbers)))
                    self._begun.append(keys[-1])
                    yield piece, keys[-1]
                    check()
                self._listed.append((stream, keys))

        def pack(packer: Packer, task: tuple[Piece, str]) -> None:
            piece, key = task
            self._done[key] = packer.pack(piece, key)

        packers = [self._packer() for _ in range(self._store.threads)]
        threads.share_out(tasks(), [partial(pack, each) for each in packers])


def upload(
    store: Store,
    job: str,
    checkpoint: int,
    rank: int,
    folder: Path,
    sources: Sequence[Source] = (),
    base: Image | None = None,
) -> tuple[Stream, ...]:
    """Upload a folder's tree and these ranges in one call, and return the streams."""
    with Upload(store, job, checkpoint, rank, base) as whole:
        whole.add_folder(folder)
        whole.add_ranges(sources)
        return whole.finish()


def download(
    store: Store,
    manifest: Manifest,
    folder: Path,
    owner: Owner | None = None,
    sinks: Mapping[str, Sink] | None = None,
) -> None:
    """Unpack an image into an empty folder that nobody else can write to, verifying every byte.

    What it holds is given to `owner`. After an error, the caller removes what is there.
    """
    sinks = sinks or {}
    laid = [each for each in manifest.streams if each.kind != "range" and each.name not in sinks]
    with tree.write_tree(folder, laid, owner) as root:
        files = {each.name: tree.File(folder, root, each) for each in laid if each.chunks}
        fill(store, manifest, {**files, **sinks})


def fill(store: Store, manifest: Manifest, sinks: Mapping[str, Sink]) -> None:
    """Fill sinks, by the names of their streams, verifying every byte."""
    _fill(store, store.cache, manifest, sinks)


def read(store: Store, manifest: Manifest, name: str) -> bytes:
    """Read one whole stream into memory."""
    sink = _Buffer(bytearray(next(each.size for each in manifest.streams if each.name == name)))
    fill(store, manifest, {name: sink})
    return bytes(sink.data)


def verify(store: Store, manifest: Manifest) -> None:
    """Check all that `download` would, in the store itself, and write nothing."""
    _fill(store, None, manifest, {each.name: _Nowhere() for each in manifest.streams})


def _fill(
    store: Store, cache: PrefetchCache | None, manifest: Manifest, sinks: Mapping[str, Sink]
) -> None:
    def tasks() -> Iterator[tuple[Sink, int, Chunk]]:
        for name, sink in sinks.items():
            offset = 0
            for chunk in streams[name].chunks:
                yield sink, offset, chunk
                offset += chunk.size

    def deliver(unpacker: Unpacker, task: tuple[Sink, int, Chunk]) -> None:
        sink, offset, chunk = task
        if data := unpacker.unpack(chunk):
            sink.write(offset, data)
        else:
            sink.zero(offset, chunk.size)

    streams = {each.name: each for each in manifest.streams}
    used = {key_id: store.keyring.find(key_id, manifest.job) for key_id in manifest.key_ids}
    largest = max((chunk.size for chunk in manifest.chunks), default=0)
    unpackers = [Unpacker(store, cache, used, largest) for _ in range(store.threads)]
    threads.share_out(tasks(), [partial(deliver, each) for each in unpackers])


class _Nowhere:
    def write(self, offset: int, data: memoryview) -> None:
        pass

    def zero(self, offset: int, size: int) -> None:
        pass


@dataclass(frozen=True)
class _Buffer(_Nowhere):
    data: bytearray

    def write(self, offset: int, data: memoryview) -> None:
        self.data[offset : offset + len(data)] = data


def _entry(source: Source, kind: Literal["file", "range"] = "range") -> tree.Entry:
    size = source.size
    pieces = (
        Piece(min(chunks.SIZE, size - offset), partial(source.read, offset))
        for offset in range(0, size, chunks.SIZE)
    )
    return Stream(name=source.name, kind=kind), pieces


def _held_by(store: Store, job: str, base: Image) -> tuple[dict[str, Stream], dict[str, Chunk]]:
    """Return the base image's streams by name and chunks by hash, if they are still in the store.

    Nothing is shared across a change of key.
    """
    present = set(store.list(layout.chunk_folder(job)))
    try:
        manifest = read_manifest(store, base)
    except ImageError as error:
        log.warning("nothing is shared with checkpoint %d: %s", base.checkpoint, error)
        return {}, {}
    secret, streams, by_hash = store.keyring.writer(job), dict[str, Stream](), dict[str, Chunk]()
    for stream in manifest.streams:
        usable = tuple(
            chunk.model_copy(update={"shared": bool(chunk.key)})
            for chunk in stream.chunks
            if not chunk.key or (chunk.key in present and chunk.key_id == (secret and secret.id))
        )
        by_hash |= {chunk.hash: chunk for chunk in usable if chunk.hash}
        if len(usable) == len(stream.chunks):
            streams[stream.name] = stream.model_copy(update={"chunks": usable})
    return streams, by_hash


def _settle(store: Store, job: str, used: Iterable[Chunk]) -> None:
    """Make chunks durable, and check that none is missing while the job can still resume."""
    folder = layout.chunk_folder(job)
    store.sync(folder)
    if lost := {chunk.key for chunk in used if chunk.key}.difference(store.list(folder)):
        raise ImageError(
            "store_unavailable",
            f"{store.locate(min(lost))} vanished while its image was being written; "
            "see that nothing else deletes from the store",
        )
