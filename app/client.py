"""Exchanges messages with the engine: the layer under the public client and every command."""

import contextlib
import os
import socket
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TypedDict

import anyio
import nats.errors
from nats.js.api import RawStreamMsg

from decamp import errors
from decamp.errors import DecampError, NotFound, TimedOut, Unavailable
from decamp.events.api import Answer, Decision, JobStatus, NodeStatus, Outcome, Query, Request
from decamp.events.bus import Address, Bus, BusError, Forbidden, join, new_ticket
from decamp.events.connection import connect as connect_bus
from decamp.events.logs import LogPiece, LogQuery, LogRoute
from decamp.events.model import Owner
from decamp.events.notices import Notice
from decamp.events.values import format_duration

_RESTART = 5.0
"""How long an engine or a server that is only restarting may take to answer."""
_QUIET = 2.0
"""Seconds to wait before printing what is being waited for."""
_LOG_TIMEOUT = 10.0
"""How long the engine, and then a node, may take over one piece of a log."""
_NO_SOURCE = 2**31
"""Past the last source of any log, so that no node is asked for a piece."""

Describe = Callable[[], Awaitable[str]]
"""Says what a wait is waiting for at this moment."""


class Stamp(TypedDict):
    ticket: str
    expires: float


def stamp(timeout: float) -> Stamp:
    """The fields that every request carries."""
    return {"ticket": new_ticket(), "expires": time.time() + max(timeout, _RESTART)}


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Raise the public exceptions in place of the bus's, and of task groups'."""
    try:
        yield
    except (BusError, BaseExceptionGroup) as raised:
        error = errors.sole(raised)
        if isinstance(error, BusError):
            error = (errors.Forbidden if isinstance(error, Forbidden) else Unavailable)(str(error))
        raise error from None


class Client:
    def __init__(self, bus: Bus, remark: Callable[[str], None] | None = None) -> None:
        self._bus = bus
        self._subjects = bus.subjects
        self._remark = remark

    async def query(self, query: Query) -> Answer:
        answer = await self._ask(query)
        if answer.error:
            raise DecampError(answer.error)
        return answer

    async def status(self, job: str | None = None) -> Answer:
        return await self.query(Query(about="status", job=job))

    async def job(self, name: str) -> JobStatus:
        """The newest job of that name, or the one with that UID."""
        answer = await self._ask(Query(about="status", job=name))
        if job := _newest(answer):
            return job
        # The engine guesses what was meant, since to list a large fleet here would take long.
        hint = (answer.error or "").partition(repr(name))[2] or "; `decamp status` lists them"
        raise NotFound(f"there is no job {name!r}{hint}")

    async def find_job(self, name: str) -> JobStatus | None:
        return _newest(await self._ask(Query(about="status", job=name)))

    async def may_act_on(self, uid: str) -> bool:
        """False if the credentials are bound to another user than the job's.

        A query does not tell the engine who asks, but a log query does, and has the same check.
        """
        query = LogQuery(ticket=new_ticket(), job=uid, source=_NO_SOURCE, user=_this_user())
        try:
            answer = await self._bus.ask(self._subjects.of("log", self._sender), query, _RESTART)
        except BusError:  # The engine checks each request in any case.
            return True
        return LogRoute.model_validate_json(answer).refusal != "forbidden"

    async def find_node(self, name: str) -> NodeStatus | None:
        return next((node for node in (await self.status()).nodes if node.name == name), None)

    async def jobs_on(self, node: str) -> list[JobStatus]:
        jobs = (await self.status()).jobs
        return [job for job in jobs if node in (job.node, *job.nodes) and not job.state.ended]

    async def notify(self, notice: Notice) -> str:
        """Store a notice, whether or not an engine is running. Returns its outcome's ticket."""
        ticket = new_ticket()
        payload = notice.model_dump_json(exclude_none=True).encode()
        await self._store("notice", payload, ticket)
        return ticket

    async def send(self, request: Request) -> None:
        """Store a request, unless no engine is there to take it."""
        await self.await_engine()
        await self.store(request)

    async def store(self, request: Request) -> None:
        await self._store("request", request.model_dump_json().encode(), request.ticket)

    async def await_engine(self) -> None:
        """Return once an engine answers. Give up if that takes longer than a restart would."""
        probe = Query(about="checkpoints", job=new_ticket())
        give_up = anyio.current_time() + _RESTART
        while True:
            try:
                await self._ask(probe, _RESTART)
                return
            except Forbidden:
                raise
            except BusError as error:
                if anyio.current_time() > give_up:
                    raise BusError(f"{error}. Nothing was changed") from None
                await anyio.sleep(0.1)

    async def request(self, request: Request, timeout: float, describe: Describe) -> Outcome:
        await self.send(request)
        async with self.waiting(timeout, describe, request.ticket):
            return await self.outcome(request.ticket)

    async def outcome(self, ticket: str) -> Outcome:
        """Wait for an outcome, through any restart of the engine or the server."""
        stored = await self._bus.await_stored("story", self._subjects.outcome(ticket))
        return Outcome.model_validate_json(stored)

    async def acceptance(self, ticket: str, begun: Callable[[], Awaitable[str | None]]) -> Outcome:
        """Wait until `begun` reports that the request has started, or its outcome arrives."""
        while True:
            with contextlib.suppress(BusError):
                words = await begun()
                async for stored in self._bus.read("story", self._subjects.outcome(ticket)):
                    return Outcome.model_validate_json(stored.data or b"")
                if words:
                    return Outcome(ticket=ticket, ok=True, message=words)
            await anyio.sleep(0.05)

    @contextlib.asynccontextmanager
    async def waiting(
        self, timeout: float, describe: Describe, ticket: str = ""
    ) -> AsyncIterator[None]:
        """Limit a wait to `timeout`, and report what it is waiting for whenever that changes."""

        async def state() -> str:
            with anyio.move_on_after(_QUIET), contextlib.suppress(BusError):
                try:
                    return await describe()
                except Forbidden:  # The sender role may wait for outcomes, but not query status.
                    return "there is no outcome yet"
            return "no engine answers"

        async def keep_remarking(remark: Callable[[str], None]) -> None:
            said = ""
            while True:
                await anyio.sleep(_QUIET)
                if said != (said := await state()):
                    remark(f"waiting: {said}")

        with anyio.move_on_after(timeout) as limit:
            async with anyio.create_task_group() as tasks:
                if self._remark:
                    tasks.start_soon(keep_remarking, self._remark)
                yield
                tasks.cancel_scope.cancel()
        if limit.cancelled_caught:
            error = TimedOut(
                f"gave up after {format_duration(timeout)}: {await state()}. "
                "What the engine has already taken on goes ahead; see `decamp status`"
            )
            error.ticket = ticket
            raise error

    async def describe_job(self, name: str) -> str:
        job = await self.find_job(name)
        if job is None:
            return f"the engine has not yet answered about {name}"
        return f"{job.name} is {job.state}" + (f": {job.reason}" if job.reason else "")

    async def describe_node(self, name: str) -> str:
        there = [
            f"{job.name} ({job.reason})" if job.reason else job.name
            for job in await self.jobs_on(name)
        ]
        if there:
            return f"still on {name}: {', '.join(there)}"
        return f"the engine has not yet finished with {name}"

    async def history(self, *about: str) -> list[Decision]:
        """Read the decisions on ("job", NAME), ("node", NAME) or ("fleet"). Needs no engine."""
        stored = self._bus.read("story", self._subjects.of("decision", *about))
        return [Decision.model_validate_json(message.data or b"") async for message in stored]

    async def new_decisions(self) -> AsyncIterator[Decision]:
        """Every decision made after this call returns, for ever."""
        stored = self._follow(self._subjects.under("decision"), await self._end_of_log() + 1)
        return (Decision.model_validate_json(message.data or b"") async for message in stored)

    async def past_decisions(self) -> AsyncIterator[Decision]:
        """Every decision on record now, from the oldest on."""
        end = await self._end_of_log()
        async for message in self._bus.read("story", self._subjects.under("decision")):
            if (message.seq or 0) > end:
                return
            yield Decision.model_validate_json(message.data or b"")

    async def log_piece(
        self, uid: str, rank: int, offset: int, source: int
    ) -> tuple[LogRoute, LogPiece]:
        """Ask one source for a piece of a job's log. If it gives none, the piece says why."""
        ticket, subjects, user = new_ticket(), self._subjects, _this_user()
        query = LogQuery(ticket=ticket, job=uid, rank=rank, offset=offset, source=source, user=user)
        async with self._bus.subscribe(subjects.of("output", self._sender, ticket)) as parts:
            answer = await self._bus.ask(subjects.of("log", self._sender), query, _LOG_TIMEOUT)
            route = LogRoute.model_validate_json(answer)
            if route.node is None:
                return route, LogPiece(error=route.error, refusal=route.refusal)
            with anyio.move_on_after(_LOG_TIMEOUT), contextlib.suppress(zlib.error, ValueError):
                return route, LogPiece.unpack(await join(parts))
        return route, LogPiece(error=f"{route.node} does not answer")

    @property
    def _sender(self) -> str:
        # Not the bare host name: that may be a node's, and a node may only report on itself.
        return self._bus.address.credentials.user or f"cli-{socket.gethostname()}"

    async def _end_of_log(self) -> int:
        name = self._subjects.stream("story")
        try:
            with self._bus.permitted(f"$JS.API.STREAM.INFO.{name}"):
                return (await self._bus.jetstream.stream_info(name)).state.last_seq
        except (nats.errors.Error, TimeoutError):
            raise Unavailable(
                f"fleet {self._subjects.fleet!r} has no record at {self._bus.address}; "
                "check --fleet, or run `decamp engine` once to create it"
            ) from None

    async def _ask(self, query: Query, timeout: float = 20.0) -> Answer:
        answer = await self._bus.ask(self._subjects.of("query"), query, timeout)
        return Answer.model_validate_json(answer)

    async def _store(self, topic: str, payload: bytes, ticket: str) -> None:
        try:
            await self._bus.enqueue(topic, self._sender, payload, ticket)
        except Forbidden:
            raise
        except BusError:
            await anyio.sleep(1)
            await self._bus.enqueue(topic, self._sender, payload, ticket)

    async def _follow(self, subject: str, start: int) -> AsyncIterator[RawStreamMsg]:
        while True:
            try:
                async for message in self._bus.read("story", subject, start=start, follow=True):
                    start = (message.seq or start) + 1
                    yield message
            except Forbidden:
                raise
            except BusError:  # A server that is starting answers before it has loaded its streams.
                await anyio.sleep(0.5)


def _newest(answer: Answer) -> JobStatus | None:
    return max(answer.jobs, key=lambda job: (not job.state.ended, job.since), default=None)


def _this_user() -> Owner:
    return Owner(uid=os.getuid(), gid=os.getgid(), groups=tuple(os.getgroups()))


@contextlib.asynccontextmanager
async def connect(
    address: Address, remark: Callable[[str], None] | None = None
) -> AsyncIterator[Client]:
    async with connect_bus(address, "decamp client") as connection:
        yield Client(connection, remark)
