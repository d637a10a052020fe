"""Real processes under the default rules, on nodes that die, are cut off or are replaced.

A stopped executor stands for a node that has lost NATS, and a removed link for one that has lost
the store. A chain's log would show two copies that ran at once.
"""

import shutil
import signal
import time

import pytest

from decamp.executors.linux import processes
from support.chain import Chain
from support.fleet import Fleet, wait_for
from support.programs import need_criu
from support.systemd import Systemd

HEARTBEAT = ("--heartbeat", "1s")
LEASE = 16


@pytest.fixture(autouse=True)
def _criu():
    need_criu()


@pytest.fixture
def chain(fleet):
    """It runs on `a`, and has gone on from a checkpoint. `b` is idle."""
    fleet.start("b", rules="proof: false")
    connect_store(fleet)
    fleet.start_executor("a", "--store", fleet.folder / "store-of-a", *HEARTBEAT)
    chain = Chain(fleet).run("--node", "a")
    fleet.decamp("checkpoint", "chain")
    chain.progresses()
    return chain


def connect_store(fleet):
    (fleet.folder / "store-of-a").symlink_to(fleet.store)


def cut_off_store(fleet):
    (fleet.folder / "store-of-a").unlink()


def frozen(chain):
    return [processes.is_stopped(pid) for pid in chain.copies()]


def shim_log(fleet, node="a"):
    return "".join(it.read_text() for it in fleet.state_dir(node).glob("members/*/shim.log"))


def test_the_job_of_a_node_that_loses_power_runs_elsewhere_unaided(fleet, chain):
    fleet.crash("a")
    fleet.wait_for_job("chain", state="running", node="b")
    chain.progresses()
    assert chain.rewinds() == 1
    assert "default-dead-node" in fleet.decamp("explain", "chain").out
    fleet.decamp("cancel", "chain")
    wait_for(lambda: not list(fleet.store.glob("jobs/*/leases/*")), "its leases to be deleted")


def test_a_node_that_is_cut_off_from_everything_freezes_its_copy_first(fleet, chain):
    fleet.processes["a"].send_signal(signal.SIGSTOP)
    cut_off_store(fleet)
    fleet.wait_for_job("chain", state="running", node="b")
    chain.progresses()
    assert sorted(frozen(chain)) == [False, True]
    connect_store(fleet)
    wait_for(lambda: frozen(chain) == [False], "the old copy to end without its executor")
    assert chain.rewinds() == 1


def test_no_job_stops_while_either_the_store_or_the_engine_answers(fleet, chain):
    cut_off_store(fleet)
    time.sleep(LEASE + 2)
    connect_store(fleet)
    fleet.processes["a"].send_signal(signal.SIGSTOP)
    wait_for(lambda: "renews its lease" in fleet.decamp("explain", "chain").out, "a renewal")
    fleet.kill("engine")
    fleet.nats.kill()
    time.sleep(LEASE)
    assert "the store does not renew" in shim_log(fleet)
    assert "frozen" not in shim_log(fleet)

    cut_off_store(fleet)
    wait_for(lambda: frozen(chain) == [True], "it to freeze without both")
    connect_store(fleet)
    assert chain.is_unbroken()


def test_a_job_that_finishes_on_a_silent_node_has_succeeded_unless_a_shutdown_ended_it(
    fleet, tmp_path
):
    systemd = Systemd(tmp_path / "systemd")
    fleet.start("b", rules="proof: false")
    fleet.start_executor("a", *HEARTBEAT, env=systemd.env)
    for name in ("finished", "interrupted"):
        script = f"trap 'exit 0' TERM; touch {name}.up; until [ -e {name} ]; do sleep 0.05; done"
        fleet.decamp("run", "--name", name, "--node", "a", "--", "sh", "-c", script)
        wait_for((fleet.folder / f"{name}.up").exists, "its handler")
        fleet.decamp("checkpoint", name)
    fleet.kill("a")
    (fleet.folder / "finished").touch()
    fleet.wait_for_job("finished", state="succeeded", epoch=1)

    systemd.set("stopping")
    for stat in fleet.state_dir("a").glob("members/*/init.stat"):
        if init := fleet.hosts["a"].remembered(stat):
            processes.send(processes.family(init)[1:2], signal.SIGTERM)
    fleet.wait_for_job("interrupted", state="running", node="b")


def test_a_lease_stays_in_its_store_whatever_the_executor_is_given_later(fleet, chain):
    fleet.kill("a")
    (fleet.state_dir("a") / "site.json").unlink()
    (renewal,) = fleet.store.glob("jobs/*/leases/*[0-9]")
    renewal = renewal.with_suffix(".renewal")

    def await_renewals():
        seen = set()
        wait_for(renewal.exists, "a renewal")
        wait_for(lambda: seen.add(renewal.read_text()) or len(seen) > 2, "two more renewals")

    await_renewals()
    fleet.start_executor("a", "--store", fleet.folder / "new-store", *HEARTBEAT)
    await_renewals()
    assert not list((fleet.folder / "new-store").glob("jobs/*/leases/*"))
    assert chain.is_unbroken()


def test_a_job_does_not_outlive_both_its_shim_and_its_executor(fleet, chain):
    fleet.kill("a")
    init = fleet.hosts["a"].remembered(next(fleet.state_dir("a").glob("members/*/init.stat")))
    processes.send([processes.look(init).parent], signal.SIGKILL)
    wait_for(lambda: not chain.copies(), "the job to be ended")


def test_a_new_machine_under_the_name_of_one_that_is_cut_off_gets_no_second_copy(fleet, chain):
    fleet.processes["a"].send_signal(signal.SIGSTOP)
    fleet.wait_for_node("a", state="silent")
    fleet.start_executor("newcomer", "--node", "a", wait=False)
    fleet.wait_for_job("chain", state="running", epoch=2)
    fleet.processes["a"].send_signal(signal.SIGCONT)
    chain.progresses()
    assert frozen(chain) == [False]
    assert chain.rewinds() == 1


def test_a_copy_whose_executor_has_lost_its_state_is_ended_by_a_fence(fleet, chain):
    fleet.kill("a")
    fleet.start_executor("a", "--state-dir", fleet.state_dir("empty"), *HEARTBEAT, wait=False)
    fleet.decamp("node", "fence", "a")
    fleet.wait_for_job("chain", state="running", epoch=2)
    chain.progresses()
    assert frozen(chain) == [False]
    assert chain.rewinds() == 1
    fleet.decamp("cancel", "chain")
    assert chain.copies() == []


def test_a_copy_that_the_journal_has_lost_is_waited_for_and_adopted(fleet):
    fleet.start("a", rules="proof: false")
    chain = Chain(fleet).run()
    fleet.kill("engine")
    fleet.nats.kill()
    earlier = shutil.copytree(fleet.nats.folder, fleet.folder / "earlier")
    fleet.nats.start()
    fleet.restart("engine")
    fleet.start_executor("b")
    fleet.decamp("move", "chain", "--to", "b")

    fleet.processes["b"].send_signal(signal.SIGSTOP)
    fleet.kill("engine")
    fleet.kill("a")
    fleet.nats.kill()
    shutil.rmtree(fleet.nats.folder)
    earlier.rename(fleet.nats.folder)
    fleet.nats.start()
    fleet.restart("engine")
    fleet.restart("a", wait=False)
    fleet.start_executor("c")
    wait_for(lambda: "a copy on b" in fleet.job("chain")["reason"], lambda: fleet.job("chain"), 90)
    fleet.processes["b"].send_signal(signal.SIGCONT)
    fleet.wait_for_job("chain", state="running", node="b")
    assert chain.is_unbroken()


def test_a_fleet_leaves_alone_the_job_that_it_finds_in_anothers_store(fleet):
    fleet.start("a", rules="proof: false")
    chain = Chain(fleet).run()
    fleet.decamp("checkpoint", "chain")
    fleet.decamp("checkpoints", "pin", "chain")
    wait_for(lambda: list(fleet.store.glob("jobs/*/0/manifest-*.json")), "its note")

    def stored():
        whole = (it for it in fleet.store.rglob("*") if it.suffix != ".draft")
        return {it for it in whole if "leases" not in it.parts}

    before = stored()
    with Fleet(fleet.folder / "other") as other:
        other.start(rules="retention: {max_age: 1s}")
        other.start_executor("a", "--store", fleet.store)
        assert "another fleet's" in other.decamp("checkpoints", "rescan").out
        other.decamp("cancel", "chain")
        wait_for(lambda: not other.decamp("checkpoints", "list", "--json").json()["checkpoints"])
        other.decamp("checkpoints", "rescan")  # The node has then done all that it was told before.
    assert stored() >= before
    fleet.decamp("checkpoints", "verify", "chain")
    assert chain.is_unbroken()
