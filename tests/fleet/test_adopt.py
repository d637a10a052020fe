"""`decamp adopt`, typed into a shell on a node's machine."""

import os
import shlex
import signal
import sys

import pytest

from decamp.executors.linux import processes
from support.fleet import DECAMP, wait_for
from support.programs import need_criu

TRAIN = """
import itertools, os, pathlib, sys, time
os.mkdir("out")
pathlib.Path("out/settings").write_text("written once, before the adoption")
metrics = open("out/metrics.csv", "w", buffering=1)
for step in itertools.takewhile(lambda _: not os.path.exists(sys.argv[1]), itertools.count()):
    print(step, file=metrics)
    print(step, flush=True)
    time.sleep(0.01)
sys.exit(3 if pathlib.Path("out/settings").read_text() else 1)
"""


class Shell:
    """An interactive bash with a terminal of its own, on one node's machine."""

    def __init__(self, fleet, node):
        self._folder, self._lines = fleet.folder, 0
        self._terminal, far_end = os.openpty()
        bash = ("setsid", "--ctty", "bash", "--norc", "--noediting", "-i")
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), far_end)
        self.process = fleet.hosts[node].spawn(*bash, env=fleet.env | {"HISTFILE": ""}, **streams)
        os.close(far_end)

    def type(self, line):
        os.write(self._terminal, f"{line}\n".encode())

    def ask(self, line):
        """Return a command's exit code and output."""
        self._lines += 1
        said, code = (self._folder / f"{kind}-{self._lines}" for kind in ("said", "code"))
        self.type(f"{{ {line}; }} >{said} 2>&1; echo $? >{code}")
        wait_for(lambda: code.exists() and code.read_text(), line)
        return int(code.read_text()), " ".join(said.read_text().split())

    def adopt(self, arguments):
        return self.ask(f"{shlex.join(DECAMP)} adopt {arguments}")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)


@pytest.fixture
def shell(fleet):
    need_criu()
    shell = Shell(fleet, "a")
    yield shell
    shell.close()


def steps(path):
    return [int(line) for line in path.read_text().split() if line.isdigit()]


def test_a_job_started_under_nohup_is_adopted_and_moved_twice(fleet, shell):
    fleet.start("a", "b", rules="proof: false")
    (script := fleet.folder / "train.py").write_text(TRAIN)
    finish = fleet.folder / "finish"

    def trains(node):
        log = fleet.hosts[node].path("/tmp/work/nohup.out")
        goal = len(steps(log)) + 10 if log.exists() else 10
        wait_for(lambda: log.exists() and len(steps(log)) > goal)

    shell.type(f"mkdir /tmp/work; cd /tmp/work; nohup {sys.executable} -S {script} {finish} &")
    trains("a")
    work = {node: fleet.hosts[node].path("/tmp/work") for node in "ab"}
    for name in ("notes", "plans"):  # They travel, as nothing tells them from the job's files.
        (work["a"] / name).write_text("the user's")
    code, said = shell.adopt("--name train --priority 70 --label team=x $!")
    assert code == 0 and "log: /tmp/work/nohup.out" in said, said
    job = fleet.job("train")
    assert (job["state"], job["node"], job["priority"]) == ("running", "a", 70)
    assert shell.ask("kill -0 $!")[0] == 1
    wait_for(lambda: "in /tmp/work travel" in str(fleet.job("train")["warnings"]), "its warning")
    trains("a")
    fleet.decamp("move", "train", "--to", "b", "--force")
    trains("b")
    (work["b"] / "notes").unlink()
    (work["b"] / "plans").write_text("edited")
    fleet.decamp("move", "train", "--to", "a", "--force")
    trains("a")
    finish.touch()
    [plans] = work["a"].glob(".decamp-replaced-*/plans")
    assert (work["a"] / "notes").read_text() == plans.read_text() == "the user's"

    assert fleet.wait_for_job("train", state="failed", epoch=3)["exit_code"] == 3
    metrics = steps(fleet.hosts["a"].path("/tmp/work/out/metrics.csv"))
    assert metrics == list(range(len(metrics)))
    logged = fleet.decamp("logs", "train").out.split()
    assert [int(word) for word in logged if word.isdigit()] == metrics


def test_a_refusal_names_its_cause_and_starts_nothing(fleet, shell):
    fleet.start("a")

    def child_of(pid):
        return wait_for(lambda: processes.family(pid)[1:])[0]

    script = fleet.hosts["a"].spawn(
        "sh", "-c", "sleep 600; touch next-step", start_new_session=True
    )
    code, said = shell.adopt(child_of(script.pid))
    assert code == 1 and f"adopt {script.pid} instead" in said, said

    shell.type("sleep 600 &")
    code, said = shell.adopt("--name loud $!")
    assert code == 1 and "uses the terminal" in said, said
    assert fleet.job("loud")["state"] == "failed"
    assert shell.ask("kill $! && ! wait $!")[0] == 0

    assert "not its shell" in shell.adopt("$$")[1]
    assert script.poll() is None and not (fleet.folder / "next-step").exists()
    os.killpg(script.pid, signal.SIGKILL)
    script.wait()
