"""Moves the files that the original holds in the node's /dev/shm into the job's own."""

import contextlib
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files.index import reading
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, processes

_SEMAPHORE = "sem."


def why_it_stays(pids: Sequence[int], owner: Owner) -> str | None:
    """Name a file in the node's /dev/shm that the job may need, and that cannot become its own."""
    others = [each.pid for each in processes.stats() if each.pid not in pids]
    own = _held(pids)
    shared = _held(others) if own else set()
    for path, status in _listing().items():
        if status.st_ino in own:
            written = stat.S_ISREG(status.st_mode) and status.st_uid == owner.uid
            if status.st_ino in shared or not written or _is_older(status, pids[0]):
                return str(path)
        # It may open a data set that was staged there at any time. Semaphores are often leaked.
        elif status.st_uid == owner.uid and not path.name.startswith(_SEMAPHORE):
            return str(path)
    return None


def copy(pids: Sequence[int], owner: Owner) -> list[Path]:
    """Copy the held files under all of their names, and return those names."""
    own, copies, names = _held(pids), dict[int, Path](), []
    for path, status in _listing().items():
        if status.st_ino not in own:
            continue
        names.append(path)
        if first := copies.get(status.st_ino):
            (sandbox.SHM / path.name).hardlink_to(first)
            continue
        copies[status.st_ino] = sandbox.SHM / path.name
        with copies[status.st_ino].open("xb") as new:
            with as_user.of(owner), reading(str(path)) as old:
                shutil.copyfileobj(os.fdopen(old, "rb", closefd=False), new)
            os.fchown(new.fileno(), owner.uid, owner.gid)
            os.fchmod(new.fileno(), status.st_mode & 0o777)
    return names


def remove(paths: Sequence[Path], owner: Owner) -> None:
    """Remove the node's files, which the job can no longer reach to remove them itself."""
    for path in paths:
        with as_user.of(owner), contextlib.suppress(OSError):
            path.unlink()


def _is_older(status: os.stat_result, pid: int) -> bool:
    return status.st_ctime < processes.started_at(pid)


def _listing() -> dict[Path, os.stat_result]:
    found = {}
    for path in sandbox.HOST_SHM.glob("*"):
        with contextlib.suppress(OSError):
            found[path] = path.lstat()
    return found


def _held(pids: Sequence[int]) -> set[int]:
    """Return inodes, since a semaphore is mapped under a name that it no longer has."""
    inodes = set()
    for pid in pids:
        for link in (*processes.entries(pid, "fd"), *processes.entries(pid, "map_files")):
            with contextlib.suppress(OSError):
                if link.readlink().is_relative_to(sandbox.HOST_SHM):
                    status = link.stat()
                    inodes |= {status.st_ino} if status.st_dev == _device() else set()
    return inodes


def _device() -> int:
    return sandbox.HOST_SHM.stat().st_dev
