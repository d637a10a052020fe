"""Selecting, removing and adopting jobs."""

import pytest

from decamp.events.api import Pin
from decamp.events.commands import Activate, Prepare
from decamp.events.model import ADOPT, RunningProcess
from decamp.events.reports import Failure, FailureKind, Phase
from support.core import Bench, rules


@pytest.fixture
def bench():
    bench = Bench(rules())
    bench.node("other", 2, boot_id="other", features={ADOPT})
    bench.node("a", 2, features={ADOPT})
    return bench


def adopt(bench, boot_id="boot", gpus=("GPU-a-1",), **fields):
    process = RunningProcess(boot_id=boot_id, pid=77, started=5, gpus=gpus)
    submission = bench.submission("found", gpus=len(gpus), **fields)
    bench.give(submission.model_copy(update={"adopt": process}))
    return submission.ticket


def test_status_is_narrowed_by_labels_and_states(bench):
    bench.run("x", labels={"team": "a", "kind": "b"})
    bench.run("y", labels={"team": "a"}, gpus=3)
    bench.run("z")

    def names(**fields):
        return [job.name for job in bench.query(**fields).jobs]

    assert names(labels={"team": "a"}) == ["x", "y"]
    assert names(labels={"team": "a", "kind": "b"}) == ["x"]
    assert names(labels={"team": "a"}, states=["pending", "failed"]) == ["y"]
    assert names(job="z", states=["pending"]) == []


def test_no_job_is_named_after_the_uid_of_another(bench):
    assert "another job's UID" in bench.outcomes[bench.run(bench.run("job"))].message


def test_an_ended_job_is_removed_with_its_checkpoints_unless_one_is_pinned(bench):
    uid = bench.run("job")
    bench.ask("checkpoint", "job")
    assert "`decamp cancel` ends it" in bench.outcomes[bench.ask("remove", "job")].message
    bench.request(Pin, job="job")
    bench.report("job", Phase.EXITED, exit_code=1)
    assert "is pinned" in bench.outcomes[bench.ask("remove", "job")].message
    bench.request(Pin, job="job", pinned=False)
    assert bench.outcomes[bench.ask("remove", "job")].ok
    bench.restart()
    assert (bench.query().jobs, bench.stored, bench.notes) == ((), {}, {})
    assert "no job named" in bench.query(job="job").error
    assert not bench.outcomes[bench.ask("resume", uid)].ok


def test_a_process_is_adopted_where_it_runs_and_is_an_ordinary_job_from_then_on(bench):
    assert bench.outcomes[adopt(bench)].ok
    assert bench.outcomes[bench.ask("move", "found")].ok
    first, second = bench.commands(Prepare)
    assert (first.node, first.gpus, first.adopt.pid) == ("a", ("GPU-a-1",), 77)
    assert (second.node, second.adopt) == ("other", None)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"boot_id": "unknown"}, "no executor runs on its machine"),
        ({"node": "other"}, "other is another machine"),
        ({"gpus": ("GPU-a-0",)}, "GPU-a-0 is reserved for there"),
        ({"gpus": ("GPU-x",)}, "it does not offer GPU-x"),
    ],
)
def test_a_process_without_a_place_is_refused_at_once(bench, fields, why):
    bench.run("there", gpus=1, node="a")
    assert why in bench.outcomes[adopt(bench, **fields)].message
    assert [job.name for job in bench.query().jobs] == ["there"]


@pytest.mark.parametrize("trouble", ["fails", "drained", "lost", "suspended"])
def test_an_adoption_that_goes_wrong_never_starts_a_copy(bench, trouble):
    busy = Failure(code="busy", message="no", kind=FailureKind.TRANSIENT)
    bench.fail = lambda it: busy if trouble == "fails" and isinstance(it, Prepare) else None
    bench.slow = lambda it: isinstance(it, Prepare if trouble == "drained" else Activate)
    ticket = adopt(bench)
    if trouble == "drained":
        bench.ask_node("drain", "a")
    elif trouble == "lost":
        bench.notify("node.lost", node="a")
    elif trouble == "suspended":
        bench.ask("suspend", "found")
        bench.report("found", Phase.STOPPED)
    bench.wait(3600)
    assert (bench.job("found").state, bench.outcomes[ticket].ok) == ("failed", False)
    assert not bench.outcomes[bench.ask("resume", "found", cold=True)].ok
    assert len(bench.commands(Prepare)) == 1
