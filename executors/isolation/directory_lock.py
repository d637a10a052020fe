"""The lock by which a member keeps others out of a declared directory.

A running member holds it exclusively. A member that is frozen because its lease expired holds it
shared, which keeps out other jobs, but lets its own successor replace the lock file.
"""

import contextlib
import fcntl
import logging
import os
from pathlib import Path

from decamp.events.model import MemberId, Owner
from decamp.events.reports import FailureKind
from decamp.executors.isolation import side_folders
from decamp.executors.linux import as_user, init
from decamp.executors.linux.descriptors import opened
from decamp.executors.protocol.failures import Failed

log = logging.getLogger(__name__)


class DirectoryLock:
    def __init__(self, directory: Path, side_folder: Path, member: MemberId, owner: Owner) -> None:
        self._directory, self._path, self._owner = directory, side_folder / side_folders.LOCK, owner
        self._holder = f"{member.job} {member.rank}\n".encode()
        self._signature = self._holder + f"{member}\n".encode()
        self._file: int | None = None
        self._loosened = False

    def take(self, kind: FailureKind) -> None:
        """Take the lock exclusively. If another job holds it, fail with this `kind`."""
        with as_user.of(self._owner):
            self._close()
            while self._file is None:
                self._path.parent.mkdir(0o700, exist_ok=True)
                with opened(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as file:
                    if self._lock(file, kind):
                        os.ftruncate(file, os.pwrite(file, self._signature, 0))
                        self._file, self._loosened = os.dup(file), False

    def loosen(self) -> None:
        """Downgrade to a shared lock while the job is frozen. This may block on a file server."""
        if self._file is not None and not self._loosened:
            self._loosened = True
            with contextlib.suppress(OSError):  # Flush now, or cached writes could hit a successor.
                init.call("syncfs", self._file)
            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def tighten(self) -> None:
        """Retake the exclusive lock before a thaw. This raises as `take` does."""
        if self._loosened:
            self.take(FailureKind.TRANSIENT)

    def may_clear_up(self) -> bool:
        """Whether the lock is still ours. Its text is checked, as locks may be node-local."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with contextlib.suppress(OSError, Failed):
            with as_user.of(self._owner), opened(self._path, flags) as file:
                if os.read(file, 4096) != self._signature:
                    return False
            self.tighten()
            return True
        return False

    def remove(self) -> None:
        with as_user.of(self._owner), contextlib.suppress(OSError):
            self._path.unlink()
        self._close()

    def file_owner(self) -> int:
        """Return the uid that the owner's files have here. Some mounts map all to one user."""
        with as_user.of(self._owner):
            return self._path.lstat().st_uid

    def _lock(self, file: int, kind: FailureKind) -> bool:
        """Try to lock the open file, and return False if the path must be opened again."""
        if _try(file, fcntl.LOCK_EX, self._directory):
            return self._is_in_place(file)  # Its last holder may just have removed it.
        if os.read(file, len(self._holder)) != self._holder:
            message = (
                f"{self._directory} travels with another job or member; "
                "give each a directory of its own, with {rank} in its path for a gang"
            )
            raise Failed("directory_busy", message, kind)
        if not _try(file, fcntl.LOCK_SH, self._directory):
            message = f"another copy of the job is still at work in {self._directory}"
            raise Failed("directory_busy", message, FailureKind.TRANSIENT)
        if self._is_in_place(file):
            self._path.unlink(missing_ok=True)
        return False

    def _is_in_place(self, file: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(self._path.lstat(), os.fstat(file))
        return False

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)


def _try(file: int, kind: int, directory: Path) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:  # Some network file systems are mounted without locks.
        log.warning("%s cannot be locked: %s", directory, error.strerror)
    return True
