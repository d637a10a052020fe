import pytest
from pytest import approx

from decamp.events.api import JobRequest
from decamp.events.reports import Phase
from decamp.rules import parse_rules
from decamp.simulator.script import DEAD_AFTER
from decamp.simulator.world import Workload, World, job_spec, node_info
from decamp.simulator.world.bandwidth import Link
from decamp.simulator.world.clock import Clock
from decamp.simulator.world.hardware import HEARTBEAT
from support.core import GB, rules

FIXED = Workload(dump=60, restore=120, start=120)


def two_nodes(*lines, workload=FIXED, node=None, proof="false", **spec):
    world = World(parse_rules(rules(*lines, rest=f"proof: {proof}")))
    for name in "ab":
        world.join(node_info(name, gpus=1, capacity="spot", **(node or {})))
    return world, world.submit(job_spec("train", gpus=1, node="a", **spec), workload)


def reclaim(world, name, at, notice):
    world.at(at - notice, lambda: world.notify("spot.reclaim", node=name, deadline=notice))
    world.at(at, lambda: world.vanish(name, "reclaimed"))
    world.at(at, lambda: world.notify("node.lost", node=name))


def where(world, uid):
    return [(copy.node.name, copy.phase) for copy in world.copies(uid)]


def test_a_save_that_fits_its_notice_loses_nothing():
    world, uid = two_nodes()
    reclaim(world, "a", 1120, notice=120)
    world.run(2000)
    account = world.accounts()[uid]
    assert where(world, uid) == [("b", Phase.RUNNING)]
    assert account.seconds == {"restoring": 240, "dumping": 60, "running": 1700}
    assert (account.kept, account.saved, account.lost) == (1700, 880, {})


def test_a_save_that_outlasts_its_node_is_worthless():
    world, uid = two_nodes("name: p, every: 10m, do: checkpoint")
    reclaim(world, "a", 1030, notice=30)
    world.run(1500)
    account = world.accounts()[uid]
    assert account.lost == {"reclaimed": 220}
    assert account.done == account.kept + 220
    assert sum(account.seconds.values()) == 1500
    assert all(world.store.durable(uid, number) for number in world.store.images[uid])


def test_a_periodic_save_is_upgraded_in_place():
    world, uid = two_nodes("name: p, every: 10m, do: checkpoint")
    reclaim(world, "a", 790, notice=40)
    world.run(1000)
    account = world.accounts()[uid]
    assert (account.saves, account.restores, account.lost) == (1, 1, {})


def test_a_finite_job_ends_when_its_work_is_done_across_a_move():
    world, uid = two_nodes(workload=Workload(work=1000, dump=60, restore=120))
    world.at(400, lambda: world.request(JobRequest, verb="move", job="train"))
    world.run(5000)
    job = world.core.fleet.jobs[uid]
    assert (job.state, job.since - world.start) == ("succeeded", 1180)
    assert world.accounts()[uid].kept == 1000


def test_a_checked_move_costs_one_more_save_and_the_job_works_through_the_drill():
    world, uid = two_nodes(workload=Workload(work=1000, dump=60, restore=120), proof="true")
    world.at(400, lambda: world.request(JobRequest, verb="move", job="train"))
    world.run(570)
    assert where(world, uid) == [("a", Phase.RUNNING)]
    world.run(5000)
    job = world.core.fleet.jobs[uid]
    assert (job.state, job.last_node, job.since - world.start) == ("succeeded", "b", 1240)


@pytest.mark.parametrize(("signal", "saves"), [(None, 0), ("USR1", 1)])
def test_only_a_job_that_saves_itself_answers_the_handshake(signal, saves):
    world, uid = two_nodes(signal=signal)
    world.run(200)
    world.request(JobRequest, verb="checkpoint", job="train", method="application")
    world.run(400)
    assert world.accounts()[uid].saves == saves
    assert where(world, uid) == [("a", Phase.RUNNING)]


def test_what_a_second_copy_does_is_lost():
    without_leases = {"heartbeat": 5, "features": frozenset()}
    world, uid = two_nodes("name: r, on: node.silent, do: recover", node=without_leases)
    world.at(201, world.machines["a"].disconnect)
    world.run(500)
    assert where(world, uid) == [("a", Phase.RUNNING), ("b", Phase.RUNNING)]
    world.machines["a"].connect()
    world.run(600)
    assert where(world, uid) == [("b", Phase.RUNNING)]
    assert world.accounts()[uid].lost == {"second copy": 380}


def test_the_wait_that_a_replay_imposes_is_that_of_real_heartbeats_and_leases():
    world, uid = two_nodes("name: p, every: 5m, do: checkpoint", node={"heartbeat": HEARTBEAT})
    world.run(death := 100 * HEARTBEAT)
    world.vanish("a")
    world.run(death + 300)
    assert where(world, uid) == [("b", Phase.RUNNING)]
    assert world.accounts()[uid].seconds["waiting"] == approx(DEAD_AFTER, abs=0.1)


def test_a_reboot_ends_the_jobs_and_the_core_learns_it_from_the_registration():
    world, uid = two_nodes()
    world.at(300, lambda: world.reboot("a", down=100))
    world.run(1000)
    account = world.accounts()[uid]
    assert (account.lost, account.cold_starts) == ({"reboot": 180}, 1)
    assert account.seconds["waiting"] == 100


def test_transfers_share_their_node_and_then_the_store():
    clock, ended = Clock(0.0), {}
    link = Link(clock, 3 * GB)
    slow, fast = node_info("slow", save_rate=GB), node_info("fast", save_rate=10 * GB)
    for name, node, size in (("x", slow, 5), ("y", slow, 10), ("z", fast, 40)):
        link.start(node, size * GB, lambda name=name: ended.update({name: clock.now}))
    link.start(fast, GB, lambda: ended.update(cancelled=0)).cancel()
    clock.advance(100)
    assert ended == approx({"x": 10, "y": 15, "z": 15 + 10 / 3})


def test_a_gang_pauses_for_one_members_reclaim_and_finishes_with_nothing_lost():
    workload = Workload(dump=60, restore=120, work=2000)
    world, uid = two_nodes(workload=workload, members=2, reconnects=True)
    world.join(node_info("c", gpus=1))
    reclaim(world, "b", 1120, notice=120)
    world.run(1500)
    assert where(world, uid) == [("a", Phase.RUNNING), ("c", Phase.RUNNING)]
    world.run(3000)
    account = world.accounts()[uid]
    assert (account.finished, account.kept, account.lost) == (True, 2000, {})
    assert (account.seconds["dumping"], account.seconds["restoring"]) == (60, 120)
    assert world.core.fleet.state.stats.saved == 2 * 1000
