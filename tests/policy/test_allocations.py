"""Nodes that an outside scheduler gives to one job."""

import pytest

from decamp.events.commands import Find, OfflineSaves, Prepare
from decamp.events.reports import Phase, Register
from decamp.executors.agent.allocation import Allocation
from decamp.policy.core.scheduler.placers import RANK
from support.core import Bench, is_save, rules


def allocated(text=None, **fields):
    bench = Bench(text or rules())
    bench.node("lasting", 1)
    bench.node("first", 1, allocation="train", **fields)
    bench.run("train", node="first", gpus=1)
    return bench


def shown(bench):
    return [node.name for node in bench.query().nodes]


def test_a_preempted_job_waits_for_its_next_allocation_however_long():
    bench = allocated(
        rules("name: r, on: job.preempt, do: migrate, restore: {wait: 1m, otherwise: fail}")
    )
    ticket = bench.notify("job.preempt", 30, job="train")
    assert bench.outcomes[ticket].ok
    bench.wait(86400)
    assert bench.where("train") == ("waiting", None)
    assert "next allocation" in bench.job("train").reason
    assert (shown(bench), bench.query().needs) == (["lasting"], ())

    bench.node("second", 1, allocation="train")
    assert bench.where("train") == ("running", "second")
    assert bench.commands(Prepare)[-1].image.final


def test_a_move_by_hand_is_done_once_the_job_is_saved_and_never_leads_back():
    bench = allocated()
    assert bench.outcomes[bench.ask("move", "train")].ok
    bench.ask("resume", "train")
    assert bench.where("train") == ("waiting", None)


def test_an_allocation_takes_no_other_job():
    bench = Bench(rules())
    bench.node("first", allocation="train")
    bench.run("other")
    assert bench.where("other") == ("pending", None)
    assert bench.refusals("other") == {"first": "allocation"}


def test_an_allocation_that_cannot_restore_the_image_is_vetoed():
    bench = allocated()
    bench.notify("job.preempt", 30, job="train")
    bench.node("second", 1, chip="A100", allocation="train")
    assert bench.refusals("train") == {"first": "allocation_over", "second": "gpu_type"}


def test_a_finished_allocation_is_forgotten_with_the_gpus_that_it_held():
    bench = allocated(heartbeat=1)
    bench.notify("job.preempt", 30, job="train")
    bench.slow = lambda command: True
    bench.node("second", cards=["GPU-x"], allocation="train", heartbeat=1)
    bench.wait(10)  # It was killed before it answered.
    assert list(bench.core.fleet.nodes) == ["lasting"]

    bench.slow = lambda command: False
    bench.node("third", cards=["GPU-x"], allocation="train")
    assert bench.where("train") == ("running", "third")


def test_a_silent_allocation_keeps_its_job_and_trips_no_brake():
    bench = allocated(heartbeat=1)
    bench.wait(7200)
    assert (bench.where("train"), bench.node_state("first")) == (("running", "first"), "silent")
    assert not bench.core.fleet.silences.since


def test_a_save_that_nobody_confirmed_is_looked_for_by_the_next_allocation():
    bench = Bench(rules())
    bench.node("first", allocation="train")
    bench.run("train", node="first")
    bench.slow = is_save
    bench.notify("job.preempt", 30, job="train")
    image = bench.write(bench.unanswered[-1])
    bench.notify("node.lost", node="first")
    bench.wait(7200)
    assert not [each for each in bench.sent if isinstance(each, Find)]

    bench.node("second", allocation="train")
    assert bench.commands(Prepare)[-1].image == image


def test_an_allocation_gives_only_its_own_gpus_and_holds_orders_for_a_preemption():
    bench = Bench(rules("name: r, on: spot.reclaim, do: ignore"))
    bench.node("first", 2, allocation="train")
    info = bench.infos["first"].model_copy(
        update={"offered_gpus": ("GPU-first-1",), "watches": True}
    )
    bench.give(Register(info=info, at=bench.now))
    bench.run("train", node="first", gpus=1)
    assert bench.commands(Prepare)[0].gpus == ("GPU-first-1",)
    assert bench.query().nodes[0].gpus_free == 0
    assert [each for each in bench.sent if isinstance(each, OfflineSaves)][-1].saves


def test_a_late_allocation_that_cannot_restore_the_newest_checkpoint_goes_no_further_back():
    bench = allocated(rules("name: r, on: custom.x, do: checkpoint, method: application"))
    bench.notify("custom.x", job="train")
    bench.notify("job.preempt", 30, job="train")
    assert len(bench.checkpoints("train")) == 2
    bench.wait(86400)
    bench.node("second", 1, chip="A100", allocation="train")
    assert bench.where("train") == ("waiting", None)
    bench.node("third", 1, allocation="train")
    assert bench.commands(Prepare)[-1].image.final


def test_each_rank_of_a_gang_goes_to_the_allocation_that_its_scheduler_gave_that_rank():
    bench = Bench(rules())
    for name, rank in [("a", "2"), ("b", "0"), ("c", "1")]:
        bench.node(name, allocation="train", labels={RANK: rank})
    bench.run("train", node="b", members=3, method="application")
    assert bench.job("train").nodes == ("b", "c", "a")

    bench.notify("job.preempt", 30, job="train", node="b")
    for name, rank in [("d", "1"), ("e", "2"), ("f", "0")]:
        assert bench.where("train") == ("waiting", None)
        bench.node(name, allocation="train", labels={RANK: rank})
    assert bench.job("train").nodes == ("f", "d", "e")


@pytest.mark.parametrize(("before", "since"), [(86400, 900), (900, 86400)])
def test_what_a_handler_wrote_replaces_only_a_checkpoint_that_holds_less_work(before, since):
    bench = allocated(rules("name: r, on: node.lost, do: recover"))
    bench.wait(before)
    bench.ask("checkpoint", "train")
    bench.wait(since)
    bench.report("train", Phase.RUNNING, own_save="whole")
    bench.notify("node.lost", node="first")
    bench.node("second", 1, allocation="train")
    assert bench.where("train") == ("running", "second")
    assert bool(bench.commands(Prepare)[-1].image) == (before > since)


def test_a_job_that_has_left_on_the_schedulers_warning_is_not_started_again_there():
    bench = allocated()
    [first] = bench.commands(Prepare)
    second = first.model_copy(update={"member": first.member.model_copy(update={"epoch": 2})})
    allocation = Allocation(first.member.job, first.spec, (), lambda: False)
    assert allocation.accept(first) and allocation.accept(second)
    allocation.warned = True
    assert allocation.accept(second) is None
