"""Replays through the production core, against theory and against sums done by hand."""

import math
from dataclasses import replace

import pytest

from decamp.rules import load_rules, parse_rules
from decamp.simulator.comparison import fixed_interval
from decamp.simulator.replay import replay
from decamp.simulator.script import DEAD_AFTER, Costs, script_of_trace
from decamp.simulator.traces import Life, Trace
from support.spot import best_fixed_goodput, fixed_goodput, public_trace, spot_trace

P3 = "bamboo/p3-trace.csv"


def play(trace, rules=None, detection=DEAD_AFTER, **costs):
    """The closed forms know a loss at once, so what is compared with them has no `detection`."""
    if isinstance(trace, list):
        trace = Trace("lives", max(life.end for life in trace), trace)
    script = replace(script_of_trace(trace, Costs(**costs), 0), detection=detection)
    return replay(script, rules or load_rules())


def exponential_lives(mean, count):
    """One after another, at evenly spaced quantiles: as good as many more drawn at random."""
    lives, at = [], 0.0
    for n in range(count):
        # The mean of the distribution's nth slice.
        upper, lower = 1 - n / count, 1 - (n + 1) / count
        area = [share - share * math.log(share) if share else 0.0 for share in (upper, lower)]
        length = mean * count * (area[0] - area[1])
        lives.append(Life(f"n{n}", at, at + length, "lost"))
        at += length
    return lives


@pytest.mark.parametrize(
    ("mean", "dump", "restore", "interval", "efficiency"),
    [
        (1800, 300, 300, 849.6, 0.4469),
        (3600, 60, 120, 617.9, 0.8012),
        (10800, 30, 60, 785.1, 0.9222),
        (10800, 300, 600, 2349.6, 0.7402),
        (28800, 120, 300, 2549.7, 0.9021),
        (86400, 600, 900, 9786.3, 0.8775),
    ],
)
def test_a_fixed_interval_is_as_efficient_as_theory_says(mean, dump, restore, interval, efficiency):
    segment = mean * math.exp(restore / mean) * math.expm1((interval + dump) / mean)
    assert interval / segment == pytest.approx(efficiency, abs=2e-4)
    lives = exponential_lives(mean, 100)
    tally = play(lives, fixed_interval(interval), detection=0, dump=dump, restore=restore)
    assert tally.goodput == pytest.approx(efficiency, abs=0.01)


def test_a_fixed_interval_on_p3_keeps_what_the_closed_form_says():
    trace = public_trace(P3)
    tally = play(trace, fixed_interval(900), detection=0)
    assert (tally.saves * 900, tally.paid) == (829_800, 983_220)
    assert tally.goodput == pytest.approx(0.844, abs=0.01)
    assert tally.goodput == pytest.approx(fixed_goodput(trace.lives(0), 900))


@pytest.mark.parametrize("notice", [0, 120])
def test_a_fixed_interval_keeps_what_the_closed_form_says_on_any_trace(notice):
    trace = spot_trace(1, nodes=12, hours=6)
    goodput = play(trace, fixed_interval(600), detection=0, notice=notice).goodput
    assert goodput == pytest.approx(
        fixed_goodput(trace.lives(0), 600), abs=0.002 if notice else 1e-9
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: public_trace(P3),
        lambda: spot_trace(0),
        lambda: spot_trace(0, burst=5),
        lambda: spot_trace(0, life=3000, burst=1),
        lambda: spot_trace(0, life=12000, burst=4),
    ],
    ids=["P3", "like P3", "large bursts", "short lives", "long lives"],
)
def test_the_default_rules_near_the_best_interval_and_beat_it_with_notice(make):
    trace = make()
    best = best_fixed_goodput(trace.lives(0))
    assert play(trace, detection=0).goodput >= best - 0.02
    assert 1 - play(trace, detection=0, notice=120).goodput <= 0.4 * (1 - best)


def test_the_rules_know_nothing_of_the_future():
    def until_noon(last_hour):
        lives = [Life(f"n{n}", 0, 3600 * (n + 1), "lost") for n in range(4)]
        tally = play([*lives, Life("last", 0, 3600 * last_hour, "lost")])
        return [bar for bar in tally.timeline["job-1"] + tally.timeline["job-5"] if bar.end < 9000]

    assert until_noon(5) == until_noon(50) != []


def test_every_second_is_kept_or_lost_to_one_cause():
    lives = [Life("a", 0, 1500, "lost"), Life("b", 2000, 2500, "survived")]
    tally = play(lives, fixed_interval(900), price=3.6)
    assert tally.kept == 900 + 380
    lost = {"unwarned": 420, "late": 0, "discarded": 0, "saving": 60, "restoring": 240, "idle": 0}
    assert tally.lost == lost
    assert tally.money == pytest.approx({cause: each / 1000 for cause, each in lost.items()})
    assert [(bar.doing, bar.node, bar.end) for bar in tally.timeline["job-1"]] == [
        ("restoring", "a", 120),
        ("kept", "a", 1020),
        ("saving", "a", 1080),
        ("lost", "a", 1500),
        ("waiting", None, 2000),
        ("restoring", "b", 2120),
        ("kept", "b", 2500),
    ]


@pytest.mark.parametrize("silence", ["ignore", "recover"])
def test_a_replacement_is_idle_until_the_lost_node_is_found_dead(silence):
    rules = parse_rules(f"rules: [{{name: a, on: node.silent, do: {silence}}}]")
    tally = play([Life("a", 0, 1500, "lost"), Life("b", 1510, 2500, "survived")], rules)
    assert tally.lost["idle"] == pytest.approx(DEAD_AFTER - 10)
    assert list(tally.timeline) == ["job-1"]


@pytest.mark.parametrize(("end", "kept"), [(1079, 0), (1080, 900)])
def test_a_dump_is_worthless_unless_it_ends_in_time(end, kept):
    assert play([Life("a", 0, end, "lost")], fixed_interval(900)).kept == kept


@pytest.mark.parametrize(("notice", "kept", "late", "met"), [(90, 390, 0, 1), (30, 0, 450, 0)])
def test_a_notice_helps_if_the_dump_fits(notice, kept, late, met):
    rules = parse_rules("rules: [{name: never, every: auto, do: ignore}]")
    tally = play([Life("a", 0, 600, "lost")], rules, notice=notice)
    assert (tally.kept, tally.lost["late"]) == (kept, late)
    assert (tally.deadlines_met, tally.deadlines) == (met, 1)


def test_a_new_node_takes_a_new_job_when_none_is_waiting_yet():
    tally = play([Life("a", 0, 600, "lost"), Life("b", 480, 900, "survived")], notice=120)
    assert tally.timeline["job-2"][0].start == 480


def test_a_machine_that_its_owner_stops_loses_no_work():
    lives = [Life("a", 0, 1050, "stopped"), Life("a", 2000, 2500, "stopped")]
    assert play(lives, fixed_interval(900)).kept == 900 + 380


def test_work_that_a_rule_throws_away_is_not_kept():
    rules = parse_rules(
        "proof: false\n"
        "rules: [{name: a, on: node.lost, do: restart}, {name: b, every: 900, do: checkpoint}]"
    )
    tally = play(
        [Life("a", 0, 1500, "lost"), Life("b", 1500, 2000, "survived")], rules, detection=0
    )
    assert (tally.kept, tally.lost["discarded"]) == (380, 900)


def test_free_dumps_and_starts_lose_nothing_to_either():
    tally = play(spot_trace(0, nodes=3, hours=2), dump=0, restore=0)
    assert tally.lost["saving"] == 0
    assert tally.goodput > 0.98
