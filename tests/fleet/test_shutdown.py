"""Real executors that are told to stop, with and without their machines going down.

The test sends the SIGTERM in systemd's place. `fleet.crash` is the power-off that follows.
"""

import signal
import uuid

import pytest

from decamp.executors.linux import processes
from support import clouds, jobs
from support.chain import Chain
from support.fleet import TIMEOUT, wait_for
from support.programs import need_criu
from support.slow_disk import SlowDisk
from support.systemd import Systemd

LONG_POLL = 30
STAYS = "the executor stays until"


@pytest.fixture(autouse=True)
def _criu():
    need_criu()


@pytest.fixture
def systemd(tmp_path):
    return Systemd(tmp_path / "systemd")


@pytest.fixture
def disk(tmp_path):
    return SlowDisk(tmp_path / "disk")


def start(fleet, *flags, env=None, others=("b",)):
    """No early save is made, so that each one in a test is the rescue's."""
    (fleet.folder / "rules.yaml").write_text("proof: false")
    fleet.start_engine("--rules", "rules.yaml", wait=False)
    for node in others:
        fleet.start_executor(node, wait=False)
    fleet.start_executor("a", *flags, env=env)
    for node in others:
        fleet.wait_for_node(node, state="ready")


def await_orders(fleet, count=1):
    file = fleet.state_dir("a") / "standing.json"
    wait_for(lambda: file.exists() and file.read_text().count('"checkpoint"') == count, "orders")


def await_notes(fleet, count=1):
    """A job's note is written in a pack too, which a held disk would show as a save."""
    wait_for(lambda: len(list(fleet.store.glob("jobs/*/0/manifest-*.json"))) == count, "notes")


def tell_to_stop(fleet):
    fleet.processes["a"].send_signal(signal.SIGTERM)


def power_off_once_stopped(fleet):
    assert fleet.processes["a"].wait(TIMEOUT) == 0
    fleet.crash("a")


def assert_moved(fleet, *chains, to="b"):
    for chain in chains:
        fleet.wait_for_job(chain.name, state="running", node=to, epoch=2)
        assert chain.is_unbroken()


def test_a_restart_touches_no_job_and_a_preemption_that_comes_with_the_signal_moves_it(
    fleet, systemd
):
    with clouds.Gcp("vm-a") as gcp:
        start(fleet, "--watch", "gcp", "--metadata-url", gcp.url, env=systemd.env)
        chain = Chain(fleet).run("--node", "a")
        await_orders(fleet)
        (pid,) = chain.copies()
        wait_for(lambda: "preempted" in gcp.waiting, "a long poll")
        tell_to_stop(fleet)
        assert fleet.processes["a"].wait(LONG_POLL - 5) == 0
        assert STAYS not in fleet.output("a") and chain.copies() == [pid]

        fleet.restart("a")
        fleet.decamp("checkpoint", "chain")
        assert fleet.node("a")["state"] == "ready" and chain.copies() == [pid]
        gcp.values["preempted"] = "TRUE"  # No long poll is woken, so only asking again shows it.
        tell_to_stop(fleet)
        power_off_once_stopped(fleet)
    assert_moved(fleet, chain)
    assert "Google Cloud has preempted" in fleet.decamp("explain", "chain").out


def test_a_signal_during_the_first_of_two_saves_lets_both_finish(fleet, disk):
    with clouds.Gcp("vm-a") as gcp:
        start(fleet, "--watch", "gcp", "--metadata-url", gcp.url, env=disk.env)
        chains = [Chain(fleet, name).run("--node", "a") for name in ("one", "two")]
        await_notes(fleet, 2)
        with disk.held():
            gcp.set("preempted", "TRUE")
            wait_for(disk.waiting.exists, "the first save")
            tell_to_stop(fleet)
            fleet.wait_for_output("a", STAYS)
        power_off_once_stopped(fleet)
    assert_moved(fleet, *chains)


def test_a_save_for_a_reclaim_that_only_the_engine_heard_of_is_awaited(fleet, disk):
    start(fleet, env=disk.env)
    chain = Chain(fleet).run("--node", "a")
    await_notes(fleet)
    with disk.held():
        fleet.decamp("notify", "spot.reclaim", "--node", "a")
        wait_for(disk.waiting.exists, "the save")
        tell_to_stop(fleet)
        fleet.wait_for_output("a", STAYS)
    power_off_once_stopped(fleet)
    assert_moved(fleet, chain)


def test_a_job_is_saved_for_a_reboot_and_goes_on_there_afterwards(fleet, systemd):
    start(fleet, env=systemd.env, others=())
    chain = Chain(fleet).run()
    systemd.set("stopping")
    tell_to_stop(fleet)
    power_off_once_stopped(fleet)
    fleet.wait_for_job("chain", state="waiting")
    assert "the machine is shutting down" in fleet.decamp("explain", "chain").out

    fleet.hosts["a"].path("/proc/sys/kernel/random/boot_id").write_text(f"{uuid.uuid4()}\n")
    systemd.set("running")
    fleet.restart("a")
    assert_moved(fleet, chain, to="a")
    assert "it has booted again" in fleet.output("engine")


def test_jobs_are_saved_for_a_shutdown_that_no_engine_hears_of(fleet, systemd):
    start(fleet, env=systemd.env)
    chains = [Chain(fleet, name).run("--node", "a") for name in ("one", "two")]
    await_orders(fleet, 2)
    fleet.kill("engine")
    fleet.nats.kill()
    systemd.set("stopping")
    tell_to_stop(fleet)
    power_off_once_stopped(fleet)
    assert fleet.output("a").count("is saved") == 2

    fleet.nats.start()
    fleet.restart("engine")
    fleet.decamp("notify", "node.silent", "--node", "a")  # It spares the wait for four heartbeats.
    assert_moved(fleet, *chains)


def test_a_second_signal_ends_the_wait_and_a_shutdown_that_never_came_is_withdrawn(
    fleet, systemd, disk
):
    start(fleet, env=systemd.env | disk.env, others=())
    chain = Chain(fleet).run()
    await_notes(fleet)
    with disk.held():
        systemd.set("running", delaying=True)
        tell_to_stop(fleet)
        wait_for(disk.waiting.exists, "the save")
        fleet.wait_for_output("a", STAYS)
        assert fleet.kill("a", signal.SIGINT) == 0
    systemd.set("running")
    fleet.restart("a")
    assert_moved(fleet, chain, to="a")
    fleet.wait_for_node("a", state="ready")


def test_a_job_that_the_rules_leave_does_not_hold_the_shutdown(fleet, systemd):
    rules = "rules: [{name: leave, on: spot.reclaim, do: ignore}]"
    fleet.start(rules=rules).start_executor("a", env=systemd.env)
    Chain(fleet).run()
    systemd.set("stopping")
    assert fleet.kill("a", signal.SIGTERM) == 0
    assert "not saved" in fleet.output("a")


def test_a_job_whose_handler_exits_on_the_shutdowns_signal_is_recovered(fleet):
    """The reclaim's saves are late: one never ends, and the others wait for it."""
    start(fleet, "--save-rate", "1kB/s")
    late = "if [ -e late ]; then touch asked; while :; do sleep 0.01; done; fi"
    names = {"polite": 0, "kind": 0, "rude": 1}
    for name, code in names.items():
        *shell, script = jobs.saver(before=late)
        script = f"trap 'exit {code}' TERM\n{script}"
        flags = (f"--name={name}", "--node=a", "--method=application", "--log=/dev/null")
        fleet.decamp("run", *flags, "--", *shell, script)
        fleet.decamp("checkpoint", name)
    (fleet.folder / "late").touch()
    fleet.decamp("notify", "spot.reclaim", "--node", "a", "--deadline", "2m")
    wait_for((fleet.folder / "asked").exists, "the late save")
    for stat in fleet.state_dir("a").glob("members/*/init.stat"):
        _, main, *_ = processes.family(fleet.hosts["a"].remembered(stat))
        processes.send([main], signal.SIGTERM)

    for name in names:
        fleet.wait_for_job(name, state="running", node="b")
        assert "running on b from checkpoint" in fleet.decamp("explain", name).out


def test_a_job_that_exits_with_0_instead_of_saving_for_a_reclaim_has_not_succeeded(fleet):
    start(fleet)
    flags = ("--name=stock", "--node=a", "--method=application", "--signal=TERM", "--log=log")
    fleet.decamp("run", *flags, "--", *jobs.saver("TERM", before="exit 0"))
    wait_for((fleet.folder / "log").read_text, "its handler")
    told = fleet.decamp("notify", "spot.reclaim", "--node", "a", "--wait", code=1)
    assert "stock: was not saved" in told.out
    fleet.wait_for_job("stock", state="running", node="b")
    assert "exited with code 0 on SIGTERM" in fleet.decamp("explain", "stock").out
