"""Reads the three kinds of table: joins and removals, pool sizes, and one row per lifetime."""

from collections import defaultdict
from itertools import accumulate, pairwise

from decamp.events.values import format_duration
from decamp.rules.problems import quote
from decamp.simulator.traces import parsing
from decamp.simulator.traces.columns import ENDINGS, JOINS, Table, find_table
from decamp.simulator.traces.csv_reader import Row, Sheet
from decamp.simulator.traces.trace import LONGEST, MOST_LIVES, Ending, Life, Trace

_CLOCK_JITTER = 600.0
"""How far a sampler's clock may step back before the rows count as out of order."""


def read_table(sheet: Sheet) -> Trace:
    table = find_table(sheet)
    trace = {"events": _events, "counts": _counts, "lives": _lives}[table.shape](table)
    if trace.seconds > LONGEST:
        span = format_duration(trace.seconds)
        raise sheet.mistake(table.rows[-1], f"the trace spans {span}; check its dates and units")
    if not any(life.end > life.start for life in trace.lives(0)):
        raise sheet.mistake(table.rows[-1], "no node is up for any length of time")
    return trace


def _events(table: Table) -> Trace:
    sheet, cells, unit = table.sheet, table.column("time"), table.time_unit("time")
    times = parsing.instants(sheet, cells, unit or 0.001)
    by_node: defaultdict[str, list[tuple[float, bool, Row]]] = defaultdict(list)
    for at, (row, event), (_, node) in zip(
        times, table.column("event"), table.column("node"), strict=True
    ):
        if event.lower() not in JOINS:
            raise sheet.mistake(row, f"expected add or remove, not {quote(event)}")
        if not node:
            raise sheet.mistake(row, "the node has no name")
        by_node[node].append((at, JOINS[event.lower()], row))

    end = max(times)
    lives = []
    for node, events in by_node.items():
        events.sort(key=lambda each: each[0])
        for at, (_, joins, row) in enumerate(events):
            if joins != (at % 2 == 0):
                fault = "is added while it is up" if joins else "is removed while it is not up"
                raise sheet.mistake(row, f"{quote(node)} {fault}; is a row missing or repeated?")
        for at in range(0, len(events), 2):
            gone = at + 1 < len(events)
            until = events[at + 1][0] if gone else end
            lives.append(Life(node, events[at][0], until, "lost" if gone else "survived"))
    assumed = unit is None and parsing.is_number(cells[0][1])
    return Trace("events", end, lives, notes=["Times are read as milliseconds."] * assumed)


def _counts(table: Table) -> Trace:
    sheet = table.sheet
    stated = parsing.instants(sheet, table.column("time"), 1.0)
    sizes = parsing.numbers(sheet, table.column("count"))
    # Sorting by time would shuffle the counts, and invent losses.
    times = list(accumulate(stated, max))
    joined = accumulate(max(after - before, 0) for before, after in pairwise([0.0, *sizes]))
    for row, said, latest, size, total in zip(
        table.rows, stated, times, sizes, joined, strict=True
    ):
        if not size.is_integer():
            raise sheet.mistake(row, f"expected a whole number of nodes, not {size:g}")
        if total > MOST_LIVES:
            raise sheet.mistake(row, f"over {MOST_LIVES:,} nodes have joined by here; too many")
        if latest - said > _CLOCK_JITTER:
            back = format_duration(latest - said)
            raise sheet.mistake(row, f"the time goes back by {back}; put the oldest row first")
    counts = [(at - times[0], int(size)) for at, size in zip(times, sizes, strict=True)]
    note = "Nodes are not named, so the seed chooses which go when the count falls."
    return Trace("counts", counts[-1][0], counts=counts, notes=[note])


def _lives(table: Table) -> Trace:
    starts, ends = _starts_and_ends(table)
    last = max(starts + [end for end in ends if end is not None])
    lives = []
    for start, end, (row, node), (_, reason) in zip(
        starts, ends, table.column("node"), table.column("reason"), strict=True
    ):
        ending = _ending(table.sheet, row, reason, ended=end is not None)
        if end is not None and end < start:
            raise table.sheet.mistake(row, "the node ends before it starts")
        lives.append(Life(node or f"line-{row.line}", start, last if end is None else end, ending))
    return Trace("lives", last, lives)


def _starts_and_ends(table: Table) -> tuple[list[float], list[float | None]]:
    sheet, begun, unit = table.sheet, table.column("start"), table.time_unit("start") or 1.0
    if "end" not in table.roles:
        starts = parsing.instants(sheet, begun, unit)
        lengths = parsing.spans(sheet, table.column("length"), table.unit("length") or 1.0)
        return starts, [round(sum(pair), 3) for pair in zip(starts, lengths, strict=True)]
    ended = table.column("end")
    if (table.unit("end") or unit) != unit:
        raise sheet.mistake(table.header or table.rows[0], "give start and end the same unit")
    times = parsing.instants(sheet, begun + [cell for cell in ended if cell[1]], unit)
    ends = iter(times[len(begun) :])
    return times[: len(begun)], [next(ends) if text else None for _, text in ended]


def _ending(sheet: Sheet, row: Row, reason: str, *, ended: bool) -> Ending:
    if not reason:
        return "lost" if ended else "survived"
    if (ending := ENDINGS.get(reason.lower())) is None:
        raise sheet.mistake(row, f"expected lost, stopped or running, not {quote(reason)}")
    if not ended and ending != "survived":
        raise sheet.mistake(row, f"the node is {reason.lower()}, but has no end; say when")
    return ending
