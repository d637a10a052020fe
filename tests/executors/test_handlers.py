"""Which of a wrapper script's processes get a signal that is meant for the job's program."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys

import pytest

from decamp.executors.linux import processes
from decamp.executors.runtimes import handlers
from support.bench import until

HANDLE = "signal.signal(signal.SIGTERM, print)"


def python(name, seconds, then, handler="pass"):
    """A command that works for some processor time, and then creates a file with its pid."""
    source = f"""
import os, pathlib, signal, time
{handler}
while time.process_time() < {seconds}: pass
pathlib.Path("draft-{name}").write_text(str(os.getpid())); os.rename("draft-{name}", "{name}")
{then}"""
    return shlex.join((sys.executable, "-S", "-c", source))


@pytest.fixture
def script(tmp_path):
    def start(line, *names):
        shell = subprocess.Popen(["sh", "-c", f"{line}; :"], cwd=tmp_path, start_new_session=True)
        stack.callback(shell.wait)
        stack.callback(os.killpg, shell.pid, signal.SIGKILL)
        until(lambda: all((tmp_path / name).exists() for name in names))
        return shell.pid, *(int((tmp_path / name).read_text()) for name in names)

    usual = signal.signal(signal.SIGQUIT, signal.SIG_DFL)  # The tests may be in the background.
    with contextlib.ExitStack() as stack:
        yield start
    signal.signal(signal.SIGQUIT, usual)


def test_a_filter_that_has_used_some_time_does_not_hide_the_program(script):
    program = python("program", 1.0, "signal.pause()", HANDLE)
    shell, pid, _ = script(f"{program} | {python('tee', 0.15, 'input()')}", "program", "tee")
    assert handlers.find_twice(shell, signal.SIGTERM).handlers == [pid]


def test_a_helper_is_not_taken_for_a_program_that_is_still_starting(script, monkeypatch):
    monkeypatch.setattr(handlers, "_WORKING", 10**6)
    helper, program = python("helper", 0.5, "signal.pause()", HANDLE), python("it", 0, "while 1: 1")
    line = f"{helper} & until [ -e helper ]; do sleep 0.01; done; {program}"
    shell, helper, program = script(line, "helper", "it")
    monkeypatch.setattr(processes, "cpu_ticks", lambda pid: 50 if pid == helper else 1)
    assert handlers.find_twice(shell, signal.SIGTERM).handlers == []
    # Once it has done real work, it is the program, and the other is a monitor's brief command.
    monkeypatch.setattr(processes, "cpu_ticks", lambda pid: 5000 if pid == helper else 1)
    assert handlers.find(shell, signal.SIGTERM).handlers == [helper]


def test_a_shell_with_a_trap_is_found_however_often_it_forks(script):
    shell, _ = script(
        "trap : TERM; echo $$ >draft; mv draft up; while :; do sleep 0.01; done", "up"
    )
    found = {tuple(handlers.find_twice(shell, signal.SIGTERM).handlers) for _ in range(10)}
    assert found == {(shell,)}
