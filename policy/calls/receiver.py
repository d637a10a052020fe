"""The queue of one webhook, which decides what to send next and how long to wait first."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import anyio
from anyio import to_thread

from decamp.events.calls import Call
from decamp.policy.calls.attempt import Result, attempt
from decamp.rules.schema import Webhook

_STUCK = Result("reading the webhook's files, resolving its host or connecting takes too long")


@dataclass(frozen=True, slots=True)
class Timing:
    attempt: float = 10.0
    first_pause: float = 1.0
    longest_pause: float = 60.0

    def next_pause(self, last: float) -> float:
        return min(max(2 * last, self.first_pause), self.longest_pause)


@dataclass(order=True, slots=True)
class _Entry:
    due: float
    """A call that has not been tried goes before every retry, so that none can block it."""
    serial: int
    call: Call = field(compare=False)
    pause: float = field(default=0.0, compare=False)

    @property
    def is_new(self) -> bool:
        return self.due == -math.inf


class Receiver:
    """It makes one attempt at a time, however many calls wait."""

    def __init__(
        self, webhook: Webhook, source: str, timing: Timing, report: Callable[[str, str], None]
    ) -> None:
        self._webhook, self._source, self._timing, self._report = webhook, source, timing, report
        self._waiting: dict[str, _Entry] = {}
        self._queue: list[_Entry] = []
        """A heap. Entries that are no longer waiting are skipped when they reach its top."""
        self._serials = itertools.count()
        self._added = anyio.Event()
        self._scope = anyio.CancelScope()
        self._limiter = anyio.CapacityLimiter(1)  # The shared one also serves a job's saves.
        self._attempting = threading.Lock()

    def add(self, call: Call) -> None:
        entry = self._waiting[call.id] = _Entry(-math.inf, next(self._serials), call)
        heapq.heappush(self._queue, entry)
        self._added.set()

    def remove(self, id_: str) -> None:
        self._waiting.pop(id_, None)

    def close(self) -> None:
        self._scope.cancel()

    async def deliver(self) -> None:
        pause, retries_at = 0.0, -math.inf
        with self._scope:
            while True:
                entry = await self._next(retries_at)
                result = await self._attempt(entry.call)
                self._report(entry.call.id, result.error)
                if not result.error:
                    self.remove(entry.call.id)
                    pause = 0.0
                    continue
                was_new, now = entry.is_new, anyio.current_time()
                entry.pause = self._timing.next_pause(entry.pause)
                entry.due = now + entry.pause
                heapq.heappush(self._queue, entry)
                pause = self._timing.next_pause(0.0 if result.rejected else pause)
                retries_at = now + pause
                # A call that fails again may be at fault itself, so new calls do not wait for it.
                await anyio.sleep(max(pause if was_new else 0.0, result.retry_after))

    async def _next(self, retries_at: float) -> _Entry:
        queue = self._queue
        while True:
            while queue and self._waiting.get(queue[0].call.id) is not queue[0]:
                heapq.heappop(queue)
            rest = max(queue[0].due, retries_at) - anyio.current_time() if queue else math.inf
            if queue and (queue[0].is_new or rest <= 0):
                return heapq.heappop(queue)
            self._added = anyio.Event()
            with anyio.move_on_after(rest):
                await self._added.wait()

    async def _attempt(self, call: Call) -> Result:
        def in_thread() -> Result:
            with self._attempting:
                return attempt(call, self._webhook, self._source, self._timing.attempt)

        # Nothing interrupts a resolver or a file system that hangs, so only one thread may wait.
        if not self._attempting.locked():
            with anyio.move_on_after(self._timing.attempt + 1):
                return await to_thread.run_sync(
                    in_thread, abandon_on_cancel=True, limiter=self._limiter
                )
        return _STUCK
