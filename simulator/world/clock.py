"""A virtual clock with a queue of scheduled actions."""

import heapq
import itertools
import math
from collections.abc import Callable

from decamp.events.values import Instant

START: Instant = 1_798_761_600.0
"""Midnight UTC on the first of January 2027."""

Action = Callable[[], object]


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Action) -> None:
        self.action: Action | None = action

    def cancel(self) -> None:
        self.action = None


class Clock:
    def __init__(self, now: Instant) -> None:
        self.now = now
        self._queue: list[tuple[Instant, int, Timer]] = []
        self._order = itertools.count()

    @property
    def next(self) -> Instant:
        return self._queue[0][0] if self._queue else math.inf

    def at(self, instant: Instant, action: Action) -> Timer:
        """Schedule an action. Actions due at the same instant run first in, first out."""
        timer = Timer(action)
        heapq.heappush(self._queue, (max(instant, self.now), next(self._order), timer))
        return timer

    def after(self, seconds: float, action: Action) -> Timer:
        return self.at(self.now + seconds, action)

    def advance(self, to: Instant) -> None:
        queue = self._queue
        while queue and queue[0][0] <= to:
            self.now, _, timer = heapq.heappop(queue)
            if timer.action:
                timer.action()
        self.now = max(self.now, to)
