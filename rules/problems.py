"""Mistakes in files, each with the place where an editor should put the cursor."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]


@dataclass(frozen=True, order=True)
class Problem:
    """A mistake in a file. Lines and columns count from 1. One about the whole file is at 1:1."""

    file: str
    line: int
    column: int
    message: str
    severity: Severity = "error"

    def __str__(self) -> str:
        lead = "warning: " if self.severity == "warning" else ""
        return f"{self.file}:{self.line}:{self.column}: {lead}{self.message}"


class DocumentError(Exception):
    """A file cannot be used. Its text has one `FILE:LINE:COL: message` a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class RulesError(DocumentError):
    """The rules cannot be loaded."""


def quote(text: str) -> str:
    """Quote and shorten a user's text for a one-line message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
