"""Finds the files that a job wrote before it was adopted, when nobody was tracking them.

Those that it holds for writing are certain. The rest are known only by their place, owner and time.
"""

import contextlib
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from decamp.events.model import JobSpec
from decamp.executors.files import held
from decamp.executors.files.index import Entry, look
from decamp.executors.files.mounts import Mounts, parent, within
from decamp.executors.files.scope import Scope
from decamp.executors.linux import as_user, processes
from decamp.executors.protocol.failures import printable

_MOST_NAMES = 100_000
_NAMED = 3


@dataclass
class Search:
    folders: list[str]
    complete: bool = True

    @property
    def warning(self) -> str:
        where = printable(", ".join(self.folders[:_NAMED]))
        where += " and more" if self.folders[_NAMED:] else ""
        where += "" if self.complete else f", among the first {_MOST_NAMES:,} names there"
        found = f" and those in {where}" if self.folders else ""
        return (
            "of the files that it wrote on its node's own disk before it was adopted, only those "
            f"that it held open{found} travel; copy any others that it needs to the other nodes"
        )


def find(pids: Sequence[int], spec: JobSpec, scope: Scope) -> tuple[list[Entry], str]:
    """Return the files and folders that count as written by these processes, and a warning."""
    mounts, since = Mounts(), processes.started_at(pids[0])
    writing = {path for path in _written_by(pids) if scope.tracks(path)}
    others = [each.pid for each in processes.stats() if each.pid not in pids]
    of_others = _written_by(others)
    near = {scope.cwd, *map(processes.working_folder, pids), *map(parent, writing)}
    with as_user.of(spec.owner):
        near.update(_named_in(spec.command[1:], scope.cwd))
        # A folder such as /tmp is full of what the owner's other programs wrote.
        own = sorted(it for it in near if _is_private(it, spec) and not mounts.at(it).shared)
        search = Search([it for it in own if not any(it != up and within(it, up) for up in own)])
        recent = {
            path
            for path, status in _walk(search, scope, mounts)
            if status.st_uid == spec.owner.uid and status.st_ctime >= since
        }
        entries = map(look, sorted(writing | (recent - of_others)))
        return [each for each in entries if each.kind not in ("absent", "unknown")], search.warning


def _written_by(pids: Iterable[int]) -> set[str]:
    return {path for pid in pids for path, use in held.uses(pid) if use != "read"}


def _named_in(words: Iterable[str], cwd: str) -> Iterator[str]:
    for word in filter(None, (each.rpartition("=")[2] for each in words)):
        with contextlib.suppress(ValueError):
            yield os.path.realpath(os.path.join(cwd, word))  # noqa: PTH118


def _is_private(folder: str, spec: JobSpec) -> bool:
    entry = look(folder)
    mine = entry.uid == spec.owner.uid or os.access(folder, os.W_OK, effective_ids=True)
    return entry.kind == "folder" and mine and folder != "/" and not entry.mode & stat.S_ISVTX


def _walk(search: Search, scope: Scope, mounts: Mounts) -> Iterator[tuple[str, os.stat_result]]:
    """Yield what lies in the folders, nearest first. Hidden ones, such as .git, hold no results."""
    waiting, left = deque(search.folders), _MOST_NAMES
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as names:
            for name in names:
                if (left := left - 1) < 0:
                    search.complete = False
                    return
                if name.path in mounts.host or not scope.tracks(name.path):
                    continue
                if name.is_dir(follow_symlinks=False):
                    if name.name.startswith(".") or scope.is_cache(name.path):
                        continue
                    waiting.append(name.path)
                with contextlib.suppress(OSError):
                    yield name.path, name.stat(follow_symlinks=False)
