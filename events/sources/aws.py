"""AWS on the node: the instance metadata service."""

import functools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Final

from pydantic import Field

from decamp.events.notices import Notice
from decamp.events.sources import eventbridge
from decamp.events.sources.decoding import (
    Context,
    MaybeTime,
    Payload,
    Reading,
    Time,
    Undecodable,
    each_of,
    parse_json,
    parse_text,
    prose,
    read,
    stamp,
    time_if_any,
    withdrawal,
)
from decamp.events.sources.health import SourceError
from decamp.events.sources.metadata import Reply, Service
from decamp.events.sources.publisher import Publisher

METADATA_URL = "http://169.254.169.254"

_ACTION = "spot/instance-action"
_TERMINATION_TIME = "spot/termination-time"
_REBALANCE = "events/recommendations/rebalance"
_SCHEDULED = "events/maintenance/scheduled"
_HISTORY = "events/maintenance/history"
_LIFECYCLE = "autoscaling/target-lifecycle-state"
_STAYS_UP = ("InService", "Standby", "Detached")
_POLL = 1.0


class _Action(Payload):
    action: str
    time: str = ""


class _Rebalance(Payload):
    raised: str = Field("", alias="noticeTime")


class _Maintenance(Payload):
    id: str = Field("", alias="EventId")
    code: str = Field("maintenance", alias="Code")
    state: str = Field("active", alias="State")
    description: str = Field("", alias="Description")
    start: Time = Field(alias="NotBefore")
    end: MaybeTime = Field(None, alias="NotAfter")


def decode(payload: bytes, context: Context) -> Iterable[Notice]:
    """Anything that AWS sends: a metadata reply, or a message from a queue."""
    path = context.path.partition("?")[0].rstrip("/") or _guess_path(payload)
    if not path:
        return eventbridge.decode(payload, context)
    for ending, decoder in _DECODERS.items():
        if f"/{ending}".endswith(f"/{path}") or path.endswith(f"/{ending}"):
            return decoder(payload, context)
    raise Undecodable(f"no notice comes by {path!r}; use one of {', '.join(_DECODERS)}")


def _guess_path(payload: bytes) -> str:
    text = parse_text(payload)
    if not text.startswith(("{", "[")):
        return _TERMINATION_TIME if text[:1].isdigit() else _LIFECYCLE
    match parse_json(payload):
        case list():
            return _SCHEDULED
        case {"action": _}:
            return _ACTION
        case {"noticeTime": _}:
            return _REBALANCE
    return ""


def _action(payload: bytes, context: Context) -> Iterator[Notice]:
    said = _Action.model_validate(parse_json(payload))
    return eventbridge.interruption(context.asker, said.action, time_if_any(said.time), context)


def _termination_time(payload: bytes, context: Context) -> Iterator[Notice]:
    if deadline := time_if_any(parse_text(payload)):
        yield from eventbridge.interruption(context.asker, "terminate", deadline, context)


def _rebalance(payload: bytes, context: Context) -> Iterator[Notice]:
    said = _Rebalance.model_validate(parse_json(payload))
    return eventbridge.rebalance(context.asker, time_if_any(said.raised), context)


def _maintenance(payload: bytes, context: Context) -> Iterator[Notice]:
    def decode_event(item: object) -> Iterator[Notice]:
        event = _Maintenance.model_validate(item)
        notice = Notice(
            kind="node.maintenance",
            node=context.asker,
            deadline=event.start,
            id=f"{context.asker}/{event.id or event.code}{stamp(event.start)}",
            reason=prose(f"AWS has scheduled {event.code}", event.description),
        )
        ended = ("canceled", "cancelled", "completed")
        if event.state.lower() in ended or event.description.lower().startswith(ended, 1):
            yield withdrawal(notice)
        elif not context.is_over(event.start, event.end):
            yield notice

    events = parse_json(payload) if payload.strip() else []
    if not isinstance(events, list):
        raise Undecodable("not a JSON array of scheduled events")
    return each_of(events, decode_event)


def _lifecycle(payload: bytes, context: Context) -> Iterator[Notice]:
    state = parse_text(payload)
    if state == "Terminated" or state.startswith("Warmed:"):
        yield eventbridge.scale_in(context.asker, state)
    elif state not in _STAYS_UP:
        raise Undecodable(f"{state[:60]!r} is neither JSON nor a lifecycle state")


_DECODERS = {
    _ACTION: _action,
    _TERMINATION_TIME: _termination_time,
    _REBALANCE: _rebalance,
    _SCHEDULED: _maintenance,
    _HISTORY: _maintenance,
    _LIFECYCLE: _lifecycle,
}


class AwsWatcher:
    name: Final = "aws"

    def __init__(self, url: str = METADATA_URL) -> None:
        self._service = Service(url)
        self._token = ""
        self._instance = ""

    async def identify(self) -> str:
        self._instance = self._instance or (await self._get("instance-id")).word()
        return self._instance

    async def check(self) -> str:
        return f"{self._service.url} answers as {await self.identify()}"

    async def ask(self) -> list[Notice]:
        return (await self._read(_ACTION)).notices

    async def watch(self, publisher: Publisher) -> None:
        for path in (_ACTION, _REBALANCE, _SCHEDULED, _LIFECYCLE):
            poll = functools.partial(self._poll, publisher, path)
            publisher.tasks.start_soon(publisher.health.keep, path, poll, _POLL)

    async def _poll(self, publisher: Publisher, path: str) -> None:
        publisher.hold(path, await self._read(path))

    async def _read(self, path: str) -> Reading:
        instance = await self.identify()
        reply = await self._get(path)
        if reply.status == 404:
            return Reading([])
        return read(decode, reply.content(), Context(datetime.now(UTC), instance, path))

    async def _get(self, path: str) -> Reply:
        for _ in range(2):
            self._token = self._token or await self._new_token()
            headers = {"X-aws-ec2-metadata-token": self._token}
            reply = await self._service.request("GET", f"/latest/meta-data/{path}", headers)
            if reply.status != 401:
                break
            self._token = ""
        return reply

    async def _new_token(self) -> str:
        headers = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        try:
            return (await self._service.request("PUT", "/latest/api/token", headers)).word()
        except SourceError as error:
            raise SourceError(
                f"{error}; the service must be enabled, and a container needs a hop limit of 2"
            ) from None
