"""Prints all command output, escaping control characters in text that users supplied.

Nothing is wrapped or cut short. Colour is for terminals only, and NO_COLOR turns it off.
"""

import contextlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import click

from decamp.events.text import spell_out

Tone = Literal["plain", "strong", "faint", "good", "warn", "bad"]
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
_LOGIN = re.compile(r"(?<=://)[^\s/]*@")


class Toned(NamedTuple):
    text: str
    tone: Tone


Piece = str | Toned


def clean(text: str) -> str:
    """Escape control characters, and remove the credentials from any URL."""
    return spell_out(_LOGIN.sub("", text))


def painted(*pieces: Piece) -> str:
    return "".join(map(_paint, pieces))


def say(*pieces: Piece) -> None:
    """Print one line on stdout."""
    click.echo(painted(*pieces))


def remark(*pieces: Piece) -> None:
    """Print one line on stderr. Errors are ignored, so that they do not abort the command."""
    with contextlib.suppress(OSError):
        click.echo(painted(*pieces), err=True)


def say_json(value: object, *, indent: int | None = 2) -> None:
    click.echo(json.dumps(value, indent=indent))


def table(headings: Sequence[str], rows: Iterable[Sequence[Piece]]) -> None:
    """Print aligned columns, leaving out any column that is empty in every row."""
    body = list(rows)
    shown = [column for column in range(len(headings)) if any(row[column] for row in body)]
    lines: list[list[Piece]] = [[Toned(headings[column], "faint") for column in shown]]
    lines += [[row[column] for column in shown] for row in body]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        click.echo(
            "  ".join(_paint(cell) + " " * (to - _width(cell)) for cell, to in cells).rstrip()
        )


def _paint(piece: Piece) -> str:
    text, tone = (piece, "plain") if isinstance(piece, str) else piece
    if tone == "plain" or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return clean(text)
    bold, dim = tone == "strong" or None, tone == "faint" or None
    return click.style(clean(text), fg=_COLOURS.get(tone), bold=bold, dim=dim)


def _width(piece: Piece) -> int:
    text = clean(piece if isinstance(piece, str) else piece.text)
    return sum(
        2 if unicodedata.east_asian_width(each) in "WF" else 1
        for each in text
        if not unicodedata.combining(each)
    )
