"""Google Cloud on the node: preemption and host maintenance, from the metadata server."""

import functools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Final
from urllib.parse import urlencode

from pydantic import AliasChoices, AliasPath, Field

from decamp.events.notices import Notice
from decamp.events.sources.decoding import (
    Context,
    MaybeTime,
    Payload,
    Reading,
    Undecodable,
    parse_json,
    parse_text,
    prose,
    read,
    stamp,
)
from decamp.events.sources.metadata import Reply, Service
from decamp.events.sources.publisher import Publisher

METADATA_URL = "http://metadata.google.internal"

_PREEMPTED = "preempted"
_EVENT = "maintenance-event"
_UPCOMING = "upcoming-maintenance"
_SHUTDOWN = 30.0
_TERMINATE_WARNING = timedelta(minutes=60)
_LONG_POLL = 30
_LOOKED_AWAY = timedelta(minutes=2)


class _Window(Payload):
    start: MaybeTime = Field(
        None,
        validation_alias=AliasChoices(
            "windowStartTime",
            "window_start_time",
            "startTime",
            AliasPath("startTimeWindow", "earliest"),
        ),
    )
    end: MaybeTime = Field(None, validation_alias=AliasChoices("windowEndTime", "window_end_time"))
    status: str = Field(
        "", validation_alias=AliasChoices("maintenanceStatus", "maintenance_status")
    )
    error: str = ""


def decode(payload: bytes, context: Context) -> Iterable[Notice]:
    key = context.path.partition("?")[0].rstrip("/").rpartition("/")[2] or _guess_key(payload)
    if key not in _DECODERS:
        raise Undecodable(f"no notice comes by {key!r}; use one of {', '.join(_DECODERS)}")
    return _DECODERS[key](payload, context)


def _value(payload: bytes) -> str:
    return parse_text(payload).strip('"').upper()  # With `alt=json` it is quoted.


def _guess_key(payload: bytes) -> str:
    if (value := _value(payload)) in ("TRUE", "FALSE"):
        return _PREEMPTED
    return _UPCOMING if value.startswith("{") else _EVENT


def _preempted(payload: bytes, context: Context) -> Iterator[Notice]:
    if (value := _value(payload)) == "TRUE":
        yield Notice(
            kind="spot.reclaim",
            node=context.asker,
            # The shutdown that follows a notice is only best effort, so it is not counted on.
            deadline=context.at + timedelta(seconds=context.preemption_notice or _SHUTDOWN),
            id=f"{context.asker}/preempted",
            reason="Google Cloud has preempted the VM",
        )
    elif value != "FALSE":
        raise Undecodable(f"{value[:60]!r} is neither TRUE nor FALSE")


def _event(payload: bytes, context: Context) -> Iterator[Notice]:
    if (value := _value(payload)).startswith(("TERMINATE_ON_", "SHUTDOWN_ON_")):
        # The hour runs from the change. If that was not seen, any part of it may be left.
        just_changed = context.previous is None or _value(context.previous) != value
        yield Notice(
            kind="node.maintenance",
            node=context.asker,
            deadline=context.at + _TERMINATE_WARNING if just_changed else None,
            id=f"{context.asker}/{_EVENT}",
            reason="Google Cloud will stop the VM for host maintenance",
        )
    elif value not in ("NONE", "MIGRATE_ON_HOST_MAINTENANCE"):  # A live migration only pauses it.
        raise Undecodable(f"{value[:60]!r} is not a maintenance event")


def _upcoming(payload: bytes, context: Context) -> Iterator[Notice]:
    if _value(payload) in ("", "NONE", "{}") or _says_none_yet(payload):
        return
    window = _Window.model_validate(parse_json(payload))
    ongoing = window.status.upper() == "ONGOING"
    if window.start is None and not ongoing:
        raise Undecodable(prose("it has no windowStartTime", window.error))
    start = window.start or context.at
    if not context.is_over(start, window.end):
        yield Notice(
            kind="node.maintenance",
            node=context.asker,
            deadline=min(start, context.at) if ongoing else start,
            id=f"{context.asker}/{_UPCOMING}{stamp(window.start)}",
            reason="Google Cloud has planned host maintenance",
        )


def _says_none_yet(payload: bytes) -> bool:
    return b"no notifications" in payload.lower()


_DECODERS = {_PREEMPTED: _preempted, _EVENT: _event, _UPCOMING: _upcoming}


class GcpWatcher:
    name: Final = "gcp"

    def __init__(self, url: str = METADATA_URL, preemption_notice: float = 0.0) -> None:
        self._service = Service(url)
        self._preemption_notice = preemption_notice
        self._vm = ""
        self._last: dict[str, tuple[datetime, bytes]] = {}
        self._etags: dict[str, str] = {}

    async def identify(self) -> str:
        self._vm = self._vm or (await self._get("name")).word()
        return self._vm

    async def check(self) -> str:
        (await self._get(_PREEMPTED)).content()  # GKE hides this one from pods.
        return f"{self._service.url} answers as {await self.identify()}"

    async def ask(self) -> list[Notice]:
        vm, reply = await self.identify(), await self._get(_PREEMPTED)
        now, notice = datetime.now(UTC), self._preemption_notice
        context = Context(now, vm, _PREEMPTED, preemption_notice=notice)
        return read(decode, reply.content(), context).notices

    async def watch(self, publisher: Publisher) -> None:
        for key in (_PREEMPTED, _EVENT):
            wait = functools.partial(self._await_change, publisher, key)
            publisher.tasks.start_soon(publisher.health.keep, key, wait, 0.25)
        await publisher.health.keep(
            _UPCOMING, functools.partial(self._poll_upcoming, publisher), 10
        )

    async def _await_change(self, publisher: Publisher, key: str) -> None:
        vm = await self.identify()
        # After a failed long poll, use a plain request, which shows at once if it still fails.
        if etag := self._etags.pop(key, ""):
            query = {"wait_for_change": "true", "last_etag": etag, "timeout_sec": _LONG_POLL}
            reply = await self._get(f"{key}?{urlencode(query)}", _LONG_POLL + 5)
        else:
            reply = await self._get(key)
        now, body = datetime.now(UTC), reply.content()
        seen_at, seen = self._last.get(key, (now, body))
        previous = seen if now - seen_at < _LOOKED_AWAY else body
        self._last[key], self._etags[key] = (now, body), reply.etag
        context = Context(
            now, vm, key, previous=previous, preemption_notice=self._preemption_notice
        )
        publisher.hold(key, read(decode, body, context))

    async def _poll_upcoming(self, publisher: Publisher) -> None:
        vm = await self.identify()
        reply = await self._get(f"{_UPCOMING}?alt=json")
        if reply.status == 404 or _says_none_yet(reply.body):  # Most machine types lack the key.
            publisher.hold(_UPCOMING, Reading([]))
        else:
            context = Context(datetime.now(UTC), vm, _UPCOMING)
            publisher.hold(_UPCOMING, read(decode, reply.content(), context))

    async def _get(self, key: str, timeout: float = 3.0) -> Reply:
        path, headers = f"/computeMetadata/v1/instance/{key}", {"Metadata-Flavor": "Google"}
        return await self._service.request("GET", path, headers, timeout=timeout)
