"""The webhooks' receiver, and the delivery of the outbox's calls to it. Nothing is really sent."""

from collections.abc import Callable, Mapping
from functools import partial

from decamp.events.calls import Call
from decamp.policy.core import CallAttempted
from decamp.simulator.world.clock import Clock

_FIRST_RETRY = 1.0
_LONGEST_RETRY = 60.0


class Receiver:
    def __init__(
        self,
        clock: Clock,
        outbox: Callable[[], Mapping[str, Call]],
        report: Callable[[CallAttempted], None],
    ) -> None:
        self.down = False
        self.taken: list[Call] = []
        """In order of arrival. A call comes again if the engine has lost the news that it came."""
        self.watchers: list[Callable[[Call], None]] = []
        self._clock, self._outbox, self._report = clock, outbox, report
        self._under_way: set[str] = set()

    def deliver_new_calls(self) -> None:
        for id_ in self._outbox():
            if id_ not in self._under_way:
                self._under_way.add(id_)
                self._clock.after(0.0, partial(self._attempt, id_, _FIRST_RETRY))

    def _attempt(self, id_: str, retry: float) -> None:
        if (call := self._outbox().get(id_)) is None:
            self._under_way.remove(id_)
            return
        self._report(CallAttempted(id_, "the receiver is down" if self.down else ""))
        if not self.down:
            self.taken.append(call)
            for watcher in self.watchers:
                watcher(call)
        self._clock.after(retry, partial(self._attempt, id_, min(2 * retry, _LONGEST_RETRY)))
