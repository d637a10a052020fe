"""Orderings that the fault simulation is good at finding, each pinned down on its own."""

import pytest

from decamp.events.commands import Activate, Find, Prepare, Prune, Reregister, Save, Stop
from decamp.events.reports import Failure, FailureKind, Heartbeat, MemberHeartbeat, Phase, Register
from support.core import Bench, is_save, rules

BLINK = Failure(code="store_unavailable", message="no answer", kind=FailureKind.TRANSIENT)


def hello(bench, name, boot_id, ago=0):
    info = bench.infos[name].model_copy(update={"boot_id": boot_id})
    bench.give(Register(info=info, at=bench.now - ago))
    return info


def test_losing_the_node_of_a_first_start_has_an_outcome():
    bench = Bench(rules())
    bench.node("a")
    bench.slow = lambda command: isinstance(command, Prepare)
    submitted = bench.run("train")
    ticket = bench.ask_node("fence", "a")
    assert bench.outcomes[ticket].ok
    assert bench.where("train") == ("pending", None)
    assert submitted not in bench.outcomes


def test_a_notice_has_an_outcome_when_the_node_to_be_tried_again_has_filled_up():
    bench = Bench(rules())
    bench.node("a", 1)
    bench.node("b", 1)
    bench.run("train", node="a", gpus=1)
    bench.fail = lambda command: BLINK if getattr(command, "image", None) else None
    ticket = bench.notify("node.drain", node="a")
    bench.run("other", gpus=1)
    assert ticket not in bench.outcomes
    bench.wait(10)
    assert not bench.outcomes[ticket].ok


def test_an_image_that_lands_while_its_run_is_being_stopped_is_swept():
    bench = Bench(rules())
    bench.node("a")
    bench.run("train")
    bench.slow = lambda command: isinstance(command, Save | Stop)
    bench.ask("checkpoint", "train")
    bench.ask("cancel", "train")
    bench.write(bench.commands(Save)[-1])
    bench.finish()
    assert bench.stored == {}


def test_an_image_that_a_fenced_copy_finishes_is_swept_when_its_node_returns():
    bench = Bench(rules("name: impatient, on: node.silent, do: recover"))
    bench.node("a", heartbeat=5)
    bench.node("b")
    bench.run("train", node="a")
    bench.slow = lambda command: command.node == "a"
    bench.ask("checkpoint", "train")
    bench.wait(60)
    assert bench.where("train") == ("running", "b")
    bench.write(next(filter(is_save, bench.unanswered)))
    bench.slow = lambda command: False
    bench.beat("a")
    assert bench.stored == {}


def test_a_late_registration_from_an_earlier_boot_displaces_nobody():
    bench = Bench(rules())
    bench.node("a")
    bench.run("train")
    hello(bench, "a", "never heard of", ago=60)
    assert (bench.where("train"), bench.job("train").epoch) == (("running", "a"), 1)


@pytest.mark.parametrize(("present", "earlier"), [(600, 60), (0, -600)])
def test_a_late_registration_displaces_nobody_although_the_clock_has_since_been_set_back(
    present, earlier
):
    bench = Bench(rules())
    bench.node("a", heartbeat=5)
    bench.run("train")
    hello(bench, "a", "boot", ago=present)
    hello(bench, "a", "never heard of", ago=earlier)
    assert (bench.where("train"), bench.job("train").epoch) == (("running", "a"), 1)


@pytest.mark.parametrize("behind", [600, -600])
def test_a_busy_node_that_boots_with_a_wrong_clock_loses_its_jobs_once_it_is_silent(behind):
    bench = Bench(rules())
    bench.node("a", heartbeat=5)
    bench.run("train")
    bench.node("b")
    info = hello(bench, "a", "second", ago=behind)
    bench.wait(25)
    assert bench.job("train").epoch == 1
    bench.give(Heartbeat(node="a", incarnation=info.incarnation, at=bench.now - behind))
    assert bench.commands(Reregister)
    hello(bench, "a", "second", ago=behind)
    assert (bench.job("train").state, bench.job("train").epoch) == ("running", 2)


def test_a_node_that_boots_with_its_clock_set_back_is_believed_by_its_heartbeats():
    bench = Bench(rules())
    bench.node("a", heartbeat=5)
    info = hello(bench, "a", "second", ago=86400)
    bench.wait(25)
    bench.give(Heartbeat(node="a", incarnation=info.incarnation, at=bench.now - 86400))
    assert bench.commands(Reregister)
    hello(bench, "a", "second", ago=86400)
    assert bench.node_state("a") == "ready"


def test_a_boot_that_was_wrongly_displaced_gets_its_name_back():
    bench = Bench(rules())
    bench.node("a", heartbeat=5)
    hello(bench, "a", "earlier, by a clock that was ahead", ago=-600)
    bench.wait(25)
    bench.beat("a")
    assert bench.commands(Reregister)
    hello(bench, "a", "boot")
    assert bench.node_state("a") == "ready"


def test_a_copy_that_turns_up_is_stopped_however_soon_its_ended_job_expires():
    bench = Bench(rules(rest="retention: {max_age: 1m}"))
    bench.node("a")
    uid = bench.run("train")
    member = bench.commands(Prepare)[0].member
    bench.slow = lambda command: True
    bench.ask_node("fence", "a")
    bench.ask("cancel", "train")
    bench.wait(600)
    stops = bench.beat("a", members=[MemberHeartbeat(member=member)]).commands
    assert [(type(each), each.member) for each in stops] == [(Stop, member)]
    bench.wait(3600)
    assert uid not in bench.core.fleet.jobs


def test_the_number_that_was_looked_under_in_vain_is_swept_when_the_other_is_found():
    bench = Bench(rules())
    bench.node("a", watches=True)
    bench.node("b")
    bench.run("train", node="a")
    bench.slow = lambda command: command.node == "a" or isinstance(command, Find)
    bench.ask("checkpoint", "train")
    bench.write(bench.commands(Save)[-1])
    bench.ask_node("fence", "a")
    bench.wait(3)
    find = bench.commands(Find)[-1]
    bench.answer(find)
    assert bench.serials("train") == [find.checkpoint]
    assert find.also not in bench.commands(Prune)[-1].keep


def test_a_leader_whose_clock_is_behind_still_takes_up_the_save_that_it_finds():
    bench = Bench(rules())
    bench.node("a")
    bench.node("b")
    bench.run("train", node="a")
    bench.now -= 10
    bench.restart()
    bench.slow = lambda command: isinstance(command, Save)
    bench.notify("spot.reclaim", node="a")
    image = bench.write(bench.unanswered[0])
    bench.notify("node.lost", node="a")
    assert bench.serials("train") == [image.checkpoint]


def test_the_half_written_image_of_a_lost_node_is_swept_once_it_has_been_looked_for():
    bench = Bench(rules())
    bench.node("a", heartbeat=5)
    bench.node("b")
    bench.run("train", node="a")
    bench.slow = lambda command: command.node == "a"
    bench.ask("checkpoint", "train")
    bench.wait(30)
    bench.ask_node("fence", "a")
    assert bench.commands(Save)[-1].serial not in bench.commands(Prune)[-1].keep


@pytest.mark.parametrize(
    ("noticed", "code", "where"),
    [
        (True, 143, ("running", "b")),
        (True, 137, ("running", "b")),
        (True, 1, ("running", "b")),
        (False, 143, ("failed", "a")),
    ],
)
def test_a_job_killed_by_the_shutdown_that_was_announced_falls_back(noticed, code, where):
    bench = Bench(rules())
    bench.node("a")
    bench.node("b")
    bench.run("train", node="a")
    bench.ask("checkpoint", "train")
    bench.fail = lambda command: BLINK if is_save(command) else None
    if noticed:
        bench.notify("spot.reclaim", 120, node="a")
    bench.report("train", Phase.EXITED, exit_code=code)
    assert bench.where("train") == where


@pytest.mark.parametrize("again", ["boot", "node.ready", "uncordon"])
def test_a_job_that_was_told_to_leave_a_node_may_return_once_that_is_fit_again(again):
    bench = Bench(rules())
    bench.node("a")
    bench.run("train")
    bench.notify("job.preempt", job="train")
    assert bench.refusals("train") == {"a": "leaving"}
    if again == "boot":
        bench.node("a", boot_id="next")
    elif again == "uncordon":
        bench.ask_node("uncordon", "a")
    else:
        bench.notify(again, node="a")
    assert bench.where("train") == ("running", "a")


@pytest.mark.parametrize("verb", ["checkpoint", "move"])
def test_a_job_that_is_still_being_activated_cannot_be_asked_to_save(verb):
    bench = Bench(rules())
    for name in "abc":
        bench.node(name)
    bench.run("train", node="a")
    bench.slow = lambda command: isinstance(command, Activate)
    bench.notify("spot.reclaim", node="a")
    outcome = bench.outcomes[bench.ask(verb, "train")]
    assert (outcome.ok, outcome.message) == (False, "train is restoring, not running")


def test_a_suspend_whose_node_is_lost_in_mid_save_is_no_success():
    bench = Bench(rules())
    bench.node("a")
    bench.run("train")
    bench.slow = is_save
    ticket = bench.ask("suspend", "train")
    bench.notify("node.lost", node="a")
    assert bench.where("train") == ("suspended", None)
    assert not bench.outcomes[ticket].ok


def test_a_node_is_not_said_to_take_jobs_again_while_something_else_closes_it():
    bench = Bench(rules())
    bench.node("a")
    bench.ask_node("cordon", "a")
    bench.notify("node.ready", node="a")
    assert bench.decisions[-1].message == "node.ready: it still takes no jobs, as it is cordoned"
