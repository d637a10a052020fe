import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from decamp.cli import cli
from decamp.rules import load_rules
from decamp.simulator.ruletests import run_tests

ROOT = Path(__file__).parents[2]
HEAD = """\
rules: rules.yaml
nodes: {a: {capacity: spot}, b: {}}
jobs: {train: {node: a, save: 30s, restore: 1m}}
tests:
  - name: it
    steps:
"""
RECLAIM = "{at: 10m, notice: {kind: spot.reclaim, node: a, deadline: 2m}}"
RUNS = "{expect: {job: train, state: running}}"


@pytest.fixture(autouse=True)
def _in_a_folder_with_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rules.yaml").write_text("rules: [{name: never, every: 1h, do: ignore}]")


def write(*steps, head=HEAD, name="my.test.yaml"):
    Path(name).write_text(head + "".join(f"      - {step}\n" for step in steps))
    return Path(name)


def complaints(*steps, head=HEAD):
    report = run_tests(write(*steps, head=head))
    failures = [each for result in report.results for each in result.failures]
    assert report.ok == (not report.problems and not failures)
    return [str(each).removeprefix("my.test.yaml:") for each in (*report.problems, *failures)]


def decamp(*words):
    return CliRunner().invoke(cli, ["rules", "test", *words])


def test_every_rule_of_the_example_is_shown_working():
    result = decamp(str(ROOT / "examples"))
    assert (result.exit_code, result.output.splitlines()[-1][-8:]) == (0, "0 failed")
    shown = re.findall(r"rule: ([\w-]+)", (ROOT / "examples/spot-fleet.test.yaml").read_text())
    rules = load_rules(ROOT / "examples/spot-fleet.yaml").rules
    own = {rule.name for rule in rules if not rule.name.startswith("default-")}
    assert len(own) == 6
    assert own <= set(shown)


@pytest.mark.parametrize(("example", "count"), [("shared-fleet", 5), ("packs", 6)])
def test_every_rule_on_state_is_named_by_a_test_of_its_example(example, count):
    shown = re.findall(r"rule: ([\w-]+)", (ROOT / f"examples/{example}.test.yaml").read_text())
    rules = load_rules(ROOT / f"examples/{example}.yaml").rules
    own = {rule.name for rule in rules if not rule.name.startswith("default-")}
    assert (len(own), own - set(shown)) == (count, set())


def test_the_manual_shows_what_the_command_prints():
    manual = (ROOT / "docs/testing-rules.md").read_text()
    rules, tests = re.findall(r"```yaml\n(.*?)```", manual, re.S)[:2]
    Path("rules.yaml").write_text(rules)
    Path("rules.test.yaml").write_text(tests)
    result = decamp("rules.test.yaml")
    assert result.exit_code == 1
    assert f"$ decamp rules test rules.test.yaml\n{result.output}```" in manual


@pytest.mark.parametrize(
    ("claim", "complaint"),
    [
        ("state: waiting", "to be waiting, but it is running"),
        ("node: a", "to be on a, but it is on b"),
        (
            "rule: never",
            "to follow rule never, but spot.reclaim was answered by default-spot-reclaim",
        ),
        ("method: application", "to have last been saved by application, but that was by criu"),
        ("checkpoints: {at_least: 2}", "to have at least 2 checkpoints, but it has 1"),
        ("saves: 0", "to have 0 saves, but it has 1"),
        ("cold_starts: 1", "to have 1 cold start, but it has 0"),
        (
            "cold_starts: {at_least: 1, at_most: 2}",
            "to have 1 to 2 cold starts, but it has 0",
        ),
        ("moves: 0", "to have 0 moves, but it has 1"),
        ("yields: 1", "to have 1 yield, but it has 0"),
        ("suspensions: 1", "to have 1 suspension, but it has 0"),
        ("resumes: 2", "to have 2 resumes, but it has 0"),
        ("calls: 1", "to have 1 call, but it has 0"),
        ("lost: 5m", "to have lost 5m of work, but it has lost 0s"),
        ("says: hello", "to have 'hello' in its history, but no line has that"),
    ],
)
def test_an_unmet_expectation_says_where_what_was_wanted_and_what_is_so(claim, complaint):
    step = f"{{at: 15m, expect: {{job: train, {claim}}}}}"
    column = 9 + step.index(claim) + claim.index(": ") + 2
    assert complaints(RECLAIM, step) == [f"8:{column}: at 15m, expected train {complaint}"]


@pytest.mark.parametrize(
    "steps",
    [
        ["{at: 1m, exit: {job: train, code: 3}}", "{expect: {job: train, state: failed}}"],
        ["{at: 1m, exit: {job: train, code: 0}}", "{expect: {job: train, state: succeeded}}"],
        ["{command: {verb: cordon, node: b}}", "{expect: {node: b, state: draining}}"],
        ["{vanish: b}", "{at: 1m, expect: {node: b, state: silent}}"],
        ["{run: {more: {}}}", "{expect: {job: more, node: b}}"],
        [
            "{command: {verb: move, job: train, to: b}}",
            "{at: 1m, expect: {job: train, state: restoring}}",
            "{at: 90s, expect: {job: train, state: running, node: b}}",
        ],
        [
            "{command: {verb: pause}}",
            "{notice: {kind: node.drain, node: a}}",
            "{at: 1h, expect: {job: train, node: a, says: paused}}",
        ],
        [
            "{at: 5m, reboot: {node: a, driver: '590.1'}}",
            "{at: 10m, expect: {job: train, rule: default-node-lost, cold_starts: 1, lost: 5m}}",
        ],
        [
            "{fail: {job: train, next: save}}",
            RECLAIM,
            "{at: 10m31s, expect: {job: train, state: running, saves: 0}}",
            "{at: 13m, expect: {job: train, node: b}}",
        ],
        [
            "{at: 1m, command: {verb: checkpoint, job: train}}",
            "{at: 5m, command: {verb: suspend, job: train}}",
            "{at: 6m, damage: train}",
            "{command: {verb: resume, job: train}}",
            "{at: 9m, expect: {job: train, state: running, checkpoints: 1, lost: 3m30s}}",
        ],
        [
            RECLAIM,
            "{notice: {kind: spot.reclaim, node: b, deadline: 2m}}",
            "{at: 11m, expect: {job: train, state: waiting}}",
        ],
    ],
    ids=lambda steps: steps[0],
)
def test_each_kind_of_step_has_its_effect(steps):
    assert complaints(*steps) == []


SAVE = "{at: 1m, command: {verb: checkpoint, job: train}}"


@pytest.mark.parametrize(
    ("keys", "too_soon", "in_time"), [("", "147s", "156s"), (", heartbeat: 2s", "42s", "45s")]
)
def test_the_job_of_a_node_that_vanishes_is_recovered_when_its_lease_has_run_out(
    keys, too_soon, in_time
):
    found = complaints(
        SAVE,
        "{at: 10m, vanish: a}",
        f"{{at: 10m{too_soon}, expect: {{job: train, rule: default-silent-wait, node: a}}}}",
        f"{{at: 10m{in_time}, expect: {{job: train, rule: default-dead-node, node: b}}}}",
        "{at: 15m, expect: {job: train, state: running, cold_starts: 0, lost: 8m30s}}",
        head=HEAD.replace("capacity: spot", f"capacity: spot{keys}"),
    )
    assert found == []


@pytest.mark.parametrize(
    "steps",
    [
        [
            "{at: 11m, vanish: a}",
            "{at: 41m, expect: {job: train, node: a}}",
            "{at: 42m, expect: {job: train, rule: default-dead-node-unsaved, node: b}}",
        ],
        [
            SAVE,
            "{at: 10m, silence: a}",
            "{at: 1h, expect: {job: train, node: a, says: renews its lease, lost: 0s}}",
        ],
        [
            "{at: 10m, vanish: a}",
            "{notice: {kind: node.lost, node: a}}",
            "{at: 10m3s, expect: {job: train, rule: default-node-lost, node: b}}",
        ],
        [
            "{at: 10m, vanish: a}",
            "{at: 11m, command: {verb: fence, node: a}}",
            "{at: 11m20s, expect: {job: train, node: b}}",
        ],
        [
            "{at: 10m, command: {verb: fence, node: a}}",
            "{at: 10m20s, expect: {job: train, node: b}}",
        ],
        [
            SAVE,
            "{at: 10m, vanish: a}",
            "{at: 11m, join: {a: {}}}",
            "{at: 12m, expect: {job: train, state: waiting}}",
            "{at: 15m, expect: {job: train, state: running, cold_starts: 0}}",
        ],
    ],
    ids=["never saved", "only cut off", "reported", "fenced", "fenced alive", "name taken"],
)
def test_leases_hold_a_job_back_as_they_do_in_a_fleet(steps):
    assert complaints(*steps) == []


def test_rules_see_the_time_that_a_test_starts_at():
    Path("rules.yaml").write_text(
        "rules: [{name: noon, on: spot.reclaim, when: now.getHours() == 12, do: ignore}]"
    )
    steps = RECLAIM, "{expect: {job: train, rule: noon}}"
    at_noon = HEAD.replace("    steps", "    start: 2030-06-01T12:00:00Z\n    steps")
    assert complaints(*steps, head=at_noon) == []
    assert len(complaints(*steps)) == 1
    assert "between the years" in complaints(*steps, head=at_noon.replace("2030", "1930"))[0]


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ("{silense: a}", "7:10: unknown key 'silense'; did you mean 'silence'?"),
        ("{silence: c}", "7:19: there is no node 'c'; there are a, b"),
        ("{silence: }", "'silence' has no value"),
        ("{at: 1m}", "a step needs one of notice, command"),
        ("{silence: a, vanish: a}", "a step does one thing"),
        ("{at: 1y, silence: a}", "7:14: '1y' is not a duration"),
        ("{at: 100d, silence: a}", "must lie within 60d"),
        ("{notice: {kind: spot.reclam, node: a}}", "did you mean 'spot.reclaim'?"),
        ("{notice: {kind: spot.reclaim}}", "give a 'node' or a 'job'"),
        ("{command: {verb: drain, job: train}}", "drain needs a 'node'"),
        ("{command: {verb: cancel, job: train, to: a}}", "cancel takes no 'to'"),
        ("{join: {c: {driver: 580.10}}}", 'quote it: "580.10"'),
        ("{join: {c: {heartbeat: 0s}}}", "'heartbeat' must be greater"),
        ("{expect: {job: trian, state: running}}", "did you mean 'train'?"),
        ("{expect: {job: train, state: runing}}", "did you mean 'running'?"),
        ("{expect: {job: train, rule: nevr}}", "did you mean 'never'?"),
        ("{expect: {job: train}}", "it expects nothing"),
        ("{expect: {job: train, saves: {}}}", "give 'at_least', 'at_most' or both"),
        ("{expect: {job: train, saves: many}}", "must be a whole number"),
        ("{expect: {node: a, saves: 1}}", "'saves' is about a job"),
        ("{run: {train: {}}}", "a job named train is still running"),
        ("{damage: train}", "7:18: train has no checkpoint to damage"),
    ],
)
def test_a_mistake_is_named_once_in_its_place(step, complaint):
    (found,) = complaints(step, RUNS)
    assert found.startswith("7:")
    assert complaint in found


def test_a_test_must_go_forward_and_expect_something():
    assert complaints("{at: 2m, silence: a}", "{at: 1m, reconnect: a}") == [
        "5:11: this test has no 'expect', so it could never fail",
        "8:14: times count from the start, and an earlier step is at 2m",
    ]


def test_a_newer_file_is_refused_by_name():
    assert "not version 2" in complaints(RUNS, head="version: 2\n" + HEAD)[0]


def test_the_rules_own_mistakes_are_reported_and_nothing_runs():
    Path("rules.yaml").write_text("rules: [{name: r, on: spot.reclaim, do: migrat}]")
    (found,) = complaints(RUNS)
    assert found.startswith("rules.yaml:1:41:")
    Path("rules.yaml").unlink()
    assert complaints(RUNS) == ["1:8: there is no file or folder 'rules.yaml'"]


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("rules.yaml", "this is a rule file"),
        (".", "no *.test.yaml"),
        ("gone.yaml", "gone.yaml:1:1"),
    ],
)
def test_a_path_with_no_tests_fails(path, complaint):
    result = decamp(path)
    assert result.exit_code == 1
    assert complaint in result.output


def test_json_has_each_tests_verdict_and_a_failures_history():
    write(RUNS, name="good.test.yaml")
    write(RECLAIM, RUNS, name="bad.test.yaml")
    result = decamp(".", "--json")
    report = json.loads(result.output)
    bad, good = report["tests"]
    assert (result.exit_code, report["ok"], bad["ok"], good["ok"]) == (1, False, False, True)
    assert (bad["failures"][0]["file"], bad["failures"][0]["line"]) == ("bad.test.yaml", 8)
    assert (bad["story"][-1]["at"], bad["story"][-1]["event"]) == (600, "save")


def test_a_gang_can_be_tested():
    Path("rules.yaml").write_text(
        "rules: [{name: again, on: job.failed, when: job.members > 1, do: recover}]"
    )
    head = HEAD.replace("b: {}", "b: {}, c: {}").replace("node: a", "members: 2, reconnects: true")
    found = complaints(
        RECLAIM,
        "{at: 13m, exit: {job: train, rank: 1}}",
        "{at: 15m, expect: {job: train, rule: again, says: rank 1 on b, lost: 90s, nodes: [b]}}",
        head=head,
    )
    assert [each.partition(" ")[2] for each in found] == [
        "at 15m, expected train to be on b, but it is on c, b"
    ]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("{rule: call-for-hardware, kind: job.ended}", "but the latest has 'job.waiting'"),
        ("{rule: call-for-hardware, need: {gpus: 2}}", "a need of gpus: 2, but the latest has 4"),
        ("{rule: call-for-hardware, need: {chip: T4}}", "but the latest leaves that open"),
        ("{rule: call-on-failed-job}", "but it has calls only by call-for-hardware"),
        ("{rule: call-for-hardwear}", "did you mean 'call-for-hardware'?"),
        ("{rule: default-drain}", "rule default-drain has no 'call'"),
        ("{rule: call-for-hardware, kind: job.wating}", "did you mean 'job.waiting'?"),
    ],
)
def test_a_call_that_was_not_made_says_what_was(call, complaint):
    Path("rules.yaml").write_text("packs: [call-for-help]")
    expect = f"{{at: 1m, expect: {{job: big, call: {call}}}}}"
    (found,) = complaints("{run: {big: {gpus: 4}}}", expect)
    assert found.endswith(complaint)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ("{connect: train}", "train has no port to connect to; give it a 'port'"),
        ("{expect: {job: train, client: served}}", "add a 'connect' step before this"),
        ("{idle: trian}", "did you mean 'train'?"),
        ("{busy: trian}", "did you mean 'train'?"),
        ("{run: {web: {loopback: true}}}", "give it a 'port' too"),
    ],
)
def test_a_step_about_use_that_cannot_work_names_its_fix(step, complaint):
    (found,) = complaints(step, RUNS)
    assert found.endswith(complaint)


def test_a_server_that_was_suspended_by_hand_refuses_its_client():
    (found,) = complaints(
        "{command: {verb: suspend, job: train}}",
        "{at: 5m, connect: train}",
        "{expect: {job: train, suspensions: 1, client: served}}",
        head=HEAD.replace("node: a", "port: 8888"),
    )
    assert found.endswith("its client served, but it was refused, as nothing listened at the port")
