"""Stores a job's folders in an image, each under a name of its own, and reads them back."""

import contextlib
import itertools
import os
import stat
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from decamp.events.manifest import Manifest, Stream, hash_of
from decamp.events.model import Owner
from decamp.executors.images import chunks, threads, transfer, tree
from decamp.executors.images.store import Store
from decamp.executors.linux import as_user
from decamp.executors.linux.descriptors import opened


def add(
    name: str, folder: Path, owner: Owner | None, skip: Container[bytes], upload: transfer.Upload
) -> None:
    """Upload a folder as `name`. With an owner, it is read with that user's rights."""
    reader = tree.read_tree(folder, chunks.SIZE, skip, as_owner=True)

    def entries() -> Iterator[tree.Entry]:
        yield Stream(name=name, kind="folder", mode=0o700), iter(())
        while True:
            with as_user.of(owner):  # Per entry: the same thread then writes to the store.
                entry = next(reader, None)
            if entry is None:
                return
            yield entry[0].model_copy(update={"name": f"{name}/{entry[0].name}"}), entry[1]

    with contextlib.closing(reader):
        upload.add(entries())


def without(manifest: Manifest, names: Container[str]) -> Manifest:
    kept = (each for each in manifest.streams if each.name.partition("/")[0] not in names)
    return manifest.model_copy(update={"streams": tuple(kept)})


@dataclass(frozen=True)
class Tree:
    """One named folder in a stored image."""

    store: Store
    manifest: Manifest
    name: str

    @property
    def streams(self) -> list[Stream]:
        """The folder's streams, named by their paths within it, parents first."""
        prefix = f"{self.name}/"
        return [
            each.model_copy(update={"name": each.name.removeprefix(prefix)})
            for each in self.manifest.streams
            if each.name.startswith(prefix)
        ]

    def download(self, folder: Path, give_to: Owner | None = None) -> None:
        """Download the tree into an empty folder that nobody else can reach."""
        transfer.download(self.store, self._with(self.streams), folder, give_to)

    def download_as(self, owner: Owner, streams: Sequence[Stream], folder: Path) -> None:
        """Download streams as the owner, into an empty folder that the owner can reach too."""
        with contextlib.ExitStack() as stack:
            with as_user.of(owner):
                root = stack.enter_context(tree.write_tree(folder, streams, None))
            sinks = {each.name: _File(tree.File(folder, root, each), owner) for each in streams}
            transfer.fill(self.store, self._with(streams), sinks)
            with as_user.of(owner):
                stack.close()

    def lacking(
        self, owner: Owner, streams: Sequence[Stream], folder: Path, *, modes: bool = True
    ) -> list[Stream]:
        """Return those of these files and links that the folder does not hold exactly."""
        manifest = self._with(streams)
        keys = {each: self.store.keyring.find(each, manifest.job) for each in manifest.key_ids}

        def same_bytes(stream: Stream, file: int) -> bool:
            for chunk in stream.chunks:
                data = memoryview(os.read(file, chunk.size))
                digest = keys[chunk.key_id].hash if chunk.key_id else hash_of
                if not (
                    digest(data) == chunk.hash if chunk.hash else data.obj == bytes(chunk.size)
                ):
                    return False
            return True

        def lacks(stream: Stream) -> bool:
            path = folder / os.fsdecode(stream.path)
            with as_user.of(owner), contextlib.suppress(OSError):
                if path.parent.resolve() != path.parent:
                    return True
                if stream.kind == "link":
                    return os.readlink(bytes(path)) != stream.target_path  # noqa: PTH115
                seen = path.lstat()
                alike = seen.st_size == stream.size and (
                    not modes or seen.st_mode & 0o777 == stream.mode
                )
                if alike and stat.S_ISREG(seen.st_mode):
                    with opened(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) as file:
                        return not same_bytes(stream, file)
            return True

        with ThreadPoolExecutor(threads.CORES) as pool:
            return list(itertools.compress(streams, pool.map(lacks, streams)))

    def _with(self, streams: Sequence[Stream]) -> Manifest:
        return self.manifest.model_copy(update={"streams": tuple(streams)})


@dataclass(frozen=True)
class _File:
    file: tree.File
    owner: Owner

    def write(self, offset: int, data: memoryview) -> None:
        with as_user.of(self.owner):
            self.file.write(offset, data)

    def zero(self, offset: int, size: int) -> None:
        self.file.zero(offset, size)
