"""Azure on the node: Scheduled Events."""

import functools
import json
import logging
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Final

import anyio
from pydantic import Field

from decamp.events.notices import Notice
from decamp.events.sources.decoding import (
    LATE,
    OPEN_ENDED,
    Context,
    Payload,
    Reading,
    each_of,
    parse_json,
    parse_time,
    prose,
    read,
    time_if_any,
)
from decamp.events.sources.delivery import pauses
from decamp.events.sources.health import SourceError
from decamp.events.sources.metadata import Service
from decamp.events.sources.publisher import Publisher

log = logging.getLogger(__name__)

METADATA_URL = "http://169.254.169.254"
KINDS = {
    "preempt": "spot.reclaim",
    "terminate": "node.drain",
    "reboot": "node.maintenance",
    "redeploy": "node.maintenance",
    "freeze": None,  # A pause of seconds, which keeps memory.
}

_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
_NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
_HEADERS = {"Metadata": "true"}
_TOPIC = "scheduled events"
_POLL = 1.0
_ENABLING = 130.0
"""The first request switches the service on, which may take two minutes."""


class _Document(Payload):
    events: list[Any] = Field(alias="Events")


class _Event(Payload):
    id: str = Field(alias="EventId", min_length=1)
    type: str = Field(alias="EventType")
    resources: list[str] = Field(alias="Resources")
    status: str = Field("Scheduled", alias="EventStatus")
    not_before: str = Field("", alias="NotBefore")
    description: str = Field("", alias="Description")
    seconds: float = Field(-1, alias="DurationInSeconds")


def decode(payload: bytes, context: Context) -> Iterator[Notice]:
    """A VM also gets its neighbours' events. With no machine in the context, all are decoded."""
    document = _Document.model_validate(parse_json(payload))
    return each_of(document.events, lambda item: _decode_event(item, context))


def _decode_event(item: object, context: Context) -> Iterator[Notice]:
    event = _Event.model_validate(item)
    machines = event.resources
    if context.machine:
        # Azure's names ignore case, and its first version put an underscore before them.
        listed = {name.lower().removeprefix("_") for name in machines}
        machines = [context.machine] if context.machine.lower() in listed else []
    unknown_type = None if 0 <= event.seconds < 60 else "node.maintenance"
    if not machines or not (kind := KINDS.get(event.type.lower(), unknown_type)):
        return
    urgent = kind == "spot.reclaim"
    deadline = (time_if_any if urgent else parse_time)(event.not_before)
    if deadline and context.is_past(deadline, LATE if urgent else OPEN_ENDED):
        return
    if event.status.lower() == "started":
        deadline = min(deadline or context.at, context.at)
    for machine in machines:
        reason = prose(f"Azure has scheduled a {event.type}", event.description)
        yield Notice(kind=kind, node=machine, deadline=deadline, id=event.id, reason=reason)


class AzureWatcher:
    name: Final = "azure"

    def __init__(self, url: str = METADATA_URL, *, acknowledge: bool = False) -> None:
        self._service = Service(url)
        self._acknowledge = acknowledge
        self._vm = ""
        self._patience = _ENABLING
        self._approving: dict[str, anyio.CancelScope] = {}

    async def identify(self) -> str:
        self._vm = self._vm or (await self._service.request("GET", _NAME, _HEADERS)).word()
        return self._vm

    async def check(self) -> str:
        return f"{self._service.url} answers as {await self.identify()}"

    async def ask(self) -> list[Notice]:
        return (await self._read()).notices

    async def watch(self, publisher: Publisher) -> None:
        await publisher.health.keep(_TOPIC, functools.partial(self._poll, publisher), _POLL)

    async def _read(self) -> Reading:
        vm = await self.identify()
        reply = await self._service.request("GET", _EVENTS, _HEADERS, timeout=self._patience)
        body, self._patience = reply.content(), 5.0
        return read(decode, body, Context(datetime.now(UTC), vm))

    async def _poll(self, publisher: Publisher) -> None:
        publisher.hold(_TOPIC, await self._read())
        active = publisher.active.topics.get(_TOPIC, {}) if self._acknowledge else {}
        for event in self._approving.keys() - active.keys():
            self._approving.pop(event).cancel()
        for event in active.keys() - self._approving.keys():
            scope = self._approving[event] = anyio.CancelScope()
            publisher.tasks.start_soon(self._approve, publisher, event, active[event], scope)

    async def _approve(
        self, publisher: Publisher, event: str, notice: Notice, scope: anyio.CancelScope
    ) -> None:
        body = json.dumps({"StartRequests": [{"EventId": event}]}).encode()
        with scope:
            for pause in pauses(2, 300):
                try:
                    if await publisher.evacuate(notice):
                        (await self._service.request("POST", _EVENTS, _HEADERS, body)).content()
                        log.info("no job is left, so Azure may start %s early", event)
                        return
                except SourceError as error:
                    log.warning("could not acknowledge %s: %s", event, error)
                await anyio.sleep(pause)
