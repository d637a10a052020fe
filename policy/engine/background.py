"""Runs scans of the whole fleet in the engine's spare time, so that they delay no rescue.

A scan is a generator that yields every few rows. The loop steps it between turns, when the state
matches the journal, in short time slices that add up to a bounded share of the engine's time.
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
"""The share of the engine's time that scans may use, however many dashboards are open."""
_SHARE_WHEN_BUSY = 0.1
_MOMENT = 0.0005
"""The length of a time slice, which is how long a scan may delay a notice."""
_SAVED_UP = 1.0
"""The most unused time that scans may accumulate, so that a new dashboard loads quickly."""
_ROWS_A_STEP = 32


@dataclass(slots=True)
class _Task:
    scan: Scan[Any]
    done: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None
    error: Exception | None = None
    seconds: float = 0.0


def steps(rows: Iterable[T], size: int = _ROWS_A_STEP) -> Iterator[list[T]]:
    """Copy the rows, and return the copy in batches of `size`."""
    held = list(rows)
    return (held[at : at + size] for at in range(0, len(held), size))


class Background:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._tasks: deque[_Task] = deque()
        self._credit = _SAVED_UP
        self._reckoned = time.monotonic()

    async def run(self, scan: Scan[T]) -> tuple[T, float]:
        """Queue a scan, wait for it, and return its result and the CPU seconds it took."""
        self._tasks.append(task := _Task(scan))
        self._wake()
        await task.done.wait()
        if task.error:
            raise task.error
        return task.result, task.seconds

    def advance(self, turn: float) -> float:
        """Run scans for a time slice, longer after a long `turn`. Return the seconds to wait."""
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
