"""The commands against a real server, engine and executors. None of these needs CRIU."""

import json
import signal
import sys

import pytest

from decamp.demo import job
from support.fleet import Fleet, wait_for


def saver(folder):
    """The end of a `run` command, for a job that saves itself."""
    program = (sys.executable, "-I", job.__file__, "cpu", "1", folder / "finish")
    return ("--method", "application", "--", *program)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet.start("a", "b")


def test_a_job_goes_through_every_verb(shared):
    shared.decamp("run", "--name", "verbs", "--node", "a", *saver(shared.folder))
    wait_for(lambda: '"step"' in shared.decamp("logs", "verbs").out)
    shared.decamp("checkpoint", "verbs")
    shared.decamp("checkpoints", "pin", "verbs")
    shared.decamp("checkpoints", "verify", "verbs")
    [first] = shared.decamp("checkpoints", "list", "verbs", "--json").json()["checkpoints"]
    assert first["pinned"] and first["number"] == 1
    assert (shared.store / "jobs" / first["uid"] / str(first["serial"])).is_dir()
    shared.decamp("checkpoints", "unpin", "verbs", first["number"])
    assert "PINNED" not in shared.decamp("checkpoints", "list", "verbs").out
    shared.decamp("move", "verbs", "--to", "b")
    assert shared.job("verbs")["node"] == "b"
    for verb, state in (("suspend", "suspended"), ("resume", "running"), ("cancel", "cancelled")):
        assert shared.decamp(verb, "verbs", "--json").json()["ok"]
        assert shared.job("verbs")["state"] == state


def test_logs_follows_a_job_to_its_end_and_a_reused_name_tells_only_the_newest_history(shared):
    name = "[red]a.b */é"
    for word in ("first", "second"):
        script = 'echo "$WORD in $PWD $DECAMP_NATS"; sleep 1; printf end'
        ran = shared.decamp("run", "--name", name, "--json", "sh", "-c", script, env={"WORD": word})
        assert shared.decamp("logs", "-f", name).out == f"{word} in {shared.folder} \nend"
    assert {decision["uid"] for decision in shared.story(name)} == {ran.json()["ticket"]}
    assert f"\n{name}: succeeded" in shared.decamp("explain", name).out
    assert name in shared.decamp("status").out


def test_run_says_why_a_job_is_pending(shared):
    shared.decamp("run", "--name", "queued", "--gpus", "999", "--no-wait", "true")
    assert shared.job("queued")["state"] == "pending"
    shared.decamp("run", "--name", "queued", "--no-wait", "true", code=1)
    ran = shared.decamp(
        "run", "--name", "greedy", "--gpus", "999", "--timeout", "3", "true", code=1
    )
    assert "gave up after 3s: greedy is pending" in ran.err
    assert shared.job("greedy")["reason"] in ran.err
    assert "needed: a node (999 free GPUs" in shared.decamp("status").out


def test_a_wait_ends_with_the_jobs_code_or_with_one_of_its_own(shared):
    script = 'seq 5; exit "$CODE"'
    ran = shared.decamp("run", "--name", "w7", "--wait", "--env=CODE=7", "sh", "-c", script, code=7)
    assert "w7: failed: exited with code 7" in ran.out
    assert shared.decamp("logs", "w7", "--tail", "2").out == "4\n5\n"
    [ended] = shared.decamp("run", "--name", "w0", "--wait", "--json", "true").json()["jobs"]
    assert ended["state"] == "succeeded"
    shared.decamp("wait", "w0", "w7", code=7)
    shared.decamp("run", "--name", "never", "--wait", "no-such-thing", code=123)

    stuck = ("run", "--name", "stuck", "--gpus", "998", "--wait")
    assert "gave up after 1s" in shared.decamp(*stuck, "--timeout", "1", "true", code=124).err
    assert "choose another name" in shared.decamp(*stuck, "true", code=125).err
    shared.decamp("wait", "w0", "nobody", code=125)
    shared.decamp("wait", "w0", "--config", "missing.yaml", code=125)
    waiter = shared.spawn("wait", "wait", "w0", "stuck")
    shared.wait_for_output("wait", "w0: succeeded")
    waiter.send_signal(signal.SIGINT)
    assert waiter.wait(60) == 130
    assert "keep running" in shared.output("wait")
    assert shared.job("stuck")["state"] == "pending"
    shared.decamp("cancel", "stuck")
    shared.decamp("wait", "stuck", code=123)


def test_jobs_are_listed_cancelled_and_removed_by_label_and_state(shared):
    def states(*selectors):
        jobs = shared.decamp("status", "--json", *selectors).json()["jobs"]
        return {job["name"]: job["state"] for job in jobs}

    queued = ("--gpus", "997", "--no-wait", "true")
    shared.decamp("run", "--name", "s1", "--label", "sweep=7", *queued)
    shared.decamp("run", "--name", "s2", "--label", "sweep=7", "sleep", "600")
    shared.decamp("run", "--name", "s3", "--label", "sweep=8", *queued)
    assert "s4: " in shared.decamp("run", "--name", "s4", "--label=sweep=7", "--plan", "true").out
    assert states("--label", "sweep=7") == {"s1": "pending", "s2": "running"}
    shared.decamp("cancel", "--label", "sweep=7", "--state", "pending")
    assert states("s1", "s2", "s3") == {"s1": "cancelled", "s2": "running", "s3": "pending"}
    shared.decamp("rm", "s2", code=1)
    shared.decamp("rm", "--label", "sweep=7")
    assert states("--label", "sweep=7") == {"s2": "running"}
    assert "not done for nobody" in shared.decamp("cancel", "s2", "nobody", "s3", code=1).err
    assert states("s2", "s3") == {"s2": "cancelled", "s3": "cancelled"}


def test_a_job_that_cannot_start_fails_run_with_the_cause(shared):
    assert "no-such-thing" in shared.decamp("run", "--name", "x", "no-such-thing", code=1).err


@pytest.mark.parametrize(
    "words",
    ["logs", "explain", "explain --node", "status", "cancel", "checkpoints list", "node drain"],
)
def test_an_unknown_name_exits_1(shared, words):
    assert "nobody" in shared.decamp(*words.split(), "nobody", code=1).err


def test_watch_shows_the_brake_as_it_is_applied(shared):
    shared.spawn("watch", "watch", "--json")
    shared.wait_for_output("watch", "Watching")
    shared.decamp("pause")
    assert "brake: " in shared.decamp("status").out
    shared.decamp("unpause")
    shared.wait_for_output("watch", "}\n")
    assert shared.kill("watch", signal.SIGINT) == 0
    assert (
        json.loads(shared.output("watch").splitlines()[1])["message"]
        in shared.decamp("explain").out
    )


def test_plan_changes_nothing_and_drain_fails_while_a_job_stays(fleet):
    stay = "version: 1\nrules: [{name: stay, on: node.drain, when: job.priority < 10, do: ignore}]"
    fleet.start("a", "b", rules=stay)
    fleet.decamp("run", "--name", "mover", "--node", "a", *saver(fleet.folder))
    fleet.decamp("run", "--name", "stayer", "--node", "a", "--priority", "1", "sleep", "600")
    assert "default-spot-reclaim" in fleet.decamp("plan", "spot.reclaim", "--node", "a").out
    assert "stranded" in fleet.decamp("plan", "driver.upgrade", "--driver", "590.1").out
    assert fleet.node("a")["state"] == "ready"

    assert "left behind: stayer" in fleet.decamp("node", "drain", "a", "--wait", code=1).out
    fleet.decamp("cancel", "stayer")
    fleet.decamp("node", "drain", "a", "--wait")
    assert fleet.node("a")["jobs"] == []
    fleet.decamp("node", "uncordon", "a")
    assert fleet.node("a")["state"] == "ready"


def test_a_notice_outlives_the_engine_and_the_server_but_a_request_is_not_left_lying(fleet):
    fleet.start("a", "b")
    fleet.decamp("run", "--name", "job", "--node", "a", *saver(fleet.folder))
    follower = fleet.spawn("wait", "wait", "job")
    fleet.wait_for_output("wait", "waiting: job is")
    assert fleet.kill("engine", signal.SIGTERM) == 0
    assert "no engine answers" in fleet.decamp("cancel", "job", code=1).err
    assert "submitted" in fleet.decamp("explain", "job").out
    fleet.decamp("notify", "spot.rebalance", "--node", "b", "--job", "other")
    waiter = fleet.spawn("notify", "notify", "spot.reclaim", "--node", "a", "--wait")
    interrupted = fleet.spawn("other", "notify", "custom.ping", "--node", "b", "--wait")
    for name in ("notify", "other"):
        fleet.wait_for_output(name, "waiting: no engine answers")
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(60) == 1
    assert "Traceback" not in fleet.output("other")

    fleet.restart_nats()
    fleet.restart("engine")
    assert waiter.wait(60) == 0, fleet.output("notify")
    assert "job: " in fleet.output("notify")
    fleet.wait_for_job("job", state="running", node="b")
    (fleet.folder / "finish").touch()
    assert follower.wait(60) == 0, fleet.output("wait")


def test_a_notice_to_a_fleet_that_never_ran_is_refused(fleet):
    assert "check --fleet" in fleet.decamp("notify", "spot.reclaim", "--node", "a", code=1).err
