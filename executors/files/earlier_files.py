"""Finds the files that a job wrote before it was adopted, when nobody was tracking them.

Those that it holds for writing are certain. The rest are known only by their place, owner and time.
"""

import contextlib
import os
import stat
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from decamp.events.model import JobSpec
from decamp.executors.files import held
from decamp.executors.files.index import Entry, look
from decamp.executors.files.mounts import Mounts, parent, within
from decamp.executors.files.scope import Scope
from decamp.executors.files.view import View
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
        folders = self.folders
        topmost = [it for it in folders if not any(it != up and within(it, up) for up in folders)]
        where = printable(", ".join(topmost[:_NAMED]))
        where += " and more" if topmost[_NAMED:] else ""
        where += "" if self.complete else f", among the first {_MOST_NAMES:,} names there"
        found = f" and those in {where}" if self.folders else ""
        return (
            "of the files that it wrote on its node's own disk before it was adopted, only those "
            f"that it held open{found} travel; copy any others that it needs to the other nodes"
        )


def find(
    pids: Sequence[int], spec: JobSpec, scope: Scope, view: View | None = None
) -> tuple[list[Entry], str]:
    """Return the files and folders that count as written by these processes, and a warning."""
    view = view or View()
    mounts, since = view.mounts(), processes.started_at(pids[0])
    writing = {path for path in map(view.path_of, _written_by(pids)) if scope.tracks(path)}
    others = [each.pid for each in processes.stats() if each.pid not in pids]
    of_others = set(map(view.path_of, _written_by(others)))
    working = (view.path_of(processes.working_folder(pid)) for pid in pids)
    near = {scope.cwd, *view.folders, *working, *map(parent, writing)}
    arguments = [(processes.working_folder(it), word) for it in pids for word in _arguments(it)]
    with as_user.of(spec.owner):
        near.update(os.path.realpath(view.path_of(it)) for it in _named_in(arguments))
        # A folder such as /tmp is full of what the owner's other programs wrote.
        near = {it for it in near if scope.covers(it) or not view.folders}
        own = (it for it in near if _is_private(it, spec) and not mounts.at(it).shared)
        search, home = Search(sorted(own)), os.path.realpath(spec.env.get("HOME", "/"))
        recent = {
            path
            for path, status in _walk(search, scope, mounts)
            if status.st_uid == spec.owner.uid and status.st_ctime >= since
            if not (parent(path) == home and Path(path).name.startswith("."))  # As .bash_history.
        }
        paths = sorted(writing | (recent - of_others))
        entries = (replace(look(it), presumed=it not in writing) for it in paths)
        return [each for each in entries if each.kind not in ("absent", "unknown")], search.warning


def _written_by(pids: Iterable[int]) -> set[str]:
    return {path for pid in pids for path, use in held.uses(pid) if use != "read"}


def _arguments(pid: int) -> list[str]:
    return os.fsdecode(processes.read(pid, "cmdline")).split("\0")[1:]


def _named_in(arguments: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Take each argument, which comes with its process's working folder, for a path."""
    for cwd, word in arguments:
        if value := word.rpartition("=")[2]:
            yield str(Path(cwd, value))


def _is_private(folder: str, spec: JobSpec) -> bool:
    entry = look(folder)
    mine = entry.uid == spec.owner.uid or os.access(folder, os.W_OK, effective_ids=True)
    return entry.kind == "folder" and mine and folder != "/" and not entry.mode & stat.S_ISVTX


def _walk(search: Search, scope: Scope, mounts: Mounts) -> Iterator[tuple[str, os.stat_result]]:
    """Yield what lies in the folders, nearest first. Hidden ones, such as .git, hold no results.

    Each is a start of its own, since the walk from one above it may never reach it.
    """
    waiting, starts, left = deque(search.folders), set(search.folders), _MOST_NAMES
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as names:
            for name in names:
                if (left := left - 1) < 0:
                    search.complete = False
                    return
                if name.path in mounts.host or not scope.tracks(name.path):
                    continue
                if name.is_dir(follow_symlinks=False) and name.path not in starts:
                    if name.name.startswith(".") or scope.is_cache(name.path):
                        continue
                    waiting.append(name.path)
                with contextlib.suppress(OSError):
                    yield name.path, name.stat(follow_symlinks=False)
