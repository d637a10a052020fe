import contextlib
import logging

import anyio
import nats.errors
import pytest

from decamp.events.api import Outcome
from decamp.events.bus import TICKET, Address, Unanswered
from decamp.events.connection import connect
from decamp.policy.core.state.durable import State
from decamp.policy.engine import serve, streams
from decamp.policy.engine.inbox import Inbox
from decamp.policy.engine.journal.writer import Journal
from support.cluster import Cluster

pytestmark = pytest.mark.anyio


@pytest.fixture
async def bus(nats_server):
    async with connect(Address(nats_server.url), "test") as bus:
        yield bus


async def logged(caplog, words):
    with anyio.fail_after(60):
        while words not in caplog.text:  # noqa: ASYNC110
            await anyio.sleep(0.05)


@contextlib.asynccontextmanager
async def leading(bus, caplog):
    caplog.set_level(logging.INFO, "decamp")
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve, bus, None)
            await logged(caplog, "leading fleet")
            yield
            tasks.cancel_scope.cancel()


async def outcome_of_a_notice(bus):
    notice = b'{"kind": "spot.reclaim", "node": "a"}'
    await bus.store(bus.subjects.of("notice", "test"), notice, {TICKET: "t"})
    stored = await bus.await_stored("story", bus.subjects.outcome("t"))
    return Outcome.model_validate_json(stored).message


async def test_a_lone_server_takes_every_setting_and_draws_no_warning(bus, caplog):
    await streams.create(bus)
    await streams.create(bus)
    assert caplog.text == ""


async def test_the_engine_waits_for_the_third_server_of_a_new_cluster(tmp_path, caplog):
    caplog.set_level(logging.INFO, "decamp")
    cluster = Cluster(tmp_path).start("n0", "n1")
    try:
        async with (
            connect(Address(cluster.url), "test", patient=True) as bus,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(serve, bus, None)
            await logged(caplog, "cannot lead yet")
            cluster.start("n2")
            await logged(caplog, "leading fleet")
            tasks.cancel_scope.cancel()
    finally:
        cluster.kill()


async def test_the_engine_outlives_an_outage_in_the_middle_of_its_replay(bus, caplog, monkeypatch):
    async def times_out_once(*arguments, **options):
        monkeypatch.undo()
        raise nats.errors.TimeoutError

    monkeypatch.setattr(bus.jetstream, "get_msg", times_out_once)
    async with leading(bus, caplog):
        assert "cannot lead yet" in caplog.text


async def test_a_history_that_is_deleted_under_the_engine_is_created_again(bus, caplog):
    async with leading(bus, caplog):
        await bus.jetstream.delete_stream(bus.subjects.stream("story"))
        assert "no node named 'a'" in await outcome_of_a_notice(bus)


async def test_an_inbox_that_is_deleted_under_the_engine_is_created_again(bus, caplog):
    async with leading(bus, caplog):
        caplog.clear()
        await bus.jetstream.delete_stream(bus.subjects.stream("inbox"))
        await logged(caplog, "leading fleet")
        assert "no node named 'a'" in await outcome_of_a_notice(bus)


@pytest.mark.parametrize(("faults", "words"), [(1, "no node named 'a'"), (99, "trips a fault")])
async def test_a_message_is_set_aside_only_if_it_trips_a_fault_again(
    bus, caplog, monkeypatch, faults, words
):
    left, read = list(range(faults)), Inbox.read

    def faulty(inbox, message):
        if left:
            raise RuntimeError(left.pop())
        return read(inbox, message)

    monkeypatch.setattr(Inbox, "read", faulty)
    async with leading(bus, caplog):
        assert words in await outcome_of_a_notice(bus)


async def test_a_replay_that_stops_short_of_the_journals_end_is_not_believed(bus, monkeypatch):
    await streams.create(bus)
    journal, get_msg = Journal(bus), bus.jetstream.get_msg
    for _ in range(2):
        await journal.append(State(), (), [])

    def lagging(stream, sequence, *arguments, **options):
        return get_msg(stream, sequence if sequence < 2 else 99, *arguments, **options)

    monkeypatch.setattr(bus.jetstream, "get_msg", lagging)
    with pytest.raises(Unanswered):
        await Journal(bus).replay()


async def test_a_consumer_is_given_up_only_after_a_standstill_longer_than_an_election(bus):
    await streams.create(bus)
    inbox = Inbox(bus)
    await inbox.rewind()
    assert not any([await inbox.has_lost_deliveries() for _ in range(10)])

    await bus.store(bus.subjects.of("notice", "test"), b"{}")  # Nobody listens, so it stays.
    consumer = bus.subjects.stream("inbox"), "engine"
    while not (await bus.jetstream.consumer_info(*consumer)).num_pending:  # noqa: ASYNC110
        await anyio.sleep(0.01)  # The server counts it only after it has acknowledged it.
    looks = [await inbox.has_lost_deliveries() for _ in range(10)]
    assert not any(looks[:5]) and looks[-1]
