"""The dashboard: a few static files, and the two routes that they poll."""

import contextlib
from importlib import resources

import anyio
import nats.errors
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from decamp.events.bus import Bus, BusError
from decamp.events.values import describe_invalid
from decamp.http import Front
from decamp.policy.engine.health import Health
from decamp.policy.engine.serving.dashboard_view import DashboardQuery

_FILES = {
    "index.html": "text/html",
    "page.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(("page.js", "dom.js", "words.js", "panels.js", "story.js"), "text/javascript"),
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_LEADER_ANSWERS_IN = 60.0
_ASK_AGAIN = 2.0
_LINES_AT_ONCE = 200


def routes(front: Front, health: Health) -> list[Route]:
    one_at_a_time = anyio.Lock()

    def file(name: str) -> Route:
        content = resources.files(__name__).joinpath(name).read_bytes()

        async def serve(request: Request) -> Response:
            front.admit_reader(request)
            return Response(content, media_type=_FILES[name], headers=_HEADERS)

        return Route("/" if name == "index.html" else f"/page/{name}", serve)

    async def board(request: Request) -> Response:
        front.admit_reader(request)
        try:
            asked = DashboardQuery.model_validate(dict(request.query_params))
        except ValidationError as error:
            raise HTTPException(400, describe_invalid(error)) from None
        bus = front.connection()
        try:
            answer = await _ask_the_leader(front, asked)
        except (BusError, nats.errors.Error, TimeoutError):
            raise HTTPException(503, health.trouble() or "no leader answers yet") from None
        return _json(answer, {"Decamp-Fleet": bus.address.fleet, "Decamp-Role": health.role})

    async def history(request: Request) -> Response:
        front.admit_reader(request)
        kind, name, after = (request.query_params.get(key, "") for key in ("of", "name", "after"))
        if kind not in ("job", "node") or not (after.isdecimal() and len(after) < 19):
            raise HTTPException(400, "ask for ?of=job&name=NAME&after=0")
        try:
            async with one_at_a_time:
                return _json(await _read_history(front.connection(), kind, name, int(after)))
        except BusError as error:
            raise HTTPException(503, str(error)) from None

    return [*map(file, _FILES), Route("/page/board", board), Route("/page/story", history)]


async def _ask_the_leader(front: Front, asked: DashboardQuery) -> bytes:
    """Query the leader, and repeat in case it has died. A live leader merges the repeats."""
    with anyio.fail_after(_LEADER_ANSWERS_IN):
        while True:
            bus = front.connection()  # It raises if NATS has gone meanwhile.
            with anyio.move_on_after(_ASK_AGAIN):
                return await bus.ask(bus.subjects.of("board"), asked)


async def _read_history(bus: Bus, kind: str, name: str, last: int) -> bytes:
    """Read a page of decisions from the stream, which neither loads nor needs the leader."""
    lines = []
    stored = bus.read("story", bus.subjects.of("decision", kind, name), start=last + 1)
    async with contextlib.aclosing(stored):
        async for message in stored:
            lines.append(message.data or b"")
            last = message.seq or last
            if len(lines) == _LINES_AT_ONCE:
                break
    more = b"true" if len(lines) == _LINES_AT_ONCE else b"false"
    return b'{"last":%d,"more":%s,"lines":[%s]}' % (last, more, b",".join(lines))


def _json(body: bytes, headers: dict[str, str] | None = None) -> Response:
    return Response(body, media_type="application/json", headers=_HEADERS | (headers or {}))
