"""Measures what a job has written since a moment, apart from the lines that it adds to its logs."""

import contextlib
import heapq
import os
import resource
import stat
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files import held
from decamp.executors.files.index import Entry, look
from decamp.executors.linux import as_user, processes
from decamp.executors.linux.descriptors import opened

Meter = Callable[[], int]
"""Returns the bytes written since it was made. Call it once the job is gone and reaped."""

_MOST_LOGS = 1000
_SAMPLE = 256
_BLOCK = 512


def by_name(written: Callable[[], Iterable[str]], owner: Owner) -> Meter:
    """Count the files that are new or written anew. `written` lists all of the job's files."""

    def files() -> dict[str, Entry]:
        paths = written()
        with as_user.of(owner):
            return {each.path: each for each in map(look, paths) if each.kind == "file"}

    before = files()
    recent = heapq.nlargest(_MOST_LOGS, before.values(), key=lambda each: each.mtime_ns)
    with as_user.of(owner):
        samples = {each.path: _sample(each) for each in recent}

    def is_news(now: Entry) -> bool:
        if (was := before.get(now.path)) is None or was.inode != now.inode:
            return True
        appended = now.size > was.size and samples.get(now.path) == _sample(was)
        return now.stamp != was.stamp and not appended

    def measure() -> int:
        after = files()
        with as_user.of(owner):
            return sum(max(each.size, 1) for each in after.values() if is_news(each))

    return measure


def by_count(pids: Sequence[int], apart: Path) -> Meter:
    """Use the kernel's count, which needs no root, less the job's open files and those in `apart`.

    The caller must be the subreaper of `pids`. The count leaves out pipes, sockets and tmpfs.
    """
    counts = [processes.read(pid, "io").partition(b"\nwrite_bytes:")[2].split() for pid in pids]
    if not all(counts):
        return lambda: 0
    start = _reaped() + sum(int(each[0]) for each in counts)
    logs = [*map(look, open_for_writing(pids))]
    saved = {each.path: each for each in files_in(apart)}

    def measure() -> int:
        grown = (now.size - was.size for was in logs if (now := look(was.path)) != was)
        resaved = (each.size for each in files_in(apart) if each != saved.get(each.path))
        # The kernel counts whole pages, and a write may begin and end in the middle of one.
        others = sum(max(size, 0) + 2 * resource.getpagesize() for size in (*grown, *resaved))
        counted = _reaped() - start
        return max(counted - others, 0)

    return measure


def open_for_writing(pids: Iterable[int]) -> set[str]:
    paths = {path for pid in pids for path, use in held.uses(pid) if use != "read"}
    return {path for path in paths if look(path).kind == "file"}


def files_in(folder: Path) -> list[Entry]:
    paths = (str(Path(top, name)) for top, _, names in os.walk(folder) for name in names)
    return [each for each in map(look, paths) if each.kind == "file"]


def _reaped() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * _BLOCK


def _sample(was: Entry) -> bytes:
    """Read what is now at the start and the end of a file as it was. An append changes neither."""
    size, flags = min(was.size, _SAMPLE), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), opened(was.path, flags) as file:
        if stat.S_ISREG(os.fstat(file).st_mode):
            return os.pread(file, size, 0) + os.pread(file, size, was.size - size)
    return b""
