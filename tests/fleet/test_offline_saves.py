"""Real processes, when the engine is away or NATS has lost its data."""

import shutil
import signal
from pathlib import Path

import pytest

from support import clouds
from support.chain import Chain
from support.fleet import wait_for
from support.programs import need_criu


@pytest.fixture(autouse=True)
def _criu():
    need_criu()


def wipe_nats(fleet):
    fleet.nats.kill()
    shutil.rmtree(fleet.nats.folder)
    fleet.nats.start()


def copies(fleet):
    """The state of each live process of the chain, as `ps` would show it."""
    states = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            ours = (process / "fd/1").readlink().name == "chain.log"
            here = (process / "cwd").samefile(fleet.folder)
            if ours and here and b"hashlib" in (process / "cmdline").read_bytes():
                states.append((process / "stat").read_text().rpartition(") ")[2][0])
        except OSError:
            continue
    return states


def test_after_nats_loses_everything_the_fleet_is_rebuilt_and_no_job_is_doubled(fleet):
    fleet.start("a", "b")
    running, parked = Chain(fleet).run("--node", "a"), Chain(fleet, "parked").run()
    fleet.decamp("checkpoint", "chain")
    fleet.decamp("suspend", "parked")

    wipe_nats(fleet)
    fleet.wait_for_output("engine", "writing it again from memory")
    fleet.wait_for_job("parked", state="suspended")
    wait_for(lambda: len(list(fleet.store.glob("jobs/*/0/manifest-*"))) == 2, "both notes")

    fleet.kill("engine")
    wipe_nats(fleet)
    fleet.restart("engine")
    fleet.wait_for_job("chain", state="running", node="a", epoch=1)
    wait_for(lambda: fleet.job("chain")["last_checkpoint"], "its checkpoint to be found")
    assert "on trust" in fleet.decamp("explain", "chain").out
    assert "may have finished" in fleet.decamp("checkpoints", "rescan").out
    fleet.decamp("resume", "parked")
    fleet.decamp("notify", "spot.reclaim", "--node", "a", "--wait")
    assert running.is_unbroken() and parked.is_unbroken()


def test_a_node_saves_its_job_alone_and_the_engine_finds_it_after_the_node_is_gone(fleet):
    with clouds.Aws("i-a") as aws:
        fleet.start("b")
        fleet.start_executor("a", "--watch", "aws", "--metadata-url", aws.url, "--heartbeat", "1s")
        chain = Chain(fleet).run("--node", "a")
        orders = fleet.state_dir("a") / "standing.json"
        wait_for(lambda: orders.exists() and "checkpoint" in orders.read_text(), "standing orders")

        fleet.kill("engine")
        fleet.nats.kill()
        aws.set("spot/instance-action", {"action": "terminate", "time": clouds.from_now(120)})
        wait_for(lambda: copies(fleet) == [], lambda: fleet.output("a"))
        fleet.kill("a")
    fleet.nats.start()
    fleet.restart("engine")
    fleet.wait_for_job("chain", state="running", node="b")
    assert chain.is_unbroken()
    assert "saved it unasked" in fleet.decamp("explain", "chain").out


def test_a_leased_job_freezes_without_its_executor_before_another_copy_starts(fleet):
    fleet.start("b", rules="rules: [{name: impatient, on: node.silent, do: recover}]")
    fleet.start_executor("a", "--heartbeat", "2s")
    chain = Chain(fleet).run("--node", "a", "--lease", "3s")
    fleet.decamp("checkpoint", "chain")

    fleet.kill("engine")
    wait_for(lambda: copies(fleet) == ["T"], "the job to freeze")
    fleet.restart("engine")
    assert chain.is_unbroken()

    fleet.processes["a"].send_signal(signal.SIGSTOP)
    fleet.wait_for_job("chain", state="running", node="b")
    chain.progresses()
    assert sum(state != "T" for state in copies(fleet)) == 1
    fleet.processes["a"].send_signal(signal.SIGCONT)
    wait_for(lambda: len(copies(fleet)) == 1, "the old copy to be stopped")
    assert chain.rewinds() == 1
