"""Who may use the engine's HTTP, and what the engine makes of a watcher's silence."""

import base64

import anyio
import pytest

from decamp import http, page, webhooks
from decamp.errors import DecampError
from decamp.events.api import SourceReport
from decamp.policy.core import Core
from decamp.policy.engine import Metrics
from decamp.policy.engine.source_health import Sources
from decamp.rules import load_rules
from support.servers import free_address, request


def statuses(token, *asked):
    address = free_address()

    async def ask():
        front, metrics = http.Front("127.0.0.1", int(address.partition(":")[2]), token), Metrics()
        routes = [*page.routes(front, metrics.health), *webhooks.routes(front)]
        async with front.served(metrics.registry, metrics.health.trouble, routes):
            return [
                (await anyio.to_thread.run_sync(request, f"http://{address}{path}", *rest))[0]
                for path, *rest in asked
            ]

    return anyio.run(ask)


def test_without_a_token_loopback_may_read_and_nobody_may_write():
    empty = {"Authorization": "Bearer "}
    assert statuses(None, ["/metrics"], ["/v1/notices", {}, empty]) == [200, 403]


def test_another_address_takes_a_token_even_for_metrics(monkeypatch):
    monkeypatch.setattr(http, "_is_loopback", lambda host: False)
    with pytest.raises(DecampError, match="--http-token-file"):
        statuses("")
    bearer = {"Authorization": "Bearer t"}
    assert statuses("t", ["/metrics"], ["/metrics", None, bearer]) == [401, 200]


def test_a_browser_may_read_with_the_token_as_its_password_but_not_write(monkeypatch):
    monkeypatch.setattr(http, "_is_loopback", lambda host: False)
    right, wrong, broken = (
        {"Authorization": f"Basic {each}"}
        for each in (base64.b64encode(b"me:t").decode(), base64.b64encode(b"t:u").decode(), "x")
    )
    asked = [
        ["/", None, right],
        ["/", None, wrong],
        ["/", None, broken],
        ["/v1/notices", {}, right],
    ]
    assert statuses("t", *asked) == [200, 401, 401, 401]
    assert statuses("t", ["/page/board"], ["/page/story"], ["/page/page.js"]) == [401] * 3
    assert statuses("t", ["/healthz"], ["/readyz"]) == [200, 503]


def test_loopback_is_not_open_to_other_sites_pages():
    names = ("localhost:80", "[::1]:80", "rebound.example", "127.0.0.1.example", "[")
    fetched = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}
    linked = fetched | {"Sec-Fetch-Mode": "navigate"}
    asked = [["/", None, each] for each in (*({"Host": name} for name in names), fetched, linked)]
    assert statuses(None, *asked) == [200, 200, 403, 403, 403, 403, 200]


def test_the_page_is_refused_a_question_that_makes_no_sense():
    asked = ["/page/board?rows=0"], ["/page/board?sort=env"], ["/page/story?of=job&after=-1"]
    assert statuses(None, *asked, ["/page/board"]) == [400, 400, 400, 503]


def test_an_empty_token_file_is_refused(tmp_path):
    (tmp_path / "token").write_text("\n")
    with pytest.raises(DecampError, match="must hold a token"):
        http.read_token(None, tmp_path / "token")


def test_a_watcher_that_stops_reporting_has_vanished_unless_it_said_goodbye():
    core, sources = Core(load_rules()), Sources()
    for sender in ("killed", "stopped"):
        sources.hear(SourceReport(source="sqs", sender=sender), 1000)
    sources.hear(SourceReport(source="sqs", sender="stopped", leaving=True), 1001)
    states = [[each.state for each in sources.status(core, now)] for now in (1010, 1030, 100_000)]
    assert states == [["listening"], ["vanished"], []]
