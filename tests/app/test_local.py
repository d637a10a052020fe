"""`up`, `demo` and the drill, which run a fleet of their own."""

import contextlib
import json
import os
import signal
import stat
import sys
from pathlib import Path

import pytest

from decamp.demo import job
from decamp.demo.check import Step, Transcript, prove
from support.fleet import Terminal, wait_for
from support.programs import need_criu, program
from support.servers import free_address, request


@pytest.fixture
def terminal(tmp_path):
    """All that it starts can be told by the TMPDIR in its environment."""
    program("nats-server")
    (tmp_path / "tmp").mkdir()
    with Terminal(tmp_path, TMPDIR=str(tmp_path / "tmp")) as terminal:
        yield terminal


def processes(terminal):
    """The command line of each, by id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().decode(errors="replace")
            environment = (process / "environ").read_bytes()
            if str(terminal.folder) in words or os.fsencode(terminal.folder) in environment:
                found[int(process.name)] = words.replace("\0", " ")
    return found


def assert_nothing_runs(terminal):
    wait_for(lambda: not processes(terminal), lambda: processes(terminal), timeout=10)


def up(terminal, name, nodes=1, timeout="30s"):
    terminal.spawn(name, "up", "--nodes", nodes, "--timeout", timeout)
    terminal.wait_for_output(name, "is up")


def test_up_keeps_jobs_from_one_time_to_the_next_and_names_those_it_cannot(terminal):
    up(terminal, "first")
    darts = (sys.executable, "-I", job.__file__, "cpu", "7", terminal.folder / "finish")
    terminal.decamp("run", "--name", "kept", "--log", "log", "--method", "application", *darts)
    deaf = "trap '' USR1; sleep 600"
    terminal.decamp("run", "--name", "deaf", "--method", "application", "sh", "-c", deaf)
    wait_for(lambda: Transcript.read(terminal.folder / "log").steps)
    assert "already up" in terminal.decamp("up", code=1).err
    assert terminal.kill("first", signal.SIGINT) == 0
    assert "kept is suspended" in terminal.output("first")
    assert "deaf is stopped without being saved" in terminal.output("first")
    assert_nothing_runs(terminal)
    assert "is not up" in terminal.decamp("status", code=1).err

    up(terminal, "second", timeout="1s")  # Now the wait for `deaf` ends before it is refused.
    terminal.wait_for_job("kept", state="running")
    (terminal.folder / "finish").touch()
    terminal.wait_for_job("kept", state="succeeded")
    assert prove(Transcript.read(terminal.folder / "log"), 7).ok
    terminal.wait_for_job("deaf", state="running")
    assert terminal.kill("second", signal.SIGTERM) == 0
    assert "deaf is stopped without being saved" in terminal.output("second")
    assert_nothing_runs(terminal)


def test_a_directory_that_holds_the_fleets_own_folder_travels_without_it(terminal):
    need_criu()
    up(terminal, "up", nodes=2)
    terminal.decamp("run", "--name", "job", "--node", "node-1", "--directory", "home", "sleep", 600)
    for node in ("node-2", "node-1"):
        terminal.decamp("move", "job", "--timeout", "30s")
        assert terminal.job("job")["node"] == node
    assert not list(terminal.folder.glob(".home.decamp/replaced-*"))
    assert terminal.kill("up", signal.SIGTERM) == 0


def test_up_hides_its_password_restarts_what_dies_and_leaves_no_trap_when_killed(terminal):
    up(terminal, "up")
    address = terminal.folder / "home/decamp/default/private/address.json"
    url = json.loads(address.read_text())["nats"]
    password = url.partition("decamp:")[2].partition("@")[0]
    assert stat.S_IMODE(address.stat().st_mode) == 0o600
    assert password not in f"{processes(terminal)}{terminal.output('up')}"
    terminal.decamp("status", "--nats", url.replace(password, "wrong"), code=1)

    [server] = [pid for pid, words in processes(terminal).items() if "nats.conf" in words]
    os.kill(server, signal.SIGKILL)
    terminal.wait_for_output("up", "starting it again")
    terminal.wait_for_node("node-1", state="ready")

    terminal.kill("up")
    assert_nothing_runs(terminal)
    assert "is not up" in terminal.decamp("status", code=1).err
    up(terminal, "again")


def test_up_takes_notices_over_http_behind_a_token_that_no_process_shows(terminal):
    address = free_address()
    words = ("up", "--nodes", "1", "--http", address)
    terminal.spawn("up", *words, env={"DECAMP_HTTP_TOKEN": "s3cret"})
    terminal.wait_for_output("up", "is up")
    url, notice = f"http://{address}/v1/notices", {"kind": "node.drain", "node": "node-1"}
    assert request(url, notice)[0] == 401
    assert request(url, notice, {"Authorization": "Bearer s3cret"})[0] == 202
    assert "s3cret" not in str(processes(terminal))
    assert terminal.kill("up", signal.SIGTERM) == 0
    assert not list(terminal.folder.rglob("http-token"))


def test_up_shows_why_its_engine_would_not_start(terminal):
    (terminal.folder / "rules.yaml").write_text("version: 1\nrulse: []\n")
    assert "rules.yaml:2:1: " in terminal.decamp("up", "--rules", "rules.yaml", code=1).err
    assert_nothing_runs(terminal)


def test_the_demo_moves_the_same_process(terminal):
    need_criu()
    shown = terminal.decamp("demo", "--cpu").out
    for words in ("default-spot-reclaim", "the same process", "pause of", "bit for bit"):
        assert words in shown
    assert not list((terminal.folder / "tmp").iterdir())
    assert_nothing_runs(terminal)


def test_without_criu_the_demo_says_why_and_the_job_saves_itself(terminal):
    broken = terminal.folder / "data/decamp/tools/bin/criu"
    broken.parent.mkdir(parents=True)
    broken.write_text("#!/bin/sh\necho Version: 3.17\n")
    broken.chmod(0o755)
    shown = terminal.decamp(
        "demo", "--cpu", env={"XDG_DATA_HOME": str(terminal.folder / "data")}
    ).out
    assert ("too old" if os.geteuid() == 0 else "needs root") in shown
    assert "a new process" in shown
    assert "bit for bit" in shown


@pytest.mark.parametrize(
    ("moment", "how"), [("1. Start", signal.SIGTERM), ("notify spot.reclaim", signal.SIGINT)]
)
def test_an_interrupted_demo_leaves_nothing(terminal, moment, how):
    terminal.spawn("demo", "demo", "--cpu")
    terminal.wait_for_output("demo", moment)
    wait_for(lambda: list((terminal.folder / "tmp").iterdir()))
    assert terminal.kill("demo", how) == 1
    assert terminal.output("demo").endswith("Interrupted.\n")
    assert not list((terminal.folder / "tmp").iterdir())
    assert_nothing_runs(terminal)


def test_the_drill_moves_a_job(terminal):
    findings = terminal.decamp("doctor", "--drill", "--json").json()["findings"]
    assert (findings[-1]["about"], findings[-1]["verdict"]) == ("drill", "ok")


@pytest.mark.parametrize(
    ("numbers", "computed", "ok"),
    [([1, 2, 3], 3, True), ([1, 3], 3, False), ([1, 2, 2, 3], 3, False), ([1, 2, 3], 2, False)],
)
def test_the_proof_catches_a_lost_step_a_repeated_one_and_a_wrong_state(numbers, computed, ok):
    darts = job.Cpu(job.first_state(5))
    for _ in range(computed):
        darts.step()
    steps = [Step(number, 3.14, float(number), "process") for number in numbers]
    assert prove(Transcript(steps, job.digest(darts.state())), 5).ok is ok
