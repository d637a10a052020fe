"""A fleet's engine, over NATS."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio
import nats.errors

from decamp.allocation.engine import DecisionCallback
from decamp.allocation.exec_options import ExecOptions
from decamp.client import Client
from decamp.events.api import Decision, JobStatus, Outcome, Request
from decamp.events.bus import Address, Bus, BusError, Forbidden
from decamp.events.connection import connect
from decamp.events.notices import Notice
from decamp.events.retry import keep_trying
from decamp.events.sources import delivery
from decamp.executors.agent.transport import NatsTransport

T = TypeVar("T")

_RETRY = 0.5
_POLL = 2.0
_TO_CONNECT = 30.0


class NatsEngine:
    def __init__(self, bus: Bus, options: ExecOptions, on_decision: DecisionCallback) -> None:
        self.transport = NatsTransport(bus, options.node)
        self._bus = bus
        self._client = Client(bus, lambda _: None)
        self._options = options
        self._on_decision = on_decision
        self._unread: int | None = None
        self._reading = anyio.Lock()

    async def job(self) -> JobStatus | None:
        job = await _retry(partial(self._client.find_job, self._options.name))
        await self._catch_up()
        return job

    async def ask(self, request: Request) -> Outcome:
        await _retry(partial(self._client.send, request))
        return await self._client.outcome(request.ticket)

    async def tell(self, notice: Notice) -> str:
        # Not the node's name: a node may only report on itself, and this also reports the last one.
        sender = self._bus.address.credentials.user or "decamp-exec"
        return await delivery.deliver(self._bus, sender, notice)

    async def outcome(self, ticket: str) -> Outcome:
        return await delivery.outcome(self._bus, ticket)

    async def finish(self) -> None:
        await self._catch_up()

    async def follow_decisions(self) -> None:
        while True:
            await anyio.sleep(_POLL)
            await self._catch_up()

    async def _catch_up(self) -> None:
        bus = self._bus
        async with self._reading:
            with contextlib.suppress(BusError, nats.errors.Error, TimeoutError):
                if self._unread is None:
                    stream = await bus.jetstream.stream_info(bus.subjects.stream("story"))
                    self._unread = stream.state.last_seq + 1
                subject = bus.subjects.of("decision", "job", self._options.name)
                async for message in bus.read("story", subject, start=self._unread):
                    self._unread = (message.seq or self._unread) + 1
                    self._on_decision(Decision.model_validate_json(message.data or b""))


@contextlib.asynccontextmanager
async def start(
    options: ExecOptions, address: Address, on_decision: DecisionCallback
) -> AsyncIterator[NatsEngine]:
    async with contextlib.AsyncExitStack() as stack:
        bus = await _retry(
            lambda: stack.enter_async_context(connect(address, f"decamp exec {options.name}")),
            patience=_TO_CONNECT,
        )
        engine = NatsEngine(bus, options, on_decision)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(engine.follow_decisions)
            yield engine
            tasks.cancel_scope.cancel()


async def _retry(attempt: Callable[[], Awaitable[T]], patience: float = math.inf) -> T:
    def passes(error: BaseException) -> bool:
        return isinstance(error, BusError) and not isinstance(error, Forbidden)

    return await keep_trying(attempt, passes, pause=_RETRY, patience=patience)
