"""Reading a file that a user names, which may turn out to be a device or a huge log."""

import errno
from pathlib import Path
from typing import BinaryIO

from decamp.events.values import format_size

SECRET = 64 * 1024
"""The limit for a token or a password."""


def read_file(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        return read_stream(file, limit)


def read_stream(stream: BinaryIO, limit: int) -> bytes:
    """Read up to `limit` bytes. If there are more, raise an OSError that names the limit."""
    if len(content := stream.read(limit + 1)) > limit:
        raise OSError(errno.EFBIG, f"it is over the limit of {format_size(limit)}")
    return content
