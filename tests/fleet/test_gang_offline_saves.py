"""A real gang whose ranks vote on each save, while the engine is away and one node is reclaimed."""

import json

import pytest

from support import clouds
from support.core import rules
from support.fleet import TIMEOUT, wait_for
from support.jobs import python

VOTER = """
import contextlib, json, os, shutil, time
from decamp.handshake import Handshake

rank = int(os.environ["DECAMP_RANK"])

def exchange(mine):
    print(json.dumps(mine), file=pipes[rank])
    while not (theirs := pipes[1 - rank].readline()):
        time.sleep(1)
    return json.loads(theirs)

def save(folder):
    shutil.rmtree(folder / "d", ignore_errors=True)
    (folder / "step").write_text(str(step))
    open(f"saving-{rank}", "w").close()
    while os.path.exists("slow"):
        time.sleep(0.02)
    if os.path.exists(f"too-deep-{rank}"):
        (folder / ("d/" * 300)).mkdir(parents=True)

handshake = Handshake(lambda mine: exchange(mine) and mine)
step = int((handshake.restored / "step").read_text()) if handshake.restored else 0
pipes = []
for each in (0, 1):
    with contextlib.suppress(FileExistsError):
        os.mkfifo(f"pipe-{step}-{each}")
    pipes.append(open(f"pipe-{step}-{each}", "rw"[each == rank], buffering=1))
while True:
    assert exchange(step) == step
    os.write(1, f"rank {rank} step {step}\\n".encode())
    step += 1
    handshake.offer(save)
    time.sleep(0.01)
"""
NOTICE = "spot/instance-action"


class Gang:
    """Runs on a, which watches for reclaims, and b. Node c is free."""

    def __init__(self, fleet, aws):
        self.fleet, self.aws, self.log = fleet, aws, fleet.folder / "gang.log"
        fleet.start("b", rules=rules())
        fleet.start_executor("a", "--watch", "aws", "--metadata-url", aws.url, "--heartbeat", "1s")
        job = {"name": "gang", "members": 2, "method": "application", "command": python(VOTER)}
        (fleet.folder / "job.yaml").write_text(json.dumps(job))
        fleet.decamp("run", "-f", "job.yaml", "--log", self.log)
        fleet.start_executor("c")
        self.goes_on_unbroken()
        self.first_number = wait_for(self.number, "both nodes to hold the offline save")

    def number(self):
        lists = [self.fleet.state_dir(node) / "standing.json" for node in "ab"]
        saves = [json.loads(it.read_text())["orders"] if it.exists() else [] for it in lists]
        numbers = {each[0]["checkpoint"] if each else None for each in saves}
        return numbers.pop() if len(numbers) == 1 else None

    def record(self, node):
        (file,) = self.fleet.state_dir(node).glob("members/*-1-*/record.json")
        return json.loads(file.read_text())

    def wait_for_part(self, node, result):
        wait_for(
            lambda: (self.record(node)["offline"] or {}).get(result),
            lambda: f"{result} in {self.record(node)}",
        )

    def reclaim(self):
        self.aws.set(NOTICE, {"action": "terminate", "time": clouds.from_now(10)})

    def steps(self, rank):
        lines = self.log.read_text().split("\n")[:-1]
        return [int(line.split()[-1]) for line in lines if line.startswith(f"rank {rank} ")]

    def goes_on_unbroken(self):
        goal = len(self.steps(0)) + 5
        wait_for(
            lambda: all(len(self.steps(rank)) > goal for rank in (0, 1)),
            lambda: f"more steps after\n{self.log.read_text()[-2000:]}",
        )
        for rank in (0, 1):
            steps = self.steps(rank)
            assert steps == list(range(len(steps)))


@pytest.fixture
def gang(fleet):
    with clouds.Aws("i-a") as aws:
        yield Gang(fleet, aws)


def assert_moves_unbroken(fleet, gang):
    fleet.restart("engine")
    wait_for(lambda: (job := fleet.job("gang"))["state"] == "running" and "a" not in job["nodes"])
    gang.goes_on_unbroken()


def test_a_gang_saves_itself_and_the_engine_finds_that_after_the_node_is_gone(fleet, gang):
    fleet.kill("engine")
    fleet.nats.kill()
    gang.reclaim()
    gang.wait_for_part("a", "image")
    fleet.crash("a")
    gang.wait_for_part("b", "image")
    fleet.nats.start()
    assert_moves_unbroken(fleet, gang)
    assert "a saw a reclaim or a shutdown" in fleet.decamp("explain", "gang").out


def test_a_failed_save_is_called_off_and_a_shutdown_uses_an_unfinished_checkpoint(fleet, gang):
    too_deep = fleet.folder / f"too-deep-{fleet.job('gang')['nodes'].index('b')}"
    too_deep.touch()
    fleet.kill("engine")
    fleet.nats.kill()
    gang.reclaim()
    gang.wait_for_part("a", "image")
    gang.wait_for_part("b", "failure")
    del gang.aws.values[NOTICE]
    fleet.kill("a")  # Neither its next executor nor the engine ever hears of this reclaim.
    fleet.nats.start()
    fleet.restart("a", wait=False)
    fleet.restart("engine")
    wait_for(lambda: (gang.number() or 0) > gang.first_number, "a new number")
    gang.goes_on_unbroken()
    assert fleet.job("gang")["epoch"] == 1
    wait_for(lambda: not list(fleet.store.glob(f"jobs/*/{gang.first_number}")), "the prune")

    for file in (too_deep, *fleet.folder.glob("saving-*")):
        file.unlink()
    (slow := fleet.folder / "slow").touch()
    fleet.spawn("checkpoint", "checkpoint", "gang")
    wait_for(lambda: len(list(fleet.folder.glob("saving-*"))) == 2, "both saves to begin")
    fleet.kill("engine")
    gang.reclaim()
    fleet.processes["a"].terminate()
    fleet.wait_for_output("a", "the executor stays until its job is saved")
    slow.unlink()
    assert fleet.processes["a"].wait(TIMEOUT) == 0
    assert gang.record("a")["offline"]["image"]["final"]
    fleet.crash("a")
    gang.wait_for_part("b", "image")
    assert_moves_unbroken(fleet, gang)
