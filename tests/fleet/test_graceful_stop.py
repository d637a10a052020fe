"""A cancel or a restart sends SIGTERM first, and no exit after that counts as a success."""

import shlex
import time

import pytest

from support import exiting
from support.fleet import Fleet, wait_for

RESTART = "version: 1\nrules: [{name: anew, on: job.preempt, do: restart}]"
LONG = "--grace=1h"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("stops")) as fleet:
        yield fleet.start("a", rules=RESTART)


def run(fleet, name, *command, grace=LONG):
    log = fleet.folder / f"{name}.log"
    fleet.decamp("run", f"--name={name}", f"--log={log}", grace, "--", *command)
    exiting.progresses(log.read_text)
    return log


def saved_step(fleet, name):
    return int((fleet.folder / name / "state-0").read_text())


def test_a_cancelled_job_saves_itself_and_its_wrapper_only_cleans_up(fleet):
    line = shlex.join((*exiting.command(fleet.folder), "one"))
    log = run(fleet, "one", "bash", "-c", f"trap 'echo cleaned' EXIT; {line}; echo published")
    fleet.decamp("cancel", "one")
    assert fleet.job("one")["state"] == "cancelled"
    assert saved_step(fleet, "one") == len(exiting.steps(log.read_text()))
    assert "cleaned" in log.read_text()
    assert "published" not in log.read_text()


def test_a_wrapper_does_not_go_on_when_a_program_with_no_handler_is_cancelled(fleet):
    loop = "while :; do echo rank 0 step 0; sleep 0.02; done"
    log = run(fleet, "three", "bash", "-c", f"timeout 1h sh -c '{loop}'; echo published")
    fleet.decamp("cancel", "three", "--timeout=1m")
    assert "published" not in log.read_text()


def test_an_exit_with_0_on_a_restart_is_no_success(fleet):
    log = run(fleet, "two", *exiting.command(fleet.folder), "two")
    fleet.decamp("notify", "job.preempt", "--job=two")
    fleet.wait_for_job("two", state="running", epoch=2)
    wait_for(lambda: exiting.steps(log.read_text()).count(0) == 2, log.read_text)
    assert saved_step(fleet, "two") > 0
    fleet.decamp("cancel", "two")


@pytest.mark.parametrize(
    ("name", "flags", "save"),
    [
        ("amid-a-file", (), "sleep 1000 >STATE"),
        ("declared", ("--saves-and-exits",), "echo 1 >STATE; sleep 1000"),
        ("only-output", (), "echo 1 >STATE; sleep 1000 >>STATE.log"),
    ],
)
def test_a_restart_waits_only_after_a_save_that_it_has_cut_short(fleet, name, flags, save):
    state, log = fleet.folder / f"{name}.state", fleet.folder / f"{name}.log"
    save = save.replace("STATE", str(state))
    script = f"trap '{save}' TERM; while :; do echo rank 0 step 0; sleep 0.02; done"
    words = (f"--name={name}", f"--log={log}", "--grace=1s", *flags)
    fleet.decamp("run", *words, "--", "sh", "-c", script)
    exiting.progresses(log.read_text)
    fleet.decamp("notify", "job.preempt", f"--job={name}")

    def is_settled():
        job = fleet.job(name)
        return "cut short" in job["reason"] or (job["state"] == "running" and job["epoch"] > 1)

    wait_for(is_settled, lambda: fleet.job(name))
    if state.exists():  # On a busy machine, the grace may end before the handler has begun.
        assert ("cut short" in fleet.job(name)["reason"]) == (name != "only-output")
    fleet.decamp("cancel", name, "--timeout=1m")


@pytest.mark.parametrize(
    ("name", "trap", "grace"),
    [("stubborn", "trap 'echo no' TERM", "--grace=1s"), ("plain", ":", LONG)],
)
def test_a_job_that_does_not_exit_on_sigterm_is_killed(fleet, name, trap, grace):
    loop = "while :; do echo rank 0 step 0; sleep 0.02; done"
    log = run(fleet, name, "sh", "-c", f"{trap}; {loop}", grace=grace)
    fleet.decamp("cancel", name, "--timeout=1m")
    text = log.read_text()
    time.sleep(0.2)
    assert log.read_text() == text
    assert ("no\n" in text) == (name == "stubborn")
