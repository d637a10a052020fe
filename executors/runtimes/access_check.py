"""Checks that the job's owner could have opened every file that CRIU has opened for it.

CRIU reopens files as root, by path. What a container's paths lead to is the owner's to choose anew
on each node, by its rootfs and its mounts, so the same path proves nothing. On the host, that holds
below any folder that the owner can write to, since another user's file may be renamed to there.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, processes, safe_open

_OURS = ("proc", "sys", "dev")
_DELETED = " (deleted)"


def forbidden_on_host(pids: Iterable[int], owner: Owner) -> list[str]:
    """Run `forbidden` only below owner-writable folders: set-id programs may hold other files."""

    @cache
    def is_exposed(folder: Path) -> bool:
        if folder != folder.parent and is_exposed(folder.parent):
            return True
        with as_user.of(owner), contextlib.suppress(OSError):
            own = folder.stat().st_uid == owner.uid
            return own or os.access(folder, os.W_OK, effective_ids=True)
        return False

    return forbidden(pids, owner, lambda name: is_exposed(Path(name).parent))


def forbidden(
    pids: Iterable[int],
    owner: Owner,
    only: Callable[[str], bool] = bool,
    container: Path | None = None,
) -> list[str]:
    """List the held files and folders that the owner may not open, by the job's paths.

    `container` leads to the root of a job that has mounts of its own, and so is not under ROOT.
    """
    top = Path("/") if container else sandbox.ROOT
    if not owner.uid:
        return []
    found = set()
    for pid in pids:
        files = (*processes.entries(pid, "fd"), *processes.entries(pid, "map_files"))
        uses = {link: _use(link) for link in files} | {Path(f"/proc/{pid}/cwd"): os.X_OK}
        for link, use in uses.items():
            place = link.readlink()
            theirs = place.is_relative_to(top) and not any(
                place.is_relative_to(top / each) for each in _OURS
            )
            name = sandbox.outside(str(place))
            if theirs and only(name) and not _is_due(link, name, use, owner, container or top):
                found.add(name)
    return sorted(found)


def _use(link: Path) -> int:
    """Return the access that a file was opened with, from the mode of its /proc link."""
    mode = link.lstat().st_mode
    return os.R_OK * bool(mode & stat.S_IRUSR) | os.W_OK * bool(mode & stat.S_IWUSR)


def _is_due(link: Path, name: str, use: int, owner: Owner, root: Path) -> bool:
    status = link.stat()
    if status.st_uid == owner.uid:
        return True
    held = safe_open.Handle(os.open(link, os.O_PATH))
    try:
        with as_user.of(owner):
            if not os.access(held.path, use, effective_ids=True):
                return False
        if name.endswith(_DELETED):
            return True
        with safe_open.opened(name, root=root, by=owner) as reached:
            return os.path.samestat(status, os.fstat(reached.descriptor))
    except OSError:
        return False
    finally:
        os.close(held.descriptor)
