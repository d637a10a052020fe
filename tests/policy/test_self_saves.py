"""When a job saves itself through an adapter or by exiting, and when it gets SIGTERM."""

import pytest

from decamp.events.commands import Prepare, Save, Stop
from decamp.events.model import SAVE_AND_EXIT
from decamp.events.reports import Failure, Phase
from decamp.events.unsupported import refusal_for
from support.core import Bench, is_save, rules

TRAINER = "Trainer 5.0.0"
NCCL = (refusal_for("nccl_p2p"),)
EXITS = {"saves_and_exits": True, "signal": "TERM", "gpus": 1}
CRASHED = Failure(code="exited_on_signal", message="it exited with code 1")


def fleet(source=None, **second):
    bench = Bench(source)
    bench.node("a", 1, features={SAVE_AND_EXIT})
    bench.node("b", 1, features={SAVE_AND_EXIT}, **second)
    return bench


def methods(bench):
    return [each.method for each in bench.commands(Save)]


def training(bench, **usage):
    bench.run("job", node="a", gpus=1, adapters=True)
    bench.uses("job", adapter=TRAINER, **usage)


def test_a_job_with_an_adapter_is_frozen_as_a_rule():
    training(bench := fleet(rules()))
    assert (bench.job("job").method, bench.job("job").adapter) == ("criu", TRAINER)
    bench.notify("spot.reclaim", node="a")
    assert methods(bench) == ["criu"]


def test_nccl_ranks_save_themselves_and_nothing_warns_of_that():
    training(bench := fleet(rules()), refusals=NCCL)
    job = bench.job("job")
    assert (job.method, job.warnings) == ("application", ())
    assert "NCCL" in job.method_reason
    bench.restart()
    assert bench.job("job").adapter == TRAINER
    bench.uses("job", adapter=TRAINER, refusals=NCCL)
    bench.notify("spot.reclaim", node="a")
    assert (methods(bench), bench.where("job")) == (["application"], ("running", "b"))


def test_a_rescue_that_had_no_method_goes_on_as_soon_as_training_begins():
    bench = fleet(rules())
    bench.run("job", node="a", gpus=1, adapters=True)
    bench.uses("job", refusals=NCCL)
    bench.notify("spot.reclaim", node="a", deadline=3000)
    bench.wait(1000)
    assert (methods(bench), bench.job("job").method) == ([], None)
    bench.uses("job", refusals=NCCL, adapter=TRAINER)
    assert bench.where("job") == ("running", "b")


def test_an_adapter_gives_periodic_checkpoints_without_root():
    bench = Bench()
    bench.node("a", 1, host={"criu": None})
    training(bench)
    bench.wait(600)
    assert set(methods(bench)) == {"application"}


def test_an_adapter_crosses_a_driver_upgrade():
    training(bench := fleet(driver="590.10"))
    bench.notify("driver.upgrade", node="a", driver="590.10")
    bench.wait(900)
    assert (methods(bench)[-1], bench.where("job")) == ("application", ("running", "b"))


@pytest.mark.parametrize("target", [{"chip": "A100"}, {"driver": "590.10"}])
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_job_saves_itself_for_a_node_that_would_not_restore_it_frozen(target, by_hand):
    training(bench := fleet(rules(), **target))
    ticket = bench.ask("move", "job") if by_hand else bench.notify("spot.reclaim", node="a")
    assert bench.outcomes[ticket].ok
    assert (methods(bench), bench.where("job")) == (["application"], ("running", "b"))


def test_a_fitting_node_that_is_only_busy_is_waited_for():
    training(bench := fleet(rules()))
    bench.run("other", node="b", gpus=1)
    bench.node("c", 1, chip="A100")
    bench.notify("spot.reclaim", node="a")
    assert (methods(bench), bench.job("job").state) == (["criu"], "waiting")


def test_a_checkpoint_by_exiting_keeps_the_jobs_place_from_those_that_wait():
    bench = Bench(rules())
    bench.node("a", 1, features={SAVE_AND_EXIT})
    bench.run("job", **EXITS)
    bench.run("urgent", gpus=1, priority=99)
    assert bench.outcomes[bench.ask("checkpoint", "job")].ok
    assert [each.final for each in bench.commands(Save)] == [True]
    assert (bench.where("job"), bench.job("job").epoch) == (("running", "a"), 2)
    assert bench.commands(Prepare, "job")[-1].image.method == "application"
    assert bench.core.fleet.state.stats.moves == 0


def test_a_gang_that_exits_for_a_checkpoint_starts_again_where_it_was():
    bench = fleet(rules())
    bench.node("c", 1, features={SAVE_AND_EXIT})
    bench.run("job", members=2, **EXITS)
    nodes = bench.job("job").nodes
    assert bench.outcomes[bench.ask("checkpoint", "job")].ok
    job = bench.job("job")
    assert (job.state, job.nodes, job.epoch) == ("running", nodes, 2)


def test_a_standing_notice_makes_it_exit_once():
    bench = fleet(rules("name: bank, on: node.maintenance, do: checkpoint"))
    bench.run("job", node="a", **EXITS)
    bench.notify("spot.rebalance", node="a")
    bench.wait(60)
    assert (len(methods(bench)), bench.job("job").state) == (1, "running")


def test_it_is_not_made_to_exit_for_a_checkpoint_on_a_node_that_would_not_take_it_back():
    bench = fleet(rules())
    bench.run("job", node="a", **EXITS)
    bench.ask_node("cordon", "a")
    bench.ask("checkpoint", "job")
    assert (methods(bench), bench.job("job").epoch) == (["criu"], 1)


def test_it_is_left_to_get_going_before_its_first_checkpoint():
    bench = fleet()
    bench.run("job", node="a", **EXITS)
    bench.wait(590)
    assert methods(bench) == []
    bench.wait(3000)
    assert methods(bench) == ["application"]


def test_an_older_executor_is_not_given_such_a_job():
    bench = Bench()
    bench.node("a", 1)
    assert "upgrade decamp" in bench.outcomes[bench.run("job", **EXITS)].message


def crash_in_a_save(bench):
    bench.slow = is_save
    bench.ask("checkpoint", "job")
    bench.report("job", Phase.BROKEN, answered=bench.unanswered[-1].serial, failure=CRASHED)


def test_the_next_node_is_told_of_a_save_that_was_cut_short():
    bench = fleet(rules())
    bench.run("job", node="a", **EXITS)
    bench.ask("checkpoint", "job")
    crash_in_a_save(bench)
    bench.slow = lambda _: False
    bench.ask("checkpoint", "job")
    told = [each.after_broken_save for each in bench.commands(Prepare)]
    assert told == [False, False, True, False]


def test_a_node_that_saves_offline_may_have_been_lost_in_a_save():
    bench = Bench(rules())
    bench.node("a", 1, features={SAVE_AND_EXIT}, watches=True)
    bench.node("b", 1, features={SAVE_AND_EXIT})
    bench.run("job", node="a", **EXITS)
    bench.notify("node.lost", node="a")
    bench.wait(600)
    assert bench.commands(Prepare)[-1].after_broken_save


@pytest.mark.parametrize("ending", ["cut_short", "node_lost", None])
def test_a_save_that_a_restart_cuts_short_is_remembered_until_the_next_checkpoint(ending):
    anew, again = "name: a, on: job.preempt, do: restart", "name: b, on: job.failed, do: recover"
    bench = fleet(rules(anew, again))
    bench.run("job", node="a", **EXITS)
    bench.slow = lambda command: isinstance(command, Stop)
    bench.notify("job.preempt", job="job")
    if ending == "node_lost":
        bench.notify("node.lost", node="a")
    else:
        bench.report("job", Phase.STOPPED, own_save=ending)
    bench.wait(100)
    bench.report("job", Phase.BROKEN, failure=Failure(code="killed", message="it was killed"))
    bench.wait(100)
    bench.ask("checkpoint", "job")
    told = [each.after_broken_save for each in bench.commands(Prepare)]
    assert told == [False, bool(ending), bool(ending), False]


def test_accepting_the_files_overtakes_a_restore_that_is_being_tried_without():
    bench = fleet(rules())
    bench.run("job", node="a", **EXITS)
    bench.slow = lambda command: isinstance(command, Prepare) and not command.accept_files
    bench.ask("checkpoint", "job")
    assert bench.outcomes[bench.ask("resume", "job", accept_files=True)].ok


def test_a_job_whose_first_save_crashes_fails_rather_than_start_over_for_ever():
    bench = fleet(rules())
    bench.run("job", node="a", **EXITS)
    crash_in_a_save(bench)
    assert (bench.job("job").state, bench.job("job").reason) == ("failed", CRASHED.message)


@pytest.mark.parametrize(
    ("kind", "action", "grace"),
    [("node.drain", "restart", 7), ("node.drain", "recover", 0), ("gpu.fault", "restart", 0)],
)
def test_only_a_sound_job_that_is_restarted_gets_its_grace(kind, action, grace):
    bench = fleet(rules(f"name: stop, on: {kind}, do: {action}"))
    bench.run("job", node="a", gpus=1, grace=7)
    bench.wait(3600)
    bench.notify(kind, node="a")
    bench.ask("cancel", "job")
    assert [each.grace for each in bench.commands(Stop)] == [grace, 7]
