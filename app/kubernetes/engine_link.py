"""The controller's connection to the engine, which may be down at any time."""

import logging
from collections.abc import Callable, Sequence

import anyio

from decamp.client import Client, stamp
from decamp.errors import DecampError
from decamp.events.api import Decision, Query, SyncPods
from decamp.events.bus import Address, BusError
from decamp.events.connection import connect
from decamp.events.model import JobSpec
from decamp.events.pods import Pod, PodStatus

log = logging.getLogger(__name__)

_TIMEOUT = 5.0
_POLL = 5.0
_POLL_WHEN_DOWN = 0.5


class Unanswered(DecampError):
    """The engine is down, or has refused."""


class EngineLink:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._client: Client | None = None
        self._trouble = "it has not answered yet"
        """Why the last poll failed. Until one succeeds, no group waits for a timeout of its own."""

    @property
    def answers(self) -> bool:
        return not self._trouble

    async def run(
        self,
        on_poll: Callable[[Sequence[PodStatus]], None],
        on_decision: Callable[[Decision], None],
    ) -> None:
        while True:
            try:
                async with (
                    connect(self._address, "decamp pods controller", patient=True) as bus,
                    anyio.create_task_group() as tasks,
                ):
                    self._client = client = Client(bus)
                    tasks.start_soon(self._follow, client, on_decision)
                    await self._poll(client, on_poll)
            except* BusError as errors:
                self._note(str(errors.exceptions[0]))
            await anyio.sleep(_POLL)

    async def sync(self, spec: JobSpec, pods: Sequence[Pod], awaited: int | None) -> None:
        request = SyncPods(**stamp(_TIMEOUT), spec=spec, pods=tuple(pods), awaited=awaited)
        client = self._answering()
        try:
            with anyio.fail_after(_TIMEOUT):
                await client.store(request)
                outcome = await client.outcome(request.ticket)
        except (BusError, TimeoutError) as error:
            raise Unanswered(str(error) or "it did not answer in time") from None
        if not outcome.ok:
            raise Unanswered(outcome.message)

    async def statuses(self, group: str) -> tuple[PodStatus, ...]:
        return await _ask(self._answering(), group)

    def _answering(self) -> Client:
        if self._trouble or not self._client:
            raise Unanswered(self._trouble)
        return self._client

    async def _poll(self, client: Client, on_poll: Callable[[Sequence[PodStatus]], None]) -> None:
        while True:
            try:
                statuses = await _ask(client)
            except Unanswered as error:
                self._note(str(error))
                await anyio.sleep(_POLL_WHEN_DOWN)
            else:
                self._note("")
                on_poll(statuses)
                await anyio.sleep(_POLL)

    async def _follow(self, client: Client, on_decision: Callable[[Decision], None]) -> None:
        while True:
            try:
                async for decision in await client.new_decisions():
                    on_decision(decision)
            except DecampError:  # No engine has made the stream yet.
                await anyio.sleep(_POLL_WHEN_DOWN)

    def _note(self, trouble: str) -> None:
        if self._trouble != trouble:
            if trouble:
                log.warning("new pods will start unprotected: %s", trouble)
            else:
                log.info("the engine answers")
        self._trouble = trouble


async def _ask(client: Client, *groups: str) -> tuple[PodStatus, ...]:
    try:
        with anyio.fail_after(_TIMEOUT):
            return (await client.query(Query(about="pods", groups=groups))).pods
    except (BusError, DecampError, TimeoutError) as error:
        raise Unanswered(str(error) or "the engine did not answer in time") from None
