"""How an executor and its engine reach each other."""

import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Hashable
from functools import partial
from typing import Annotated, Protocol

import anyio
from nats.aio.msg import Msg
from pydantic import Field, TypeAdapter, ValidationError

from decamp.events.bus import PART, Bus, BusError
from decamp.events.commands import Command
from decamp.events.logs import ReadLog
from decamp.events.reports import Heartbeat, Report
from decamp.events.retry import is_a, keep_trying
from decamp.events.values import describe_invalid

log = logging.getLogger(__name__)

_RETRY = 0.25
_HEARD: TypeAdapter[Command | ReadLog] = TypeAdapter(
    Annotated[Command | ReadLog, Field(discriminator="type")]
)


class Transport(Protocol):
    def open(
        self, announce: Callable[[], None]
    ) -> contextlib.AbstractAsyncContextManager[AsyncIterator[Command]]:
        """Yield the commands, deliver reports meanwhile, and call `announce` after an outage."""

    def post(self, topic: Hashable, report: Report) -> None:
        """Queue a report for in-order delivery, replacing any on its topic that is still unsent."""

    @property
    def waiting(self) -> Collection[Hashable]:
        """The topics of the reports that have yet to be delivered."""

    async def heard(self) -> None:
        """Wait until the first report is delivered."""

    async def beat(self, beat: Heartbeat) -> None:
        """Send a heartbeat, with no guarantee of delivery."""


class NatsTransport:
    """A transport over NATS. It retries while the engine's stream is unreachable or missing."""

    def __init__(
        self, bus: Bus, node: str, read_log: Callable[[ReadLog], None] = lambda _: None
    ) -> None:
        """`read_log` receives the `ReadLog` commands, which bypass the agent."""
        self._read_log = read_log
        self._bus = bus
        self._node = node
        self._waiting: dict[Hashable, bytes] = {}
        self._posted = anyio.Event()
        self._heard = anyio.Event()

    @contextlib.asynccontextmanager
    async def open(self, announce: Callable[[], None]) -> AsyncIterator[AsyncIterator[Command]]:
        bus = self._bus
        bus.on_reconnect.append(announce)
        try:
            async with (
                bus.subscribe(bus.subjects.of("command", self._node)) as messages,
                anyio.create_task_group() as tasks,
                contextlib.aclosing(_readable(messages, self._read_log)) as commands,
            ):
                tasks.start_soon(self._deliver)
                yield commands
                tasks.cancel_scope.cancel()
        finally:
            bus.on_reconnect.remove(announce)

    def post(self, topic: Hashable, report: Report) -> None:
        payload = report.model_dump_json().encode()
        if len(payload) > PART:  # It would block all later reports forever.
            log.error("a %s report of %d bytes is too long to send", report.type, len(payload))
            return
        self._waiting[topic] = payload
        self._posted.set()

    @property
    def waiting(self) -> Collection[Hashable]:
        return self._waiting

    async def heard(self) -> None:
        await self._heard.wait()

    async def beat(self, beat: Heartbeat) -> None:
        await self._bus.send(self._bus.subjects.of("heartbeat", self._node), beat)

    async def _deliver(self) -> None:
        warn = partial(log.warning, "reports will wait: %s")
        while True:
            while not self._waiting:
                await self._posted.wait()
                self._posted = anyio.Event()
            await keep_trying(self._deliver_first, is_a(BusError), pause=_RETRY, warn=warn)

    async def _deliver_first(self) -> None:
        topic, payload = next(iter(self._waiting.items()))
        await self._bus.store(self._bus.subjects.of("report", self._node), payload)
        self._heard.set()
        if self._waiting[topic] is payload:
            del self._waiting[topic]


async def _readable(
    messages: AsyncIterator[Msg], read_log: Callable[[ReadLog], None]
) -> AsyncGenerator[Command, None]:
    async for message in messages:
        try:
            command = _HEARD.validate_json(message.data)
        except ValidationError as error:
            log.warning("ignored a command that cannot be read: %s", describe_invalid(error))
            continue
        if isinstance(command, ReadLog):
            read_log(command)
        else:
            yield command
