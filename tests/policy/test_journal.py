import os
import random

import anyio
import nats.errors
import pytest

from decamp.events.bus import MAX_MESSAGE, Address, BusError, Unanswered
from decamp.events.connection import connect
from decamp.policy.core.state import records
from decamp.policy.engine import decision_log, streams
from decamp.policy.engine.journal import writer as journal_module
from decamp.policy.engine.journal.codec import LogEntry
from decamp.policy.engine.journal.replay import Reader
from decamp.policy.engine.journal.writer import Deposed, Journal
from support import releases
from support.core import Bench

pytestmark = pytest.mark.anyio


@pytest.fixture
async def bus(nats_server):
    async with connect(Address(nats_server.url), "test") as bus:
        await streams.create(bus)
        yield bus


async def opened(bus):
    journal = Journal(bus)
    await journal.replay()
    return journal


def busy_state(jobs=1, env_bytes=0):
    bench = Bench()
    bench.node("a", gpus=1)
    bench.node("b", gpus=1)
    for number in range(jobs):
        bench.run(f"job{number}", env={"BULK": os.urandom(env_bytes).hex()})
    bench.notify("spot.reclaim", 120, node="a")
    return bench.core.fleet.state


async def stored(bus):
    return [message async for message in bus.read("journal", bus.subjects.of("journal"))]


async def test_a_batch_larger_than_a_message_comes_back_whole_or_not_at_all(bus):
    small, large = busy_state(), busy_state(jobs=8, env_bytes=60_000)
    journal = await opened(bus)
    await journal.append(small, records.keys(small), [])
    await journal.append(large, records.keys(large), [])
    messages = await stored(bus)
    assert len(messages) > 2 and max(len(each.data) for each in messages) < MAX_MESSAGE
    assert (await Journal(bus).replay())[0].jobs == large.jobs

    await bus.jetstream.delete_msg(bus.subjects.stream("journal"), messages[-1].seq)
    successor = Journal(bus)
    assert (await successor.replay())[0] == small
    await successor.append(small, (), [])
    assert (await Journal(bus).replay())[0] == small


async def test_sweeps_keep_the_journal_short(bus, monkeypatch):
    monkeypatch.setattr(journal_module, "_SWEEP_AFTER", 5000)
    state, journal = busy_state(), await opened(bus)
    await journal.append(state, records.keys(state), [])
    for _ in range(200):
        await journal.append(state, [("nodes", "a")], [])
        await journal.sweep(state)
    assert len(await stored(bus)) < 20
    assert (await Journal(bus).replay())[0] == state


async def test_a_successor_finds_the_whole_state_at_every_point_of_a_sweep(bus, monkeypatch):
    monkeypatch.setattr(journal_module, "_SWEEP_AFTER", 0)
    monkeypatch.setattr(journal_module, "_SWEPT_AT_ONCE", 2)
    state, journal = busy_state(jobs=4), await opened(bus)
    await journal.append(state, records.keys(state), [])
    for turn in range(30):
        changed = [("nodes", "a")]
        state.nodes["a"].registered_at = turn
        if turn % 3 == 2 and len(state.jobs) > 1:
            uid, _ = state.jobs.popitem()
            changed += [(table, uid) for table in ("jobs", "specs", "images")]
        await journal.append(state, changed, [])
        await journal.sweep(state)
        assert (await Journal(bus).replay())[0] == state
    assert (await stored(bus))[0].seq > 1


@pytest.mark.parametrize("seed", range(5))
async def test_a_standby_has_the_whole_state_however_far_it_fell_behind(bus, monkeypatch, seed):
    monkeypatch.setattr(journal_module, "_SWEEP_AFTER", 0)
    monkeypatch.setattr(journal_module, "_SWEPT_AT_ONCE", 8)
    rng, standbys = random.Random(seed), [Reader(bus) for _ in range(4)]
    state, journal = busy_state(jobs=12), await opened(bus)
    await journal.append(state, records.keys(state), [])
    for turn in range(40):
        changed = [("nodes", "a")]
        state.nodes["a"].registered_at = turn
        if rng.random() < 0.25 and state.jobs:
            uid, _ = state.jobs.popitem()
            changed += [(table, uid) for table in ("jobs", "specs", "images")]
        await journal.append(state, changed, [])
        await journal.sweep(state)
        for laziness, standby in enumerate(standbys):
            if rng.random() < 0.5**laziness:
                with anyio.move_on_after(rng.choice([0.001, 0.003, 10])):
                    await standby.catch_up()
    for standby in standbys:
        assert (await Journal(bus).replay(standby))[0] == state


async def test_a_standby_decodes_only_what_is_new_when_it_comes_to_lead(bus, monkeypatch):
    state, journal, standby = busy_state(jobs=4), await opened(bus), Reader(bus)
    await journal.append(state, records.keys(state), [])
    await standby.catch_up()
    state.nodes["a"].cordoned = True
    await journal.append(state, [("nodes", "a")], [])
    decode, tables = records.decode, []
    monkeypatch.setattr(records, "decode", lambda *row: tables.append(row[0]) or decode(*row))
    successor = Journal(bus)
    assert ((await successor.replay(standby))[0], tables) == (state, ["nodes"])
    await successor.append(state, (), [])
    with pytest.raises(Deposed):
        await journal.append(state, (), [])


async def catch_up_stalled(standby, meanwhile):
    """Have something happen after it has looked at the journal, and before it reads."""

    async def late(start):
        del standby._read
        await meanwhile()
        async for message in standby._read(start):
            yield message

    standby._read = late
    await standby.catch_up()


async def test_a_standby_does_not_read_across_a_purge_that_hides_a_deletion(bus):
    state, journal, standby = busy_state(jobs=2), await opened(bus), Reader(bus)
    await journal.append(state, records.keys(state), [])
    await standby.catch_up()
    uid, _ = state.jobs.popitem()
    await journal.append(state, [(table, uid) for table in ("jobs", "specs", "images")], [])

    async def purge():
        await journal.append(state, records.keys(state), [])
        await bus.jetstream.purge_stream(bus.subjects.stream("journal"), seq=3)

    with pytest.raises(Unanswered, match="purged"):
        await catch_up_stalled(standby, purge)
    assert uid not in (await Journal(bus).replay(standby))[0].jobs


async def test_a_standby_does_not_read_on_into_a_journal_that_has_replaced_its_own(bus):
    lost, new, standby = busy_state(jobs=3), busy_state(jobs=1), Reader(bus)
    await (await opened(bus)).append(lost, records.keys(lost), [])
    await standby.catch_up()

    async def replace():
        await bus.jetstream.delete_stream(bus.subjects.stream("journal"))
        await streams.create(bus)
        journal = await opened(bus)
        await journal.append(new, records.keys(new), [])
        await journal.append(new, (), [])

    with pytest.raises(Unanswered, match="replaced"):
        await catch_up_stalled(standby, replace)
    assert (await Journal(bus).replay(standby))[0] == new


async def test_a_journal_that_vanishes_while_it_is_read_is_an_outage_like_any_other(bus):
    state, stream = busy_state(), bus.subjects.stream("journal")
    await (await opened(bus)).append(state, records.keys(state), [])
    with pytest.raises(Unanswered):
        await catch_up_stalled(Reader(bus), lambda: bus.jetstream.delete_stream(stream))


async def test_a_standby_forgets_a_journal_that_was_replaced_by_one_as_long(bus):
    lost, new, standby = busy_state(jobs=3), busy_state(jobs=1), Reader(bus)
    await (await opened(bus)).append(lost, records.keys(lost), [])
    await standby.catch_up()
    await bus.jetstream.delete_stream(bus.subjects.stream("journal"))
    await streams.create(bus)
    await (await opened(bus)).append(new, records.keys(new), [])
    assert (await Journal(bus).replay(standby))[0] == new


async def test_a_standby_writes_again_what_something_else_has_purged(bus):
    state, journal, standby = busy_state(), await opened(bus), Reader(bus)
    await journal.append(state, records.keys(state), [])
    await journal.append(state, (), [])
    await standby.catch_up()
    await bus.jetstream.purge_stream(bus.subjects.stream("journal"), seq=2)
    successor = Journal(bus)
    await successor.append((await successor.replay(standby))[0], (), [])
    assert (await Journal(bus).replay())[0] == state


async def test_half_a_sweep_does_not_pass_for_the_state(bus, monkeypatch):
    monkeypatch.setattr(journal_module, "_SWEEP_AFTER", 0)
    monkeypatch.setattr(journal_module, "_SWEPT_AT_ONCE", 3)
    state, journal = busy_state(jobs=4), await opened(bus)
    await journal.append(state, records.keys(state), [])
    await journal.append(state, (), [])
    for _ in range(4):
        await journal.sweep(state)
    await bus.jetstream.purge_stream(bus.subjects.stream("journal"), seq=3)

    successor = Journal(bus)
    assert (await successor.replay())[0].jobs == {}
    await successor.append(state, records.keys(state), [])
    assert (await Journal(bus).replay())[0] == state


async def test_a_sweep_that_has_lost_its_beginning_is_whole_only_to_who_read_it(bus, monkeypatch):
    monkeypatch.setattr(journal_module, "_SWEEP_AFTER", 0)
    monkeypatch.setattr(journal_module, "_SWEPT_AT_ONCE", 3)
    state, journal, standby = busy_state(jobs=4), await opened(bus), Reader(bus)
    await journal.append(state, records.keys(state), [])
    while (await stored(bus))[0].seq == 1:
        await journal.sweep(state)
        await standby.catch_up()
    await bus.jetstream.purge_stream(bus.subjects.stream("journal"), seq=3)
    assert (await Journal(bus).replay())[0].jobs == {}

    successor = Journal(bus)
    await successor.append((await successor.replay(standby))[0], (), [])
    assert (await Journal(bus).replay())[0] == state


async def test_a_journal_that_is_purged_under_its_writer_is_written_again_once(bus):
    state, journal = busy_state(), await opened(bus)
    await journal.append(state, records.keys(state), [])
    await bus.jetstream.purge_stream(bus.subjects.stream("journal"))
    for _ in range(3):
        assert await journal.confirm()
        await journal.sweep(state)
    assert [each.seq for each in await stored(bus)] == [2]
    assert (await Journal(bus).replay())[0] == state


async def test_a_journal_of_a_released_format_is_written_anew_in_todays(bus):
    rows = max(releases.JOURNALS, key=lambda each: len(each["checkpoints"]))["records"]
    await bus.store(bus.subjects.of("journal"), releases.batch(3, rows), {"Decamp-Part": "x 1/1"})

    journal = Journal(bus)
    state, _ = await journal.replay()
    await journal.append(state, [], [])
    assert (await Reader(bus).catch_up()).format == records.FORMAT
    assert (await Journal(bus).replay())[0] == state
    assert any(job.checkpoints[0].images for job in state.jobs.values() if job.checkpoints)


async def test_a_deposed_leader_cannot_commit(bus):
    state, old, new = busy_state(), await opened(bus), await opened(bus)
    await new.append(state, (), [])
    with pytest.raises(Deposed):
        await old.append(state, records.keys(state), [])
    assert (await Journal(bus).replay())[0].jobs == {}


async def test_memory_may_replace_what_is_left_of_a_journal_but_not_a_newer_one(bus):
    state, stream = busy_state(), bus.subjects.stream("journal")
    old = await opened(bus)
    for _ in range(5):
        await old.append(state, records.keys(state), [])
    assert not (await opened(bus)).is_remnant_of(old)

    kept = (await stored(bus))[0]
    await bus.jetstream.delete_stream(stream)
    await streams.create(bus)
    assert (await opened(bus)).is_remnant_of(old)
    await bus.store(kept.subject, kept.data, {"Decamp-Part": kept.headers["Decamp-Part"]})
    new = await opened(bus)
    await new.append(state, (), [])
    assert (await opened(bus)).is_remnant_of(old)

    await new.append(state, [("nodes", "a")], [])
    assert not (await opened(bus)).is_remnant_of(old)


@pytest.mark.parametrize("arrives", [True, False])
async def test_an_append_with_an_unknown_outcome_is_settled_by_reading(bus, monkeypatch, arrives):
    state, journal, publish = busy_state(), await opened(bus), bus.jetstream.publish

    async def times_out_once(*arguments, **options):
        monkeypatch.undo()
        if arrives:
            await publish(*arguments, **options)
        raise nats.errors.TimeoutError

    monkeypatch.setattr(bus.jetstream, "publish", times_out_once)
    with anyio.fail_after(20):
        await journal.append(state, records.keys(state), [])
    assert len(await stored(bus)) == 1 and await journal.confirm()


@pytest.mark.parametrize("number", [records.OLDEST_FORMAT - 1, records.FORMAT + 1])
async def test_a_format_that_is_newer_or_was_never_released_is_refused_by_name(bus, number):
    await bus.store(bus.subjects.of("journal"), releases.batch(number), {"Decamp-Part": "x 1/1"})
    with pytest.raises(BusError, match=f"format {number}"):
        await Journal(bus).replay()


async def test_a_successor_tells_what_was_journalled_and_not_yet_told(bus):
    lines = [
        LogEntry(f"x.{n}", bus.subjects.of("decision", "job", f"j{n}"), "{}") for n in range(3)
    ]
    await (await opened(bus)).append(busy_state(), (), lines)
    await decision_log.publish(bus, lines[:2])
    _, last_batch = await Journal(bus).replay()
    assert await decision_log.unpublished(bus, last_batch) == lines[2:]
