"""Huge pages for the mappings that a restore is about to fill.

Half of a restore's time would go on faulting in small pages. Only a process can advise the kernel
of its own mappings, so the advice is added to CRIU's record of them, and CRIU gives it.
"""

import bisect
import itertools
import mmap
from collections import defaultdict
from pathlib import Path

from decamp.events.manifest import Manifest
from decamp.executors.methods.criu import memory, protobuf

_LEAST = 8 * 1024**2
_FULL = 0.95
"""How full a mapping must be. With huge pages, an emptier one might take much more memory."""

_HUGE, _NOT_HUGE = 1 << 14, 1 << 15


def advise(images: Path, manifest: Manifest) -> None:
    if not available():  # CRIU gives up a restore whose advice the kernel refuses.
        return
    for inner_pid, chunks in _filled(manifest).items():
        path = images / f"mm-{inner_pid}.img"
        starts = [start for start, _ in chunks]
        below = [0, *itertools.accumulate(size for _, size in chunks)]
        with protobuf.amending(path) as (mm,):
            for vma in mm.vmas:
                first, last = (below[bisect.bisect_left(starts, at)] for at in (vma.start, vma.end))
                full = last - first >= max(_LEAST, _FULL * (vma.end - vma.start))
                if full and not vma.madv & _NOT_HUGE:
                    vma.madv |= _HUGE


def available() -> bool:
    try:
        with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as probe:
            probe.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return False
    return True


def _filled(manifest: Manifest) -> dict[int, list[tuple[int, int]]]:
    """Return the sorted address and size of each chunk that will be written, by process."""
    filled = defaultdict(list)
    for stream in manifest.streams:
        if stream.kind == "range":
            inner_pid, at = memory.parse_name(stream.name)
            for chunk in stream.chunks:
                if chunk.key:
                    filled[inner_pid].append((at, chunk.size))
                at += chunk.size
    return {inner_pid: sorted(chunks) for inner_pid, chunks in filled.items()}
