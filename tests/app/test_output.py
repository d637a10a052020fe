"""What people read."""

from datetime import UTC, datetime, timedelta

import pytest

from decamp.cli import output, progress, status, wait
from decamp.cli.explain import history_lines
from decamp.cli.output import Toned
from decamp.events.api import (
    Answer,
    CallsStatus,
    Decision,
    JobStatus,
    Need,
    NodeStatus,
    Reason,
    RulesStatus,
)

NOON = datetime(2027, 1, 5, 12, tzinfo=UTC)
JOB = JobStatus(
    name="train", uid="u", state="waiting", node=None, reason="no node fits", since=NOON,
    epoch=1, priority=50, labels={}, gpus=4, log="/log", exit_code=None, work_at_risk=90,
    last_checkpoint=NOON - timedelta(minutes=5), save_estimate=None, warnings=("too slow",),
)  # fmt: skip


def job(**changes):
    return JobStatus(**JOB.model_dump() | changes)


def told(decisions, capsys, **how):
    for line in history_lines(decisions, **how):
        output.say(*line)
    return capsys.readouterr().out.splitlines()


def periodic(count, event="saved"):
    return [
        Decision(at=NOON, event=each, message=f"{each} {number}", cause="periodic")
        for number in range(count)
        for each in ("save", event)
    ]


def test_users_text_stays_text(capsys):
    output.say("[bold]{x} %s é \x1b[2J\x9b\r\u202e nats://me:p@ss@host:1/x")
    assert capsys.readouterr().out == "[bold]{x} %s é \\x1b[2J\\x9b\\r\\u202e nats://host:1/x\n"


def test_no_color_turns_colour_off(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[" in output._paint(Toned("a", "bad"))
    monkeypatch.setenv("NO_COLOR", "1")
    assert output._paint(Toned("a", "bad")) == "a"


def test_a_table_is_aligned_whole_and_without_empty_columns(capsys):
    rows = [("学習", "", Toned("x" * 300, "bad")), ("a", "", "")]
    output.table(("NAME", "UNUSED", "NOTE"), rows)
    assert capsys.readouterr().out == f"NAME  NOTE\n学習  {'x' * 300}\na\n"


def test_reasons_stand_under_their_decision(capsys):
    reason = Reason(about="gpu-3", code="driver", message="has driver 570")
    decision = Decision(at=NOON, event="placed", message="on gpu-4", rule="r", reasons=(reason,))
    _, line, under = told([decision], capsys)
    assert line.endswith("on gpu-4 (rule r)")
    assert under.strip() == "gpu-3: has driver 570 [driver]"
    assert under.index("gpu-3") > line.index("on gpu-4")


def test_routine_checkpoints_fold_but_a_failure_among_them_shows(capsys):
    story = periodic(50) + periodic(1, "save_failed") + periodic(2)
    lines = told(story, capsys)
    assert "49 periodic checkpoints" in lines[0]
    messages = [line.rpartition("  ")[2] for line in lines[2:]]
    assert messages[:4] == ["save 49", "saved 49", "save 0", "save_failed 0"]
    assert len(messages) == 8
    assert len(told(story, capsys, fold=False)) == 1 + len(story)


def test_status_shows_whatever_needs_attention(capsys):
    answer = Answer(
        jobs=(JOB,),
        needs=(Need(jobs=("train",), count=3, gpus=4, chip="H100", driver="580.1"),),
        brake="paused by hand",
        rules=RulesStatus(errors={"zoned": 2}, reload_error="r.yaml:1:1: a\nr.yaml:2:1: b"),
    )
    status.show(answer, NOON.timestamp() + 60)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "train waiting 1m - 4 50 6m ago 1m30s unproven no node fits" in lines
    assert "warning: train: too slow" in lines
    assert "needed: a node (4 free GPUs, H100, driver 580.1) for train and 2 more" in lines
    assert "brake: paused by hand" in lines
    assert any("zoned has failed 2 times" in line for line in lines)
    assert lines[-1] == "rules: r.yaml:2:1: b"


def test_status_shows_a_gangs_nodes_and_a_servers_endpoint(capsys):
    wide = job(node="a", nodes=tuple("abcdef"))
    status.show(
        Answer(jobs=(job(node="a", nodes=("a", "b")), wide, job(node="c", endpoint="c:80"))), 0
    )
    shown = capsys.readouterr().out
    assert all(f" {words} " in shown for words in ("a,b", "a,b,c and 3 more", "ENDPOINT", "c:80"))
    status.show(Answer(jobs=(wide,)), 0, nodes=False)
    assert "\n5     f\n" in capsys.readouterr().out


def test_status_shows_resources_idleness_and_calls_only_where_they_matter(capsys):
    def shown(**fields):
        status.show(Answer(nodes=(node,), **fields), NOON.timestamp())
        return " ".join(capsys.readouterr().out.split())

    node = NodeStatus(
        name="a", state="ready", reason="", capacity="spot", pool="", labels={}, gpus=0, jobs=(),
        gpus_free=0, chip=None, driver=None, criu=None, notices=(), price=0.25,
        cpus=4, cpus_free=3.5, memory=2**33, memory_free=2**32,
    )  # fmt: skip
    under_way = RulesStatus(calls=[CallsStatus(rule="page", waiting=1, dropped=0)])
    quiet = shown(jobs=[job(idle_time=5)], rules=under_way)
    assert "0.25/h" in quiet
    assert not any(word in quiet for word in ("CPUS", "MEMORY", "IDLE", "calls"))
    failing = CallsStatus(rule="page", waiting=9, dropped=2, error="HTTP 503")
    full = shown(
        jobs=[job(cpus=0.5, memory=2**32, idle_time=600), job(wakes_on="a:8888")],
        needs=[Need(jobs=("big",), count=1, gpus=0, cpus=8, memory=2**35)],
        rules=RulesStatus(calls=[failing]),
    )
    for words in (
        "3.5/4 4.0 GiB/8.0 GiB",
        " 0.5 4.0 GiB 50 ",
        "unproven 10m",
        "wakes on a:8888",
        "a node (8 free CPUs, 32.0 GiB of free memory) for big",
        "has 9 to deliver, and has dropped 2 from its full outbox; the last attempt failed: HTTP",
    ):
        assert words in full


@pytest.mark.parametrize(
    ("state", "own", "code"),
    [
        ("succeeded", 0, 0),
        ("failed", 3, 3),
        ("failed", 0, 123),
        ("failed", None, 123),
        ("cancelled", 0, 123),
        ("cancelled", 143, 123),
    ],
)
def test_only_a_job_that_succeeded_gives_exit_code_0(state, own, code):
    assert wait.exit_code(job(state=state, exit_code=own)) == code


def test_a_saves_bar_follows_its_estimate_and_never_fills(monkeypatch):
    def line(seconds, **changes):
        shown = job(node="a", reason="", save_estimate=40, **changes)
        return output.painted(*progress.job_line(shown, NOON.timestamp() + seconds)).strip()

    monkeypatch.setenv("NO_COLOR", "1")
    assert (
        line(20, state="checkpointing")
        == "train  saving on a  20s of about 40s  [========        ]"
    )
    assert line(90, state="checkpointing").endswith("1m30s of about 40s  [=============== ]")
    assert line(5, state="restoring") == "train  restoring on a  5s"
