"""Writes manifests, which commits their images, and reads them back verified."""

from decamp.events.manifest import DamagedManifest, Manifest, UnknownVersion, hash_of, signed_part
from decamp.events.model import Image
from decamp.executors.images import layout
from decamp.executors.images.errors import ImageError, damaged
from decamp.executors.images.store import Store


def commit(store: Store, manifest: Manifest) -> Image:
    """Write the manifest. After an error it may be there all the same; trying again is safe."""
    # The key file may have changed since the upload, and each try should write the same bytes.
    used, keyring = manifest.key_ids, store.keyring
    if signer := keyring.find(min(used), manifest.job) if used else keyring.writer(manifest.job):
        data = manifest.model_copy(update={"key_id": signer.id}).encode(signer.sign)
    else:
        data = manifest.encode()
    store.put(layout.manifest(manifest.job, manifest.checkpoint, manifest.rank), data)
    store.sync(layout.checkpoint_folder(manifest.job, manifest.checkpoint))
    return manifest.image(hash_of(data))


def read_manifest(store: Store, image: Image) -> Manifest:
    """Read an image's manifest, and check it against the image's digest and its signature."""
    key = layout.manifest(image.job, image.checkpoint, image.rank)
    data = store.get(key)
    if hash_of(data) != image.digest:
        raise damaged(store.locate(key), "it is not the manifest that was committed")
    return _authentic(store, key, data)


def find(store: Store, job: str, checkpoint: int, rank: int) -> Image:
    """Look up an image by job, checkpoint and rank, when its digest is not known yet."""
    key = layout.manifest(job, checkpoint, rank)
    data = store.get(key)
    manifest = _authentic(store, key, data)
    if (manifest.job, manifest.checkpoint, manifest.rank) != (job, checkpoint, rank):
        raise damaged(store.locate(key), "it is the manifest of another image")
    return manifest.image(hash_of(data))


def chunks_of(store: Store, key: str) -> set[str]:
    """Return the chunk keys that the manifest at `key` needs. No encryption key is required."""
    return {chunk.key for chunk in _decode(store, key, store.get(key)).chunks if chunk.key}


def _authentic(store: Store, key: str, data: bytes) -> Manifest:
    manifest = _decode(store, key, data)
    if manifest.key_id:
        signed = store.keyring.find(manifest.key_id, manifest.job).has_signed(*signed_part(data))
    else:
        signed = not manifest.key_ids
    if not signed:
        raise damaged(store.locate(key), "it was altered by someone without its key")
    return manifest


def _decode(store: Store, key: str, data: bytes) -> Manifest:
    try:
        return Manifest.decode(data)
    except UnknownVersion as error:
        message = f"cannot read {store.locate(key)}: {error}; use the release that wrote it"
        raise ImageError("image_format", message) from None
    except DamagedManifest as error:
        raise damaged(store.locate(key), str(error)) from None
