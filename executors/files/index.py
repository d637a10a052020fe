"""What an image says of a job's files. It lies in the image as JSON, beside their contents."""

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
"""A mapping is the last only if it is shared and writable."""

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
    """What lay at one path at one time."""

    path: str
    kind: Kind
    mode: int = 0
    uid: int = 0
    gid: int = 0
    size: int = 0
    mtime_ns: int = 0
    inode: int = 0
    fingerprint: str = ""
    """Of a file. For a link, its target."""
    use: Use = "closed"
    """The most that any of the job's processes had it open or mapped for."""
    written_in: int = 0
    """The epoch in which the job first wrote it, or 0."""
    version: str = ""
    """Random, and the same for as long as the file is known to be unchanged."""
    pack: str = ""
    offset: int = 0
    """These two say where in the image its content lies, if it does."""
    content: str | None = None
    """In base 64, for a small file that is in no image."""
    attributes: dict[str, str] | None = None
    """Its ACLs and extended attributes."""

    @property
    def stamp(self) -> tuple[Kind, int, int]:
        return self.kind, self.size, self.mtime_ns

    @property
    def has_copy(self) -> bool:
        """Whether it can be made anew."""
        stored = bool(self.pack) or self.content is not None or not self.size
        return stored if self.kind == "file" else self.kind != "unknown"


@dataclass(frozen=True, slots=True)
class Aside:
    """A folder in which a restore has kept later versions of the job's files, and nothing else."""

    path: str
    digest: str
    """Of the names, sizes and times of all that it held then."""
    since: float


@dataclass(slots=True)
class Run:
    """Where one of the job's runs may have left files."""

    epoch: int
    node: str
    volumes: dict[str, Volume]
    """By mount point."""
    until_ns: int = 0
    """No file that it wrote has a later time."""
    moved_on: bool = False
    """It ended in a final image, from which the job went on."""
    saved: bool = False
    """An image was taken at `until_ns`."""
    directories: list[str] = field(default_factory=list)
    """The real paths of the declared directories in which its writes are tracked."""
    asides: list[Aside] = field(default_factory=list)
    """Those of the job's that were not yet due for removal when it began."""

    def volume(self, path: str) -> Volume:
        return covering(self.volumes, path) or Volume("", "unknown")


@dataclass(slots=True)
class Index:
    runs: list[Run] = field(default_factory=list)
    """The last is the one that was saved."""
    entries: list[Entry] = field(default_factory=list)
    """Each folder comes before what it holds."""
    untracked: list[str] = field(default_factory=list)
    """Folders in which the job wrote more files than can be tracked."""


class Json(Generic[T]):
    """The standard library's JSON keeps the lone surrogates of paths that are not UTF-8."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind

    def encode(self, value: T) -> bytes:
        fields = TypeAdapter(self._kind).dump_python(value, exclude_defaults=True)
        return json.dumps(fields, separators=(",", ":")).encode()

    def decode(self, data: bytes) -> T:
        return TypeAdapter(self._kind).validate_python(json.loads(data))


def look(path: str) -> Entry:
    """What lies there now, without a file's fingerprint. A socket or a device is `unknown`."""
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
    """Of a file's first `size` bytes. It is empty if they cannot be read.

    Large files are sampled, since a job's libraries come to gigabytes and this is in its pause.
    The first sample holds a program's build id.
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
    """A descriptor of a file, which follows no link and waits for no FIFO put in its place."""
    with opened(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY) as file:
        yield file
