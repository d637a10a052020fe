"""`decamp simulate`, as people and CI use it."""

import json
import os
import pty
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from decamp.simulator.scenario import parse_scenario
from decamp.simulator.script import DEAD_AFTER
from support.fleet import DECAMP, Terminal

TRACE = "node,start,end\na,0,1500\nb,1500,3000\n"
HOSTILE = "<script>alert(1)</script>\"'&[red]"


@pytest.fixture
def terminal(tmp_path):
    (tmp_path / "trace.csv").write_text(TRACE)
    for name, every in (("often.yaml", "9m"), ("seldom.yaml", "15m")):
        (tmp_path / name).write_text(
            f"proof: false\nrules: [{{name: p, every: {every}, do: checkpoint}}]"
        )
    with Terminal(tmp_path) as terminal:
        yield terminal


def simulate(terminal, words, code=0):
    return terminal.decamp("simulate", *words.split(), code=code)


def test_with_no_arguments_it_shows_a_comparison(terminal):
    out = simulate(terminal, "").out
    for words in ("default rules", "over seeds", "deadlines met", "restart from zero (model)"):
        assert words in out


def test_json_leads_with_the_first_rules_goodput(terminal):
    costs = "--dump 60s --restore 120s --notice 0s --price 36"
    ran = simulate(terminal, f"--trace trace.csv --rules seldom.yaml {costs} --json")
    report = ran.json()
    assert (report["goodput"], report["ok"], ran.err) == (0.6, True, "")
    mine, default, *models = report["results"]
    assert (mine["name"], default["name"], mine["model"]) == ("seldom.yaml", "default rules", None)
    # Each node has 420 s left after its save, but the second first waits for the job.
    assert mine["money_lost"]["unwarned"] == pytest.approx((420 + 420 - DEAD_AFTER) / 100)
    assert all(each["model"] for each in models)


def test_every_contender_pays_for_the_time_to_find_a_node_dead(terminal):
    results = simulate(terminal, "--trace trace.csv --baselines --json").json()["results"]
    idle = [each["gpu_hours_lost"]["idle"] * 3600 for each in results]
    assert idle == pytest.approx([DEAD_AFTER] * 4)


def test_a_threshold_refuses_rules_that_lose_more(terminal):
    trace = "--trace trace.csv --no-baselines"
    simulate(terminal, f"{trace} --rules often.yaml --rules seldom.yaml --max-drop 0")
    ran = simulate(terminal, f"{trace} --rules seldom.yaml --rules often.yaml --max-drop 0.1", 1)
    assert "seldom.yaml has a goodput of 0.6000, 0.1200 below often.yaml" in ran.err
    ran = simulate(terminal, f"{trace} --rules seldom.yaml --min-goodput 0.7 --json", 1)
    assert ran.json()["ok"] is False


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        ("spto", 1, "did you mean 'spot'?"),
        ("trace.csv", 2, "--trace trace.csv"),
        ("spot --trace trace.csv", 2, "not both"),
        ("spot --notice 2m", 2, "--notice goes with --trace"),
        ("--max-drop 0.1", 2, "needs --rules"),
        ("--min-goodput nan", 2, "must be a number"),
        ("--trace nowhere.csv", 1, "nowhere.csv:1:1: cannot be read"),
        ("--rules trace.csv", 1, "trace.csv:1:1: "),
        ("--html no/where.html", 1, "a folder that exists"),
        ("--trace trace.csv --html trace.csv", 1, "would overwrite"),
    ],
)
def test_bad_input_is_refused_before_any_work(terminal, words, code, complaint):
    ran = simulate(terminal, words, code)
    assert (ran.out, complaint in ran.err) == ("", True), ran.err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_users_text_stays_text(terminal):
    name = json.dumps(HOSTILE)
    (terminal.folder / "<b>.yaml").write_text(
        f"description: {name}\nduration: 2h\nseeds: 2\njobs: [{{name: {name}, size: 9GB}}]\n"
        f"pools: [{{name: {name}, nodes: 1, losses: {{every: 30m}}, notice: {{ahead: 1m}}}}]\n"
    )
    (terminal.folder / "<img>").write_text("rules: []")
    assert HOSTILE in simulate(terminal, "<b>.yaml --rules <img> --html page.html").out
    page = Page((terminal.folder / "page.html").read_text())
    assert page.tags.count("svg") == 3 + 6
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert not re.search(r"url\(|@import", page.text)
    for text in ("Scenario <b>.yaml", "goodput of <img>", f"{HOSTILE}-1 on {HOSTILE}-1"):
        assert text in page.text


def test_a_scenarios_packs_are_compared_with_other_ways_to_preempt(terminal):
    (terminal.folder / "busy.yaml").write_text(
        "duration: 2h\nseeds: 1\npacks: [make-room]\npools: [{name: p, nodes: 1}]\njobs:\n"
        "- {name: small, size: 10GB, priority: 1}\n"
        "- {name: fix, size: 1GB, count: 0, arrives_every: 30m, work: 5m, urgent: true}\n"
    )
    out = simulate(terminal, "busy.yaml").out
    for words in ("the packs", "with no preemption (model)", "with kill and restart (model)"):
        assert words in out


def test_a_terminal_gets_a_progress_bar(terminal):
    ours, theirs = pty.openpty()
    words = [*DECAMP, "simulate", "--trace", terminal.folder / "trace.csv", "--no-baselines"]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(words, stdout=subprocess.DEVNULL, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 65536).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "%" in shown


def test_the_manuals_scenario_is_valid():
    manual = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text()
    assert parse_scenario(re.search(r"```yaml\n(.*?)```", manual, re.S)[1]).pools
