"""The report's charts, as inline SVG. Colours come from the style sheet."""

import math
from collections.abc import Callable, Iterator, Sequence

from decamp.events.values import format_duration
from decamp.simulator.comparison import Comparison, Contender
from decamp.simulator.report.markup import Markup, tag
from decamp.simulator.report.words import MEANINGS, amount, causes_in, money
from decamp.simulator.usage import Bar, Tally

Scale = Callable[[float], float]

_WIDTH = 960
_RIGHT = _WIDTH - 64
_ROW = 32
_AXIS = 26
_TIME_STEPS = (
    1,
    10,
    60,
    300,
    900,
    1800,
    3600,
    7200,
    21600,
    43200,
    86400,
    604800,
    2592000,
    31536000,
)


def losses(comparison: Comparison) -> Markup:
    """Draw each contender's losses as a stacked bar, truncating one that dwarfs the rest."""
    contenders, causes = comparison.contenders, causes_in(comparison)
    totals = sorted(each.hours_lost() for each in contenders)
    most = max(1.3 * totals[-2] if _dwarfing(comparison) else totals[-1], 0.1)
    x = _scale(0, most, 200, _RIGHT)
    marks = _grid([(x(at), f"{at:,g}") for at in _ticks(0, most)], len(contenders) * _ROW)
    for row, each in enumerate(contenders):
        y, at, total = row * _ROW + 6, 0.0, each.hours_lost()
        shrink = min(most / total, 1) if total > 0 else 1
        for cause in causes:
            hours = max(each.hours_lost(cause), 0)
            tip = f"{amount(hours)} GPU-hours, {money(each.money_lost(cause))}: {MEANINGS[cause]}"
            marks.append(_box(x(at), x(at + hours * shrink), y, 20, cause, tip))
            at += hours * shrink
        if shrink < 1:
            cut = f"M{x(most * 0.5):.0f} {y - 1}l-8 22m14 -22l-8 22"
            marks.append(tag("path", d=cut, class_="cut"))
        marks += [_name(each, y + 15), tag("text", amount(total), x=x(at) + 8, y=y + 15)]
    return _figure("GPU-hours lost, by cause", len(contenders) * _ROW + _AXIS, marks)


def spread(comparison: Comparison) -> Markup:
    """Draw each seed's goodput and the mean, leaving out a baseline that is far behind."""
    dwarfing = _dwarfing(comparison)
    contenders = [each for each in comparison.contenders if each is not dwarfing]
    values = [value for each in contenders for value in each.goodputs]
    low, high = max(min(values) - 0.01, 0), min(max(values) + 0.01, 1)
    x = _scale(low, high, 200, _RIGHT)
    marks = _grid([(x(at), f"{at:g}") for at in _ticks(low, high)], len(contenders) * _ROW)
    for row, each in enumerate(contenders):
        y, kind = row * _ROW + 16, "model" if each.model else "rules"
        left, right = x(min(each.goodputs)), x(max(each.goodputs))
        marks += [_name(each, y + 5), tag("line", x1=left, x2=right, y1=y, y2=y, class_="range")]
        for seed, value in zip(comparison.scripts, each.goodputs, strict=True):
            marks.append(_dot(x(value), y, kind, f"seed {seed}: {value:.3f}"))
        mean = x(each.goodput)
        marks.append(tag("line", x1=mean, x2=mean, y1=y - 10, y2=y + 10, class_="mean"))
        marks.append(tag("text", f"{each.goodput:.3f}", x=right + 12, y=y + 5))
    return _figure("Goodput of each seed", len(contenders) * _ROW + _AXIS, marks)


def intervals(comparison: Comparison) -> Markup:
    """Plot goodput by fixed interval, with a line at the goodput of the rules under test."""
    points, first, height = sorted(comparison.intervals.items()), comparison.contenders[0], 200
    values = [first.goodput, *comparison.intervals.values()]
    margin = max((max(values) - min(values)) * 0.15, 0.002)
    low, high = min(values) - margin, max(values) + margin
    y = _scale(low, high, height, 12)
    x = _scale(math.log(points[0][0]) - 0.1, math.log(points[-1][0]) + 0.1, 60, _RIGHT)
    marks, labelled = [], -math.inf
    for at in _ticks(low, high, 6):
        marks.append(tag("line", x1=60, x2=_RIGHT, y1=y(at), y2=y(at), class_="grid"))
        marks.append(tag("text", f"{at:g}", x=52, y=y(at) + 4, class_="faint end"))
    curve = " ".join(f"{x(math.log(seconds)):.1f},{y(value):.1f}" for seconds, value in points)
    marks.append(tag("polyline", points=curve, class_="range"))
    for seconds, value in points:
        at, name = x(math.log(seconds)), format_duration(seconds)
        marks.append(_dot(at, y(value), "model", f"every {name}: {value:.3f}"))
        if at > labelled + 44:
            marks.append(
                tag("text", name, x=(labelled := at), y=height + 18, class_="faint middle")
            )
    level = y(first.goodput)
    marks.append(tag("line", x1=60, x2=_RIGHT, y1=level, y2=level, class_="level"))
    words = f"{_short(first.name)}: {first.goodput:.3f}"
    marks.append(tag("text", words, x=_RIGHT, y=level - 7, class_="end"))
    return _figure("Goodput by fixed interval", height + _AXIS, marks)


def timeline(run: Tally, until: float) -> Markup:
    """Draw what each job did over time, one row per job."""
    rows = {job: bars for job, bars in run.timeline.items() if bars and bars[0].start < until}
    x, pitch = _scale(0, until, 120, _WIDTH - 24), 15 if len(rows) > 16 else 22
    step = next((each for each in _TIME_STEPS if until / each <= 12), _TIME_STEPS[-1] * 10)
    times = range(0, int(until) + 1, step)
    marks = _grid([(x(at), format_duration(at)) for at in times], len(rows) * pitch)
    for row, job in enumerate(
        sorted(rows, key=lambda job: (job.rpartition("-")[0], len(job), job))
    ):
        y = row * pitch + 2
        marks.append(
            tag("text", _short(job, 16), x=112, y=y + pitch / 2 + 2, class_="faint end small")
        )
        for bar in rows[job]:
            if bar.start < until:
                right = x(min(bar.end, until))
                marks.append(_box(x(bar.start), right, y, pitch - 4, bar.doing, _history(job, bar)))
    return _figure("What each job did over time", len(rows) * pitch + _AXIS, marks)


def _dwarfing(comparison: Comparison) -> Contender | None:
    """Return the baseline, if any, whose losses would hide the others' if drawn to scale."""
    *rest, worst = sorted(comparison.contenders, key=Contender.hours_lost)
    return worst if worst.model and worst.hours_lost() > 2.5 * rest[-1].hours_lost() else None


def _history(job: str, bar: Bar) -> str:
    where = f" on {bar.node}" if bar.node else ""
    length, start = format_duration(bar.end - bar.start), format_duration(bar.start)
    return f"{job}{where}: {length} {bar.doing}, from {start}"


def _figure(title: str, height: float, marks: Sequence[Markup]) -> Markup:
    chart = tag("svg", marks, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title)
    return tag("div", chart, class_="wide")


def _scale(low: float, high: float, start: float, end: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _ticks(low: float, high: float, most: int = 8) -> Iterator[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= most)
    return (round(n * step, 10) for n in range(math.ceil(low / step), math.floor(high / step) + 1))


def _grid(ticks: Sequence[tuple[float, str]], height: float) -> list[Markup]:
    lines = [tag("line", x1=x, x2=x, y1=0, y2=height, class_="grid") for x, _ in ticks]
    return lines + [
        tag("text", text, x=x, y=height + 18, class_="faint middle") for x, text in ticks
    ]


def _name(contender: Contender, y: float) -> Markup:
    kind = "faint end" if contender.model else "strong end"
    return tag(
        "text", _short(contender.label), tag("title", contender.label), x=190, y=y, class_=kind
    )


def _short(text: str, most: int = 26) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]


def _box(left: float, right: float, y: float, height: float, kind: str, tip: str) -> Markup:
    return tag(
        "rect", tag("title", tip), x=left, y=y, width=right - left, height=height, class_=kind
    )


def _dot(x: float, y: float, kind: str, tip: str) -> Markup:
    return tag("circle", tag("title", tip), cx=x, cy=y, r=4.5, class_=kind)
