"""Records the intent to commit a final manifest, which declares that its run is over.

Whoever finds such a manifest in the store may start the job elsewhere. So from before the first try
to write it the job stays frozen, and a shim that inherits the commit intent writes it too.
"""

import contextlib
import logging
import os
import time
from typing import Literal

from decamp.events.manifest import Manifest
from decamp.events.model import Image
from decamp.events.reports import OfflinePart
from decamp.events.values import Model
from decamp.executors.images import ImageError, transfer
from decamp.executors.images.store import open_store
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import parse, replace

log = logging.getLogger(__name__)

_RETRY = 1.0


class CommitIntent(Model):
    v: Literal[1] = 1
    store: str
    encoded: str


def write(job: ProcessTree, store: str, manifest: Manifest) -> None:
    intent = CommitIntent(store=store, encoded=manifest.encode().decode())
    replace(job.folder.commit_intent, intent.model_dump_json().encode())


def carry_out(job: ProcessTree) -> Image | None:
    """Retry the commit, since a failed write may still land. Return None after a `Release`."""
    folder = job.folder
    intent = parse(CommitIntent, folder.commit_intent.read_bytes(), folder.commit_intent)
    manifest = Manifest.decode(intent.encoded.encode())
    while not job.called_off:
        try:
            access = folder.read_node_config().access
            store = open_store(intent.store, access, expect=manifest.origin.host.store)
            image = transfer.commit(store, manifest)
        except ImageError as error:
            log.warning("the job stays frozen until its final manifest is written: %s", error)
            time.sleep(_RETRY)
        else:
            job.watch.lap("commit")
            return image
    return None


def recommit(job: ProcessTree, image: Image, part: OfflinePart) -> Image | None:
    """Commit the image with which a member is held once more, as its part of an offline save.

    Return None if the store fails before that has begun, or after a `Release`.
    """
    node_config = job.folder.read_node_config()
    try:
        store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
        manifest = transfer.read_manifest(store, image)
        changes = {"checkpoint": part.checkpoint, "number": 0, "final": True, "key_id": None}
        write(job, node_config.store, manifest.model_copy(update=changes))
    except (ImageError, OSError) as error:
        log.warning("the member cannot join its gang's offline save yet: %s", error)
        return None
    with job.lock:
        job.freeze()
        job.write(job.record.but(offline=part))
    return carry_out(job)


def withdraw(job: ProcessTree) -> None:
    """Remove the intent durably before a member resumes, so that no power cut brings it back."""
    with contextlib.suppress(FileNotFoundError):
        job.folder.commit_intent.unlink()
        folder = os.open(job.folder.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
