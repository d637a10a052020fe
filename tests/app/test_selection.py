"""Choosing jobs: by an engine that narrows its answer, and with an older one that does not."""

import contextlib
import zlib
from types import SimpleNamespace

import pytest

from decamp.api.fleet import AsyncFleet
from decamp.events.api import Answer, Outcome, Query
from decamp.policy.core.queries import status
from decamp.policy.engine.serving import query_server
from decamp.policy.engine.source_health import Sources
from support.core import Bench

pytestmark = pytest.mark.anyio


@pytest.fixture
def bench():
    bench = Bench()
    bench.node("a", gpus=1)
    for number in range(8):
        bench.run(f"job{number}", gpus=1, labels={"sweep": str(number % 4)})
    return bench


class OlderEngine:
    """Stands in for the client. It answers every query with the whole status."""

    def __init__(self, answer):
        self._answer, self.asked = answer, []

    async def query(self, _):
        return self._answer

    async def await_engine(self):
        pass

    async def may_act_on(self, _):
        return True

    def waiting(self, *_):
        return contextlib.nullcontext()

    async def store(self, request):
        self.asked.append(request.job)

    async def outcome(self, ticket):
        return Outcome(ticket=ticket, ok=True, message="cancelled")


async def test_only_matching_jobs_are_cancelled_by_uid_and_the_queued_first(bench):
    engine = OlderEngine(bench.query())
    await AsyncFleet(engine).cancel(labels={"sweep": "0"})
    assert engine.asked == [bench.job("job4").uid, bench.job("job0").uid]
    narrowed = await AsyncFleet(engine).status(states="running")
    assert ([job.name for job in narrowed.jobs], narrowed.nodes) == (["job0"], ())


async def test_a_narrowed_status_does_not_wait_for_a_whole_one(bench, monkeypatch):
    async def answer(question, packed):
        answered[question.reply] = Answer.model_validate_json(zlib.decompress(packed))

    monkeypatch.setattr(status, "_ROWS_A_PIECE", 1)
    answered = {}
    server = query_server.QueryServer(SimpleNamespace(answer=answer), bench.core, Sources())
    for name, filters in {"whole": {}, "narrow": {"labels": {"sweep": "1"}}}.items():
        query = Query(about="status", **filters).model_dump_json()
        await server.take(SimpleNamespace(reply=name, data=query))
    while server.pending:
        await server.advance()
    assert [(name, len(it.jobs)) for name, it in answered.items()] == [("narrow", 2), ("whole", 8)]
