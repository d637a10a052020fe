"""Finds the data rows of a sheet, and what each column holds.

A recognised header names the columns. Otherwise they are inferred from the first row of data.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from decamp.simulator.traces.csv_reader import Row, Sheet, mistake
from decamp.simulator.traces.parsing import (
    DAY_NUMBER,
    Cell,
    is_clock,
    is_date,
    is_day_number,
    is_number,
    is_span,
)
from decamp.simulator.traces.trace import Ending

Shape = Literal["events", "counts", "lives"]
Role = Literal["node", "time", "clock", "event", "count", "start", "end", "length", "reason"]
Roles = dict[Role, int]

JOINS = {"add": True, "remove": False}
ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("lost", "preempted", "reclaimed", "interrupted", "failed"), "lost"),
    "stopped": "stopped",
    "running": "survived",
}

_UNITS = {
    word: seconds
    for seconds, words in {
        0.001: "ms msec millis milliseconds",
        1.0: "s sec secs seconds",
        60.0: "min mins minutes",
        3600.0: "h hours",
        86400.0: "days",
    }.items()
    for word in words.split()
}
_HEADINGS: dict[Role, str] = {
    "node": "node|name|vm|instance|host|machine|(?:node|vm|instance|host) (?:name|id)",
    "start": "(?:start|created|launch)(?:ed)?(?: time| at)?",
    "end": "end(?:ed)?(?: time| at)?",
    "length": "lifetime|duration|uptime",
    "reason": "reason|ending",
    "time": "time|timestamp|",
}
_UNIX_TIME = re.compile(r"[12]\d{9}(\.\d+)?")
_NO_FORMAT = (
    "this is no trace that decamp knows; write one row for each node, under the header "
    "node,start,end,reason, such as gpu-7,2027-01-05 08:00,2027-01-05 10:02,lost"
)


@dataclass(frozen=True, slots=True)
class Table:
    sheet: Sheet
    shape: Shape
    rows: list[Row]
    roles: Roles
    header: Row | None

    def column(self, role: Role) -> list[Cell]:
        """Return a column's cells, which are empty if the table has no such column."""
        at = self.roles.get(role)
        cells = [(row, "" if at is None else row.cell(at)) for row in self.rows]
        if role == "time" and "clock" in self.roles:
            return [(row, f"{day} {row.cell(self.roles['clock'])}".strip()) for row, day in cells]
        return cells

    def unit(self, role: Role) -> float | None:
        """Return the column's unit in seconds, if its heading names one."""
        words = _words(self.header.cell(self.roles[role])) if self.header else []
        return next((_UNITS[word] for word in words if word in _UNITS), None)

    def time_unit(self, role: Role) -> float | None:
        """Return the unit of a column of times, from its heading or because they are Unix times."""
        if unit := self.unit(role):
            return unit
        cells = self.column(role)
        if all(is_day_number(text) for _, text in cells):
            row, text = cells[0]
            raise self.sheet.mistake(row, f"{text} {DAY_NUMBER}, or put a unit in its heading")
        return 1.0 if all(_UNIX_TIME.fullmatch(text) for _, text in cells) else None


def find_table(sheet: Sheet) -> Table:
    rows = sheet.rows
    for at, row in enumerate(rows[:50]):
        header = rows[at - 1] if at else None
        found = _recognise(row, _named(header, row) if header else {})
        # A title may pass for data, as `Exported,2027-01-05` does, but is narrower than the data.
        if found and (at + 1 == len(rows) or not _is_heading(rows[at + 1], wider_than=row)):
            _refuse_skipped_data(sheet, rows[:at], found[1])
            data = [each for each in rows[at:] if not header or each.cells != header.cells]
            return Table(sheet, found[0], data, found[1], header)
    if not rows:
        raise mistake(sheet.file, 1, "the file holds no rows")
    if (
        not any(_is_value(cell) for row in rows for cell in row.cells)
        and len(_named(rows[-1], rows[-1])) > 1
    ):
        raise sheet.mistake(rows[-1], "the file has a header, but no rows below it")
    suspect = next((row for row in rows[:50] if any(map(_is_value, row.cells))), rows[0])
    if is_day_number(suspect.cells[0]):
        raise sheet.mistake(suspect, f"{suspect.cells[0]} {DAY_NUMBER}")
    raise sheet.mistake(suspect, _NO_FORMAT)


def _recognise(row: Row, named: Roles) -> tuple[Shape, Roles] | None:
    roles: Roles = {}

    def take(role: Role, fits: Callable[[str], object]) -> bool:
        free = (at for at, cell in enumerate(row.cells) if at not in roles.values() and fits(cell))
        if (column := named.get(role, next(free, None))) is not None:
            roles[role] = column
        return column is not None

    if take("event", lambda cell: cell.lower() in JOINS):
        if "node" in named:
            take("node", bool)
        if take("time", is_date):
            take("clock", is_clock)
        timed = "time" in roles or take("time", is_span)
        return ("events", roles) if timed and ("node" in roles or take("node", bool)) else None
    if "start" in named and named.keys() & {"end", "length"} and any(map(_is_value, row.cells)):
        roles.update({role: at for role, at in named.items() if role != "time"})
        return "lives", roles
    if all(map(_is_value, filter(None, row.cells))) and sum(map(is_date, row.cells)) == 1:
        named = {}
        take("time", is_date)
        take("clock", is_clock)
        return ("counts", roles) if take("count", is_number) else None

    named = {}
    take("reason", lambda cell: cell.lower() in ENDINGS)
    if not take("node", lambda cell: cell and not _is_value(cell)):
        return None
    if take("start", is_date):
        ends = take("end", is_date) or take("length", is_span)
    elif take("start", is_span):
        ends = take("end", is_span)
    else:
        return None
    if not ends:  # The first node may still be running.
        roles["end"] = roles["start"] + 1
    roles.setdefault("reason", max(roles.values()) + 1)
    return ("lives", roles) if ends or row.cells[roles["end"] :][:1] == [""] else None


def _named(header: Row, first: Row) -> Roles:
    roles: Roles = {}
    for column, cell in enumerate(header.cells):
        heading = " ".join(word for word in _words(cell) if word not in (*_UNITS, "utc"))
        role = next((role for role, it in _HEADINGS.items() if re.fullmatch(it, heading)), None)
        value = first.cell(column)
        if role == "end" and value[:1].isalpha() and not is_date(value):
            role = "reason"
        if role and cell and not (role == "time" and is_clock(value)):
            roles.setdefault(role, column)
    return roles


def _refuse_skipped_data(sheet: Sheet, above: list[Row], roles: Roles) -> None:
    """Raise if a row above the table looks like data, so that no bad row passes for a title."""
    for row in above:
        filled = [cell for cell in row.cells if cell]
        fitting = any(_is_value(row.cell(at)) for role, at in roles.items() if role != "node")
        if fitting and len(filled) >= max(len(roles) - 1, 2) and not filled[0].endswith(":"):
            message = "this looks like data, but not like the rows below; correct or remove it"
            raise sheet.mistake(row, message)


def _is_heading(row: Row, wider_than: Row) -> bool:
    wider = sum(map(bool, row.cells)) > sum(map(bool, wider_than.cells))
    return wider and not any(map(_is_value, row.cells))


def _is_value(cell: str) -> bool:
    return is_span(cell) or is_date(cell) or is_clock(cell) or cell.lower() in JOINS


def _words(heading: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())
