"""Busy fleets: their jobs, the figures on waits and savings, and the models of preemption."""

import math
from statistics import fmean

import pytest
from pytest import approx

from decamp.rules import DocumentError, parse_rules
from decamp.simulator import preemption_models as models
from decamp.simulator import report
from decamp.simulator.arrivals import Arrival, arrivals_of
from decamp.simulator.comparison import Comparison
from decamp.simulator.replay import replay
from decamp.simulator.scenario import Pool, parse_scenario, read_scenario
from decamp.simulator.script import Script, Stint, script_of_scenario
from decamp.simulator.world import Workload, job_spec

HOUR = 3600
SMALL = "duration: 30d\npools: [{name: p, nodes: 1, cpus: 8}]\njobs: [{name: j, size: 1GB, KEYS}]"


def packs(*names):
    never = "{name: never, every: auto, do: ignore}"
    return parse_rules(f"{{packs: [{', '.join(names)}], proof: false, rules: [{never}]}}")


def node(name, start=0, price=3.6, capacity="on-demand"):
    pool = Pool(name=name, nodes=1, price=price, capacity=capacity, notice={"ahead": 120})
    return Stint(pool, name, pool.driver, start, 4 * HOUR, "survived")


def job(name, at=0, work=None, urgent=False, idle=(), **spec):
    workload = Workload(work=work, dump=20, restore=60, start=60)
    return Arrival(at, job_spec(name, gpus=1, **spec), workload, urgent, idle)


def script(nodes, *jobs):
    return Script(4 * HOUR, nodes, jobs, busy=True)


def test_each_way_to_preempt_loses_what_it_should():
    small = job("small", work=2 * HOUR, priority=1)
    one = script([node("a")], small, job("urgent", at=1500, work=600, urgent=True))
    comparison, rules = Comparison("", [], {0: one}), packs("make-room")
    comparison.add_rules("ours", rules, lambda *_: None)
    comparison.add_baselines(rules, 900, lambda *_: None)
    found = {
        each["name"]: (
            each["sharing"]["urgent_wait_p95"],
            round(each["sharing"]["gpu_hours_lost_to_preemption"] * HOUR),
        )
        for each in report.as_json(comparison)["results"]
    }
    assert found == {
        "ours": (20, 20 + 60),
        models.NO_PREEMPTION: (60 + 2 * HOUR - 1500, 0),
        models.KILL_AND_RESTART: (0, 1500 - (60 + 900 + 20) + 60),
        models.KILL_UNSAVED: (0, 1500 - 60 + 60),
    }
    assert "wait is 20s, which is 0.00 of the 1h36m with no preemption" in report.as_html(
        comparison
    )


def test_parking_saves_the_time_suspended_less_its_pauses():
    notebook = job("notebook", port=8888, idle=((HOUR, 3 * HOUR),))
    tally = replay(script([node("a")], notebook), packs("park-idle"))
    (away,) = (bar for bar in tally.timeline["notebook"] if bar.doing == "waiting")
    assert 1.5 * HOUR < away.start < 1.55 * HOUR
    parking = tally.sharing.parking
    assert (parking.times, parking.gpu_seconds) == (1, approx(3 * HOUR - away.start - 20 - 60))
    assert parking.money == approx(parking.gpu_seconds / 1000)
    assert (tally.sharing.user_waits, tally.sharing.other_waits) == ([60], [approx(0, abs=1e-3)])
    assert tally.kept == approx(2 * (HOUR - 60))


def test_a_return_to_spot_saves_the_difference_in_price_less_its_pauses():
    nodes = [node("dear"), node("cheap", HOUR, price=1.2, capacity="spot")]
    tally = replay(script(nodes, job("train")), packs("back-to-spot"))
    last = tally.timeline["train"][-1]
    assert (last.node, tally.sharing.returns.times) == ("cheap", 1)
    saved = (last.end - last.start) * (3.6 - 1.2) - 20 * 3.6 - 60 * 1.2
    assert tally.sharing.returns.money == approx(saved / HOUR)


def test_a_user_resumes_by_hand_a_job_whose_listener_was_lost():
    nodes = [node("a")._replace(end=2 * HOUR, ending="lost"), node("b", HOUR)]
    notebook = job("notebook", port=8888, idle=((600, 3 * HOUR),))
    sharing = replay(script(nodes, notebook), packs("park-idle")).sharing
    assert (sharing.resumed_by_hand, sharing.user_waits) == (1, [approx(65, abs=5)])


def test_jobs_arrive_work_and_rest_at_the_stated_rates():
    keys = "count: 0, arrives_every: 30m, work: 2h"
    jobs = arrivals_of(parse_scenario(SMALL.replace("KEYS", keys)), 0)
    assert len(jobs) == approx(30 * 48, rel=0.08)
    assert fmean(each.workload.work for each in jobs) == approx(2 * HOUR, rel=0.08)
    (used,) = arrivals_of(parse_scenario(SMALL.replace("KEYS", "use: {busy: 5m, idle: 15m}")), 0)
    idle = sum(back - left for left, back in used.idle if back < math.inf)
    assert idle / (30 * 24 * HOUR) == approx(0.75, abs=0.03)


def test_the_busy_scenario_repeats_and_its_books_balance():
    scenario = read_scenario("busy").model_copy(update={"duration": 1.5 * HOUR})
    rules = parse_rules(f"packs: [{', '.join(scenario.packs)}]")
    tally, again = (replay(script_of_scenario(scenario, 0), rules) for _ in range(2))
    assert tally == again
    assert min(tally.lost.values()) >= 0
    assert 0 < tally.sharing.lost_to_preemption < tally.lost["saving"] + tally.lost["restoring"]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("count: 0", "unless 'arrives_every' brings jobs later"),
        ("cpus: 16", "no pool's nodes have 16 CPUs"),
        ("arrives_every: 1s", "over 1,000,000 jobs come"),
        ("use: {busy: 1s, idle: 1s}", "users would return over 1,000,000 times"),
    ],
)
def test_jobs_that_cannot_be_simulated_are_refused(keys, complaint):
    with pytest.raises(DocumentError, match=complaint):
        parse_scenario(SMALL.replace("KEYS", keys))
