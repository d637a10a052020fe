"""What the leader picks for a page, and what that may cost it."""

import anyio
import pytest

from decamp.policy.engine import background, fleet_stats
from decamp.policy.engine.serving import dashboard_view
from support.core import GB, Bench, rules


def walked(walk):
    try:
        while True:
            next(walk)
    except StopIteration as end:
        return end.value


@pytest.fixture(scope="module")
def bench():
    bench = Bench(rules("name: stay, on: spot.reclaim, do: ignore"))
    for name in "abc":
        bench.node(name, gpus=4, capacity="spot", labels={"zone": f"zone-{name}"})
    for name, node, gpus, size in (
        ("old", "a", 2, 1),
        ("huge", "b", 1, 500),
        ("doomed", "c", 1, 1),
    ):
        bench.run(name, size * GB, node=node, gpus=gpus, labels={"team": "Vision"})
        bench.wait(100)
    bench.run("queued", gpus=4)
    bench.notify("spot.reclaim", node="c", deadline=120)
    return bench


def too_slow_in(fleet):
    walked(fleet_stats.find_too_slow(fleet, list(fleet.jobs), unfit := set()))
    return unfit


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        ({}, "doomed queued huge old"),
        ({"sort": "risk"}, "old huge doomed queued"),
        ({"sort": "gpus"}, "queued old doomed huge"),
        ({"sort": "name", "rows": 3, "job_page": 1}, "queued"),
        ({"sort": "name", "rows": 2, "job_page": 99}, "old queued"),
        ({"text": "team=vision HUG"}, "huge"),
        ({"jobs": "unfit"}, "huge"),
        ({"jobs": "failed", "job_page": 1}, ""),
    ],
)
def test_jobs_are_filtered_sorted_and_paged(bench, asked, names):
    fleet = bench.core.fleet
    found = walked(
        dashboard_view.jobs(fleet, dashboard_view.DashboardQuery(**asked), too_slow_in(fleet))
    )
    assert [job.name for job in found.rows] == names.split()


@pytest.mark.parametrize(
    ("asked", "names"),
    [({}, "cab"), ({"nodes": "ready"}, "ab"), ({"text": "zone-b"}, "b"), ({"text": "recl"}, "c")],
)
def test_nodes_that_count_down_come_first(bench, asked, names):
    found = walked(dashboard_view.nodes(bench.core.fleet, dashboard_view.DashboardQuery(**asked)))
    assert [node.name for node in found.rows] == list(names)


def test_the_census_weighs_work_at_risk_by_gpus(bench):
    fleet = bench.core.fleet
    counted = walked(fleet_stats.take(fleet, too_slow_in(fleet)))
    assert (counted.at_risk, counted.gpu_at_risk) == (600, 900)
    assert (counted.gpus_in_use, counted.gpus_wanted, counted.unfit) == (4, 4, 1)


@pytest.mark.anyio
async def test_endless_walks_get_a_moment_a_turn_and_a_quarter_of_the_time(monkeypatch):
    class Clock:
        now = walked = 0.0
        monotonic = thread_time = staticmethod(lambda: Clock.now)

    def endless():
        while True:
            Clock.now += 0.0001
            Clock.walked += 0.0001
            yield

    monkeypatch.setattr(background, "time", Clock)
    time_off = background.Background(lambda: None)
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(time_off.run, endless())
        await anyio.wait_all_tasks_blocked()
        while (before := Clock.now) < 50:
            rest = time_off.advance(0.0)
            assert Clock.now - before < 0.001
            Clock.now += rest
        tasks.cancel_scope.cancel()
    assert Clock.walked == pytest.approx(1 + 50 / 4, rel=0.01)
