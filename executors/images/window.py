"""Runs requests to a store, as many at once as make the transfer faster."""

import math
import threading
import time
from collections.abc import Callable

from decamp.executors.images import threads

FEWEST = 2
MOST = 32
"""One connection carries some 100 MB/s, and each request holds its bytes in memory."""

_FIRST = 4
_SLOWER = 1.5


class Window:
    """Allows one more request after each that was quick, and one fewer after each that was slow.

    A request is slow when the link is full or the store throttles. More of them would then only
    take memory, run into their timeout, and delay what is sent after them.
    """

    def __init__(self, quick: float, timeout: float) -> None:
        """A request that ends within `quick` seconds is not slow, since times vary anyway.

        One that takes a quarter of the store's `timeout` always is, since it may take only half.
        """
        self._quick, self._slow = quick, timeout / 4
        self._changed = threading.Condition()
        self._running = 0
        self._best = math.inf
        """The fewest seconds that a byte has taken."""
        self._latest = self._started = 0.0
        """How long the last request to end took, and when the last one began."""
        self._error: BaseException | None = None
        self.allowed = _FIRST

    def start(self, request: Callable[[], None], size: int) -> None:
        """Start a request as soon as it is allowed, or raise what an earlier one raised."""
        with self._changed:
            while not self._error and (delay := self._delay(size)) > 0:
                self._changed.wait(min(delay, threading.TIMEOUT_MAX))
            if self._error:
                raise self._error
            self._started = time.monotonic()
            threads.run_detached(lambda: self._run(request, size))
            self._running += 1

    def wait(self) -> None:
        """Wait for all requests to end, and raise what the first to fail raised."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        if self._error:
            raise self._error

    def _delay(self, size: int) -> float:
        if self._running >= self.allowed:
            return math.inf
        # Requests that begin together also end together, and the link then stands idle.
        gap = min(self._best * size, self._latest) / self.allowed
        return self._started + gap - time.monotonic()

    def _run(self, request: Callable[[], None], size: int) -> None:
        began, allowed = time.monotonic(), self.allowed
        try:
            request()
        except BaseException as error:
            self._error = self._error or error
        seconds = time.monotonic() - began
        with self._changed:
            self._best, self._latest = min(self._best, seconds / (size or 1)), seconds
            # Its time is scaled to the present number, so that the window does not overshoot.
            scaled = seconds * self.allowed / allowed
            longest = max(self._quick, _SLOWER * self._best * size)
            step = 1 if scaled <= longest and max(seconds, scaled) <= self._slow else -1
            self.allowed = min(max(FEWEST, self.allowed + step), MOST)
            self._running -= 1
            self._changed.notify_all()
