"""Saves and restores a job's log if it is on a node's own disk. A log is never rolled back."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from decamp.events.manifest import Manifest
from decamp.events.model import JobSpec, Owner
from decamp.executors.files.contents import TakeFiles
from decamp.executors.files.index import look, reading
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user

STREAM = ".decamp-log"

_BLOCK = 1024**2


def capture(path: str, owner: Owner, take: TakeFiles) -> None:
    with contextlib.ExitStack() as stack:
        with as_user.of(owner):
            try:
                file = stack.enter_context(reading(path)) if look(path).kind == "file" else None
            except OSError:  # An unreadable log must not fail the save.
                return
        if file is not None:
            take([_Source(STREAM, os.fstat(file).st_size, file)])


def complete(
    store: Store, manifest: Manifest, spec: JobSpec, scratch: Path, is_ours: Callable[[], bool]
) -> bool:
    """Append to this node's log what it lacks of the image's, and return True.

    If it has lines that the image lacks and `is_ours`, change nothing, and return False.
    """
    with tempfile.TemporaryFile(dir=scratch) as whole, sandbox.open_log(spec) as log:
        transfer.fill(store, manifest, {STREAM: _Sink(whole.fileno())})
        whole.truncate(size := next(it.size for it in manifest.streams if it.name == STREAM))
        with as_user.of(spec.owner), Path(f"/proc/self/fd/{log.fileno()}").open("rb") as found:
            same = _common_prefix(whole, found)
        if same < min(size, os.fstat(log.fileno()).st_size) and is_ours():
            return False
        whole.seek(same)
        with as_user.of(spec.owner):
            shutil.copyfileobj(whole, log)
    return True


def _common_prefix(one: BinaryIO, other: BinaryIO) -> int:
    """Return the length of two files' common prefix, cut to a whole line where they differ."""
    length = 0
    while (first := one.read(_BLOCK)) == (second := other.read(_BLOCK)) and first:
        length += len(first)
    if first.startswith(second) or second.startswith(first):
        return length + min(len(first), len(second))
    pairs = enumerate(zip(first, second, strict=False))
    differ = next(at for at, (ours, theirs) in pairs if ours != theirs)
    return length + first.rfind(b"\n", 0, differ) + 1


@dataclass(frozen=True)
class _Source:
    name: str
    size: int
    file: int

    def read(self, offset: int, into: memoryview) -> None:
        """Read from the log, padding with newlines if a rotation has truncated it."""
        into[:] = os.pread(self.file, len(into), offset).ljust(len(into), b"\n")


@dataclass(frozen=True)
class _Sink:
    file: int

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            done = os.pwrite(self.file, data, offset)
            offset, data = offset + done, data[done:]

    def zero(self, offset: int, size: int) -> None:
        """Do nothing, which leaves a hole in the file."""
