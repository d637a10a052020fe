"""The small types that messages and files are made of, and how people write them."""

import difflib
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from decamp.events.text import is_printable

MAX_LABELS = 64

_SECONDS_PER = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = re.compile(rf"({_NUMBER})\s*(ms|[wdhms])\s*", re.ASCII)
_LONGEST = 100 * 365 * 86400.0
_BYTES_PER = {"": 1} | {
    prefix + binary: (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", start=1)
    for binary in ("", "i")
}


class Model(BaseModel):
    """An immutable value. Unknown fields are dropped, so that a newer peer can add some.

    A field's name in JSON never changes. A field that is renamed here keeps that name as its alias.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="ignore",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )


def parse_duration(value: object) -> float:
    """Seconds in `90s`, `2m`, `1h30m`, `7d` or a plain number."""
    text = str(value).strip()
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(max(min(value, 2 * _LONGEST), -1))  # An int may be too large for a float.
    elif re.fullmatch(_NUMBER, text, re.ASCII):
        seconds = float(text)
    elif text and not _TERM.sub("", text):
        seconds = sum(float(count) * _SECONDS_PER[unit] for count, unit in _TERM.findall(text))
    else:
        raise ValueError(f"{text!r} is not a duration; write it like 90s, 2m, 1h30m or 7d")
    if not 0 <= seconds <= _LONGEST:
        raise ValueError(f"{text!r} is not a duration between zero and a hundred years")
    return seconds


def format_duration(seconds: float) -> str:
    """The two largest units of a duration, in the form `parse_duration` reads."""
    if math.isinf(seconds):
        return "for ever"
    if seconds < 10:
        return f"{round(max(seconds, 0.0), 2 if seconds < 1 else 1):g}s"
    whole = round(seconds)
    for large, small in ("dh", "hm", "ms"):
        count, rest = divmod(whole, int(_SECONDS_PER[large]))
        if count:
            part = int(rest // _SECONDS_PER[small])
            return f"{count}{large}" + (f"{part}{small}" if part else "")
    return f"{whole}s"


def parse_size(value: object) -> int:
    """Bytes in `16GiB`, `500MB` or a plain number. A rate may end in `/s`."""
    text = str(value).strip()
    found = re.fullmatch(rf"({_NUMBER})\s*((?:[kmgt]i?)?)b?(?:/s)?", text.lower(), re.ASCII)
    if not found or len(text) > 32:
        raise ValueError(f"{text!r} is not a size; write it like 500MB or 16GiB")
    return round(float(found[1]) * _BYTES_PER[found[2]])


def format_size(size: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {unit}"
    return f"{size:.0f} B"


@lru_cache(maxsize=16)  # All the decisions of a turn have one time.
def as_datetime(instant: float) -> datetime:
    return datetime.fromtimestamp(instant, UTC)


def format_instant(instant: float) -> str:
    return as_datetime(instant).strftime("%Y-%m-%dT%H:%M:%SZ")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint to append to a message, or nothing when no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def describe_invalid(error: ValidationError) -> str:
    """What is wrong, in one line, without pydantic's echo of the input, which may be secret."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:5]:
        field = ".".join(map(str, fault["loc"]))
        field = field if field.isprintable() else repr(field)
        message = fault["msg"].removeprefix("Value error, ")
        faults.append((f"{field}: {message}" if field else message)[:300])
    return "; ".join(faults)


def _printable(text: str) -> str:
    if not is_printable(text):
        raise ValueError("must not hold line breaks or other control characters")
    return text


Instant = float
"""Seconds since the Unix epoch."""

Duration = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[int, BeforeValidator(parse_size)]
Name = Annotated[str, Field(min_length=1, max_length=253), AfterValidator(_printable)]
LabelValue = Annotated[str, Field(max_length=1024), AfterValidator(_printable)]
Labels = Annotated[dict[Name, LabelValue], Field(max_length=MAX_LABELS)]
Uid = Annotated[str, Field(pattern=r"^[0-9a-z][0-9a-z_]{0,63}$")]
"""An id that decamp generates. It is safe in a path and in a subject without escaping."""
