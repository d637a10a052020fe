"""NCCL ranks are never suspended by default. The fake driver records every call that would."""

import sys

from support.fake_driver import FakeDriver
from support.fleet import wait_for
from support.nccl import RANKS

EVERY_SECOND = """
version: 1
rules:
  - name: often
    every: 1s
    do: checkpoint
"""


def test_two_ranks_on_one_gpu_run_to_their_end_through_a_timer_and_a_reclaim(fleet, tmp_path):
    driver = FakeDriver(tmp_path / "driver")
    fleet.start(rules=EVERY_SECOND)
    for node in "ab":
        fleet.start_executor(node, env=driver.env)
    job = (sys.executable, "-Sc", RANKS, driver.library, "0", "1", "--nproc-per-node=2")
    ran = fleet.decamp("run", "--name", "pair", "--node", "a", "--gpus", 1, "--", *job)
    assert "NCCL ranks that share a GPU" in ran.err

    def says(command, *words):
        wait_for(lambda: all(each in " ".join(tell(command).split()) for each in words), tell)

    def tell(command="explain"):
        return fleet.decamp(command, "pair").out

    says("status", "NCCL ranks that share a GPU", "application method")
    says("explain", "could not be saved, and runs on")
    assert "share a GPU" in fleet.decamp("checkpoint", "pair", code=1).text
    fleet.decamp("notify", "spot.reclaim", "--node", "a")
    wait_for(lambda: "could not be saved" in tell().partition("says migrate")[2], tell)
    (fleet.folder / "finish").touch()
    fleet.wait_for_job("pair", state="succeeded")
    assert driver.calls() == []
