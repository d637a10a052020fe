"""Past each limit comes a clear refusal, and no flood keeps a rescue waiting."""

import asyncio
import json
from collections import Counter

import anyio
import anyio.lowlevel
import pytest

from decamp.client import Client
from decamp.events.bus import PART, Address, BusError
from decamp.events.commands import Prepare, Save
from decamp.events.connection import connect
from decamp.events.limits import MAX_HOST_BYTES, MAX_SPEC_BYTES, oversized_host, oversized_spec
from decamp.events.model import Gpu, Host, Image, JobSpec, MemberId, Origin, Owner
from decamp.events.notices import Notice
from decamp.events.senders import Sender
from decamp.policy.core import Noticed, Unreadable
from decamp.policy.core.inputs import limits, rejects
from decamp.policy.core.outputs import outcomes
from decamp.policy.engine import streams
from decamp.policy.engine.fairness import ASIDE_AT_ONCE, RATE, SLOWED_RATE, FairQueue
from decamp.policy.engine.inbox import Inbox
from support.core import Bench
from support.fleet import Terminal
from support.secured import Servers

pytestmark = pytest.mark.anyio

OWNER = Owner(uid=1000, gid=1000)


@pytest.fixture
def bench():
    bench = Bench()
    bench.node("a")
    bench.node("b")
    bench.run("train", node="a")
    return bench


def test_a_sender_past_its_rate_waits_aside_in_order_and_everyone_else_keeps_theirs():
    queue = FairQueue()
    for number in range(3 * RATE):
        queue.put(0, "flood", number, 1)
    assert queue.take(0, 10 * RATE) == list(range(RATE))
    for sender, message in [("node", "hello"), ("hook", "reclaim"), ("node", "saved")]:
        queue.put(0.5, sender, message, 1)
    assert queue.take(0.5, RATE) == ["hello", "reclaim", "saved"]
    assert not queue.has_more(0.9) and queue.has_more(1)

    queue.put(1, "flood", 3 * RATE, 1)
    queue.put(1, "hook", "another", 1)
    assert queue.take(1, RATE) == ["another", *range(RATE, RATE + ASIDE_AT_ONCE)]
    rest = []
    for second in (1, 2, 3):
        while queue.has_more(second):
            rest += queue.take(second, RATE)
        assert rest[-1] == min((second + 1) * RATE - 1, 3 * RATE)
    assert rest == list(range(RATE + ASIDE_AT_ONCE, 3 * RATE + 1))
    assert queue.bytes_aside("flood") == 0


def test_a_flood_of_junk_is_slowed_for_the_rest_of_its_hour(bench):
    bench.give(*(Unreadable("notice", "not JSON", "t", "flood") for _ in range(rejects.FLOOD + 1)))
    bench.give(Unreadable("notice", "not JSON", "t", "hook"))
    queue = FairQueue()
    queue.slowed = set(rejects.flooders(bench.core.fleet))
    for sender in ["flood", "hook"] * RATE:
        queue.put(0, sender, sender, 1)
    assert Counter(queue.take(0, 10 * RATE)) == {"flood": SLOWED_RATE, "hook": RATE}
    bench.wait(3600)
    bench.give()
    assert not rejects.flooders(bench.core.fleet)


def test_senders_that_wait_aside_take_turns():
    queue = FairQueue()
    for sender in "xy":
        for _ in range(2 * RATE):
            queue.put(0, sender, sender, 1)
    queue.take(0, 10 * RATE)
    assert [set(queue.take(1, RATE)) for _ in range(3)] == [{"x"}, {"y"}, {"x"}]


async def fill(bus, sender, payload, count):
    subject = bus.subjects.of("notice", sender)
    for start in range(0, count, 500):
        sent = [bus.jetstream.publish(subject, payload, 60) for _ in range(min(500, count - start))]
        await asyncio.gather(*sent)


async def read_until(inbox, wanted):
    """What an engine would take, up to the first input that is wanted. Nothing is acknowledged."""
    taken = []
    with anyio.fail_after(60):
        async with inbox.listening():
            await inbox.rewind()
            while True:
                for message in inbox.take_stored(1024):
                    taken.append(inbox.read(message))
                    if wanted(taken[-1]):
                        return taken
                await inbox.wait(0.01)
                await anyio.lowlevel.checkpoint()


async def test_a_full_backlog_refuses_its_sender_alone_and_a_reclaim_overtakes_it(nats_server):
    async with connect(Address(nats_server.url), "test") as bus:
        await streams.create(bus)
        await fill(bus, "flood", b"junk", streams.BACKLOG_PER_SENDER)
        with pytest.raises(BusError, match=r"too many wait on \S+notice.flood; send fewer"):
            await bus.store(bus.subjects.of("notice", "flood"), b"junk")
        await Client(bus, print).notify(Notice(kind="spot.reclaim", node="a"))
        taken = await read_until(Inbox(bus), lambda each: isinstance(each, Noticed))
        assert len(taken) < streams.BACKLOG_PER_SENDER


async def test_what_waits_aside_is_bounded_in_bytes(nats_server, monkeypatch):
    monkeypatch.setattr("decamp.policy.engine.fairness.RATE", 2)
    monkeypatch.setattr("decamp.policy.engine.inbox._BYTES_ASIDE", 1000)
    async with connect(Address(nats_server.url), "test") as bus:
        await streams.create(bus)
        notice = Notice(kind="custom.big", node="a", reason="x" * 2000)
        await fill(bus, "flood", notice.model_dump_json().encode(), 20)
        taken = await read_until(Inbox(bus), lambda each: isinstance(each, Unreadable))
        assert "from it were waiting; send less" in taken[-1].cause


async def test_the_history_makes_do_with_a_small_disk(tmp_path):
    servers = Servers(tmp_path / "access")
    settings = json.loads(servers.configs[0].read_text())
    settings["jetstream"]["max_file_store"] = 2**29
    servers.configs[0].write_text(json.dumps(settings, indent=1))
    try:
        async with servers.start().connect("engine") as bus:
            await streams.create(bus)
            story = await bus.jetstream.stream_info(bus.subjects.stream("story"))
            assert 0 < story.config.max_bytes <= 2**29
    finally:
        servers.kill()


def test_junk_is_told_then_only_answered_then_only_counted(bench):
    flood = [Unreadable("notice", "not JSON", f"j{n}", "flood") for n in range(600)]
    flood += [Noticed(Notice(kind="spot.reclaim", node="z"), f"k{n}", "flood") for n in range(400)]
    out = bench.give(*flood)
    assert (len(out.decisions), len(out.outcomes)) == (rejects.LOGGED, rejects.ANSWERED)
    out = bench.give(*flood)
    assert not (out.records or out.decisions or out.outcomes)

    out = bench.give(Noticed(Notice(kind="spot.reclaim", node="aa"), "typo", "hook"))
    assert "did you mean 'a'" in out.outcomes[0].message
    bench.give(Noticed(Notice(kind="spot.reclaim", node="a"), "real", "flood"))
    assert bench.outcomes["real"].ok and bench.where("train") == ("running", "b")
    bench.wait(60)
    summaries = [each.message for each in bench.decisions if each.event == "junk"]
    assert summaries == ["1980 more from flood were malformed or had no effect"]
    bench.wait(3600)
    assert bench.give(flood[0]).decisions


def test_a_new_name_for_each_piece_of_junk_earns_no_more_room(bench):
    out = bench.give(*(Unreadable("notice", "not JSON", f"j{n}", f"s{n}") for n in range(5000)))
    assert len(out.decisions) == 100 + rejects.LOGGED


def test_too_many_waiters_lose_only_their_wait(bench):
    bench.slow = lambda command: isinstance(command, Save)
    bench.ask("checkpoint", "train")
    for _ in range(outcomes.MAX_WAITERS):
        last = bench.ask("checkpoint", "train")
    assert "already wait on train" in bench.outcomes[last].message
    reclaim = bench.notify("spot.reclaim", 120, node="a")
    assert "it goes ahead" in bench.outcomes[reclaim].message
    bench.finish()
    assert bench.where("train") == ("running", "b")


@pytest.mark.parametrize(
    "vary", [lambda n: {"kind": f"custom.{n}"}, lambda n: {"kind": "node.maintenance", "xid": n}]
)
def test_too_many_conditions_on_a_node_keep_no_reclaim_out(bench, vary):
    for number in range(1, limits.MAX_CONDITIONS + 2):
        last = bench.notify(deadline=86400, node="a", **vary(number))
    assert "already stand on a" in bench.outcomes[last].message
    assert bench.outcomes[bench.notify("spot.reclaim", 120, node="a")].ok
    assert bench.where("train") == ("running", "b")


def test_only_unfinished_jobs_count_toward_their_limit(bench, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNFINISHED_JOBS", 1)
    assert "1 unfinished jobs, which is the limit" in bench.outcomes[bench.run("more")].message
    bench.ask("cancel", "train")
    assert bench.outcomes[bench.run("more")].ok


def test_the_largest_job_from_the_largest_node_fits_in_a_prepare():
    name = "\N{SNOWMAN WITHOUT SNOW}" * 253
    spec = JobSpec(name=name, command=("x",), owner=OWNER, env={"BIG": ""})
    room = MAX_SPEC_BYTES - len(spec.model_dump_json().encode())
    spec = spec.model_copy(update={"env": {"BIG": "x" * room}})
    card = "x" * (MAX_HOST_BYTES - 200)
    host = Host(store="s", gpus=(Gpu(uuid=card, chip="", memory=0),))
    assert not oversized_spec(spec) and not oversized_host(host)
    assert "--declare" in oversized_host(host.model_copy(update={"versions": {"k": "v" * 200}}))
    member, origin = MemberId(job="j" * 64, epoch=1), Origin(host=host, gpus=(card,))
    fields = {"checkpoint": 1, "method": "criu", "digest": "0" * 64, "size": 1, "final": True}
    image = Image(job=member.job, stored=1, origin=origin, **fields)
    fields = {"node": name, "incarnation": "i" * 64, "expires": 0, "member": member, "serial": 1}
    prepare = Prepare(spec=spec, gpus=(card,), image=image, **fields)
    assert len(prepare.model_dump_json().encode()) <= PART


def test_a_larger_job_is_refused_by_the_command_and_by_the_engine(bench, tmp_path):
    env = {"SMALL": "x" * 70_000, "BIG": "hunter2" * 15_000}
    said = Terminal(tmp_path).decamp("run", "--name", "big", "true", env=env, code=1).err
    for message in (said, bench.outcomes[bench.run("big", env=env)].message):
        assert "over the limit of 160.0 KiB; the largest part is $BIG" in message
        assert "hunter2" not in message


def test_a_node_may_tell_of_its_own_job_and_no_other_even_on_an_open_server(bench):
    bench.run("other", node="b")
    for ticket, fields in [("node", {"node": "b"}), ("job", {"job": "other"})]:
        bench.give(Noticed(Notice(kind="job.preempt", **fields), ticket, "a"))
        assert "may tell only of itself" in bench.outcomes[ticket].message
    bench.give(Noticed(Notice(kind="custom.hot", job="train"), "own", "a"))
    assert bench.outcomes["own"].ok


def test_an_owner_that_cannot_be_read_is_not_taken_for_an_administrator():
    assert Sender.read("request", "alice.1000.1000").owner == OWNER
    for tokens in ("alice.1000", "alice.node", "alice.-1.0"):
        with pytest.raises(ValueError, match=r"NAME\.UID\.GID"):
            Sender.read("request", tokens)
