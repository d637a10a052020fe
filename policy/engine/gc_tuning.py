"""Keeps Python's garbage collector from traversing the whole fleet, which would take seconds."""

import contextlib
import gc
import time
from collections.abc import Iterator

_TOO_LONG = 0.05
_YOUNG = 50_000
"""The collection threshold. Most turns allocate fewer objects, and so trigger no collection."""


@contextlib.contextmanager
def restrained() -> Iterator[None]:
    """Collect less often, and freeze the survivors of a slow collection so later ones skip them.

    Reference counting still frees frozen objects, because the state has no cycles.
    """
    began = 0.0

    def on_collection(phase: str, _: object) -> None:
        nonlocal began
        if phase == "start":
            began = time.process_time()
        elif time.process_time() - began > _TOO_LONG:
            gc.freeze()

    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG)
    gc.callbacks.append(on_collection)
    try:
        yield
    finally:
        gc.callbacks.remove(on_collection)
        gc.set_threshold(*thresholds)
        gc.unfreeze()
