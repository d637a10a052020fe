"""Two engines on three NATS servers, with real CRIU. How long it all takes is a benchmark's job."""

import contextlib
import itertools
import json
import signal

import anyio
import nats.errors
import pytest

from decamp.events.bus import Address
from decamp.events.connection import connect
from decamp.policy.engine import streams
from support.cluster import SERVERS
from support.console import STREAMS
from support.fleet import wait_for
from support.programs import need_criu
from support.redundant import redundant_fleet


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    need_criu()
    with redundant_fleet(tmp_path_factory.mktemp("standbys")) as site:
        yield site


def test_streams_have_a_replica_on_each_server(site):
    for role in STREAMS:
        assert site.console.stream(role).config.num_replicas == 3


def test_a_stream_that_was_made_with_one_replica_is_kept_and_named(site, caplog):
    async def create_over_it():
        async with connect(Address(site.fleet.nats.url, "other"), "test") as bus:
            name = bus.subjects.stream("journal")
            await bus.jetstream.add_stream(name=name, subjects=[bus.subjects.of("journal")])
            await streams.create(bus)

    site.console.call(create_over_it)
    (warning,) = caplog.messages
    assert "decamp_journal_other stops with the loss of one server" in warning


def test_a_killed_leader_is_replaced_and_the_rescue_completes(site):
    job, (leader, standby) = site.where(), site.engines()
    site.fleet.kill(leader)
    site.check_rescued(job, site.reclaim(job))
    site.restart_engine(leader)
    assert site.engines() == (standby, leader)


def test_a_frozen_leader_wakes_to_neither_commit_nor_command_and_stands_by(site):
    job, (leader, standby) = site.where(), site.engines()
    frozen, console = site.fleet.processes[leader], site.console
    frozen.send_signal(signal.SIGSTOP)
    try:
        # The notice waits in its socket, and by its records the job is still there to be saved.
        site.check_rescued(job, site.reclaim(job))
        told, commands = console.story(job.name), console.on_notice("command")
        heard = len(site.fleet.output(standby))
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert site.engines() == (standby, leader)
    assert [each for each in commands if "member" in each] == []
    assert console.story(job.name) == told

    job = site.where()
    site.check_rescued(job, site.reclaim(job))
    # Any commit by the old leader would have deposed the new one.
    assert "no longer leading" not in site.fleet.output(standby)[heard:]


def test_a_leader_takes_back_an_inbox_that_a_deposed_one_has_diverted(site):
    job, bus = site.where(), site.console.bus
    site.engines()
    stream = bus.subjects.stream("inbox")

    async def divert():
        for consumer in (consumers := await bus.jetstream.consumers_info(stream)):
            await bus.jetstream.delete_consumer(stream, consumer.name)
            await bus.jetstream.add_consumer(stream, consumer.config, deliver_subject="nobody")
        return consumers

    # The leader may make its consumer anew between the two steps, which spoils the second.
    wait_for(lambda: site.console.attempt(divert, timeout=20), "the inbox to be diverted")
    site.check_rescued(job, site.reclaim(job))


def test_rescues_complete_while_streams_and_the_consumer_keep_changing_leaders(site):
    console, subjects = site.console, site.console.bus.subjects
    groups = [f"STREAM.LEADER.STEPDOWN.{subjects.stream(role)}" for role in STREAMS]
    groups.append(f"CONSUMER.LEADER.STEPDOWN.{subjects.stream('inbox')}.engine")
    changed = set()

    async def unseat():
        for group in itertools.cycle(groups):
            with contextlib.suppress(nats.errors.Error):
                answer = await console.bus.client.request(f"$JS.API.{group}")
                changed.update([group] if json.loads(answer.data).get("success") else [])
            await anyio.sleep(0.25)

    churn = console.portal.start_task_soon(unseat)
    try:
        while True:
            job = site.where()
            site.check_rescued(job, site.reclaim(job))
            if len(changed) == len(groups):
                break
    finally:
        churn.cancel()


@pytest.mark.parametrize("server", SERVERS)
def test_a_rescue_completes_across_the_loss_of_any_one_server(site, server):
    job, fleet = site.where(), site.fleet
    site.console.wait_until_replicated()
    fleet.nats.kill(server)
    try:
        fleet.decamp("notify", "spot.reclaim", "--node", job.node, "--wait")
        site.check_rescued(job, site.reclaim(job))
    finally:
        site.restart_server(server)
