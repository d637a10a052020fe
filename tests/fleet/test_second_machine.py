"""Moves between the host and a machine with another kernel, cgroup v2 and a lesser processor."""

import json
import platform
import sys
import time

import pytest

from support import wide
from support.fleet import wait_for
from support.guest import TIMEOUT, Guest

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the guest is an x86-64 machine"),
    pytest.mark.timeout(3 * TIMEOUT),
]

# Its child waits until `go` before it uses registers that the guest's processor lacks.
_JOB = """
import itertools, os, subprocess, sys, time
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
assert child.stdout.readline() == b"ready\\n"
secret = os.urandom(8).hex()
with open("results", "w", buffering=1) as results:
    for step in itertools.count():
        print(step, file=results)
        print(step, secret, time.monotonic(), os.uname().release, flush=True)
        if os.path.exists("go"):
            break
        time.sleep(0.2)
assert child.communicate()[0] == b"right\\n"
"""


def test_a_job_that_started_on_another_machine_moves_here_and_is_not_sent_back(fleet):
    work = fleet.folder / "work"
    work.mkdir()
    log = work / "log"
    guest = Guest(fleet, work).start()
    fleet.start("host")
    command = [sys.executable, "-Sc", _JOB, *wide.build(work)]
    job = {"name": "job", "command": command, "cwd": str(work), "log": str(log)}
    (fleet.folder / "job.yaml").write_text(json.dumps(job))
    guest.wait_until_up()

    def await_progress():
        wanted = log.read_text().count("\n") + 3
        wait_for(lambda: log.read_text().count("\n") >= wanted, log.read_text, TIMEOUT)

    began = time.monotonic()
    fleet.decamp("run", "-f", "job.yaml", "--node", "guest", timeout=TIMEOUT)
    await_progress()
    fleet.decamp("move", "job", "--to", "host", timeout=TIMEOUT)
    await_progress()

    assert "its CPU lacks" in fleet.decamp("move", "job", "--to", "guest", code=1).text
    await_progress()
    fleet.wait_for_job("job", state="running", node="host", epoch=2)

    (work / "go").touch()
    fleet.wait_for_job("job", state="succeeded")
    steps, secrets, clocks, kernels = zip(
        *map(str.split, log.read_text().splitlines()), strict=True
    )
    assert list(steps) == list(map(str, range(len(steps)))) and len(set(secrets)) == 1
    assert (work / "results").read_text().split() == list(steps)
    assert (kernels[0], kernels[-1]) == (guest.kernel, platform.release())
    clock = list(map(float, clocks))
    assert clock == sorted(clock) and clock[-1] - clock[0] < time.monotonic() - began
