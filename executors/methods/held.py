"""The host's files that a job holds open. They stay behind, so they must be as it left them."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote_to_bytes

from blake3 import blake3

from decamp.events.manifest import MappedFile, escape
from decamp.events.model import Owner
from decamp.events.reports import Blame
from decamp.events.values import Model
from decamp.executors import processes
from decamp.executors.failures import Failed
from decamp.executors.runtimes import rights, sandbox

_READ_WHOLE = 4 * 1024**2
_NOT_FILES = ("/dev/", "/proc/", "/sys/", f"{sandbox.HOME}/")
_DELETED = " (deleted)"
_READERS = 8
_SAMPLES = 32
_SAMPLE_SIZE = 16 * 1024


class HeldFile(Model):
    path: str
    """Escaped."""
    flags: int
    """O_RDONLY or O_APPEND if that is all that the job does with it, and otherwise O_RDWR."""
    fingerprint: str

    @property
    def name(self) -> str:
        return os.fsdecode(unquote_to_bytes(self.path))


def describe(pids: Iterable[int], owner: Owner, exempt: Collection[Path]) -> list[HeldFile]:
    uses: dict[str, set[int]] = {}
    for path, flags in _uses(pids):
        uses.setdefault(sandbox.outside(path), set()).add(flags & (os.O_ACCMODE | os.O_APPEND))
    files = []
    for path, all_flags in sorted(uses.items()):
        if not stays_behind(path, exempt):
            continue
        flags = os.O_RDONLY if all_flags == {os.O_RDONLY} else os.O_RDWR
        flags = os.O_APPEND if all_flags == {os.O_WRONLY | os.O_APPEND} else flags
        if (fingerprint := _fingerprint(path, flags, owner)) is not None:
            name = escape(os.fsencode(path))
            files.append(HeldFile(path=name, flags=flags, fingerprint=fingerprint))
    return files


def check(files: Iterable[HeldFile], owner: Owner) -> str:
    """Raise if any has changed. Those that are only appended to may have, which is remarked."""
    changed: list[str] = []
    grown: list[str] = []
    for file in files:
        if (now := _fingerprint(file.name, file.flags, owner)) is None:
            changed.append(f"{file.name} (missing)")
        elif now != file.fingerprint:
            (grown if file.flags == os.O_APPEND else changed).append(file.name)
    if changed:
        message = (
            f"files that the job had open have changed: {_some(changed)}; put them back, "
            "or in future declare their folder with --directory, so that they travel with it"
        )
        raise Failed("files_changed", message, Blame.CHANGED)
    return f"it goes on appending to files that have changed since: {_some(grown)}" if grown else ""


def _uses(pids: Iterable[int]) -> Iterator[tuple[str, int]]:
    for pid in pids:
        for fd, path in processes.descriptors(pid).items():
            if path.startswith("/"):
                flags = processes.read(pid, f"fdinfo/{fd}").partition(b"flags:")[2].split()
                yield path, int(flags[0], 8) if flags else os.O_RDONLY
        for permissions, path in processes.mappings(pid):
            if permissions[1::2] == "ws" and path.startswith("/"):
                yield path, os.O_RDWR


def _fingerprint(path: str, flags: int, owner: Owner) -> str | None:
    """None if no file is there."""
    with rights.of(owner):
        try:
            seen = Path(path).stat()
        except OSError:
            return None
        if not stat.S_ISREG(seen.st_mode):
            return None
        if flags == os.O_APPEND:
            return str(seen.st_size)
        file = describe_mapped(os.path.realpath(path), whole_up_to=_READ_WHOLE)
    # Samples could miss a write. A file that is only read may be a copy, with a time of its own.
    timed = flags == os.O_RDWR and seen.st_size > _READ_WHOLE
    return f"{seen.st_size} {file and file.fingerprint} {seen.st_mtime_ns if timed else ''}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def stays_behind(path: str, carried: Collection[Path]) -> bool:
    """Whether it names one of the host's files, outside those that are carried."""
    if path.startswith(_NOT_FILES) or path.endswith(_DELETED):
        return False
    return path.startswith("/") and not any(map(Path(path).is_relative_to, carried))


def mapped_files(pids: Iterable[int], carried: Collection[Path] = ()) -> tuple[MappedFile, ...]:
    """The host files that these processes run from. Those that they write through are data."""
    mappings = {
        (permissions, sandbox.outside(path))
        for pid in pids
        for permissions, path in processes.mappings(pid)
        if path.startswith("/")
    }
    written = {path for permissions, path in mappings if permissions[1::2] == "ws"}
    paths = {path for _, path in mappings if stays_behind(path, carried)} - written
    return tuple(filter(None, describe_all(sorted(paths))))


def describe_all(paths: Iterable[str]) -> list[MappedFile | None]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(describe_mapped, paths))


def describe_mapped(path: str, whole_up_to: int = 0) -> MappedFile | None:
    """Large files are sampled, since a job's libraries come to gigabytes and this is in its pause.

    The first sample holds a program's build id. Times are no use: they differ between nodes.
    """
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            size = os.fstat(descriptor).st_size
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            digest = blake3()
            step = size // _SAMPLES if size > whole_up_to else 0
            for offset in range(0, size, max(_SAMPLE_SIZE, step)):
                digest.update(os.pread(descriptor, _SAMPLE_SIZE, offset))
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return MappedFile(path=path, size=size, fingerprint=digest.hexdigest(16))
