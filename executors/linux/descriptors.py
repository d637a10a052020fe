"""File descriptors that are closed at the end of a block, and those that a program inherits."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def opened(path: Path | str | bytes, flags: int, within: int | None = None) -> Iterator[int]:
    """Open a descriptor for the length of a block. A file that this creates is private."""
    descriptor = os.open(path, flags, 0o600, dir_fd=within)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def inherited() -> tuple[int, ...]:
    """List those that we were started with, beyond the standard three. Python's are not such."""
    found = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if (number := int(path.name)) > 2 and os.get_inheritable(number):
                found.append(number)
    return tuple(found)
