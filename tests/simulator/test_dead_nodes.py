"""The production core and lease terms in simulated time, with the default rules and heartbeats."""

import pytest

from decamp.events.api import NodeRequest
from decamp.events.model import NodeInfo
from decamp.rules import load_rules
from decamp.simulator.world import Workload, World, job_spec, node_info

HEARTBEAT = NodeInfo.model_fields["heartbeat"].default
FAULT = 1000.0


def fleet(nodes="abc", *, busy="a", work=None, saved=True, **spec):
    """Each busy node has run a job of its name until `FAULT`."""
    world = World(load_rules())
    for name in nodes:
        world.join(node_info(name, gpus=1, heartbeat=HEARTBEAT, criu="4.2" if saved else None))
    workload = Workload(dump=5, restore=5, work=work)
    uids = [world.submit(job_spec(it, gpus=1, node=it, **spec), workload) for it in busy]
    world.run(FAULT)
    return world, *uids


def computing(world, uid):
    return [copy.node.name for copy in world.copies(uid) if copy.computing]


def each_second(world, uid, seconds):
    """Where the job computes, at the end of each of the next seconds."""
    seen = []
    for _ in range(seconds):
        world.run(world.elapsed + 1)
        seen.append(computing(world, uid))
    return seen


def cut_off_store(world, name):
    world.store.cut_off.add(world.machines[name].info.incarnation)


def test_the_job_of_a_node_without_power_computes_elsewhere_within_four_minutes():
    world, uid = fleet()
    world.vanish("a")
    world.run(FAULT + 240)
    assert computing(world, uid) == ["b"]
    assert world.accounts()[uid].cold_starts == 0


def test_a_node_that_is_cut_off_from_everything_freezes_its_copy_before_another_starts():
    world, uid = fleet()
    world.machines["a"].disconnect()
    cut_off_store(world, "a")
    seen = each_second(world, uid, 240)
    assert (seen[0], seen[-1]) == (["a"], ["b"])
    assert seen.count([]) > 30
    assert max(map(len, seen)) == 1

    world.store.cut_off.clear()
    assert each_second(world, uid, 60) == [["b"]] * 60
    assert len(world.copies(uid)) == 1


def test_a_job_runs_on_for_ten_minutes_without_the_engine():
    world, uid = fleet()
    for machine in world.machines.values():
        machine.disconnect()
    assert each_second(world, uid, 600) == [["a"]] * 600
    for machine in world.machines.values():
        machine.connect()
    assert each_second(world, uid, 300) == [["a"]] * 300


def test_a_job_runs_on_for_ten_minutes_without_the_store():
    world, uid = fleet()
    world.store.available = False
    assert each_second(world, uid, 600) == [["a"]] * 600
    world.store.available = True
    assert each_second(world, uid, 300) == [["a"]] * 300


def test_a_job_that_renews_its_lease_is_left_on_its_silent_node():
    world, uid = fleet()
    world.machines["a"].disconnect()
    assert each_second(world, uid, 3600) == [["a"]] * 3600


def test_the_jobs_of_many_nodes_that_die_at_once_all_come_back():
    world, *uids = fleet("abcdef", busy="abc")
    for name in "abc":
        world.vanish(name)
    world.run(FAULT + 240)
    assert sorted(name for uid in uids for name in computing(world, uid)) == list("def")


@pytest.mark.parametrize(("returns", "runs_on", "cold_starts"), [(True, "a", 0), (False, "b", 1)])
def test_work_that_was_never_saved_is_waited_for(returns, runs_on, cold_starts):
    world, uid = fleet(saved=False)
    world.machines["a"].disconnect()
    cut_off_store(world, "a")
    world.run(FAULT + 25 * 60)
    assert computing(world, uid) == []
    if returns:
        world.store.cut_off.clear()
    world.run(FAULT + 35 * 60)
    assert computing(world, uid) == [runs_on]
    assert world.accounts()[uid].cold_starts == cold_starts


def test_a_job_that_finishes_on_a_silent_node_is_not_run_again():
    world, uid = fleet(work=FAULT + 100)
    world.machines["a"].disconnect()
    world.run(FAULT + 600)
    job = world.core.fleet.jobs[uid]
    assert (job.state, job.epoch, job.exit_code) == ("succeeded", 1, 0)
    assert world.store.leases.read_all(uid) == ()


def test_a_gang_whose_member_finishes_on_a_silent_node_is_not_run_again():
    world, uid = fleet(work=FAULT + 100, members=2, reconnects=True)
    world.machines["a"].disconnect()
    world.run(FAULT + 600)
    job = world.core.fleet.jobs[uid]
    assert (job.state, job.epoch) == ("succeeded", 1)


def test_a_false_notice_of_a_loss_does_not_double_a_job_with_a_lease_of_its_own():
    world, uid = fleet(lease=60)
    world.machines["a"].disconnect()
    cut_off_store(world, "a")
    world.notify("node.lost", node="a")
    seen = each_second(world, uid, 240)
    assert max(map(len, seen)) == 1
    assert seen[-1] == ["b"]


def test_a_job_that_waits_for_a_store_that_is_gone_names_the_way_out():
    world, uid = fleet("a")
    world.vanish("a")
    world.run(FAULT + 60)
    world.request(NodeRequest, verb="fence", node="a")
    world.run(FAULT + 600)
    assert "`decamp notify node.lost --node a`" in world.core.fleet.jobs[uid].reason
