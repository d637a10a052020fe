"""Which GPUs an allocation was given."""

from collections.abc import Sequence

from decamp.events.model import Gpu


def allotted(visible: str | None, present: Sequence[Gpu]) -> tuple[str, ...] | None:
    """Return the UUIDs that CUDA_VISIBLE_DEVICES names, or None unless all are whole local GPUs.

    Without the variable, the scheduler has hidden every GPU that is not the job's.
    """
    if visible is None:
        chosen = list(present)
    else:
        chosen = []
        for name in filter(None, map(str.strip, visible.split(","))):
            named = [
                gpu
                for position, gpu in enumerate(present)
                if name == str(position) or (name.startswith("GPU-") and gpu.uuid.startswith(name))
            ]
            if len(named) != 1:
                return None
            chosen += named
    uuids = tuple(dict.fromkeys(gpu.uuid for gpu in chosen))
    return None if any(gpu.mig for gpu in chosen) or not present else uuids
