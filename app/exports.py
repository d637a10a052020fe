"""An exported journal: every decision on record, in a file that `explain` reads without a fleet.

It is JSON Lines: a header, the decisions from the oldest on, and their count. The engine's own
records stay out, since they hold jobs' environments.
"""

import json
from collections.abc import AsyncIterator, Iterator
from typing import IO

from pydantic import AwareDatetime, ValidationError

from decamp.errors import FileError
from decamp.events.api import Decision
from decamp.events.values import Model, describe_invalid

FORMAT = "decamp-journal"
VERSION = 1
_LONGEST_LINE = 2**20


class Header(Model):
    format: str = FORMAT
    version: int = VERSION
    fleet: str
    at: AwareDatetime


async def write(file: IO[bytes], header: Header, decisions: AsyncIterator[Decision]) -> int:
    count = 0
    file.write(header.model_dump_json().encode() + b"\n")
    async for decision in decisions:
        file.write(decision.model_dump_json().encode() + b"\n")
        count += 1
    file.write(b'{"count":%d}\n' % count)
    return count


class Export:
    """Reads an exported journal, one decision at a time."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._lines = iter(lambda: file.readline(_LONGEST_LINE), b"")
        self._name = name
        self.header = self._read_header(next(self._lines, b""))
        self.whole = False
        """Whether the file is complete. It is set once the file has been read to its end."""

    def __iter__(self) -> Iterator[Decision]:
        for count, line in enumerate(self._lines):
            try:
                yield Decision.model_validate_json(line)
            except ValidationError as error:
                fields = _fields(line)
                if "count" in fields or not line.endswith(b"\n"):
                    self.whole = fields.get("count") == count
                    return
                raise self._mistake(
                    count + 2, f"not a decision: {describe_invalid(error)}"
                ) from None

    def _read_header(self, line: bytes) -> Header:
        fields = _fields(line)
        if fields.get("format") != FORMAT:
            raise self._mistake(1, "not an exported journal; `decamp export` writes one")
        if (version := fields.get("version")) != VERSION:
            raise self._mistake(
                1, f"this decamp reads {FORMAT} {VERSION}, not {FORMAT} {version}; upgrade decamp"
            )
        try:
            return Header.model_validate(fields)
        except ValidationError as error:
            raise self._mistake(1, describe_invalid(error)) from None

    def _mistake(self, line: int, message: str) -> FileError:
        return FileError(f"{self._name}:{line}:1: {message}")


def _fields(line: bytes) -> dict[str, object]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
