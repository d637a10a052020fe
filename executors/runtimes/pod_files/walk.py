"""Lists what a part of a pod's files holds, while sidecars may be changing it.

Of the overlay's upper folder only names are read. All else comes through the overlay itself, which
knows where the data of a renamed folder or a partly copied file is.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from decamp.executors.images.tree import MAX_DEPTH
from decamp.executors.linux import safe_open
from decamp.executors.runtimes.pod_files.items import TOP, join
from decamp.executors.runtimes.pod_files.mounts import Part

_SWAPPED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_HIDE_THE_LOWER = {
    f"{space}.overlay.{mark}" for space in ("trusted", "user") for mark in ("opaque", "redirect")
}


@dataclass(frozen=True, slots=True)
class Found:
    path: str
    status: os.stat_result | None
    """None for what the container has deleted from its image."""
    descriptor: int = -1
    """An `O_PATH` descriptor, which is open until the next is requested."""
    complete: bool = False

    @property
    def handle(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"


def walk(part: Part) -> Iterator[Found]:
    """Yield each folder before what it holds. Mount points are left out."""
    return _visit(part, TOP, part.top, part.upper)


def _visit(part: Part, path: str, descriptor: int, upper: int | None) -> Iterator[Found]:
    """`upper` is the same path in the upper folder, if that says which names matter."""
    status = os.fstat(descriptor)
    if not stat.S_ISDIR(status.st_mode):
        yield Found(path, status, descriptor)
        return
    if path.count("/") >= MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, "it is nested too deeply", path)
    if upper is not None and _HIDE_THE_LOWER.intersection(os.listxattr(f"/proc/self/fd/{upper}")):
        upper = None
    yield Found(path, status, descriptor, complete=upper is None)
    for name in sorted(os.listdir(f"/proc/self/fd/{descriptor if upper is None else upper}")):  # noqa: PTH208
        if (inner := join(path, name)) in part.points:
            continue
        with _unless_swapped(), contextlib.ExitStack() as stack:
            above = None if upper is None else stack.enter_context(_itself(upper, name))
            if above is not None and _is_whiteout(os.fstat(above)):
                yield Found(inner, None)
            else:
                yield from _visit(
                    part, inner, stack.enter_context(_itself(descriptor, name)), above
                )


def _itself(folder: int, name: str) -> contextlib.AbstractContextManager[int]:
    return safe_open.beneath(folder, name, os.O_PATH | os.O_NOFOLLOW)


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and not status.st_rdev


@contextlib.contextmanager
def _unless_swapped() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _SWAPPED:
            raise
