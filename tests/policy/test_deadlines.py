import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decamp.events.commands import Save
from decamp.policy.core.runs.deadline_selection import Candidate, choose
from support.core import GB, Bench, is_save, rules

SIX = {"A": (90, 8), "B": (110, 11), "C": (70, 10), "D": (60, 7), "E": (60, 7), "F": (55, 1)}


def saving(bench):
    return [job.name for job in bench.query().jobs if job.state == "checkpointing"]


def test_of_six_jobs_on_one_link_the_two_that_keep_most_work_are_saved():
    bench = Bench(rules())
    bench.node("a")
    bench.node("b")
    end = bench.now + 11 * 3600
    for name, (size, hours) in sorted(SIX.items(), key=lambda job: -job[1][1]):
        bench.wait(end - hours * 3600 - bench.now)
        bench.run(name, size=size * GB, node="a")
    bench.wait(end - bench.now)
    bench.slow = is_save
    ticket = bench.notify("spot.reclaim", 120, node="a")
    for name in "DE":
        assert saving(bench) == [name]
        bench.finish(60)
    bench.notify("node.lost", node="a")
    assert [each.job for each in bench.outcomes[ticket].jobs if each.ok] == ["D", "E"]
    assert all(bench.story(name, "late") and bench.story(name, "cold_start") for name in "ABCF")


def test_priority_weighs_the_work():
    bench = Bench(rules())
    bench.node("a")
    bench.run("old", size=100 * GB, priority=10)
    bench.wait(3600)
    bench.run("dear", size=100 * GB, priority=90)
    bench.wait(3600)
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="a")
    assert saving(bench) == ["dear"]


def test_a_save_that_looks_late_is_still_tried_when_the_link_is_idle():
    bench = Bench(rules())
    bench.node("a")
    bench.run("huge", size=500 * GB)
    assert bench.outcomes[bench.notify("spot.reclaim", 30, node="a")].ok


def test_a_rescue_does_not_wait_for_another_jobs_periodic_save():
    bench = Bench(rules("name: often, every: 100s, when: job.name == 'slow', do: checkpoint"))
    bench.node("a")
    bench.run("slow", size=100 * GB)
    bench.run("urgent")
    bench.slow = is_save
    bench.wait(101)
    bench.notify("job.preempt", job="urgent")
    assert saving(bench) == ["slow", "urgent"]


def test_a_stuck_save_does_not_keep_the_others_from_theirs():
    bench = Bench(rules())
    bench.node("a")
    bench.run("first")
    bench.run("second")
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="a")
    bench.wait(5)
    assert saving(bench) == ["first", "second"]


def test_nodes_that_share_a_stores_bandwidth_take_turns():
    bench = Bench(rules())
    for name in "abcd":
        bench.node(name, store_bandwidth=2 * GB)
        bench.run(f"on-{name}", size=50 * GB, node=name)
    bench.slow = is_save
    bench.give(*(bench.noticed("spot.reclaim", 120, node=name) for name in "abcd"))
    assert len(saving(bench)) == 2
    bench.finish(50)
    assert len(bench.commands(Save)) == 3


def test_status_warns_beforehand_and_learns_the_nodes_real_rate():
    bench = Bench(rules())
    bench.node("a", capacity="spot")
    bench.run("train", size=100 * GB)
    assert (bench.job("train").save_estimate, bench.job("train").warnings) == (100, ())
    bench.slow = is_save
    bench.ask("checkpoint", "train")
    bench.finish(200)
    assert bench.job("train").save_estimate == pytest.approx(200, rel=0.01)
    assert "more than the 2m of notice" in bench.job("train").warnings[0]
    assert bench.story("train", "saved")[0].figures == {
        "bytes": 100 * GB,
        "stored": 100 * GB,
        "seconds": 200,
        "estimate": 100,
    }


def in_time(order):
    ends = itertools.accumulate(each.seconds for each in order)
    return all(end <= each.left for end, each in zip(ends, order, strict=True))


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 150), st.integers(1, 99)), max_size=6))
def test_triage_keeps_as_much_as_any_order_of_any_subset(saves):
    candidates = [Candidate(str(number), *save) for number, save in enumerate(saves)]
    best = max(
        sum(each.value for each in order)
        for size in range(len(saves) + 1)
        for order in itertools.permutations(candidates, size)
        if in_time(order)
    )
    chosen = choose(candidates)
    assert in_time(chosen) and sum(each.value for each in chosen) == best


def test_triage_of_a_thousand_saves_is_close_to_the_bound():
    candidates = [Candidate(str(n), 1 + n * 7 % 13, 600, 1 + n * 11 % 97) for n in range(1000)]
    room, bound = 600, 0
    for each in sorted(candidates, key=lambda each: each.seconds / each.value):
        share = min(1, room / each.seconds)
        room, bound = room - share * each.seconds, bound + share * each.value
    chosen = choose(candidates)
    assert in_time(chosen) and sum(each.value for each in chosen) >= 0.98 * bound
