import pytest

from decamp.events.api import Answer, Query
from decamp.events.bus import Address
from decamp.events.commands import Save
from decamp.events.connection import connect
from decamp.events.notices import Notice
from decamp.policy.core import Core
from decamp.policy.core import core as core_module
from decamp.policy.core.queries import status
from decamp.policy.core.state import records
from decamp.policy.engine.serving.query_server import QueryServer
from decamp.policy.engine.source_health import Sources
from support.core import Bench, rules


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
