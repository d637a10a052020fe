"""The engine's spare time, for walks over the whole fleet that no rescue should wait for.

A walk is a generator that yields every few rows. The loop steps it between turns, when the state is
just what the journal holds, for a moment at a time and a bounded share of the time in all.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio

T = TypeVar("T")
Scan = Generator[None, None, T]

_SHARE = 0.25
"""Of the engine's time, however many pages are open."""
_SHARE_WHEN_BUSY = 0.1
_MOMENT = 0.0005
"""How long a notice may have to wait for a walk."""
_SAVED_UP = 1.0
"""Time that was not used is kept up to this much, so that a page just opened is answered fast."""
_ROWS_A_STEP = 32


@dataclass(slots=True)
class _Task:
    scan: Scan[Any]
    done: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None
    error: Exception | None = None
    seconds: float = 0.0


def steps(rows: Iterable[T], size: int = _ROWS_A_STEP) -> Iterator[list[T]]:
    """The rows as they are now, a step's worth at a time."""
    held = list(rows)
    return (held[at : at + size] for at in range(0, len(held), size))


class Background:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._tasks: deque[_Task] = deque()
        self._credit = _SAVED_UP
        self._reckoned = time.monotonic()

    async def run(self, scan: Scan[T]) -> tuple[T, float]:
        """What the walk returns, and how many of the engine's seconds it took."""
        self._tasks.append(task := _Task(scan))
        self._wake()
        await task.done.wait()
        if task.error:
            raise task.error
        return task.result, task.seconds

    def advance(self, turn: float) -> float:
        """Go on for a moment, or for its share of a long `turn`. Returns how soon to call again."""
        now = time.monotonic()
        self._credit = min(self._credit + _SHARE * (now - self._reckoned), _SAVED_UP)
        self._reckoned = now
        allowed = max(_MOMENT, _SHARE_WHEN_BUSY * turn)
        while self._tasks and self._credit > 0 and allowed > 0:
            spent = self._step(self._tasks.popleft())
            self._credit -= spent
            allowed -= spent
        if not self._tasks:
            return math.inf
        return 0.0 if self._credit > 0 else (_MOMENT - self._credit) / _SHARE

    def _step(self, task: _Task) -> float:
        began = time.thread_time()
        try:
            next(task.scan)
            self._tasks.append(task)
        except StopIteration as end:
            task.result = end.value
            task.done.set()
        except Exception as error:
            task.error = error
            task.done.set()
        spent = time.thread_time() - began
        task.seconds += spent
        return spent
