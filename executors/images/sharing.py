"""Finds what a save may share with its base image, and checks that the chunks it uses are there.

It lists the folders that hold those chunks, so the rest of the store costs a save next to nothing.
"""

import logging
from collections import Counter
from collections.abc import Sequence

from decamp.events.manifest import Chunk, Stream
from decamp.events.model import Image
from decamp.executors.images import layout, threads
from decamp.executors.images.errors import ImageError
from decamp.executors.images.manifests import read_manifest
from decamp.executors.images.store import Store

log = logging.getLogger(__name__)

_LEAST_USED = 0.5
"""Of a pack that the base uses less of, chunks are not shared by hash, so that it can be pruned.

A whole stream is reused all the same, since it would have to be read while the job is stopped.
"""

_FEW_FOLDERS = 32
_KEYS_FOR_A_FOLDER = 100
"""Listing a folder takes three requests, side by side with others. A page holds 1,000 keys."""


def held_by(store: Store, job: str, base: Image) -> tuple[dict[str, Stream], dict[str, Chunk]]:
    """Return the base image's streams by name and chunks by hash, as far as they may be shared.

    Nothing is shared across jobs or a change of key. Nor are chunks from before there were packs,
    since only a listing of all of them would show that they are there.
    """
    try:
        manifest = read_manifest(store, base)
    except ImageError as error:
        log.warning("nothing is shared with the last checkpoint: %s", error)
        return {}, {}
    secret = store.keyring.writer(job)
    ours = [
        chunk
        for chunk in manifest.chunks
        if layout.job_of(chunk.key or "") == job and chunk.key_id == (secret and secret.id)
    ]
    sizes, used = _pack_sizes(store, ours), Counter[str | None]()
    present = {(it.key, it.offset): it.stored or 0 for it in ours if _is_within(it, sizes)}
    for (key, _), stored in present.items():
        used[key] += stored
    streams, by_hash = dict[str, Stream](), dict[str, Chunk]()
    for stream in manifest.streams:
        usable = tuple(
            chunk.model_copy(update={"shared": bool(chunk.key)})
            for chunk in stream.chunks
            if not chunk.key or (chunk.key, chunk.offset) in present
        )
        by_hash |= {
            chunk.hash: chunk
            for chunk in usable
            if chunk.hash and chunk.key and used[chunk.key] >= _LEAST_USED * sizes[chunk.key]
        }
        if len(usable) == len(stream.chunks):
            streams[stream.name] = stream.model_copy(update={"chunks": usable})
    return streams, by_hash


def check_present(store: Store, chunks: Sequence[Chunk]) -> None:
    """Raise unless each chunk's pack is in the store, and long enough to hold it."""
    sizes = _pack_sizes(store, chunks)
    if lost := {chunk.key for chunk in chunks if chunk.key and not _is_within(chunk, sizes)}:
        raise ImageError(
            "store_unavailable",
            f"{store.locate(min(lost))} vanished while its image was being written; "
            "see that nothing else deletes from the store",
        )


def _is_within(chunk: Chunk, sizes: dict[str, int]) -> bool:
    return chunk.offset + (chunk.stored or 0) <= sizes.get(chunk.key or "", -1)


def _pack_sizes(store: Store, chunks: Sequence[Chunk]) -> dict[str, int]:
    keys = {chunk.key for chunk in chunks if chunk.key}
    folders, sizes = set(filter(None, map(layout.pack_folder_of, keys))), dict[str, int]()
    if len(folders) > _FEW_FOLDERS and len(keys) < (most := _KEYS_FOR_A_FOLDER * len(folders)):
        # Only a listing shows how many packs the job's other checkpoints and members have.
        all_packs = store.sizes(min(folders).rpartition("/")[0], most)
        if len(all_packs) < most:
            return all_packs

    def look(folder: str) -> None:
        sizes.update(store.sizes(folder))

    threads.share_out(iter(folders), [look] * min(len(folders), store.threads))
    return sizes
