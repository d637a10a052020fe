"""Reads a table as a spreadsheet saved it, with any separator and line ending."""

import csv
import io
import json
import math
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from decamp.rules import DocumentError, Problem
from decamp.rules.source import unreadable

MAX_BYTES = 256 * 2**20

_SEPARATORS = ";\t|,"
"""The separators by preference. The comma is last, since it also occurs in numbers and dates."""
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\x1a]")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def mistake(file: str, line: int, message: str) -> DocumentError:
    return DocumentError([Problem(file, line, 1, message)])


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DocumentError([unreadable(path, error)]) from None
    if len(content) > MAX_BYTES:
        raise mistake(str(path), 1, f"the file is over the limit of {MAX_BYTES >> 20} MiB")
    if content.startswith(_WORKBOOKS):
        raise mistake(str(path), 1, "this is a workbook or an archive; save the sheet as CSV")
    # A table of names and numbers does not look like prose, so no limit is set on its oddness.
    encodings = ["utf_8", json.detect_encoding(content), "cp1252"]
    decoded = charset_normalizer.from_bytes(
        content, threshold=math.inf, cp_isolation=encodings
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        message = "this is not text in UTF or Windows-1252; save it as CSV UTF-8, uncompressed"
        raise mistake(str(path), 1, message)
    return re.sub(r"\r\n?", "\n", _INVISIBLE.sub("", text))


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Sheet:
    """A parsed CSV file, without its comments, empty rows and empty columns."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.separator = _separator(text)
        reader = csv.reader(io.StringIO(text), delimiter=self.separator, skipinitialspace=True)
        rows: list[Row] = []
        line = 1
        try:
            for raw in reader:
                cells = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in raw]
                if any(cells) and cells[0].partition(" ")[0] != "#":
                    rows.append(Row(line, cells))
                line = reader.line_num + 1
        except csv.Error as error:
            raise mistake(file, line, f"this is not CSV ({error}); is a quote left open?") from None
        used = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
        self.rows = [
            Row(row.line, [row.cells[column] for column in used if column < len(row.cells)])
            for row in rows
        ]

    def mistake(self, row: Row, message: str) -> DocumentError:
        return mistake(self.file, row.line, message)


def _separator(text: str) -> str:
    """Guess the separator from how many lines contain each candidate."""
    lines = re.sub(r'"[^"\n]*"', "", text[:65536]).split("\n")
    having = Counter(each for line in lines for each in _SEPARATORS if each in line.strip(" \t"))
    most = max(having.values(), default=0)
    return next((each for each in _SEPARATORS if having[each] > most / 2), ",")
