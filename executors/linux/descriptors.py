"""File descriptors that are closed at the end of a block."""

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
