"""The paths in a declared directory that are neither saved nor restored with it."""

import fnmatch
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from decamp.executors.isolation import side_folders

_OTHER_LOGS = b"decamp-*.log"
"""The logs of other jobs that were started in the directory, matched only at its top."""
_OF_RESTORES = (b".decamp-replaced-", b".decamp-incoming-")


@dataclass(frozen=True)
class Exempt:
    """The relative paths that are neither saved nor replaced, with everything below them.

    They differ between nodes, so an image may hold a path that this node must not overwrite.
    """

    paths: frozenset[bytes]

    @classmethod
    def within(cls, folder: Path, paths: Iterable[Path]) -> "Exempt":
        inner = (path.relative_to(folder) for path in paths if path.is_relative_to(folder))
        return cls(frozenset(map(bytes, inner)))

    def plus(self, folder: Path, paths: Iterable[Path]) -> "Exempt":
        return Exempt(self.paths | self.within(folder, paths).paths)

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, bytes)
        names: list[bytes] = path.split(b"/")
        return (
            fnmatch.fnmatchcase(names[0], _OTHER_LOGS)
            or any(
                side_folders.is_side_folder(name) or name.startswith(_OF_RESTORES) for name in names
            )
            or any(b"/".join(names[: depth + 1]) in self.paths for depth in range(len(names)))
        )

    def lie_below(self, folder: bytes) -> bool:
        return any(path.startswith(folder + b"/") for path in self.paths)


@dataclass
class Unsaved:
    """The paths that a save leaves out. Query it with the owner's rights.

    Another user's private file is of no use to the job, and must not keep it from being saved.
    """

    folder: Path
    exempt: Exempt
    private: list[Path] = field(default_factory=list)
    """The other users' private files that have been skipped so far."""

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, bytes)
        if path in self.exempt:
            return True
        whole = self.folder / os.fsdecode(path)
        try:
            status = whole.lstat()
        except OSError as error:  # The job is frozen, so somebody else has just deleted it.
            return isinstance(error, FileNotFoundError)
        if status.st_uid == os.geteuid() or stat.S_ISLNK(status.st_mode):
            return False
        needed = os.R_OK | os.X_OK * stat.S_ISDIR(status.st_mode)
        if private := not os.access(whole, needed, effective_ids=True):
            self.private.append(whole)
        return private
