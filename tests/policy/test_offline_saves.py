"""Standing orders, leases and the silence brake: what holds when nodes are out of touch."""

import pytest

from decamp.events.commands import Activate, OfflineSaves, Prune, Renew, Save, Stop
from decamp.events.reports import Failure, MemberHeartbeat, Phase, Usage
from support.core import GB, Bench, rules

RECOVER = "name: impatient, on: node.silent, do: recover"


def watching(*lines):
    bench = Bench(rules(*lines))
    bench.node("a", watches=True, heartbeat=5)
    bench.node("b")
    bench.run("train", node="a")
    return bench


def save_unasked(bench):
    orders = bench.commands(OfflineSaves)[-1]
    (order,) = orders.saves
    address = orders.model_dump(include={"node", "incarnation", "expires"})
    save = Save(
        member=order.member, serial=order.checkpoint, method=order.method, final=True, **address
    )
    return bench.write(save.model_copy(update={"number": 0}))


def beat(bench, name, job, **fields):
    member = bench.commands(Activate, job)[0].member
    present = MemberHeartbeat(member=member, usage=Usage(host_bytes=GB))
    return bench.beat(name, members=[present], **fields).commands


def test_offline_saves_follow_the_rules_and_put_the_most_valuable_first():
    bench = watching("name: leave, on: spot.reclaim, when: job.priority < 10, do: ignore")
    bench.run("scratch", node="a", priority=1)
    bench.run("dear", node="a", priority=99)
    uids = [order.member.job for order in bench.commands(OfflineSaves)[-1].saves]
    assert uids == [bench.job(name).uid for name in ("dear", "train")]


def test_the_engine_says_at_every_heartbeat_that_it_attends_to_a_reclaim():
    bench = watching("name: late, on: spot.reclaim, before: 1m, do: migrate")
    assert beat(bench, "a", "train") == []
    bench.notify("spot.reclaim", 120, node="a")
    for _ in range(2):
        (orders,) = beat(bench, "a", "train")
        assert orders.handling and orders.saves[0].before == 60


@pytest.mark.parametrize("news", ["report", "silence", "loss"])
def test_the_engine_takes_up_a_save_that_the_node_made_alone(news):
    bench = watching()
    for _ in range(5):  # Pruning must spare the number that was set aside.
        bench.ask("checkpoint", "train")
    bench.wait(10)
    image = save_unasked(bench)
    bench.restart()
    if news == "report":
        bench.report("train", Phase.SAVED, image=image, answered=image.checkpoint)
    elif news == "silence":
        bench.wait(21)
    else:
        bench.ask_node("fence", "a")
    assert bench.where("train") == ("running", "b")
    assert bench.story("train", "running")[-1].figures["lost"] == 0
    assert bench.serials("train")[-1] == image.checkpoint
    assert (image.job, image.checkpoint) in bench.stored


def test_a_save_made_alone_is_followed_by_what_the_rule_says():
    bench = watching("name: park, on: spot.reclaim, do: suspend")
    image = save_unasked(bench)
    bench.report("train", Phase.SAVED, image=image, answered=image.checkpoint)
    assert bench.job("train").state == "suspended"


def test_a_stop_that_comes_after_a_save_made_alone_does_not_waste_it():
    bench = watching("name: back, on: job.preempt, do: recover")
    image = save_unasked(bench)
    bench.slow = lambda command: isinstance(command, Stop)
    bench.notify("job.preempt", job="train")
    bench.report("train", Phase.SAVED, image=image, answered=bench.unanswered[-1].serial)
    assert bench.serials("train") == [image.checkpoint]
    assert not bench.story("train", "cold_start")


def test_a_prune_that_arrives_late_spares_a_note_written_since():
    bench = Bench(rules())
    bench.node("a")
    bench.run("train")
    bench.fail = lambda command: Failure(code="full", message="full")
    bench.ask("checkpoint", "train")
    bench.fail = lambda command: None
    bench.ask("checkpoint", "train")
    bench.answer(next(each for each in bench.sent if isinstance(each, Prune)))
    assert list(bench.notes) == [bench.job("train").uid]


def test_a_new_leader_outwaits_a_lease_by_its_own_clock():
    bench = Bench(rules())
    bench.node("a")
    bench.node("b")
    bench.run("train", node="a", lease=100)
    bench.slow = lambda command: command.node == "a"
    bench.ask_node("fence", "a")
    bench.now += 200  # No time has passed: its clock is ahead.
    bench.restart()
    bench.wait(100)
    assert len(bench.commands(Activate)) == 1
    bench.wait(4)
    assert bench.where("train") == ("running", "b")


def test_a_lease_is_renewed_for_the_current_copy_only_and_outwaited_before_a_second():
    bench = Bench(rules(RECOVER))
    bench.node("a", heartbeat=5)
    bench.node("b")
    bench.run("train", node="a", lease=100)
    (renewal,) = beat(bench, "a", "train", uptime=42)
    assert isinstance(renewal, Renew) and renewal.uptime == 42
    bench.slow = lambda command: command.node == "a"
    bench.wait(101)
    assert bench.job("train").node == "a"
    bench.wait(3)
    assert bench.job("train").node == "b"
    assert not any(isinstance(each, Renew) for each in beat(bench, "a", "train"))


@pytest.mark.parametrize(("silent", "restarted"), [(1, 1), (2, 2), (3, 0), (5, 0)])
def test_when_much_of_the_fleet_falls_silent_at_once_nothing_is_restarted(silent, restarted):
    bench = Bench(rules(RECOVER))
    for number in range(6):
        bench.node(f"n{number}", **({"heartbeat": 5} if number < silent else {}))
        bench.run(f"job{number}", node=f"n{number}")
    bench.wait(600)
    assert sum(job.epoch == 2 for job in bench.query().jobs) == restarted
    if not restarted:
        assert "the network is suspect" in bench.job("job0").reason
        bench.ask_node("fence", "n0")
        assert bench.job("job0").epoch == 2


def test_the_brake_holds_while_a_partition_begins_and_ends_for_one_node_after_another():
    bench = Bench(rules(RECOVER))
    bench.node("spare")
    for name in "ab":
        bench.node(name, heartbeat=5)
        bench.run(f"on-{name}", node=name)
        bench.wait(4)
    bench.wait(100)
    for _ in range(4):
        beat(bench, "a", "on-a")
        bench.wait(4)
    assert [job.epoch for job in bench.query().jobs] == [1, 1]
    for _ in range(6):
        beat(bench, "a", "on-a")
        bench.wait(4)
    assert bench.job("on-b").epoch == 2


def test_a_mass_reclaim_is_no_reason_to_suspect_the_network():
    bench = Bench(rules("name: stay, on: spot.reclaim, do: ignore"))
    for name in "ab":
        bench.node(name, heartbeat=5)
        bench.run(f"on-{name}", node=name)
        bench.notify("spot.reclaim", 10, node=name)
    bench.node("c")
    bench.wait(300)
    assert [job.node for job in bench.query().jobs] == ["c", "c"]
