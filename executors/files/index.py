"""The index of a job's files, stored in the image as JSON beside their contents."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from blake3 import blake3
from pydantic import TypeAdapter

from decamp.executors.files.mounts import covering
from decamp.executors.files.volumes import Volume
from decamp.executors.linux.descriptors import opened

T = TypeVar("T")

Kind = Literal["file", "folder", "link", "fifo", "absent", "unknown"]
Use = Literal["closed", "read", "append", "write", "map"]
"""How a job holds a file. A mapping counts as `map` only if it is shared and writable."""

IN_PLACE = ("write", "map")
"""The uses by which a job may write anywhere in a file."""
HASHED_WHOLE = 4 * 1024**2

_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "fifo",
}
_SAMPLES = 32
_SAMPLE_SIZE = 16 * 1024


@dataclass(slots=True)
class Entry:
    """The state of one path at one time."""

    path: str
    kind: Kind
    mode: int = 0
    uid: int = 0
    gid: int = 0
    size: int = 0
    mtime_ns: int = 0
    inode: int = 0
    fingerprint: str = ""
    """A hash of a file's content, or a link's target."""
    use: Use = "closed"
    """The strongest use for which any of the job's processes had it open or mapped."""
    written_in: int = 0
    """The epoch in which the job first wrote it, or 0."""
    version: str = ""
    """A random id that stays the same for as long as the file is known to be unchanged."""
    stream: str = ""
    offset: int = 0
    """`stream` and `offset` locate the content in the image, if it is there."""
    content: str | None = None
    """The content in base 64, for a small file that is in no image."""
    attributes: dict[str, str] | None = None
    """Its ACLs and extended attributes."""
    presumed: bool = False
    """Whether only a search at the job's adoption suggests that the job wrote it."""

    @property
    def stamp(self) -> tuple[Kind, int, int]:
        return self.kind, self.size, self.mtime_ns

    @property
    def has_copy(self) -> bool:
        """Whether a restore can recreate the entry."""
        stored = bool(self.stream) or self.content is not None or not self.size
        return stored if self.kind == "file" else self.kind != "unknown"


@dataclass(frozen=True, slots=True)
class Aside:
    """A folder in which a restore has kept later versions of the job's files, and nothing else."""

    path: str
    digest: str
    """A hash of the names, sizes and times of all that the restore left in the folder."""
    since: float


@dataclass(slots=True)
class Run:
    """Where one of the job's runs may have left files."""

    epoch: int
    node: str
    volumes: dict[str, Volume]
    """The file systems that the run used, by mount point."""
    until_ns: int = 0
    """No file that the run wrote has a later mtime."""
    moved_on: bool = False
    """Whether the run ended in a final image, from which the job continued."""
    saved: bool = False
    """Whether an image was taken at `until_ns`."""
    directories: list[str] = field(default_factory=list)
    """The real paths of the declared directories in which its writes are tracked."""
    asides: list[Aside] = field(default_factory=list)
    """The job's set-aside folders that were not yet due for removal when the run began."""

    def volume(self, path: str) -> Volume:
        return covering(self.volumes, path) or Volume("", "unknown")


@dataclass(slots=True)
class Index:
    runs: list[Run] = field(default_factory=list)
    """The job's runs, of which the last is the one that was saved."""
    entries: list[Entry] = field(default_factory=list)
    """The job's files and folders, each folder before its contents."""
    untracked: list[str] = field(default_factory=list)
    """Folders in which the job wrote more files than can be tracked."""


class Json(Generic[T]):
    """A codec on the standard library's JSON, which keeps the surrogates of non-UTF-8 paths."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind

    def encode(self, value: T) -> bytes:
        fields = TypeAdapter(self._kind).dump_python(value, exclude_defaults=True)
        return json.dumps(fields, separators=(",", ":")).encode()

    def decode(self, data: bytes) -> T:
        return TypeAdapter(self._kind).validate_python(json.loads(data))


def look(path: str) -> Entry:
    """Describe what is at a path, without hashing a file. A socket or a device is `unknown`."""
    try:
        status = os.lstat(path)
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "unknown")
        target = os.readlink(path) if kind == "link" else ""  # noqa: PTH115
    except (FileNotFoundError, NotADirectoryError):
        return Entry(path, "absent")
    except OSError:
        return Entry(path, "unknown")
    size = status.st_size if kind == "file" else 0
    # A folder's set-gid bit only gives new files its group.
    mode = status.st_mode & (0o3777 if kind == "folder" else 0o1777)
    owner = (status.st_uid, status.st_gid)
    return Entry(path, kind, mode, *owner, size, status.st_mtime_ns, status.st_ino, target)


def fingerprint(path: str, size: int, whole_up_to: int = HASHED_WHOLE) -> str:
    """Hash a file's first `size` bytes, or return "" if they cannot be read.

    Large files are sampled, since a job's libraries come to gigabytes and the job is paused
    meanwhile. The first sample holds a program's build id.
    """
    sampled = size > whole_up_to
    step = max(_SAMPLE_SIZE, size // _SAMPLES) if sampled else HASHED_WHOLE
    with contextlib.suppress(OSError), reading(path) as file:
        if sampled:
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        digest = blake3()
        for offset in range(0, size, step):
            digest.update(
                os.pread(file, min(_SAMPLE_SIZE if sampled else step, size - offset), offset)
            )
        return digest.hexdigest(16)
    return ""


@contextlib.contextmanager
def reading(path: str) -> Iterator[int]:
    """Open a file for reading, without following a link or blocking on a FIFO in its place."""
    with opened(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY) as file:
        yield file
