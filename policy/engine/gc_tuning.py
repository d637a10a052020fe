"""Keeps Python's garbage collector from walking the whole fleet, which would take seconds."""

import contextlib
import gc
import time
from collections.abc import Iterator

_TOO_LONG = 0.05
_YOUNG = 50_000
"""More objects than most turns make, so that those are gone before the collector looks."""


@contextlib.contextmanager
def restrained() -> Iterator[None]:
    """What survives a slow collection is never walked again.

    It is still freed by its reference count, as the state has no cycles.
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
