"""Answers queries. Fleet-wide ones are spread over many turns, so that they delay no rescue."""

import contextlib
import gc
import logging
import os
import signal
import time
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Callable

import anyio
import anyio.to_thread
from nats.aio.msg import Msg
from pydantic import ValidationError
from pydantic_core import to_json

from decamp.events.api import Answer, Query
from decamp.events.bus import Bus, pack
from decamp.events.values import describe_invalid
from decamp.policy.core import Core
from decamp.policy.core.queries import answers
from decamp.policy.engine.source_health import Sources

log = logging.getLogger(__name__)

_WAITING = 256
_LONGEST_PLAN = 60
_SHORTEST_SLICE, _LONGEST_SLICE = 0.02, 0.25
"""The seconds between two turns that narrowed queries may use, and so may delay a notice."""
_NARROW_STEPS = 160
"""A narrowed query that needs more steps lists thousands of jobs, and joins the fleet-wide ones."""
_FAULT = Answer(error="the query trips a fault in the engine, whose log has more")

Work = AsyncGenerator[None, None]
"""A query in progress, which yields wherever the engine may run a turn."""


class QueryServer:
    def __init__(self, bus: Bus, core: Core, sources: Sources) -> None:
        self._bus = bus
        self._core = core
        self._sources = sources
        # Each kind has a queue of its own, so that none waits for a `status` of the whole fleet.
        self._wide: deque[Work] = deque()
        self._plans: deque[Work] = deque()
        self._narrow: deque[tuple[Work, int]] = deque()
        """Each with the number of steps that it has had."""

    @property
    def pending(self) -> bool:
        return bool(self._wide or self._plans or self._narrow)

    async def take(self, question: Msg) -> None:
        try:
            query = Query.model_validate_json(question.data)
        except ValidationError as error:
            await self._bus.answer(
                question, Answer(error=f"malformed query: {describe_invalid(error)}")
            )
            return
        work = self._answer(question, query)
        queue = self._plans if query.about in ("plan", "rollout") else self._wide
        if query.about in ("status", "checkpoints") and query.job is not None:
            async for _ in work:
                pass
        elif _is_narrowed(query) and len(self._narrow) + len(self._wide) < 2 * _WAITING:
            self._narrow.append((work, 0))
        elif len(queue) < _WAITING:
            queue.append(work)
        else:
            await self._bus.answer(
                question, Answer(error="too many queries are waiting; try again")
            )

    async def advance(self, turn: float = 0.0) -> None:
        """Work between two turns, and for longer after a long `turn`, since the next may be too."""
        until = anyio.current_time() + min(max(turn, _SHORTEST_SLICE), _LONGEST_SLICE)
        while self._narrow and anyio.current_time() < until:
            work, steps = self._narrow.popleft()
            if not await _step(work):
                continue
            if steps < _NARROW_STEPS:
                self._narrow.append((work, steps + 1))
            else:
                self._wide.append(work)
        for queue in (self._wide, self._plans):
            if queue and not await _step(queue[0]):
                queue.popleft()

    async def aclose(self) -> None:
        for work in (*self._wide, *self._plans, *(work for work, _ in self._narrow)):
            await work.aclose()

    async def _answer(self, question: Msg, query: Query) -> Work:
        packed = bytearray()
        steps = self._suppose if query.about in ("plan", "rollout") else self._list
        try:
            async with contextlib.aclosing(steps(query, packed)) as work:
                async for _ in work:
                    yield
        except Exception:
            log.exception("a query could not be answered")
            await self._bus.answer(question, _FAULT)
        else:
            await self._bus.answer(question, bytes(packed))

    async def _list(self, query: Query, packed: bytearray) -> Work:
        now = time.time()
        pieces = answers.in_pieces(self._core, now, query)
        first = next(pieces)
        if query.about == "status" and query.job is None and not _is_narrowed(query):
            first = first.model_copy(update={"sources": self._sources.status(self._core, now)})
        lists = {name: [to_json(getattr(first, name))[1:-1]] for name in answers.LISTS}
        for piece in pieces:
            for name, texts in lists.items():
                texts.append(to_json(getattr(piece, name))[1:-1])
            yield
        packer = zlib.compressobj(1)
        packed += packer.compress(first.model_dump_json(exclude=set(lists)).encode()[:-1])
        for name, texts in lists.items():
            packed += packer.compress(b',"%s":[' % name.encode())
            for at, text in enumerate(filter(None, texts)):
                packed += packer.compress(b"," + text if at else text)
                if at:
                    yield
            packed += packer.compress(b"]")
        packed += packer.compress(b"}") + packer.flush()

    async def _suppose(self, query: Query, packed: bytearray) -> Work:
        """Answer a dry run in a forked process, which copies a core of any size in milliseconds."""
        pid, pipe = _fork(lambda: pack(answers.dry_run(self._core, time.time(), query)))
        try:
            while True:
                with anyio.move_on_after(0.002):
                    await anyio.wait_readable(pipe)
                    if not (more := os.read(pipe, 2**20)):
                        break
                    packed += more
                yield
        finally:
            os.close(pipe)
            os.kill(pid, signal.SIGKILL)
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(os.waitpid, pid, 0)
        zlib.decompress(packed)  # Raises if the copy did not finish.


def _is_narrowed(query: Query) -> bool:
    return query.about == "pods" or (query.about == "status" and bool(query.labels or query.states))


async def _step(work: Work) -> bool:
    """Take one step, and return whether any are left."""
    try:
        await anext(work)
    except StopAsyncIteration:
        return False
    return True


def _fork(work: Callable[[], bytes]) -> tuple[int, int]:
    """Run `work` in a child process, and return its PID and a pipe that carries the result."""
    pipe, mouth = os.pipe()
    if pid := os.fork():
        os.close(mouth)
        return pid, pipe
    try:
        gc.disable()
        signal.alarm(_LONGEST_PLAN)
        # The child must not keep the connection to NATS open if the engine dies.
        os.closerange(3, mouth)
        os.closerange(mouth + 1, os.sysconf("SC_OPEN_MAX"))
        with os.fdopen(mouth, "wb") as result:
            result.write(work())
    except Exception:
        log.exception("a plan could not be made")
    finally:
        os._exit(0)
