"""Folders and ranges of bytes into a store as images, and back.

A range is bytes that are no file, such as a process's memory. `upload` reads each `Source` in the
same parallel pass as the folder's files, and lists it as a stream of kind `range`. `download`
unpacks the folder, and in the same pass fills the `Sink` that it is given for any stream. Ranges
without one stay in the store, for a later `fill`.

Sources and sinks are called from many threads, in any order, and never after the call that was
given them has ended. What they raise comes out of that call unchanged.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, Self

from decamp.events.manifest import Chunk, Manifest, Stream
from decamp.events.model import Image, Owner
from decamp.executors.images import chunks, layout, sharing, spans, threads, tree
from decamp.executors.images.chunks import Packer, Piece, Unpacker
from decamp.executors.images.compression import Throughput
from decamp.executors.images.manifests import commit, find, read_manifest
from decamp.executors.images.packs import Packs
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.spans import Span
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

_BUFFERED_PACKERS = min(8, threads.CORES + 1)
"""These threads never wait for a bucket, so a few of them keep up with any network."""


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
        self._store, self.checkpoint = store, checkpoint
        self._folder = layout.pack_folder(job, checkpoint, rank)
        self._packs = Packs(store, self._folder, chunks.SIZE)
        self._listed: list[tuple[Stream, dict[int, Chunk]]] = []
        """Each stream with its chunks by number, or with none if it has its chunks already."""
        self._reusable, self._held = sharing.held_by(store, job, base) if base else ({}, {})
        self._threads = _BUFFERED_PACKERS if store.buffered else store.threads
        secret, pace = store.keyring.writer(job), Throughput(self._threads)
        self._packer = partial(Packer, self._packs, secret, pace, self._held)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self._packs.discard()

    def add_folder(self, folder: Path, check: Callable[[], None] = lambda: None) -> None:
        """Upload a folder's tree. `check` is called between chunks, and may raise."""
        with contextlib.closing(tree.read_tree(folder, chunks.SIZE)) as files:
            self.add(files, check)

    def add_ranges(
        self, sources: Iterable[Source], check: Callable[[], None] = lambda: None
    ) -> None:
        self.add((_entry(source, "range", chunks.SIZE) for source in sources), check)

    def add_blocks(
        self,
        sources: Iterable[Source],
        check: Callable[[], None] = lambda: None,
        buffers: Sequence[memoryview] = (),
    ) -> None:
        """Upload ranges that are large and never grow, as those of a GPU's memory are.

        They are read into any `buffers`, each of which serves one thread.
        """
        size = chunks.SIZE if self._store.remote else chunks.LARGE
        self.add((_entry(source, "range", size) for source in sources), check, buffers)

    def add_files(
        self, sources: Iterable[Source], check: Callable[[], None] = lambda: None
    ) -> None:
        """Upload sources as files. Their names may be inside a folder that has been added."""
        self.add((_entry(source, "file", chunks.SIZE) for source in sources), check)

    def reuse(self, name: str) -> bool:
        """Add the base's stream of this name as it is, if it has one and its chunks are there."""
        stream = self._reusable.get(name)
        if stream:
            self._listed.append((stream, {}))
        return bool(stream)

    def start_over(self) -> None:
        """Forget the streams so far. Their chunks are reused where the bytes are the same."""
        for _, done in self._listed:
            self._held.update((chunk.hash, chunk) for chunk in done.values() if chunk.hash)
        self._listed.clear()

    def finish(self) -> tuple[Stream, ...]:
        """Make the uploaded chunks durable, and return the streams for the manifest."""
        streams = tuple(
            stream.model_copy(update={"chunks": tuple(done[at] for at in range(len(done)))})
            if done
            else stream
            for stream, done in self._listed
        )
        self._packs.flush()
        self._store.sync(self._folder)
        # Checked here, while the job can still resume.
        sharing.check_present(self._store, [chunk for each in streams for chunk in each.chunks])
        return streams

    def add(
        self,
        entries: Iterable[tree.Entry],
        check: Callable[[], None] = lambda: None,
        buffers: Sequence[memoryview] = (),
    ) -> None:
        def tasks() -> Iterator[tuple[Piece, dict[int, Chunk], int]]:
            for stream, pieces in entries:
                done: dict[int, Chunk] = {}
                self._listed.append((stream, done))
                for number, piece in enumerate(pieces):
                    yield piece, done, number
                    check()

        def pack(packer: Packer, task: tuple[Piece, dict[int, Chunk], int]) -> None:
            piece, done, number = task
            done[number] = packer.pack(piece)

        packers = map(self._packer, _for_each(self._threads, buffers))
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


def fill(
    store: Store, manifest: Manifest, sinks: Mapping[str, Sink], buffers: Sequence[memoryview] = ()
) -> None:
    """Fill sinks, by the names of their streams, verifying every byte.

    Where it can, it writes to them from `buffers`, each of which serves one thread.
    """
    _fill(store, store.cache, manifest, sinks, buffers)


def read(store: Store, manifest: Manifest, name: str) -> bytes:
    """Read one whole stream into memory."""
    sink = _Buffer(bytearray(next(each.size for each in manifest.streams if each.name == name)))
    fill(store, manifest, {name: sink})
    return bytes(sink.data)


def verify(store: Store, manifest: Manifest) -> None:
    """Check all that `download` would, in the store itself, and write nothing."""
    _fill(store, None, manifest, {each.name: _Nowhere() for each in manifest.streams})


def _fill(
    store: Store,
    cache: PrefetchCache | None,
    manifest: Manifest,
    sinks: Mapping[str, Sink],
    buffers: Sequence[memoryview] = (),
) -> None:
    def deliver(unpacker: Unpacker, span: Span) -> None:
        if not span.key:
            sink, offset = places[span.numbers[0]]
            sink.zero(offset, span.chunks[0].size)
            return
        for number, data in zip(span.numbers, unpacker.unpack(span), strict=True):
            sink, offset = places[number]
            sink.write(offset, data)

    streams = {each.name: each for each in manifest.streams}
    wanted, places = list[Chunk](), list[tuple[Sink, int]]()
    for name, sink in sinks.items():
        offset = 0
        for chunk in streams[name].chunks:
            wanted.append(chunk)
            places.append((sink, offset))
            offset += chunk.size
    used = {key_id: store.keyring.find(key_id, manifest.job) for key_id in manifest.key_ids}
    reads = spans.covering(wanted, chunks.SIZE)
    largest = max([chunks.SIZE, *(chunk.size for chunk in wanted)])
    given = _for_each(min(len(reads), store.threads), buffers)
    unpackers = [Unpacker(store, cache, used, largest, each) for each in given]
    threads.share_out(iter(reads), [partial(deliver, each) for each in unpackers])


def _for_each(count: int, buffers: Sequence[memoryview]) -> list[memoryview | None]:
    """Plan a thread for each buffer, and up to `count` with more that make their own."""
    return [*buffers, *[None] * (count - len(buffers))]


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


def _entry(source: Source, kind: Literal["file", "range"], chunk_size: int) -> tree.Entry:
    size = source.size
    pieces = (
        Piece(min(chunk_size, size - offset), partial(source.read, offset))
        for offset in range(0, size, chunk_size)
    )
    return Stream(name=source.name, kind=kind), pieces
