"""The order and the pace of delivery, with real receivers and shortened pauses."""

import contextlib
import itertools
import threading
from types import SimpleNamespace

import anyio
import pytest

from decamp.events.calls import MAX_WAITING_CALLS
from decamp.policy.calls import secret_files
from decamp.policy.calls.receiver import Timing
from decamp.policy.calls.sender import sending
from decamp.policy.core import Output
from decamp.policy.core.outputs import outbox as cores_outbox
from decamp.policy.engine.metrics import Metrics
from decamp.rules import parse_rules
from support.core import Bench, rules
from support.webhooks import call, endless, status

pytestmark = pytest.mark.anyio

BRISK = Timing(attempt=60, first_pause=0.02, longest_pause=0.16)


class Steep(Timing):
    def next_pause(self, last):
        return 3600 if last else 0.01


class Outbox:
    """Stands in for the core: it holds calls, and deletes those that were delivered."""

    def __init__(self):
        self.calls, self.errors = {}, []
        self.fleet = SimpleNamespace(state=self, rules=None)

    def point(self, **hooks):
        lines = (
            f"- {{name: {name}, on: job.ended, call: {{url: '{hook.url}'}}}}\n"
            for name, hook in hooks.items()
        )
        self.fleet.rules = parse_rules("rules:\n" + "".join(lines))
        self.sender.follow(Output())

    def add(self, *ids, rule="tell"):
        self.calls |= {id_: call(id_, rule) for id_ in ids}
        self._changed(ids)

    def attempted(self, attempt):
        if attempt.error:
            self.errors.append(attempt.error)
        else:
            del self.calls[attempt.id]
            self._changed([attempt.id])

    def _changed(self, ids):
        self.sender.follow(Output(records={("calls", id_): None for id_ in ids}))


@contextlib.asynccontextmanager
async def outbox(timing=BRISK, **hooks):
    box = Outbox()
    async with sending(box.fleet, "/decamp/test", box.attempted, timing) as box.sender:
        box.point(**hooks)
        yield box


async def until(condition):
    with anyio.fail_after(50):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.01)


def gaps(hook):
    return [later.at - earlier.at for earlier, later in itertools.pairwise(hook.posts)]


async def test_calls_to_one_webhook_arrive_once_and_in_order_whatever_their_rule(hooks):
    hook, ids = hooks(), [str(n) for n in range(30)]
    async with outbox(even=hook, odd=hook) as box:
        for id_ in ids:
            box.add(id_, rule="odd" if int(id_) % 2 else "even")
        await until(lambda: not box.calls)
    assert hook.ids == ids


async def test_a_receiver_that_hangs_delays_no_other_and_has_one_connection(hooks):
    hung, well = hooks(lambda _: None), hooks()
    async with outbox(hung=hung, tell=well) as box:
        box.add("a", "b", rule="hung")
        await until(lambda: hung.posts)
        box.add("c")
        await until(lambda: "c" not in box.calls)
    assert (hung.ids, box.errors) == (["a"], [])


async def test_a_full_outbox_is_tried_no_faster_than_one_call(hooks):
    hook = hooks(lambda _: status(503))
    async with outbox(tell=hook) as box:
        box.add(*map(str, range(MAX_WAITING_CALLS)))
        await until(lambda: len(hook.posts) > 5)
    for gap, pause in zip(gaps(hook), (0.02, 0.04, 0.08, 0.16, 0.16), strict=False):
        assert gap >= pause
    assert len(box.calls) == MAX_WAITING_CALLS


async def test_nothing_is_lost_to_a_receiver_that_refuses_and_then_fails(hooks):
    answers = iter([status(500), [], status(302), status(429)])
    hook = hooks(lambda _: next(answers, status(200)), listening=False)
    async with outbox(tell=hook) as box:
        box.add(*"abcdef")
        await until(lambda: len(box.errors) > 1)
        hook.listen()
        await until(lambda: not box.calls)
    assert sorted(hook.ids[4:]) == list("abcdef")


async def test_below_the_limit_no_call_is_lost_and_past_it_each_is_counted(hooks, monkeypatch):
    def turn(*inputs):
        out = bench.core.handle(bench.now, *inputs)
        metrics.count(inputs, out, None)
        sender.follow(out)

    def counted(name):
        return metrics.registry.get_sample_value(f"decamp_{name}_total")

    monkeypatch.setattr(cores_outbox, "MAX_WAITING_CALLS", 3)
    hook, metrics = hooks(lambda _: endless(b"HTTP/1.1 200 OK\r\nA: ", b"x" * 4096)), Metrics()
    bench = Bench(rules(f"name: tell, on: job.waiting, call: {{url: '{hook.url}'}}"))
    bench.node("small")
    bench.wait(60)
    async with sending(bench.core.fleet, "/decamp/test", turn, BRISK) as sender:
        turn(*(bench.submission(name, gpus=1) for name in "abcde"))
        await until(lambda: counted("call_failures") > 3)
        (shown,) = bench.query().rules.calls
        assert (shown.waiting, shown.dropped, counted("calls_dropped")) == (3, 2, 2)
        hook.answer = lambda _: status(200)
        await until(lambda: counted("calls_delivered") == 3)
    assert {body["subject"] for body in hook.bodies} == set("abc")
    assert bench.query().rules.calls == ()


async def test_retry_after_holds_back_every_call(hooks):
    answers = iter([status(429, "Retry-After: 1")])
    hook = hooks(lambda _: next(answers, status(200)))
    async with outbox(tell=hook) as box:
        box.add("a", "b")
        await until(lambda: not box.calls)
    assert gaps(hook)[0] >= 1


@pytest.mark.parametrize("refusal", [status(400), status(403), []], ids=["400", "403", "close"])
async def test_a_call_that_always_fails_holds_up_no_other(hooks, refusal):
    hook = hooks(lambda body: refusal if body["id"] == "bad" else status(200))
    async with outbox(Steep(attempt=60), tell=hook) as box:
        box.add("bad")
        await until(lambda: len(box.errors) == 2)
        box.add("a", "b")
        await until(lambda: list(box.calls) == ["bad"])
    assert hook.ids == ["bad", "bad", "a", "b"]


async def test_rejected_calls_in_a_row_do_not_lengthen_the_pause(hooks):
    hook = hooks(lambda body: status(200 if body["id"] == "good" else 422))
    async with outbox(Steep(attempt=60), tell=hook) as box:
        box.add(*"abcde", "good")
        await until(lambda: "good" not in box.calls)
    assert list(box.calls) == list("abcde")


async def test_waiting_calls_follow_their_rule_to_a_new_address_at_once(hooks):
    old, new = hooks(lambda _: status(503, "Retry-After: 600")), hooks()
    async with outbox(tell=old) as box:
        box.add("a", "b")
        await until(lambda: box.errors)
        box.point(tell=new)
        await until(lambda: not box.calls)
    assert (old.ids, new.ids) == (["a"], ["a", "b"])


async def test_a_file_that_hangs_is_reported_and_ties_up_one_thread(hooks, monkeypatch):
    def read(webhook):
        reads.append(webhook)
        thaw.wait(60)

    hook, thaw, reads = hooks(), threading.Event(), []
    monkeypatch.setattr(secret_files, "token", read)
    async with outbox(Timing(0.5, 0.02, 0.02), tell=hook) as box:
        box.add("a")
        await until(lambda: reads and len(box.errors) > 2)
        assert len(reads) == 1 and "takes too long" in box.errors[0]
        thaw.set()
        await until(lambda: not box.calls)
