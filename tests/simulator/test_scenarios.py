"""Scenario files, the scripts drawn from them, and the comparison."""

from collections import Counter

import pytest

from decamp.rules import DocumentError, load_rules, parse_rules
from decamp.simulator.arrivals import Arrival
from decamp.simulator.comparison import Comparison
from decamp.simulator.replay import replay
from decamp.simulator.scenario import parse_scenario, read_scenario, shipped_scenarios
from decamp.simulator.script import Costs, Script, Stint, script_of_scenario, script_of_trace
from decamp.simulator.world import Workload, job_spec
from support.spot import best_fixed_goodput, spot_trace

SMALL = """\
duration: 4h
pools:
  - name: spot
    nodes: 2
    losses: {every: 1h}
jobs:
  - {name: a, count: 2, size: 10GB}
"""
NO_PERIODIC = parse_rules("rules: [{name: never, every: auto, do: ignore}]")


def pool_with(keys):
    return parse_scenario(SMALL.replace("    losses: {every: 1h}\n", keys))


@pytest.mark.parametrize("name", sorted(set(shipped_scenarios()) - {"busy"}))
def test_a_shipped_scenario_repeats_and_its_books_balance(name):
    scenario = read_scenario(name)
    tally, again = (replay(script_of_scenario(scenario, 7), load_rules()) for _ in range(2))
    assert tally == again
    assert 0.5 < tally.goodput < 1
    assert min(tally.lost.values()) >= 0
    price = scenario.pools[0].price / 3600
    assert tally.money == pytest.approx({k: it * price for k, it in tally.lost.items()}, abs=1e-4)


def test_losses_come_at_the_stated_rate_in_bursts_and_with_flawed_notices():
    text = SMALL.replace("4h", "20d").replace("nodes: 2", "nodes: 20")
    flaws = "burst: 3, replaced_after: 1m}\n    notice: {ahead: 2m, missing: 20%, late: 25%}"
    script = script_of_scenario(parse_scenario(text.replace("1h}", f"1h, {flaws}")), 0)
    lost = [each for each in script.stints if each.ending == "lost"]
    assert script.gpu_seconds / len(lost) == pytest.approx(3600, rel=0.06)
    assert len(lost) / len({each.end for each in lost}) == pytest.approx(3, rel=0.06)
    kinds = Counter(
        "missing" if each.warned is None else each.end - each.warned > 119.999
        for each in lost
        if each.end - each.start > 120
    )
    shares = {kind: count / kinds.total() for kind, count in kinds.items()}
    assert shares == pytest.approx({"missing": 0.2, True: 0.6, False: 0.2}, abs=0.02)


def test_triage_saves_the_best_set_where_arrival_order_saves_the_first():
    pool = pool_with("    gpus: 6\n").pools[0]
    sizes_and_worths = [(90, 8), (110, 11), (70, 10), (60, 7), (60, 7), (55, 1)]
    jobs = [
        Arrival(0, job_spec(name, gpus=1, priority=worth), Workload(size * 10**9))
        for name, (size, worth) in zip("ABCDEF", sizes_and_worths, strict=True)
    ]
    script = Script(3720, [Stint(pool, "n", pool.driver, 0, 3720, "lost", 3600)], jobs)

    def saved(**how):
        timeline = replay(script, NO_PERIODIC, **how).timeline
        return [job for job, bars in timeline.items() if bars[0].doing == "kept"]

    assert saved() == ["D", "E"]
    assert len(saved(in_arrival_order=True)) == 1


def test_the_store_is_shared_by_every_node():
    def deadlines_met(bandwidth):
        pool = parse_scenario(SMALL).pools[0]
        stints = [Stint(pool, name, pool.driver, 0, 720, "lost", 600) for name in "abcd"]
        jobs = [Arrival(0, job_spec(name, gpus=1), Workload(100 * 10**9)) for name in "abcd"]
        return replay(Script(720, stints, jobs, None, bandwidth), NO_PERIODIC).deadlines_met

    assert (deadlines_met(None), deadlines_met(2e9)) == (4, 2)


def test_only_jobs_that_save_themselves_cross_a_driver_rollout():
    tally = replay(script_of_scenario(read_scenario("driver-rollout"), 0), load_rules())
    last = {(job.partition("-")[0], bars[-1].doing) for job, bars in tally.timeline.items()}
    assert last == {("train", "kept"), ("notebook", "waiting")}


def test_money_follows_the_price_of_the_node():
    dear = "  - {name: dear, nodes: 1, price: 10, gpus: 2, capacity: on-demand}\njobs:"
    scenario = parse_scenario(SMALL.replace("    losses: {every: 1h}\n", "").replace("jobs:", dear))
    tally = replay(script_of_scenario(scenario, 0), NO_PERIODIC)
    assert tally.lost["idle"] == 2 * 4 * 3600
    assert tally.money["idle"] == pytest.approx(2 * 4 * 10)


def test_the_baselines_are_labelled_and_the_search_finds_a_good_interval():
    trace = spot_trace(3, nodes=8, hours=6)
    comparison = Comparison("", [], {0: script_of_trace(trace, Costs(notice=120), 0)})
    comparison.add_rules("mine", load_rules(), lambda *_: None)
    comparison.add_baselines(load_rules(), 3600, lambda *_: None)
    mine, arrival, best, fixed, from_zero = comparison.contenders
    assert [each.label.endswith("(model)") for each in comparison.contenders] == [False] + [
        True
    ] * 4
    assert mine.goodput == arrival.goodput > best.goodput > fixed.goodput > from_zero.goodput
    assert best.goodput == pytest.approx(best_fixed_goodput(trace.lives(0)), abs=0.015)
    assert from_zero.runs[0].saves == 0


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("duration", "version: 2\nduration", "1:10: version 2 is newer"),
        ("losses", "loses", "5:5: unknown key 'loses'; did you mean 'losses'?"),
        ("every: 1h", "every: 0", "5:21: 'every' must be greater than 0"),
        ("every: 1h", "every: 1ms", "5:21: at this rate over 1,000,000 nodes are lost"),
        ("losses: {every: 1h}", "notice: {late: 20}", "5:20: 'late' must be a share"),
        ("count: 2", "gpus: 2", "7:21: no pool's nodes have 2 GPUs"),
        ("jobs:", "jobs:\n  - {name: a, size: 1GB}", "8:12: repeated name 'a'"),
    ],
)
def test_a_mistake_is_named_with_its_place(old, new, complaint):
    with pytest.raises(DocumentError) as caught:
        parse_scenario(SMALL.replace(old, new), "s.yaml")
    assert str(caught.value).startswith(f"s.yaml:{complaint}")
