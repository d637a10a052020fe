"""Deletes checkpoints, whose chunks others may share.

A `Prune` may come late, twice, or during a save. So it never touches what a later checkpoint wrote,
and it learns what is shared from every manifest in the store, and not from the command.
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
    # Delete manifests durably first, so that none ever lists a missing chunk.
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
        # A retry would not help. The `Prune` that deletes that manifest will delete these too.
        log.warning("no chunk is deleted, since a manifest may need any of them: %s", error)
        return
    store.delete(*sorted(rest - needed))


def _outdated_changes(listed: list[str], oldest: int) -> list[str]:
    """Return the change segments from before the oldest checkpoint, which no restore needs."""
    return [key for key in listed if (named := layout.changes_numbers(key)) and named[1] < oldest]


def _needed(store: Store, folder: str) -> set[str]:
    """Return the chunks that any manifest lists. Retry if the manifests change meanwhile."""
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
