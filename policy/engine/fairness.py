"""Orders stored messages so that no sender can delay the others.

Messages are taken in arrival order, except that a sender over its rate limit has its messages
deferred, in order. So a notice never overtakes the reports of a node within the limit. Deferred
messages are unacknowledged, so they count toward the backlog at which NATS refuses that sender.
"""

from collections import Counter, deque
from typing import Generic, TypeVar

T = TypeVar("T")

RATE = 1024
"""The rate limit for one sender, in messages a second."""
SLOWED_RATE = 16
"""The limit for a flooding sender. Its backlog fills, so NATS refuses it without disk writes."""
ASIDE_AT_ONCE = 32
"""The most deferred messages that one turn takes, which bounds the delay that they cause."""


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self.ready: deque[T] = deque()
        self.slowed: set[str] = set()
        self._aside: dict[str, deque[tuple[T, int]]] = {}
        self._bytes_aside: Counter[str] = Counter()
        self._spent: Counter[str] = Counter()
        self._second = 0

    def put(self, now: float, sender: str, message: T, size: int) -> None:
        if sender not in self._aside and self._allowance(now, sender):
            self._spent[sender] += 1
            self.ready.append(message)
        else:
            self._aside.setdefault(sender, deque()).append((message, size))
            self._bytes_aside[sender] += size

    def bytes_aside(self, sender: str) -> int:
        return self._bytes_aside[sender]

    def has_more(self, now: float) -> bool:
        return bool(self.ready) or any(self._allowance(now, sender) for sender in self._aside)

    def take(self, now: float, most: int) -> list[T]:
        if len(self.ready) < most:
            self._release(now)
        return [self.ready.popleft() for _ in range(min(most, len(self.ready)))]

    def _release(self, now: float) -> None:
        sender = next((each for each in self._aside if self._allowance(now, each)), None)
        if sender is None:
            return
        waiting = self._aside.pop(sender)
        for _ in range(min(ASIDE_AT_ONCE, len(waiting), self._allowance(now, sender))):
            message, size = waiting.popleft()
            self.ready.append(message)
            self._spent[sender] += 1
            self._bytes_aside[sender] -= size
        if waiting:
            self._aside[sender] = waiting  # It goes behind the other deferred senders.
        else:
            del self._bytes_aside[sender]

    def _allowance(self, now: float, sender: str) -> int:
        if int(now) != self._second:
            self._second = int(now)
            self._spent.clear()
        return max((SLOWED_RATE if sender in self.slowed else RATE) - self._spent[sender], 0)
