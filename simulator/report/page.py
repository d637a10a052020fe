"""The report as one HTML file. It has no script, and loads nothing."""

from collections.abc import Iterator, Mapping
from importlib import resources

from decamp.events.values import format_duration
from decamp.simulator.comparison import Comparison
from decamp.simulator.report import charts, sharing, words
from decamp.simulator.report.markup import Content, Markup, tag
from decamp.simulator.usage import TIMELINE_JOBS

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_DOINGS = {
    "kept": "work kept",
    "lost": "work lost",
    "saving": "saving",
    "restoring": "starting or restoring",
    "waiting": "waiting for a node",
}
_DOINGS_IF_BUSY = _DOINGS | {"waiting": "waiting or suspended", "idle": "running idle"}


def as_html(comparison: Comparison) -> str:
    style = (resources.files(__package__) / "style.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"decamp simulate: {comparison.title}"),
        tag("style", Markup(style)),
    )
    body = tag("body", tag("main", _header(comparison), _sections(comparison)))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _header(comparison: Comparison) -> Markup:
    first = comparison.contenders[0]
    figures = {
        f"goodput of {first.name}": f"{first.goodput:.3f}",
        f"of {words.amount(comparison.gpu_hours)} GPU-hours lost": words.amount(first.hours_lost()),
        "money lost": words.money(first.money_lost()),
    }
    if first.deadlines:
        met = first.deadlines_met / first.deadlines
        figures[f"of {words.count(first.deadlines, 'deadline')} met"] = f"{met:.0%}"
    if (wait := sharing.urgent_wait(first)) is not None:
        figures["urgent jobs' 95th-percentile wait"] = sharing.duration(wait)
    tiles = (tag("div", tag("b", value), tag("span", name)) for name, value in figures.items())
    return tag(
        "header",
        tag("p", "decamp simulate", class_="brand"),
        tag("h1", comparison.title),
        tag("p", " ".join(comparison.notes), class_="faint"),
        tag("div", tiles, class_="tiles"),
    )


def _sections(comparison: Comparison) -> Iterator[Markup]:
    yield _section(
        "Side by side",
        "Goodput is the share of the GPU time paid for that became work and was not lost.",
        _table(comparison, words.summary_table(comparison)),
        tag("ul", (tag("li", each) for each in words.findings(comparison))),
    )
    if comparison.busy:
        yield _section(
            "Sharing the fleet",
            "A wait is the time that a job had no node, or that a returning user had no answer. "
            "A preemption loses its victim's save and restore, and any work that is not saved.",
            (_table(comparison, table) for table in sharing.tables(comparison)),
            tag("ul", (tag("li", each) for each in sharing.findings(comparison))),
        )
    causes = words.causes_in(comparison)
    yield _section(
        "Where the GPU-hours went",
        "Shorter is better.",
        charts.losses(comparison),
        _legend({cause: f"{cause}: {words.MEANINGS[cause]}" for cause in causes}),
        tag(
            "details",
            tag("summary", "In figures"),
            _table(comparison, words.loss_table(comparison)),
            _table(comparison, words.loss_table(comparison, in_money=True)),
        ),
    )
    if len(comparison.scripts) > 1:
        about = (
            "A dot is one seed's goodput, and the stroke is their mean. All meet the same seeds."
        )
        yield _section("Spread over seeds", about, charts.spread(comparison))
    if comparison.intervals:
        about = "The goodput of each fixed interval that was tried, ignoring notices."
        yield _section("Would a fixed interval do?", about, charts.intervals(comparison))
    yield _timelines(comparison)
    if models := [each for each in comparison.contenders if each.model]:
        terms = ((tag("dt", each.name), tag("dd", each.model)) for each in models)
        about = "These stand for ways of working without decamp, or without a part of it."
        yield _section("The models", about, tag("dl", terms))


def _timelines(comparison: Comparison) -> Markup:
    seed, script = next(iter(comparison.scripts.items()))
    runs = [each.runs[0] for each in comparison.contenders]
    until = min(run.timeline_end for run in runs)
    about = f"Seed {seed}" if len(comparison.scripts) > 1 else "One row a job"
    if len(runs[0].timeline) == TIMELINE_JOBS:
        about += f", up to {TIMELINE_JOBS} jobs"
    if until < script.seconds:
        about += f", the first {format_duration(until)}"
    tabs = []
    for index, (each, run) in enumerate(zip(comparison.contenders, runs, strict=True)):
        chosen = {} if index else {"checked": ""}
        tabs += [
            tag("input", type="radio", name="timeline", id=f"tab{index}", **chosen),
            tag("label", each.label, for_=f"tab{index}"),
            charts.timeline(run, until),
        ]
    about += ". Point at a bar for its node and length."
    legend = _legend(_DOINGS_IF_BUSY if comparison.busy else _DOINGS)
    return _section("Timeline", about, tag("div", tabs, class_="tabs"), legend)


def _section(title: str, about: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p", about, class_="faint"), content)


def _table(comparison: Comparison, table: words.Table) -> Markup:
    rows = (
        tag("tr", (tag("td", cell) for cell in row), class_="faint" if each.model else "strong")
        for each, row in zip(comparison.contenders, table.rows, strict=True)
    )
    head = tag("tr", (tag("th", heading) for heading in table.headings))
    return tag("div", tag("table", tag("thead", head), tag("tbody", rows)), class_="wide")


def _legend(meanings: Mapping[str, str]) -> Markup:
    keys = (tag("span", tag("i", class_=kind), text) for kind, text in meanings.items())
    return tag("p", keys, class_="legend")
