"""Parses numbers and dates as people and spreadsheets write them.

Each column is parsed whole under each convention, so `13/02/2024` in a later row decides what
`01/02/2024` means. If a column stays ambiguous and the results differ, the file is refused.
"""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

import dateutil.parser

from decamp.events.values import parse_duration
from decamp.rules.problems import quote
from decamp.simulator.traces.csv_reader import Row, Sheet

Reading = Callable[[str], float | None]
Cell = tuple[Row, str]

DAY_NUMBER = "looks like a spreadsheet's number for a date; format the column as dates"

_CLOCK = re.compile(r"\d\d?:\d\d(?::[\d.,]+)? ?(?:[ap]\.?m\.?)? ?(?:z|utc|gmt)? ?(?:[+-][\d:]+)?")
_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)([-/., ]+)(\d\d?)[-/., ]+(?:\d\d){1,2}(?![\d:])")
_CONFUSING = re.compile(r"^(?:TUES|THURS?)\b|(?<=[AP])\.(?=M)|(?:UTC|GMT) ?(?=[+-])")
"""What dateutil misreads: `Tues`, `P.M.`, and `UTC+2`, which it takes for two hours behind."""
_DEFAULTS = datetime(2000, 1, 1, tzinfo=UTC), datetime(2004, 3, 3, tzinfo=UTC)
_NUMBERS = {
    point: re.compile(
        rf"\+?(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\u2019]\d{{3}})+)(?:[{point}]\d*)?(?:e[+-]?\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for point, group in (".,", ",.")
}


def is_number(text: str) -> bool:
    return any(_number(text, point) is not None for point in ".,")


def is_span(text: str) -> bool:
    return is_number(text) or _span(text, ".", 1.0) is not None


def is_date(text: str) -> bool:
    return any(_date(text, day_first) is not None for day_first in (False, True))


def is_day_number(text: str) -> bool:
    """Whether it could be a date of this century, as a spreadsheet stores one."""
    return any(36526 <= (_number(text, point) or 0) < 73051 for point in ".,")


def is_clock(text: str) -> bool:
    return _CLOCK.fullmatch(text.lower()) is not None


def numbers(sheet: Sheet, cells: Sequence[Cell]) -> list[float]:
    readings = [partial(_number, point=point) for point in ".,"]
    return _amounts(sheet, cells, readings, "a number of zero or more")


def spans(sheet: Sheet, cells: Sequence[Cell], unit: float) -> list[float]:
    """Parse durations, or plain numbers of `unit` seconds, into seconds."""
    readings = [partial(_span, point=point, unit=unit) for point in ".,"]
    return _amounts(sheet, cells, readings, "a number of zero or more, or a duration such as 90s")


def instants(sheet: Sheet, cells: Sequence[Cell], unit: float) -> list[float]:
    """Parse dates, or times from any origin, into seconds after the earliest."""
    if not is_date(cells[0][1]):
        times = spans(sheet, cells, unit)
        first = min(times)
        return [round(each - first, 3) for each in times]
    readings = [partial(_date, day_first=day_first) for day_first in (False, True)]
    found = _read(sheet, cells, readings, "a date and time such as 2027-01-05 10:02:00")
    found = [
        [round(each - first, 3) for each in times] for times in found for first in [min(times)]
    ]
    return _agreed(sheet, cells, found, "may have the day or the month first; write 2027-01-05")


def _amounts(
    sheet: Sheet, cells: Sequence[Cell], readings: Sequence[Reading], wanted: str
) -> list[float]:
    found = _read(sheet, cells, readings, wanted)
    # If commas separate the cells and no number has one, a point is a decimal point.
    if sheet.separator == "," and not any("," in text for _, text in cells):
        return found[0]
    return _agreed(sheet, cells, found, "may have decimals or thousands; save it without grouping")


def _read(
    sheet: Sheet, cells: Sequence[Cell], readings: Sequence[Reading], wanted: str
) -> list[list[float]]:
    """Parse the column under each convention, and return the results of those that fit it all."""
    attempts: list[list[float]] = []
    for reading in readings:
        attempts.append([])
        for _, text in cells:
            if (value := reading(text)) is None:
                break
            attempts[-1].append(value)
    if whole := [values for values in attempts if len(values) == len(cells)]:
        return whole
    row, text = cells[max(map(len, attempts))]
    if any(reading(text) is not None for reading in readings):
        raise sheet.mistake(row, f"{quote(text)} is not spelt like the rows above; use one form")
    raise sheet.mistake(row, f"expected {wanted}, not {quote(text) if text else 'an empty cell'}")


def _agreed(sheet: Sheet, cells: Sequence[Cell], found: list[list[float]], why: str) -> list[float]:
    for (row, text), *values in zip(cells, *found, strict=True):
        if min(values) != max(values):
            raise sheet.mistake(row, f"{quote(text)} {why}")
    return found[0]


def _number(text: str, point: str) -> float | None:
    if not _NUMBERS[point].fullmatch(text):
        return None
    value = float(re.sub(rf"[^\de+\-{point}]", "", text.lower()).replace(",", "."))
    return value if math.isfinite(value) else None


def _span(text: str, point: str, unit: float) -> float | None:
    if (number := _number(text, point)) is not None:
        return number * unit
    if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)", text, re.ASCII):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    try:
        return parse_duration(text) if text[-1:].isalpha() else None
    except ValueError:
        return None


def _date(text: str, day_first: bool) -> float | None:
    def zone(name: str | None, offset: int | None) -> int:
        if name and offset is None:
            raise ValueError(name)  # Such as CST, which is three different zones.
        return offset or 0

    text = _CONFUSING.sub("", text.upper())
    numeric = _DAY_AND_MONTH.search(text)
    # Nobody who writes dots puts the month first.
    day_first = numeric is not None and (day_first or "." in numeric[2])
    parse = partial(dateutil.parser.parse, text, dayfirst=day_first, tzinfos=zone)
    try:
        date, other = (parse(default=default) for default in _DEFAULTS)
        seconds = date.timestamp()
    except (ValueError, OverflowError):
        return None
    # dateutil fills in a missing part, and swaps a day and a month that do not fit its convention.
    swapped = numeric and date.day != int(numeric[1 if day_first else 3])
    return None if date != other or swapped or is_number(text) else seconds
