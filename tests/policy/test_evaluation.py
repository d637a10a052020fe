import pytest

from decamp.events.api import Pause
from decamp.events.commands import Save
from decamp.events.notices import Notice
from decamp.events.reports import Failure, Phase
from decamp.policy.core import Reloaded, ReloadFailed
from decamp.rules import parse_rules
from support.core import GB, Bench, is_save, rules

DAY = 86400


def fleet(*lines, rest="", jobs=1):
    bench = Bench(rules(*lines, rest=rest))
    bench.node("a", parallel_saves=100)
    bench.node("b")
    for number in range(jobs):
        bench.run(f"job{number}", node="a")
    return bench


def test_a_condition_that_trips_is_shown_and_the_next_rule_rescues():
    bench = fleet(
        """name: picky, on: spot.reclaim, when: "job.labels['team'] == 'x'", do: ignore"""
    )
    bench.notify("spot.reclaim", node="a")
    assert bench.where("job0") == ("running", "b")
    (passed,) = bench.story("job0", "ruled")[0].reasons
    assert (passed.about, passed.code) == ("picky", "error") and "team" in passed.message
    assert bench.query().rules.errors == {"picky": 1}


def test_an_ignored_job_is_named_as_left_behind():
    bench = fleet("name: leave, on: spot.reclaim, do: ignore")
    outcome = bench.outcomes[bench.notify("spot.reclaim", node="a")]
    assert outcome.ok and outcome.jobs[0].left_behind and "leave" in outcome.jobs[0].message


def test_maintenance_weeks_away_moves_nothing_and_closes_nothing_until_its_time():
    bench = fleet()
    assert bench.outcomes[bench.notify("node.maintenance", 14 * DAY, node="a")].ok
    bench.restart()
    bench.wait(14 * DAY - 1801)
    assert (bench.node_state("a"), bench.job("job0").node) == ("ready", "a")
    bench.wait(2)
    assert (bench.node_state("a"), bench.job("job0").node) == ("draining", "b")


def test_a_cancel_withdraws_its_own_notice_only():
    bench = fleet()
    bench.notify("node.maintenance", DAY, node="a", id="first")
    bench.notify("node.maintenance", 2 * DAY, node="a", id="second")
    bench.notify("notice.cancel", node="a", id="first")
    bench.wait(1.5 * DAY)
    assert bench.job("job0").node == "a"
    bench.wait(0.5 * DAY)
    assert bench.job("job0").node == "b"


def test_a_cancel_that_overtakes_its_notice_still_counts():
    bench = fleet()
    bench.notify("notice.cancel", node="a", id="x")
    bench.notify("node.drain", node="a", id="x")
    assert (bench.node_state("a"), bench.job("job0").node) == ("ready", "a")


def test_a_checkpoint_rule_saves_once_for_each_event():
    bench = fleet()
    for identity in ("x", "x", None, "y"):
        assert bench.outcomes[bench.notify("spot.rebalance", node="a", id=identity)].ok
        bench.wait(1)
    assert [each.final for each in bench.commands(Save)] == [False, False]
    bench.wait(3601)
    assert bench.node_state("a") == "ready"


def test_a_custom_notice_concerns_the_jobs_that_are_there():
    bench = fleet("name: night, on: custom.night, do: suspend")
    assert bench.outcomes[bench.notify("custom.night", node="a")].ok
    assert bench.job("job0").state == "suspended"
    bench.ask("resume", "job0", to="a")
    assert bench.where("job0") == ("running", "a")


def test_a_condition_on_the_time_is_looked_at_again():
    bench = fleet(
        "name: soon, on: node.drain, when: now - event.since > duration('10m'), do: migrate",
        "name: not-yet, on: node.drain, do: ignore",
    )
    bench.notify("node.drain", node="a")
    bench.wait(590)
    assert bench.job("job0").node == "a"
    bench.wait(30)
    assert bench.job("job0").node == "b"


def test_a_restart_rule_backs_off_in_a_crash_loop():
    bench = fleet("name: again, on: job.failed, when: event.exit_code == 3, do: restart")
    for delay in (0, 1, 3, 7):
        bench.report("job0", Phase.EXITED, exit_code=3)
        assert bench.job("job0").state == ("waiting" if delay else "running")
        bench.wait(delay)
    assert len(bench.story("job0", "cold_start")) == 4


def test_a_reload_keeps_timers_and_a_failed_one_keeps_the_rules():
    slow = "name: slow, on: node.drain, for: 100s, do: migrate"
    bench = fleet(slow)
    bench.notify("node.drain", node="a")
    bench.wait(60)
    bench.give(Reloaded(parse_rules(rules("name: new, on: custom.x, do: ignore", slow))))
    bench.give(ReloadFailed("rules.yaml:3:5: a mistake"))
    assert "new" in bench.query().rules.names and "a mistake" in bench.query().rules.reload_error
    bench.wait(41)
    assert bench.job("job0").node == "b"


def test_every_counts_running_time():
    bench = fleet("name: often, every: 100s, do: checkpoint")
    bench.slow = is_save
    bench.wait(100)
    bench.finish(30)
    bench.wait(99)
    assert (len(bench.commands(Save)), bench.job("job0").work_at_risk) == (1, 99)
    bench.wait(1)
    assert len(bench.commands(Save)) == 2


def final_saves(bench):
    return [save for save in bench.commands(Save) if save.final]


def auto_interval(size, losses, warned=False):
    bench = Bench()
    bench.node("home", capacity="spot")
    for number in range(losses):
        bench.node(f"n{number}", capacity="spot")
        bench.run(f"gone{number}", node=f"n{number}")
        if warned:
            bench.notify("spot.reclaim", node=f"n{number}")
        bench.notify("node.lost", node=f"n{number}")
        bench.ask("cancel", f"gone{number}")
    bench.run("job", size=size)
    bench.slow = is_save
    bench.wait(60)
    bench.finish(size / GB)  # The early save, which is measured.
    began = bench.now
    bench.wait(4000)
    return bench.story("job", "save")[1].at.timestamp() - began


def test_every_auto_follows_the_cost_and_the_losses_that_gave_no_warning():
    calm = auto_interval(10 * GB, 0)
    assert auto_interval(40 * GB, 0) == pytest.approx(2 * calm, rel=0.05)
    assert auto_interval(10 * GB, 8) == pytest.approx(calm / 3, rel=0.05)
    assert auto_interval(10 * GB, 8, warned=True) == pytest.approx(calm, rel=0.01)


@pytest.mark.parametrize(("budget", "at_once"), [("2", 2), ("1%", 1), ("50%", 3)])
def test_the_budget_paces_voluntary_moves(budget, at_once):
    bench = fleet(rest=f"budgets: {{moves_at_once: {budget}}}", jobs=6)
    bench.slow = is_save
    ticket = bench.notify("node.drain", node="a")
    while bench.unanswered:
        assert len(bench.unanswered) <= at_once
        assert len(bench.commands(Save)) >= at_once
        bench.finish()
    assert bench.outcomes[ticket].ok and len(final_saves(bench)) == 6


@pytest.mark.parametrize(
    "act",
    [
        lambda bench: bench.notify("spot.reclaim", node="a"),
        lambda bench: bench.notify("node.maintenance", 600, node="a"),
        lambda bench: bench.notify("gpu.fault", node="a", xid=79),
        lambda bench: bench.ask_node("drain", "a"),
        lambda bench: [bench.ask("move", name) for name in ("job0", "job1")],
    ],
)
def test_no_brake_holds_back_a_rescue_or_a_manual_command(act):
    bench = fleet(rest="budgets: {moves_at_once: 1, min_run_time: 1h}", jobs=2)
    bench.request(Pause, paused=True)
    bench.notify("node.drain", node="a")
    assert bench.commands(Save) == []
    act(bench)
    assert [bench.job(name).node for name in ("job0", "job1")] == ["b", "b"]


def test_pause_and_min_run_time_hold_a_move_but_not_the_periodic_checkpoints():
    bench = fleet("name: often, every: 100s, do: checkpoint", rest="budgets: {min_run_time: 5m}")
    bench.request(Pause, paused=True)
    bench.notify("node.drain", node="a")
    assert "min_run_time" in bench.job("job0").reason
    bench.wait(450)
    assert "paused" in bench.job("job0").reason and len(bench.commands(Save)) == 5
    bench.request(Pause, paused=False)
    assert bench.job("job0").node == "b"


def test_a_storm_trips_the_breaker_until_it_has_rested():
    bench = fleet(rest="budgets: {breaker: {moves: 3, within: 10m, rest: 30m}}", jobs=5)
    bench.notify("node.drain", node="a")
    assert len(final_saves(bench)) == 3 and "breaker" in bench.query().brake
    bench.wait(1801)
    assert len(final_saves(bench)) == 5 and bench.query().brake is None


def test_a_plan_tells_the_real_decision_and_changes_nothing():
    bench = fleet()
    before = bench.query()
    plan = bench.query("plan", notice=Notice(kind="spot.reclaim", node="a")).decisions
    assert [each.message for each in plan if each.event in ("ruled", "placed")] == [
        "rule default-spot-reclaim says migrate",
        "would go to b",
    ]
    assert bench.query() == before and bench.give().records == {}


def test_a_plan_places_a_job_that_waits_its_turn_by_the_method_that_will_save_it():
    bench = Bench(rules())
    bench.node("a", 2)
    bench.node("b", 2, driver="590.48")
    for name in ("one", "two"):
        bench.run(name, node="a", gpus=1, method="application")
    plan = bench.query("plan", notice=Notice(kind="spot.reclaim", node="a")).decisions
    assert [each.message for each in plan[-2:]] == ["would go to b", "would go to b"]


def test_the_history_tells_of_a_rule_that_was_edited_while_its_notice_stood():
    bench = fleet("name: mine, on: node.drain, do: ignore")
    bench.notify("node.drain", node="a")
    bench.give(Reloaded(parse_rules(rules("name: mine, on: node.drain, do: migrate"))))
    told = [each.message for each in bench.story("job0", "ruled")]
    assert told == ["rule mine says ignore", "rule mine says migrate"]


@pytest.mark.parametrize("kind", ["custom.heat", "job.preempt", "spot.rebalance"])
def test_a_notice_does_not_lapse_before_the_time_that_its_rule_promised(kind):
    bench = fleet(f"name: patient, on: {kind}, for: 2h, do: migrate")
    bench.notify(kind, node="a")
    bench.wait(7199)
    assert bench.where("job0") == ("running", "a")
    bench.wait(2)
    assert bench.where("job0") == ("running", "b")


def test_earlier_failures_to_save_do_not_put_off_a_rule_whose_time_has_come():
    bench = fleet(
        "name: often, every: 1m, do: checkpoint",
        "name: late, on: node.maintenance, before: 1m, do: migrate",
    )
    bench.fail = lambda command: Failure(code="busy", message="no") if is_save(command) else None
    bench.notify("node.maintenance", 3000, node="a")
    bench.wait(2939)
    bench.fail = lambda command: None
    bench.wait(2)
    assert bench.where("job0") == ("running", "b")


def test_a_drain_by_hand_does_not_wait_for_the_date_of_a_scheduled_one():
    bench = fleet("name: timely, on: node.drain, before: 10m, do: migrate")
    bench.notify("node.drain", 3 * DAY, node="a")
    ticket = bench.ask_node("drain", "a")
    assert bench.outcomes[ticket].ok
    assert (bench.node_state("a"), bench.where("job0")) == ("draining", ("running", "b"))


def test_a_resume_heeds_the_restore_of_the_rule_that_suspended_and_a_second_one_does_not():
    bench = fleet(
        "name: park, on: custom.power, do: suspend,"
        """ restore: {require: "target.name != node.name && target.capacity == 'spot'"}"""
    )
    bench.notify("custom.power", node="a")
    bench.restart()
    ticket = bench.ask("resume", "job0")
    assert not bench.outcomes[ticket].ok
    assert bench.refusals("job0") == {"a": "require", "b": "require"}
    ticket = bench.ask("resume", "job0")
    assert bench.outcomes[ticket].ok


def test_an_every_rule_that_trips_after_a_reload_is_journalled_as_told():
    bench = fleet()
    tripping = """name: picky, every: 1h, when: "job.labels['x'] == 'y'", do: checkpoint"""
    bench.rules = parse_rules(rules(tripping))
    bench.give(Reloaded(bench.rules))
    bench.restart()
    assert len(bench.story("job0", "ruled")) == 1


def test_a_withdrawn_notice_counts_again_when_it_is_rescheduled_and_can_be_withdrawn_again():
    bench = fleet()
    for due in (DAY, 2 * DAY):
        bench.notify("node.maintenance", due, node="a", id="m")
        assert len(bench.query().nodes[0].notices) == 1
        bench.notify("notice.cancel", node="a", id="m")
        bench.notify("node.maintenance", due + 5, node="a", id="m")
        assert bench.query().nodes[0].notices == ()
        assert bench.decisions[-1].event == "repeat"
    bench.notify("node.maintenance", 60, node="a", id="m")
    assert bench.where("job0") == ("running", "b")
