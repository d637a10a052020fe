"""Runs a save's requests to a bucket, as many at once as make it faster."""

import math
import threading
import time
from collections.abc import Callable

from decamp.executors.images import threads

FEWEST = 2
MOST = 32
"""One connection carries some 100 MB/s, and each request holds a pack in memory."""

_FIRST = 4
_QUICK = 0.5
"""Seconds within which a request is never counted as slow, since its time varies anyway."""
_SLOWER = 1.5


class Window:
    """Allows one more request after each that was quick, and one fewer after each that was slow.

    A request is slow when the link is full or the store throttles. More of them would then only
    take memory, run into their timeout, and keep each pack from a node that fetches ahead.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running = 0
        self._best = math.inf
        """The fewest seconds that a byte has taken."""
        self._error: BaseException | None = None
        self.allowed = _FIRST

    def start(self, request: Callable[[], None], size: int) -> None:
        """Start a request as soon as it is allowed, or raise what an earlier one raised."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._running < self.allowed)
            if self._error:
                raise self._error
            threads.run_detached(lambda: self._run(request, size))
            self._running += 1

    def wait(self) -> None:
        """Wait for all requests to end, and raise what the first to fail raised."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
        if self._error:
            raise self._error

    def _run(self, request: Callable[[], None], size: int) -> None:
        began = time.monotonic()
        try:
            request()
        except BaseException as error:
            self._error = self._error or error
        seconds = time.monotonic() - began
        with self._changed:
            self._best = min(self._best, seconds / size)
            step = 1 if seconds <= max(_QUICK, _SLOWER * self._best * size) else -1
            self.allowed = min(max(FEWEST, self.allowed + step), MOST)
            self._running -= 1
            self._changed.notify_all()
