"""Jobs of lower priority yield to one that waits."""

import pytest

from decamp.events.api import Pause
from decamp.events.commands import Drill, Prepare, Save, Stop
from decamp.events.model import Server
from decamp.events.reports import Failure, FailureKind, Phase
from support.core import GB, Bench, is_save, rules

YIELD = "name: make-room, on: job.blocking, do: yield"
ROOMY = "budgets: {moves_at_once: 10}\n"


@pytest.fixture
def bench():
    return Bench(rules(YIELD, rest=ROOMY))


def states(bench):
    return {job.name: job.node or job.state for job in bench.query().jobs}


def stopped(bench):
    uids = {each.member.job for each in bench.commands(Save) if each.final}
    return {job.name for job in bench.query().jobs if job.uid in uids}


def test_nothing_yields_by_default():
    bench = Bench()
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    bench.run("urgent", gpus=1, priority=1000)
    bench.wait(3600)
    assert states(bench) == {"small": "a", "urgent": "pending"}


def test_a_job_yields_and_comes_back_by_itself_with_all_its_work():
    bench = Bench("packs: make-room")
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    bench.wait(600)
    ticket = bench.run("urgent", gpus=1, priority=90)
    assert bench.outcomes[ticket].ok
    bench.wait(7200)
    assert states(bench) == {"small": "waiting", "urgent": "a"}
    bench.report("urgent", Phase.EXITED, exit_code=0)
    assert bench.where("small") == ("running", "a")
    assert bench.story("small", "running")[-1].figures["lost"] == 0
    assert "says yield: urgent, of priority 90" in bench.story("small", "ruled")[-1].message


@pytest.mark.parametrize(
    ("small", "urgent"),
    [
        ({"priority": 90}, {}),
        ({"labels": {"decamp/yield": "never"}}, {}),
        ({}, {"gpus": 2}),
        ({}, {"gpus": 3}),
        ({}, {"cpus": 64}),
    ],
)
def test_no_job_is_stopped_unless_it_may_be_and_that_is_enough(small, urgent):
    bench = Bench("packs: [make-room]")
    bench.node("a", 2, cpus=8)
    bench.run("fixed", gpus=1, priority=99)
    bench.run("small", **{"gpus": 1, "priority": 1} | small)
    bench.run("urgent", **{"gpus": 1, "priority": 90} | urgent)
    bench.wait(3600)
    assert stopped(bench) == set()


@pytest.mark.parametrize(
    ("jobs", "asked", "victims"),
    [
        ([(1, 1, 100), (1, 1, 1), (2, 1, 5)], 1, {1}),
        ([(1, 1, 100), (1, 2, 1), (2, 3, 1)], 1, {0}),
        ([(1, 1, 1), (1, 1, 10), (2, 1, 2)], 2, {2}),
        ([(1, 1, 1), (1, 1, 1), (2, 1, 20)], 2, {0, 1}),
        ([(1, 1, 1), (1, 1, 5), (2, 1, 20)], 3, {0, 2}),
    ],
)
def test_the_cheapest_set_that_frees_enough_is_chosen(bench, jobs, asked, victims):
    bench.node("a", 4)
    for number, (gpus, priority, size) in enumerate(jobs):
        bench.run(f"j{number}", size * GB, gpus=gpus, priority=priority)
    bench.run("urgent", gpus=asked, priority=90)
    assert bench.job("urgent").state == "running"
    assert stopped(bench) == {f"j{number}" for number in victims}


def test_a_job_is_moved_where_there_is_room_which_joins_the_gaps(bench):
    for name in "ab":
        bench.node(name, 2)
        bench.run(f"on-{name}", gpus=1, node=name, size=GB if name == "a" else 9 * GB)
    bench.run("urgent", gpus=2, priority=90)
    assert states(bench) == {"on-a": "b", "on-b": "b", "urgent": "a"}


def test_a_move_is_preferred_to_sending_a_lesser_job_to_the_queue(bench):
    bench.node("a", 2)
    bench.node("b", 2)
    bench.run("movable", gpus=1, node="a", priority=40)
    bench.run("least", gpus=2, priority=1)
    bench.node("c", 2)
    bench.run("fixed", gpus=1, node="c", priority=99)
    bench.run("urgent", gpus=2, priority=90)
    assert states(bench) == {"movable": "c", "fixed": "c", "least": "b", "urgent": "a"}


@pytest.mark.parametrize("asked", [{"cpus": 3}, {"memory": 3 * GB}, {"server": Server(port=80)}])
def test_room_is_made_of_cpus_memory_and_ports_too(bench, asked):
    bench.node("a", cpus=4, memory=4 * GB)
    bench.run("bystander", priority=1)
    bench.run("small", priority=2, **asked)
    bench.run("urgent", priority=90, **asked)
    assert states(bench) == {"bystander": "a", "small": "waiting", "urgent": "a"}


def test_room_is_made_for_a_whole_gang_and_by_one(bench):
    gang = {"gpus": 1, "method": "application"}
    for name in "abc":
        bench.node(name, 1)
    bench.run("pair", members=2, priority=1, **gang)
    bench.run("single", gpus=1, priority=2)
    bench.run("too-large", members=4, priority=99, **gang)
    assert stopped(bench) == set()
    bench.run("urgent", members=3, priority=90, **gang)
    assert bench.job("urgent").state == "running"
    bench.ask("cancel", "urgent")
    assert [bench.job(name).state for name in ("pair", "single")] == ["running"] * 2


def test_two_waiting_jobs_do_not_count_on_the_same_victim(bench):
    bench.node("a", 3, parallel_saves=3)
    for name in "xyz":
        bench.run(name, gpus=1, priority=1)
        bench.ask("checkpoint", name)
        bench.ask("drill", name)
    bench.slow = is_save
    bench.run("first", gpus=1, priority=80)
    bench.run("second", gpus=1, priority=90)
    bench.wait(60)
    bench.restart()
    assert len(stopped(bench)) == 2
    assert bench.job("first").waits_for == "yield"
    assert bench.query().needs == ()
    while bench.unanswered:
        bench.finish()
    assert sorted(states(bench).values()) == ["a", "a", "a", "waiting", "waiting"]
    assert [bench.job(name).state for name in ("first", "second")] == ["running"] * 2


@pytest.mark.parametrize("trouble", ["save", "drill"])
def test_none_is_stopped_if_another_of_the_set_cannot_be_saved_or_restored(bench, trouble):
    bench.node("a", 2)
    bench.run("sound", gpus=1, priority=1)
    broken = bench.run("broken", gpus=1, priority=1)
    failure = Failure(code="criu_failed", message="no")
    if trouble == "save":
        bench.fail = lambda it: failure if is_save(it) and it.member.job == broken else None
    else:
        bench.damage = lambda it: (
            {it.images[0].checkpoint: failure} if isinstance(it, Drill) and it.job == broken else {}
        )
    bench.run("urgent", gpus=2, priority=90)
    bench.wait(3600)
    assert stopped(bench) == set()
    assert states(bench) == {"sound": "a", "broken": "a", "urgent": "pending"}


def test_a_job_that_no_node_could_take_back_does_not_yield(bench):
    bench.node("a", 1, memory=4 * GB)
    bench.run("swollen", gpus=1, priority=1, memory_used=5 * GB)
    bench.run("urgent", gpus=1, priority=90)
    assert stopped(bench) == set()


def test_it_is_called_off_when_the_waiting_job_finds_room_elsewhere(bench):
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    bench.slow = is_save
    bench.run("urgent", gpus=1, priority=90)
    bench.node("b", 1)
    bench.finish(5)
    bench.wait(600)
    assert states(bench) == {"small": "a", "urgent": "b"}
    assert stopped(bench) == set()


def test_room_that_is_being_freed_anyway_costs_no_other_job(bench):
    bench.node("a", 2)
    bench.run("cancelled", gpus=1, priority=99)
    bench.run("small", gpus=1, priority=1)
    bench.slow = lambda command: isinstance(command, Stop)
    bench.ask("cancel", "cancelled")
    bench.run("urgent", gpus=1, priority=90)
    bench.finish(20)
    assert (bench.job("urgent").state, stopped(bench)) == ("running", set())


@pytest.mark.parametrize(
    "text",
    [rules(f"{YIELD}, for: 10m"), rules(YIELD, rest="budgets: {min_run_time: 10m}")],
    ids=["for", "min_run_time"],
)
def test_a_rule_or_a_budget_can_put_it_off(text):
    bench = Bench(text)
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    bench.run("urgent", gpus=1, priority=90)
    bench.wait(599)
    assert bench.job("urgent").state == "pending"
    bench.wait(2)
    assert bench.job("urgent").state == "running"


def test_a_pause_holds_it_and_a_budget_of_one_lets_two_go_in_turn():
    bench = Bench(rules(YIELD, rest="budgets: {moves_at_once: 1}"))
    bench.node("a", 2)
    for name in "xy":
        bench.run(name, gpus=1, priority=1)
    bench.request(Pause, paused=True)
    bench.run("urgent", gpus=2, priority=90)
    bench.wait(600)
    assert bench.commands(Save) == []
    bench.request(Pause, paused=False)
    assert bench.job("urgent").state == "running"


def test_a_condition_sees_the_job_that_waits():
    when = "when: \"event.waiting_priority > job.priority + 50 && event.labels.team == 'a'\""
    bench = Bench(rules(f"{YIELD}, {when}"))
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    bench.run("mild", gpus=1, priority=40, labels={"team": "a"})
    assert stopped(bench) == set()
    bench.run("urgent", gpus=1, priority=90, labels={"team": "a"})
    assert bench.job("urgent").state == "running"


def test_a_job_that_cannot_start_there_does_not_make_others_yield_again_and_again(bench):
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    busy = Failure(code="store_unavailable", message="no", kind=FailureKind.TRANSIENT)
    bench.fail = lambda it: busy if isinstance(it, Prepare) and it.spec.name == "urgent" else None
    bench.run("urgent", gpus=1, priority=90)
    bench.wait(86400)
    assert bench.where("small") == ("running", "a")
    assert len([each for each in bench.commands(Save) if each.final]) == 1


def test_a_plan_says_who_would_yield_and_changes_nothing(bench):
    bench.node("a", 1)
    bench.run("small", gpus=1, priority=1)
    spec = bench.submission("urgent", gpus=1, priority=90).spec
    told = [(each.job, each.message) for each in bench.query("plan", spec=spec).decisions]
    assert ("urgent", "room is being made on a by small") in told
    assert ("small", "would wait: no node can take it") in told
    assert states(bench) == {"small": "a"}


def test_in_a_large_fleet_the_lowest_priority_yields(bench):
    for number in range(60):
        bench.node(f"n{number}", 1)
        bench.run(f"j{number}", gpus=1, priority=1 if number == 41 else 10)
    bench.run("urgent", gpus=1, priority=90)
    assert (bench.job("urgent").state, stopped(bench)) == ("running", {"j41"})


def test_a_job_that_has_given_up_its_port_does_not_take_it_back_while_another_saves(bench):
    bench.node("a", 1, parallel_saves=2)
    web = {"server": Server(port=80), "method": "application"}
    bench.run("web", priority=1, **web)
    slow = bench.run("slow", gpus=1, priority=1, method="application")
    bench.slow = lambda command: is_save(command) and command.member.job == slow
    bench.run("urgent", gpus=1, priority=90, **web)
    bench.finish(60)
    assert states(bench) == {"web": "waiting", "slow": "waiting", "urgent": "a"}
    assert len(bench.commands(Save, "web")) == 1


def test_the_room_is_kept_while_a_job_of_higher_priority_leaves_of_its_own_accord(bench):
    bench.node("a", 1, cpus=4)
    bench.run("cancelled", cpus=4, priority=99)
    bench.run("small", gpus=1, priority=1, method="application")
    bench.slow = lambda command: isinstance(command, Stop)
    bench.ask("cancel", "cancelled")
    bench.run("urgent", gpus=1, cpus=4, priority=90)
    bench.finish(20)
    assert states(bench)["urgent"] == "a"
    assert len(bench.commands(Save, "small")) == 1


def test_a_gang_yields_although_no_one_node_can_drill_all_its_images(bench):
    bench.node("a", 1, chip="H100")
    bench.node("b", 1, chip="A100")
    bench.run("pair", gpus=1, members=2, priority=1, reconnects=True)
    bench.run("urgent", gpus=1, priority=90)
    bench.wait(60)
    assert bench.job("urgent").state == "running"


def test_the_room_is_not_then_kept_for_a_job_ahead_that_cannot_use_it(bench):
    bench.node("a", 1, cpus=4)
    bench.run("fixed", cpus=1, priority=99)
    bench.run("small", gpus=1, priority=1)
    bench.wait(1)
    bench.run("large", gpus=1, cpus=4, priority=90)
    bench.run("urgent", gpus=1, priority=50)
    assert states(bench) == {"fixed": "a", "small": "waiting", "large": "pending", "urgent": "a"}


@pytest.mark.parametrize(("gpus", "victims"), [(1, set()), (2, {"small0", "small1"})])
def test_no_job_yields_for_room_that_a_gang_ahead_would_keep(bench, gpus, victims):
    bench.node("a", gpus)
    bench.node("b", 1)
    bench.run("fixed", gpus=1, priority=99, node="b")
    for number in range(gpus):
        bench.run(f"small{number}", gpus=1, priority=1)
    bench.wait(1)
    bench.run("gang", gpus=1, members=2, priority=90, method="application")
    bench.run("urgent", gpus=1, priority=50)
    bench.wait(600)
    assert stopped(bench) == victims
    assert states(bench)["urgent"] == ("a" if victims else "pending")


def test_a_job_whose_own_move_is_being_checked_is_left_to_finish_it():
    to_spot = "name: to-spot, while: \"node.capacity == 'on-demand'\", do: migrate"
    bench = Bench(rules(YIELD, to_spot, rest=ROOMY))
    bench.node("dear", 1)
    bench.run("small", gpus=1, priority=1)
    bench.ask("checkpoint", "small")
    bench.ask("drill", "small")
    bench.slow = is_save
    bench.node("cheap", 1, capacity="spot")
    bench.wait(31)
    bench.run("urgent", gpus=1, priority=90)
    while bench.unanswered:
        bench.finish(1)
    assert states(bench) == {"small": "cheap", "urgent": "dear"}


def test_no_room_is_counted_on_where_the_port_is_kept_for_a_job_ahead(bench):
    web = {"server": Server(port=80)}
    bench.node("a", 2)
    bench.node("b")
    bench.run("fixed", gpus=1, priority=99)
    bench.run("small", node="b", priority=1, **web)
    bench.run("large", gpus=2, priority=95, **web)
    bench.run("urgent", priority=90, **web)
    assert bench.where("urgent") == ("running", "b")
