"""Which paths count as a job's files, and how much of them an image holds."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from decamp.events.model import JobSpec
from decamp.executors.files.mounts import holds_files, within

MOST_FILES = 250_000

_MIB, _GIB = 1024**2, 1024**3
_CACHE = re.compile(
    r"/(\.cache|\.triton|\.nv|\.cupy|__pycache__|torchinductor_[^/]+|hsperfdata_[^/]+)(/|$)"
)
NAMELESS = ""
"""Stands for a file that was deleted before the event of its write could be read."""
_HIDDEN = re.compile(r"/\.[^/]*")
_RENAMED_WHEN_DELETED = re.compile(r"/\.(nfs|fuse_hidden)[0-9a-f]+$")


@dataclass(frozen=True, eq=False)
class Allowance:
    """The size limits in an image for one class of files. The smallest files are taken first."""

    each: int
    total: int


LOCAL = Allowance(64 * _GIB, 64 * _GIB)
"""The limits for files that the job wrote on its node's own disk."""
SHARED = Allowance(64 * _MIB, 1 * _GIB)
"""The limits for files that the job wrote on a network file system."""
CACHED = Allowance(2 * _GIB, 2 * _GIB)
"""The limits for files that the job wrote in a cache on its node's own disk."""
READ = Allowance(16 * _MIB, 512 * _MIB)
READ_FROM_CACHE = Allowance(256 * _MIB, 512 * _MIB)
"""The two `READ` limits are for files that the job holds open or mapped, and did not write."""
DECLARED = Allowance(0, 0)
"""A declared directory is stored whole, apart from the job's other files."""


class Scope:
    def __init__(
        self,
        spec: JobSpec,
        elsewhere: Iterable[Path | str],
        directories: Iterable[str] = (),
        only: Iterable[str] = ("/",),
    ) -> None:
        """`elsewhere` has the paths that are restored in another way, or belong to the executor.

        `directories` has the real paths of the declared directories that are not among those.
        Nothing outside the folders in `only` is the job's.
        """
        self.directories = list(directories)
        self._declared = _prefixes(self.directories)
        self.cwd = "/" if spec.bundle else os.path.realpath(spec.cwd)
        self.log = os.path.realpath(spec.log)
        self._foreign = _prefixes((self.log, *elsewhere))
        self._only = _prefixes(only)
        self._excluded = _prefixes(spec.exclude)

    def covers(self, path: str) -> bool:
        inside = (folder := f"{path}/").startswith(self._only) and "/../" not in folder
        foreign = folder.startswith(self._foreign) or is_deleted(path)
        return inside and holds_files(path) and not foreign

    def excludes(self, path: str) -> bool:
        return f"{path}/".startswith(self._excluded)

    def tracks(self, path: str) -> bool:
        return self.covers(path) and not self.excludes(path)

    def declares(self, path: str) -> bool:
        return path.startswith(self._declared)

    def hidden_top(self, path: str) -> str:
        """Return the topmost hidden file or folder on a path, or "". These hold no results."""
        known = (each for each in (self.cwd, *self.directories) if within(path, each))
        found = _HIDDEN.search(path, max((len(each.rstrip("/")) for each in known), default=0))
        return path[: found.end()] if found else ""

    def is_cache(self, path: str) -> bool:
        """Whether a path is in a cache. A cache above the cwd does not count: results go there."""
        return bool(_CACHE.search(path.removeprefix(self.cwd.rstrip("/"))))


def is_deleted(path: str) -> bool:
    """Whether this is the name that NFS or FUSE gives a file that is deleted while open."""
    return bool(_RENAMED_WHEN_DELETED.search(path))


def _prefixes(paths: Iterable[Path | str]) -> tuple[str, ...]:
    return tuple(os.path.realpath(path).rstrip("/") + "/" for path in paths)
