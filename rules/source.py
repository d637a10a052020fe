"""The text of a file, however an editor saved it, and the positions in it."""

import re
from bisect import bisect_right
from pathlib import Path
from typing import Self

from decamp.events.text import decode
from decamp.rules.problems import DocumentError, Problem, Severity

MAX_BYTES = 256 * 1024


class Source:
    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.text = re.sub(r"\r\n?", "\n", text.lstrip("\ufeff"))
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", self.text))]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = read_start(path)
        except OSError as error:
            raise DocumentError([unreadable(path, error)]) from None
        return cls.decode(content, str(path))

    @classmethod
    def decode(cls, content: bytes, name: str) -> Self:
        if len(content) > MAX_BYTES:
            message = f"the file is larger than the limit of {MAX_BYTES // 1024} KiB"
            raise DocumentError([Problem(name, 1, 1, message)])
        try:
            return cls(decode(content), name)
        except UnicodeDecodeError as error:
            start = cls(error.object[: error.start].decode(error.encoding), name)
            message = f"this is not {error.encoding.upper()} text; save the file as UTF-8"
            raise DocumentError([start.problem(len(start.text), message)]) from None

    def problem(self, index: int, message: str, severity: Severity = "error") -> Problem:
        line = bisect_right(self._line_starts, index)
        return Problem(self.name, line, index - self._line_starts[line - 1] + 1, message, severity)


def read_start(path: Path) -> bytes:
    """Read up to one byte over the size limit, which is enough to tell that a file is too large."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def unreadable(path: Path, error: OSError) -> Problem:
    return Problem(str(path), 1, 1, f"cannot be read: {(error.strerror or str(error)).lower()}")
