"""Measures what a job has written since a moment, apart from the lines that it adds to its logs."""

import contextlib
import heapq
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files import held
from decamp.executors.files.index import Entry, look
from decamp.executors.files.mounts import holds_files
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user
from decamp.executors.linux.descriptors import opened

Meter = Callable[[], int]
"""Returns the bytes written since it was made. Call it once the job is gone."""

_MOST_LOGS = 1000
_SAMPLE = 256


def meter(written: Callable[[], Iterable[str]], owner: Owner) -> Meter:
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


def open_for_writing(pids: Iterable[int]) -> set[str]:
    """List the files that the processes are writing, other than by appending or by a mapping."""
    uses = (each for pid in pids for each in held.uses(pid))
    paths = {sandbox.outside(path) for path, use in uses if use == "write"}
    return {path for path in paths if holds_files(path) and look(path).kind == "file"}


def files_in(folder: Path) -> list[Entry]:
    paths = (str(Path(top, name)) for top, _, names in os.walk(folder) for name in names)
    return [each for each in map(look, paths) if each.kind == "file"]


def _sample(was: Entry) -> bytes:
    """Read what is now at the start and the end of a file as it was. An append changes neither."""
    size, flags = min(was.size, _SAMPLE), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), opened(was.path, flags) as file:
        if stat.S_ISREG(os.fstat(file).st_mode):
            return os.pread(file, size, 0) + os.pread(file, size, was.size - size)
    return b""
