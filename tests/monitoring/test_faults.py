"""A bug in the engine blocks no rescue that can do without the work that trips it, and shows."""

import contextlib
import functools
import json

import anyio
import pytest
from prometheus_client import generate_latest

from decamp.events.bus import Address, BusError
from decamp.events.connection import connect
from decamp.events.model import MemberId
from decamp.events.reports import Heartbeat, MemberReport, Phase
from decamp.policy.core.inputs import heartbeats, member_reports, membership, notices
from decamp.policy.core.intents import budgets, offline_saves
from decamp.policy.core.runs import queued, reconciler, save_scheduler
from decamp.policy.core.scheduler import room, scheduling
from decamp.policy.core.state import records
from decamp.policy.core.state.queues import Timers
from decamp.policy.core.state.resources import Resources
from decamp.policy.engine import Metrics, decision_log, loop, serve, streams
from decamp.policy.engine.journal.writer import Journal
from decamp.policy.engine.serving import dashboard_view
from support.core import Bench

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("module", "function", "is_cursed", "aside"),
    [
        (reconciler, "reconcile", lambda job: job.name == "cursed", "job cursed"),
        (membership, "reconcile", lambda node: node.name == "c", "node c"),
        (heartbeats, "observe", lambda beat: beat.node == "c", "heartbeat c"),
        (member_reports, "observe", lambda report: report.node == "c", "reports talker"),
        (queued, "_schedule", lambda job: job.name == "queued", "job queued"),
    ],
)
async def test_what_trips_a_fault_is_set_aside(
    nats_server, monkeypatch, module, function, is_cursed, aside
):
    bench, metrics, sound = Bench(), Metrics(), getattr(module, function)
    for name in "abc":
        bench.node(name, parallel_saves=2)
    bench.run("cursed", node="a")
    innocent = bench.run("innocent", node="a")
    talker = MemberId(job=bench.run("talker", node="c"), epoch=1)
    bench.run("queued", gpus=1)
    monkeypatch.setattr(room, "free", lambda *_: Resources(1))  # As if a GPU had come free.
    monkeypatch.setattr(scheduling, "might_fit", lambda *_: True)

    def faulty(fleet, subject, *more):
        if is_cursed(subject):
            raise RuntimeError("a bug")
        sound(fleet, subject, *more)

    async def talk_until_set_aside():
        sender = {"node": "c", "incarnation": bench.infos["c"].incarnation}
        beat = Heartbeat(**sender, at=bench.now)
        report = MemberReport(**sender, member=talker, phase=Phase.RUNNING).model_dump_json()
        while not metrics.health.quarantine.subjects:
            await bus.send(bus.subjects.of("heartbeat", "c"), beat)
            await bus.store(bus.subjects.of("report", "c"), report.encode())
            await anyio.sleep(0.05)

    async def notify():
        await bus.store(bus.subjects.of("notice", "test"), b'{"kind":"spot.reclaim","node":"a"}')

    monkeypatch.setattr(module, function, faulty)
    with anyio.fail_after(60):
        async with (
            connect(Address(nats_server.url), "test") as bus,
            bus.subscribe(bus.subjects.of("command", "a")) as commands,
            anyio.create_task_group() as tasks,
        ):
            await streams.create(bus)
            await Journal(bus).rewrite(bench.core.fleet.state)
            await notify()
            tasks.start_soon(lambda: serve(bus, None, metrics=metrics))
            await talk_until_set_aside()
            async for message in commands:
                command = json.loads(message.data)
                if command.get("final") and command["member"]["job"] == innocent:
                    break
            shown = await asked_until_answered(bus)
            scraped = generate_latest(metrics.registry).decode()
            tasks.cancel_scope.cancel()
    assert shown.aside == (aside,)
    assert "decamp_set_aside 1.0" in scraped and "decamp_faults_total 0.0" not in scraped
    assert not metrics.health.quarantine.poison


def plant(monkeypatch, owner, function, trips=lambda *_: True):
    sound = getattr(owner, function)

    def faulty(*arguments):
        if trips(*arguments):
            raise RuntimeError("a bug")
        return sound(*arguments)

    monkeypatch.setattr(owner, function, faulty)


@contextlib.asynccontextmanager
async def engine_of(bench, nats_server, rules=None):
    """Yields its bus and its quarantine. Afterwards a reclaim of `a` must still save `innocent`."""
    metrics, innocent = Metrics(), bench.core.fleet.find_job("innocent").uid
    with anyio.fail_after(120):
        async with (
            connect(Address(nats_server.url), "test") as bus,
            bus.subscribe(bus.subjects.of("command", "a")) as commands,
            anyio.create_task_group() as tasks,
        ):
            await streams.create(bus)
            await Journal(bus).rewrite(bench.core.fleet.state)
            tasks.start_soon(functools.partial(serve, bus, rules, metrics=metrics))
            yield bus, metrics.health.quarantine
            await bus.store(
                bus.subjects.of("notice", "test"), b'{"kind":"spot.reclaim","node":"a"}'
            )
            async for message in commands:
                command = json.loads(message.data)
                if command.get("final") and command["member"]["job"] == innocent:
                    break
            bench.shown = (await asked_until_answered(bus)).aside
            assert "decamp_set_aside 0.0" not in generate_latest(metrics.registry).decode()
            tasks.cancel_scope.cancel()


@pytest.fixture
def bench():
    bench = Bench()
    for name in "abc":
        bench.node(name, parallel_saves=2, watches=True, heartbeat=600)
    bench.run("cursed", node="a")
    bench.run("innocent", node="a")
    return bench


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.02)


def is_cursed_record(state, key):
    return key[0] == "jobs" and state.jobs[key[1]].name == "cursed"


@pytest.mark.parametrize(
    ("owner", "function", "trips", "aside"),
    [
        (save_scheduler, "admit", None, "saves"),
        (offline_saves, "send", None, "offline_saves a"),
        (budgets, "release", None, "budgets"),
        (Timers, "earliest", None, "timers"),
        (queued, "serve", None, "placement offers"),
        (decision_log, "_subject", lambda _, decision: decision.job == "cursed", "history"),
        (records, "encode", is_cursed_record, "job record cursed"),
        (loop, "_log", None, "log"),
    ],
)
async def test_a_fault_with_no_single_culprit_stops_no_rescue(
    bench, nats_server, monkeypatch, owner, function, trips, aside
):
    async with engine_of(bench, nats_server):
        plant(monkeypatch, owner, function, *filter(None, [trips]))
    assert any(each.startswith(aside) for each in bench.shown), bench.shown


async def test_a_fault_in_the_routine_work_on_every_job_is_set_aside_for_all(
    bench, nats_server, monkeypatch
):
    for number in range(40):
        bench.run(f"calm-{number}", node="c")
    async with engine_of(bench, nats_server) as (_, quarantine):
        plant(monkeypatch, reconciler, "reconcile", lambda _, job: job.name.startswith("calm"))
    assert "routine" in bench.shown and quarantine.count <= 12


async def test_messages_that_trip_a_fault_under_ever_new_tickets_are_refused_as_a_class(
    bench, nats_server, monkeypatch
):
    async with engine_of(bench, nats_server) as (bus, quarantine):
        plant(monkeypatch, notices, "receive", lambda _, notice, __: notice.kind == "custom.bad")
        for _ in range(30):
            await bus.store(bus.subjects.of("notice", "test"), b'{"kind":"custom.bad","node":"b"}')
    assert bench.shown == ("messages custom.bad on decamp.default.notice.test",)
    assert quarantine.count <= 6


async def test_a_change_of_rules_that_trips_the_work_on_every_job_is_taken_back(
    bench, nats_server, monkeypatch, tmp_path
):
    def has_new_rule(fleet, _):
        return any(rule.name == "new" for rule in fleet.rules.rules)

    bench.run("third", node="c")
    (rules := tmp_path / "rules.yaml").write_text("rules: []")
    plant(monkeypatch, reconciler, "reconcile", has_new_rule)
    async with engine_of(bench, nats_server, rules) as (bus, quarantine):
        await asked_until_answered(bus)
        rules.write_text("rules: [{name: new, on: custom.new, do: ignore}]")
        await until(lambda: ("rules", "change") in quarantine.subjects)
    assert bench.shown == ("rules change",)


async def asked_until_answered(bus):
    while True:
        with contextlib.suppress(BusError):
            answer = await bus.ask(bus.subjects.of("board"), dashboard_view.DashboardQuery(), 1)
            return dashboard_view.DashboardView.model_validate_json(answer)
        await anyio.sleep(0.05)
