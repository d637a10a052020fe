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

# In place of a framework: it reports as an adapter does, and saves its count of steps.
TRAINING = """
import json, os, pathlib, subprocess, sys, time
from decamp.handshake import Handshake
subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
handshake = Handshake()
step = int((handshake.restored / "step").read_text()) if handshake.restored else 0
(reports := pathlib.Path(os.environ["DECAMP_ASKED"]).with_name("adapters")).mkdir()
report = {"name": "Framework 9", "saves": True, "warning": "Framework 9 has not been tested"}
(reports / str(os.getpid())).write_text(json.dumps(report))
while True:
    print(step, flush=True)
    step += 1
    time.sleep(0.01)
    handshake.offer(lambda folder: (folder / "step").write_text(str(step)))
"""


def test_ranks_with_an_adapter_are_rescued_with_no_flag_and_never_suspended(fleet, tmp_path):
    driver, log = FakeDriver(tmp_path / "driver"), fleet.folder / "log"
    fleet.start()
    for node in "ab":
        fleet.start_executor(node, "--heartbeat=1s", env=driver.env)
    of_self_tests = driver.calls()
    job = (sys.executable, "-c", TRAINING, sys.executable, "-Sc", RANKS, driver.library, "0", "1")
    fleet.decamp("run", "--name=pair", "--node=a", "--gpus=1", f"--log={log}", "--", *job)
    fleet.wait_for_job("pair", method="application", adapter="Framework 9")
    said = " ".join(fleet.decamp("status", "pair").out.split())
    assert "method: application (the job uses NCCL ranks" in said
    assert "warning: pair: Framework 9 has not been tested" in said
    fleet.decamp("notify", "spot.reclaim", "--node=a", "--wait")
    fleet.wait_for_job("pair", node="b", adapter="Framework 9")
    fleet.decamp("cancel", "pair")
    steps = list(map(int, log.read_text().split()))
    assert steps == list(range(len(steps)))
    assert driver.calls() == of_self_tests


def test_two_ranks_on_one_gpu_run_to_their_end_through_a_timer_and_a_reclaim(fleet, tmp_path):
    driver = FakeDriver(tmp_path / "driver")
    fleet.start(rules="proof: false")
    for node in "ab":  # Once a heartbeat has told of the ranks, the timer tries no save.
        fleet.start_executor(node, "--heartbeat=10m", env=driver.env)
    of_self_tests = driver.calls()
    job = (sys.executable, "-Sc", RANKS, driver.library, "0", "1", "--nproc-per-node=2")
    ran = fleet.decamp("run", "--name", "pair", "--node", "a", "--gpus", 1, "--", *job)
    assert "NCCL ranks that share a GPU" in ran.err
    wait_for(lambda: len(list(fleet.folder.glob("ready-*"))) == 2, "both ranks")
    (fleet.folder / "rules.yaml").write_text(EVERY_SECOND)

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
    assert driver.calls() == of_self_tests
