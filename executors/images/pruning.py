"""Deleting checkpoints whose chunks others may share.

An order may come late, twice, or during a save. So it never touches what a later checkpoint wrote,
and it learns what is shared from every manifest in the store, and not from the order.
"""

import logging
from collections.abc import Collection

from decamp.events.commands import SPEC_NUMBER
from decamp.executors.images import layout, manifests
from decamp.executors.images.errors import ImageError, unavailable
from decamp.executors.images.store import Store

log = logging.getLogger(__name__)

_LOOKS = 4


def prune(store: Store, job: str, through: int, keep: Collection[int]) -> None:
    folder = layout.job_folder(job)
    listed = store.list(folder)
    doomed = {
        key: checkpoint
        for key in listed
        if (checkpoint := layout.checkpoint_of(key)) is not None
        and checkpoint <= through
        and checkpoint not in keep
    }
    # A manifest promises its chunks, so it must be gone for good before any of them is.
    safety = _manifests(doomed)
    store.delete(*safety)
    for checkpoint in {doomed[key] for key in safety}:
        store.sync(layout.checkpoint_folder(job, checkpoint))
    store.sync(folder)
    store.delete(*_outdated_changes(listed, min({*keep, through + 1} - {SPEC_NUMBER})))
    if not (rest := doomed.keys() - safety):
        return
    try:
        needed = _needed(store, folder)
    except ImageError as error:
        if error.failure.code != "image_damaged":
            raise
        # Trying again would not help. The order that deletes that manifest will take these too.
        log.warning("no chunk is deleted, since a manifest may need any of them: %s", error)
        return
    store.delete(*sorted(rest - needed))


def _outdated_changes(listed: list[str], oldest: int) -> list[str]:
    """A restore needs only what was written after its checkpoint."""
    return [key for key in listed if (named := layout.changes_numbers(key)) and named[1] < oldest]


def _needed(store: Store, folder: str) -> set[str]:
    """While we read, a new image may take over chunks from one that another order then deletes."""
    listed = _manifests(store.list(folder))
    for _ in range(_LOOKS):
        needed: set[str] | None
        try:
            needed = set().union(*(manifests.chunks_of(store, key) for key in listed))
        except ImageError as error:
            if error.failure.code != "image_missing":
                raise
            needed = None
        before, listed = listed, _manifests(store.list(folder))
        if needed is not None and listed == before:
            return needed
    raise unavailable(store.locate(folder), "its manifests keep changing; pruning will try again")


def _manifests(candidates: Collection[str]) -> set[str]:
    return {key for key in candidates if layout.rank_of(key) is not None}
