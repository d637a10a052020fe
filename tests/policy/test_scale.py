import pytest

from decamp.events.api import Answer, Query
from decamp.events.bus import Address
from decamp.events.commands import Save
from decamp.events.connection import connect
from decamp.events.notices import Notice
from decamp.policy.core import Core, Reloaded
from decamp.policy.core import core as core_module
from decamp.policy.core.inputs import membership
from decamp.policy.core.queries import status
from decamp.policy.core.runs import queued
from decamp.policy.core.scheduler import placement
from decamp.policy.core.state import records
from decamp.policy.engine.serving.query_server import QueryServer
from decamp.policy.engine.source_health import Sources
from support.core import GB, Bench, rules


def fleet_of(nodes, jobs, *lines):
    bench = Bench(*lines)
    for number in range(nodes):
        bench.node(f"n{number}", gpus=2)
    for number in range(jobs):
        bench.run(f"job{number}", gpus=1, node=f"n{number}")
    return bench


def test_images_made_on_one_host_share_it_after_a_restart():
    bench = fleet_of(1, 1)
    for _ in range(2):
        bench.ask("checkpoint", "job0")
    state = records.rebuild(bench.journal)
    (job,) = state.jobs.values()
    first, second = (each.images[0].origin.host for each in job.checkpoints)
    assert first is second is state.nodes["n0"].info.host


def test_a_new_engine_rescues_before_it_has_looked_at_every_job(monkeypatch):
    monkeypatch.setattr(core_module, "_BACKGROUND_JOBS_A_TURN", 2)
    bench = fleet_of(8, 7)
    core = Core(bench.rules, records.rebuild(bench.journal))
    out = core.handle(bench.now, bench.noticed("spot.reclaim", 120, node="n6"))
    assert [each.node for each in out.commands if isinstance(each, Save)] == ["n6"]
    turns = 1
    while out.wake_at == bench.now:
        out, turns = core.handle(bench.now), turns + 1
    assert turns == 4
    bench.now += 7 * 3600
    periodic = [each for each in core.handle(bench.now).commands if isinstance(each, Save)]
    assert sorted(each.node for each in periodic) == [f"n{number}" for number in range(6)]


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_long_queue_is_gone_through_over_many_turns_and_keeps_its_order(monkeypatch, reloaded):
    monkeypatch.setattr(core_module, "_BACKGROUND_JOBS_A_TURN", 1)
    monkeypatch.setattr(queued, "MOST_NOMINEES", 2)
    monkeypatch.setattr(queued, "_OFFERS_A_TURN", 1)
    monkeypatch.setattr(membership, "NAMED_UP_TO", 0)
    bench = fleet_of(2, 2)
    for number in range(8):
        bench.run(f"large{number}", gpus=2)
    bench.wait(1)
    bench.run("small", gpus=1, node="n1")
    before = {job.name: job.node for job in bench.query().jobs}
    out = bench.give(Reloaded(bench.rules)) if reloaded else bench.restart()
    assert out.wake_at == bench.now and bench.core.fleet.due.later_searches
    bench.run("late", gpus=1, node="n0")
    bench.wait(1)
    assert {job.name: job.node for job in bench.query().jobs} == before | {"late": None}
    assert not (bench.core.fleet.due.later_searches or bench.core.fleet.due.vacancies)


@pytest.mark.parametrize("asked", [{"gpus": 2}, {"cpus": 3}, {"memory": 3 * GB}])
def test_a_search_asks_few_busy_nodes_and_still_finds_the_free_one(monkeypatch, asked):
    monkeypatch.setattr(placement, "NAMED_UP_TO", 0)
    bench = Bench()
    for number in range(20):
        bench.node(f"n{number}", gpus=2, cpus=4, memory=4 * GB)
    held = {"gpus": 1, "cpus": 2, "memory": 2 * GB}
    bench.give(*(bench.submission(f"job{n}", node=f"n{n}", **held) for n in range(19)))
    bench.run("first", **asked)
    bench.run("second", **asked)
    assert bench.where("first") == ("running", "n19")
    assert any(each.startswith("16 nodes") for each in bench.refusals("second"))


def test_a_preference_finds_its_one_node_in_a_large_fleet_without_delaying_the_dump():
    prefer = "restore: {prefer: [{when: \"target.name == 'n79'\", weight: 1}]}"
    bench = fleet_of(80, 1, rules(f"name: r, on: spot.reclaim, do: migrate, {prefer}"))
    bench.notify("spot.reclaim", 120, node="n0")
    assert bench.where("job0") == ("running", "n79")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "fields",
    [
        {"about": "status"},
        {"about": "status", "job": "nobody"},
        {"about": "checkpoints"},
        {"about": "plan", "notice": Notice(kind="spot.reclaim", node="n0")},
    ],
)
async def test_an_answer_made_over_many_turns_is_the_whole_answer(nats_server, monkeypatch, fields):
    monkeypatch.setattr(status, "_ROWS_A_PIECE", 2)
    bench = fleet_of(7, 5)
    for number in (0, 4):
        bench.ask("checkpoint", f"job{number}")
    monkeypatch.setattr("decamp.policy.engine.serving.query_server.time", Clock(bench.now))

    async with connect(Address(nats_server.url), "test") as bus:
        answers = QueryServer(bus, bench.core, Sources())

        async def on_query(question):
            await answers.take(question)
            while answers.pending:
                await answers.advance()

        await bus.client.subscribe("query", cb=on_query)
        answer = Answer.model_validate_json(await bus.ask("query", Query(**fields)))
    assert answer == bench.query(**fields) != Answer()
    assert bench.core.fleet.state == records.rebuild(bench.journal)


class Clock:
    def __init__(self, now):
        self.time = lambda: now
