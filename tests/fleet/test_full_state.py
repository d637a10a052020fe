"""A real executor whose state folder lies on a disk that something else fills."""

import contextlib
import os

import pytest

from support.chain import Chain
from support.fleet import wait_for
from support.hosts import can_differ
from support.programs import missing, need_criu


@pytest.fixture
def state(fleet):
    """The state folder of `a`, on a small disk of its own."""
    need_criu()
    if not can_differ():
        missing("a disk of a node's own needs namespaces")
    folder = fleet.state_dir("a")
    folder.mkdir(parents=True)
    fleet.hosts["a"].run("mount", "-t", "tmpfs", "-o", "size=100m,mode=711", "disk", folder)
    fleet.start("b", rules="proof: false")
    fleet.start_executor("a", "--heartbeat", "2s")
    yield (state := fleet.hosts["a"].path(folder))
    (state / "hog").unlink(missing_ok=True)


def fill(state):
    with contextlib.suppress(OSError), (state / "hog").open("ab", buffering=0) as hog:
        while True:
            hog.write(bytes(2**20))
    assert os.statvfs(state).f_bfree * os.statvfs(state).f_frsize < 2**16


def test_a_full_disk_is_warned_of_and_a_reclaimed_job_is_saved_in_the_reserve(fleet, state):
    chain = Chain(fleet).run("--node", "a")
    reserve = state / "reserve"
    wait_for(lambda: reserve.exists() and reserve.stat().st_size > 2**26, "the reserve")
    fill(state)
    wait_for(lambda: "state folder is nearly full" in fleet.decamp("status").text, "a warning")
    fleet.decamp("notify", "spot.reclaim", "--node", "a", "--wait")
    assert fleet.job("chain")["node"] == "b" and chain.is_unbroken()


def test_with_the_reserve_taken_too_commands_fail_at_once_and_say_why(fleet, state):
    (state / "reserve").mkdir()  # So the executor can keep no room.
    chain = Chain(fleet).run("--node", "a")
    fill(state)
    fleet.spawn("run", "run", "--name", "new", "--node", "a", "--", "sleep", "600")
    fleet.wait_for_output("engine", "could not start on a: the disk of the executor's --state-dir")
    fleet.decamp("cancel", "new")
    fill(state)
    told = fleet.decamp("notify", "spot.reclaim", "--node", "a", "--wait", code=1)
    assert "--state-dir is full" in told.out
    assert "[state_full]" in fleet.decamp("explain", "chain").out

    (state / "hog").unlink()
    fleet.wait_for_job("chain", state="running", node="b")
    assert chain.is_unbroken()
