"""When each job and node next needs a look."""

import heapq
from collections.abc import Iterator
from typing import Literal

from decamp.events.values import Instant

Subject = tuple[Literal["job", "node", "junk", "brakes"], str]


class Timers:
    """Keeps each subject's earliest time only. A look is harmless, and sets the timer again."""

    def __init__(self) -> None:
        self._due: dict[Subject, Instant] = {}
        self._heap: list[tuple[Instant, Subject]] = []

    def set(self, subject: Subject, at: Instant) -> None:
        if at < self._due.get(subject, float("inf")):
            self._due[subject] = at
            heapq.heappush(self._heap, (at, subject))
            if len(self._heap) > 2 * len(self._due) + 64:
                self._heap = sorted((at, subject) for subject, at in self._due.items())

    def cancel(self, subject: Subject) -> None:
        self._due.pop(subject, None)

    def earliest(self) -> Instant | None:
        while self._heap and self._due.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: Instant) -> Iterator[Subject]:
        while (at := self.earliest()) is not None and at <= now:
            _, subject = heapq.heappop(self._heap)
            del self._due[subject]
            yield subject
