"""When rules call, and what becomes of their calls in the core."""

import pytest

from decamp.events.reports import Failure, Phase
from decamp.policy.core import CallAttempted, Reloaded
from decamp.policy.core.outputs import outbox
from decamp.rules import parse_rules
from support.core import GB, Bench, is_save, rules

CALL = "call: {url: 'https://receiver.example/secret'}"


def calling(trigger, *more):
    bench = Bench(rules(f"name: tell, {trigger}, {CALL}", *more))
    bench.node("a", 1)
    return bench


def calls(bench):
    return list(bench.core.fleet.state.calls.values())


def told(bench):
    return [(call.kind, call.data.job, call.data.reason) for call in calls(bench)]


def test_a_job_that_waits_for_hardware_is_told_of_once_with_its_need():
    bench = calling("on: job.waiting, for: 1m")
    bench.run("fits", gpus=1)
    bench.run("waits", gpus=2, cpus=4, memory=GB)
    bench.wait(59)
    assert calls(bench) == []
    bench.wait(2)
    bench.node("b", 1)
    bench.restart()
    (call,) = calls(bench)
    need = call.data.need
    assert (need.jobs, need.gpus, need.cpus, need.memory) == (("waits",), 2, 4, GB)
    assert "secret" not in str(bench.journal) + str(bench.decisions)


def test_no_hardware_is_asked_for_a_job_that_room_is_made_for():
    bench = calling("on: job.waiting", "name: room, on: job.blocking, do: yield")
    bench.run("small", gpus=1, priority=1)
    bench.run("urgent", gpus=1, priority=90)
    assert told(bench) == [("job.waiting", "small", "node")]


def test_a_call_is_made_beside_the_action_that_wins():
    bench = calling("on: [spot.reclaim, job.ended]")
    bench.run("job")
    bench.node("b")
    bench.notify("spot.reclaim", 120, node="a", reason="price")
    bench.report("job", Phase.EXITED, exit_code=3)
    assert told(bench) == [("spot.reclaim", "job", "price"), ("job.ended", "job", "failed")]
    assert (calls(bench)[-1].data.node, calls(bench)[-1].data.exit_code) == ("b", 3)


def test_a_rescue_that_fails_is_told_of_and_one_that_succeeds_is_not():
    bench = calling("on: rescue.failed")
    bench.run("sound")
    broken = bench.run("broken")
    bench.node("b")
    failure = Failure(code="criu_failed", message="no")
    bench.fail = lambda it: failure if is_save(it) and it.member.job == broken else None
    bench.ask("checkpoint", "broken")
    assert calls(bench) == []
    bench.notify("spot.reclaim", 120, node="a")
    bench.wait(120)
    assert told(bench) == [("rescue.failed", "broken", "save_failed")]


def test_a_node_that_goes_during_the_save_is_a_failed_rescue():
    bench = calling("on: rescue.failed")
    bench.run("job")
    bench.wait(600)
    bench.node("b")
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="a")
    bench.notify("node.lost", node="a")
    bench.wait(3600)
    assert told(bench) == [("rescue.failed", "job", "work_lost")]


def test_a_while_calls_each_time_that_it_becomes_true():
    bench = calling("while: \"job.wait_time > duration('10m')\"")
    bench.run("waits", gpus=2)
    bench.wait(599)
    assert calls(bench) == []
    bench.wait(7200)
    assert [(call.kind, call.data.need.gpus) for call in calls(bench)] == [("while", 2)]


def test_calls_stay_until_delivered_and_those_past_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_WAITING_CALLS", 2)
    bench = calling("on: job.waiting")
    for name in "wxyz":
        bench.run(name, gpus=2)
    bench.restart()
    first, second = calls(bench)
    bench.give(*[CallAttempted(first.id, "it answered 503")] * 2)
    (status,) = bench.query().rules.calls
    assert (status.waiting, status.dropped, status.error) == (2, 2, "it answered 503")
    bench.give(CallAttempted(first.id), CallAttempted(second.id), CallAttempted(second.id))
    assert (calls(bench), bench.query().rules.calls) == ([], ())
    of_fleet = [each for each in bench.story(None) if each.rule == "tell"]
    assert [each.event for each in of_fleet] == ["call_dropped", "call_failed", "calls_delivered"]
    assert "except for 2 that were lost" in of_fleet[-1].message


@pytest.mark.parametrize("text", [rules(), rules("name: tell, on: node.drain, do: ignore")])
def test_the_calls_of_a_rule_that_has_gone_are_dropped_with_a_word(text):
    bench = calling("on: job.waiting")
    bench.run("waits", gpus=2)
    bench.give(Reloaded(parse_rules(text)))
    assert calls(bench) == []
    assert "no longer has a webhook" in bench.story(None, "call_dropped")[-1].message
