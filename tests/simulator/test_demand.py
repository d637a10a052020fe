"""Idle jobs, their clients, and calls, in the simulated world."""

import pytest

from decamp.events.api import JobRequest
from decamp.rules import parse_rules
from decamp.simulator.world import NO_HEARTBEAT, Workload, World, job_spec, node_info
from decamp.simulator.world.hardware import HEARTBEAT
from support.core import GB, rules


def notebook(heartbeat=NO_HEARTBEAT):
    world = World(parse_rules("{packs: [park-idle], proof: false}"))
    world.join(node_info("a", gpus=1, heartbeat=heartbeat))
    uid = world.submit(job_spec("notebook", gpus=1, port=8888), Workload(dump=10, restore=20))
    world.at(100, lambda: world.make_idle(uid))
    return world, uid


def state_at(world, uid, seconds):
    world.run(seconds)
    return world.core.fleet.jobs[uid].state


@pytest.mark.parametrize("heartbeat", [NO_HEARTBEAT, HEARTBEAT])
def test_an_idle_server_is_parked_woken_by_a_client_and_parked_again(heartbeat):
    world, uid = notebook(heartbeat)
    assert state_at(world, uid, 1899) == "running"
    assert state_at(world, uid, 2020) == "suspended"
    client = world.connect(uid)
    assert state_at(world, uid, 3800) == "running"
    assert client.served - client.connected == 20
    assert state_at(world, uid, 4000) == "suspended"


def test_a_client_of_a_running_server_begins_its_idle_time_anew():
    world, uid = notebook()
    world.at(1800, lambda: world.connect(uid))
    assert state_at(world, uid, 3599) == "running"
    assert state_at(world, uid, 3720) == "suspended"


def test_a_client_is_refused_when_nothing_listens_or_its_listener_goes():
    world, uid = notebook()
    world.run(2020)
    world.submit(job_spec("other", gpus=1), Workload())
    world.run(2030)
    waiting = world.connect(uid)
    world.run(2100)
    assert (waiting.served, waiting.refused) == (None, False)
    world.vanish("a")
    assert waiting.refused
    assert world.connect(uid).refused


def test_the_core_learns_a_jobs_gpu_utilization():
    world = World(parse_rules(rules("name: r, while: job.gpu_utilization < 10, do: suspend")))
    world.join(node_info("a", gpus=1))
    uid = world.submit(job_spec("train", gpus=1), Workload())
    assert state_at(world, uid, 600) == "running"
    world.make_busy(uid, 5)
    assert state_at(world, uid, 700) == "suspended"


def test_an_image_needs_the_memory_that_its_job_really_held():
    world = World(parse_rules("proof: false"))
    for name, memory in (("big", 64 * GB), ("small", 16 * GB)):
        world.join(node_info(name, memory=memory))
    uid = world.submit(job_spec("train", node="big", memory=GB), Workload(memory=32 * GB))
    world.at(10, lambda: world.request(JobRequest, verb="checkpoint", job="train"))
    world.at(100, lambda: world.vanish("big"))
    world.at(100, lambda: world.notify("node.lost", node="big"))
    assert state_at(world, uid, 200) == "waiting"


def test_a_call_waits_for_a_receiver_that_is_down_and_arrives_once():
    world = World(parse_rules(rules("name: r, on: job.waiting, call: {url: 'https://x.example'}")))
    world.join(node_info("a"))
    world.receiver.down = True
    world.submit(job_spec("train", gpus=2), Workload())
    world.run(600)
    assert (world.receiver.taken, len(world.core.fleet.state.calls)) == ([], 1)
    world.receiver.down = False
    world.run(1200)
    assert [call.data.need.gpus for call in world.receiver.taken] == [2]
    assert not world.core.fleet.state.calls
