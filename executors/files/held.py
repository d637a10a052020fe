"""The files and folders that a job's processes hold open or mapped."""

import os
from collections.abc import Iterable, Iterator
from typing import get_args

from decamp.executors.files.index import Use
from decamp.executors.files.mounts import Mounts
from decamp.executors.files.scope import Scope
from decamp.executors.linux import processes

_DELETED = " (deleted)"
_USES = get_args(Use)


def find(pids: Iterable[int], mounts: Mounts, scope: Scope) -> dict[str, Use]:
    """Return how each held file is used, by host path. Deleted files are left to CRIU."""
    found: dict[str, Use] = {}
    for name, use in {each for pid in pids for each in uses(pid)}:
        path = mounts.on_host(name) if name.startswith("/") else None
        if path and not name.endswith(_DELETED) and scope.covers(path):
            found[path] = max(use, found.get(path, use), key=_USES.index)
    return found


def uses(pid: int) -> Iterator[tuple[str, Use]]:
    """Yield each path that a process holds, as /proc names it, and how the process uses it."""
    yield processes.working_folder(pid), "read"
    for fd, path in processes.descriptors(pid).items():
        if path.startswith("/"):
            fields = processes.read(pid, f"fdinfo/{fd}").partition(b"flags:")[2].split()
            flags = int(fields[0], 8) if fields else os.O_RDONLY
            writing: Use = "append" if flags & os.O_APPEND else "write"
            yield path, "read" if flags & os.O_ACCMODE == os.O_RDONLY else writing
    for permissions, path in processes.mappings(pid):
        yield path, "map" if permissions[1::2] == "ws" else "read"
