"""Rules that act on a job's state."""

import pytest

from decamp.events.api import Pause
from decamp.events.commands import Activate, Listen, Prepare, Save, Stop
from decamp.events.model import SAVE_AND_EXIT, Server
from decamp.events.reports import ListenerState, Phase
from decamp.policy.core import Reloaded
from decamp.rules import parse_rules
from support.core import GB, Bench, is_save, rules

PARK = "name: park, while: \"job.idle_time > duration('30m')\", do: suspend"
TO_SPOT = "name: to-spot, while: \"node.capacity == 'on-demand'\", for: 10m, do: migrate"


def idle(bench, name, seconds=1801):
    bench.uses(name, idle_time=seconds)
    bench.wait(61)


def listeners(bench, node):
    return [each for each in bench.commands(Listen) if each.node == node][-1].listeners


@pytest.fixture
def parked():
    bench = Bench("packs: [park-idle]")
    for name in "ab":
        bench.node(name, 1, address=f"{name}.example")
    bench.uid = bench.run("notebook", gpus=1, node="a", server=Server(port=8888))
    idle(bench, "notebook")
    return bench


def knock(bench, node="a", **fields):
    bench.beat(node, listeners=[ListenerState(job=bench.uid, waiting=True, **fields)])


def test_an_idle_job_is_suspended_and_a_busy_one_is_not():
    bench = Bench(rules(PARK))
    bench.node("a")
    bench.run("job")
    idle(bench, "job", 1799)
    bench.wait(7200)
    assert bench.job("job").state == "running"
    idle(bench, "job")
    assert (bench.job("job").state, bench.job("job").wakes_on) == ("suspended", None)
    assert "`job.idle_time > duration('30m')` is true" in bench.story("job", "ruled")[-1].message


def test_a_job_that_is_used_during_a_save_is_not_suspended_after_it():
    bench = Bench(rules(PARK))
    bench.node("a")
    bench.run("job")
    bench.slow = is_save
    bench.request(Pause, paused=True)
    bench.uses("job", idle_time=1801)
    bench.ask("checkpoint", "job")
    bench.uses("job", idle_time=0)
    bench.finish(1)
    bench.request(Pause, paused=False)
    assert [each.final for each in bench.commands(Save)] == [False]


def test_the_packs_park_only_what_can_be_woken():
    bench = Bench("packs: [park-idle]")
    bench.node("a")
    bench.run("batch")
    idle(bench, "batch")
    assert bench.job("batch").state == "running"


def test_status_says_that_a_job_wakes_only_while_its_node_holds_the_port(parked):
    def shown(**state):
        parked.beat("a", listeners=[ListenerState(job=parked.uid, **state)])
        return parked.job("notebook").wakes_on, *parked.job("notebook").warnings

    assert shown() == (None,)
    wakes_on, warning = shown(problem="its port is taken")
    assert wakes_on is None and warning.endswith("on a, its port is taken")
    assert shown(bound=True) == ("a.example:8888",)


def test_a_client_wakes_a_parked_server_where_it_was(parked):
    assert [(it.port, it.bind, it.endpoint) for it in listeners(parked, "a")] == [
        (8888, True, None)
    ]
    parked.restart()
    del parked.sent[:]
    knock(parked)
    assert parked.where("notebook") == ("running", "a")
    freed, prepare = parked.sent[:2]
    assert (freed.listeners[0].bind, type(prepare)) == (False, Prepare)
    assert listeners(parked, "a")[0].endpoint == "a.example:8888"


@pytest.mark.parametrize(("local", "where"), [(False, ("running", "b")), (True, ("waiting", None))])
def test_it_wakes_elsewhere_only_if_the_client_can_be_passed_on(parked, local, where):
    parked.run("other", gpus=1, node="a")
    knock(parked, local=local)
    assert parked.where("notebook") == where
    (listener,) = listeners(parked, "a")
    assert (listener.bind, listener.endpoint) == (True, None if local else "b.example:8888")


def test_its_port_is_kept_until_it_ends(parked):
    parked.run("rival", node="a", server=Server(port=8888))
    assert parked.refusals("rival") == {"a": "port_busy"}
    parked.ask("cancel", "notebook")
    assert listeners(parked, "a") == ()
    assert parked.where("rival") == ("running", "a")


def test_suspended_by_hand_it_no_longer_wakes(parked):
    assert parked.outcomes[parked.ask("suspend", "notebook")].ok
    knock(parked)
    assert (parked.job("notebook").state, listeners(parked, "a")) == ("suspended", ())


def test_a_server_that_people_use_is_parked_as_often_as_it_is_idle(parked):
    for _ in range(6):
        knock(parked)
        idle(parked, "notebook")
        assert parked.job("notebook").state == "suspended"


def test_night_jobs_run_only_at_night_for_days_on_end():
    night = "now.getHours('UTC') >= 19 || now.getHours('UTC') < 7"
    bench = Bench(
        rules(
            f'name: nights, while: "{night}", do: resume',
            f'name: days, while: "!({night})", do: suspend',
        )
    )
    bench.now -= bench.now % 86400 - 300
    bench.node("a")
    bench.run("job")
    for hour in range(72):
        assert (bench.job("job").state == "running") == (not 7 <= hour % 24 < 19), hour
        bench.wait(3600)


def test_rules_that_contradict_each_other_do_not_make_a_job_flap():
    bench = Bench(
        rules("name: a, while: 'true', do: suspend", "name: b, while: 'true', do: resume")
    )
    bench.node("a")
    bench.run("job")
    bench.wait(3 * 86400)
    assert len(bench.commands(Activate)) <= 16
    assert "left alone until" in bench.job("job").reason


def test_for_begins_anew_when_the_condition_lapses_but_not_after_a_save_or_a_restart():
    bench = Bench(rules("name: hung, while: job.gpu_utilization < 5, for: 10m, do: suspend"))
    bench.node("a", 1)
    bench.run("job", gpus=1)
    bench.wait(500)
    bench.uses("job", gpu_utilization=80)
    bench.wait(61)
    bench.uses("job", gpu_utilization=0)
    bench.wait(400)
    bench.ask("checkpoint", "job")
    bench.restart()
    assert bench.job("job").state == "running"
    bench.wait(261)
    assert bench.job("job").state == "suspended"


def test_a_job_that_becomes_busy_during_a_save_is_not_suspended_by_it():
    bench = Bench(rules(f"{PARK}, for: 5m"))
    bench.node("a")
    bench.run("job")
    idle(bench, "job")
    bench.slow = is_save
    bench.ask("checkpoint", "job")
    bench.uses("job", idle_time=0)
    bench.finish(600)
    assert bench.job("job").state == "running"


def test_an_ignore_shields_a_job_from_the_rules_after_it():
    bench = Bench(rules("name: keep, while: job.priority > 50, do: ignore", PARK))
    bench.node("a")
    for name, priority in (("kept", 90), ("parked", 10)):
        bench.run(name, priority=priority)
        idle(bench, name)
    assert [job.state for job in bench.query().jobs] == ["running", "suspended"]


def test_a_checkpoint_is_taken_once_each_time_that_it_becomes_true():
    bench = Bench(rules(PARK.replace("suspend", "checkpoint")))
    bench.node("a")
    bench.run("job")
    for seconds in (1801, 4000, 0, 1801):
        idle(bench, "job", seconds)
    assert len(bench.commands(Save)) == 2


def test_a_pause_holds_both_ways_and_a_removed_rule_no_longer_acts():
    bench = Bench(rules(PARK, "name: back, while: \"job.suspended_by == 'hand'\", do: resume"))
    bench.node("a")
    bench.run("idle")
    bench.run("resting")
    bench.request(Pause, paused=True)
    bench.ask("suspend", "resting")
    idle(bench, "idle")
    assert [job.state for job in bench.query().jobs] == ["running", "suspended"]
    bench.give(Reloaded(parse_rules(rules("name: back, while: 'true', do: resume"))))
    bench.request(Pause, paused=False)
    assert [job.state for job in bench.query().jobs] == ["running", "running"]


@pytest.mark.parametrize("proof", ["true", "false"])
def test_a_job_returns_to_spot_once_a_node_is_reserved_and_stays(proof):
    bench = Bench(rules(TO_SPOT, rest=f"proof: {proof}"))
    bench.node("dear", 1)
    bench.node("also-dear", 1)
    for name in "xy":
        bench.run(name, gpus=1)
    bench.wait(3600)
    assert bench.commands(Save) == []
    assert "no node that it should move to has room" in bench.job("x").reason
    bench.node("cheap", 1, capacity="spot")
    bench.wait(86400)
    assert sorted(job.node for job in bench.query().jobs)[-2:] in (
        ["also-dear", "cheap"],
        ["cheap", "dear"],
    )
    assert len([each for each in bench.commands(Save) if each.final]) == 1


def test_a_move_whose_target_falls_through_goes_back():
    bench = Bench("packs: back-to-spot\nproof: false")
    bench.node("dear", 1)
    bench.run("job", gpus=1)
    bench.node("cheap", 1, capacity="spot")
    bench.slow = is_save
    bench.wait(601)
    bench.notify("spot.reclaim", 120, node="cheap")
    bench.finish(1)
    assert bench.where("job") == ("running", "dear")


def test_a_job_does_not_move_where_it_could_not_be_rescued_in_time():
    bench = Bench(rules(TO_SPOT))
    bench.node("dear", 1)
    bench.run("huge", 500 * GB, gpus=1)
    bench.node("cheap", 1, capacity="spot")
    bench.wait(3600)
    assert bench.commands(Save) == []


def test_a_rule_on_price_moves_a_job_only_to_where_it_is_false():
    bench = Bench(rules("name: thrift, while: node.price > 2.0, do: migrate"))
    bench.node("dear", price=4)
    bench.run("job")
    bench.node("less-dear", price=3)
    bench.wait(600)
    assert bench.where("job") == ("running", "dear")
    bench.node("cheap", price=1)
    bench.wait(31)
    assert bench.where("job") == ("running", "cheap")


def test_one_spot_node_is_found_in_a_large_fleet():
    bench = Bench(rules(TO_SPOT))
    for number in range(150):
        bench.node(f"n{number}", 1)
    bench.run("job", gpus=1)
    bench.node("cheap", 1, capacity="spot")
    bench.wait(900)
    assert bench.where("job") == ("running", "cheap")


def test_a_job_that_has_ended_is_left_alone():
    bench = Bench(rules("name: back, while: 'true', do: resume"))
    bench.node("a")
    bench.run("job")
    bench.ask("checkpoint", "job")
    bench.report("job", Phase.EXITED, exit_code=1)
    bench.wait(600)
    assert bench.job("job").state == "failed"


@pytest.fixture
def exits_to_save():
    def start(*lines):
        bench = Bench(rules(*lines, rest="proof: false"))
        bench.node("a", features={SAVE_AND_EXIT})
        bench.run("job", saves_and_exits=True, signal="TERM", method="application")
        return bench

    return start


@pytest.mark.parametrize(("condition", "most"), [("true", 1), ("job.run_time > duration('1m')", 6)])
def test_checkpoints_do_not_make_a_job_that_exits_to_save_flap(exits_to_save, condition, most):
    bench = exits_to_save(f'name: keep, while: "{condition}", do: checkpoint')
    bench.wait(3600)
    assert 1 <= len(bench.commands(Save)) <= most


def test_a_save_for_which_a_job_exits_does_not_begin_for_anew(exits_to_save):
    bench = exits_to_save(
        "name: often, every: 4m, do: checkpoint", "name: park, while: 'true', for: 10m, do: suspend"
    )
    bench.wait(601)
    assert bench.job("job").state == "suspended"


def test_a_gang_keeps_its_place_in_the_budget_while_its_last_members_stop():
    move = "name: move, while: \"job.run_time > duration('1h')\", do: migrate"
    bench = Bench(rules(move, rest="proof: false\nbudgets: {moves_at_once: 1}"))
    for name in "abcde":
        bench.node(name)
    bench.run("gang", members=2, method="application")
    bench.wait(120)
    bench.run("single")
    bench.slow = lambda command: isinstance(command, Stop)
    bench.wait(3700)
    assert bench.job("gang").state == "restoring"
    assert bench.commands(Save, "single") == []


def test_a_move_does_not_take_room_before_the_queue_has_been_offered_it():
    bench = Bench(rules(TO_SPOT, rest="proof: false"))
    bench.node("dear", 1)
    bench.node("cheap", 1, capacity="spot")
    bench.run("brief", gpus=1, node="cheap")
    bench.run("mover", gpus=1, priority=1)
    bench.run("urgent", gpus=1, priority=90)
    bench.wait(599)
    bench.now += 1
    bench.report("brief", Phase.EXITED, exit_code=0)
    assert bench.where("urgent") == ("running", "cheap")
    assert bench.commands(Save) == []
