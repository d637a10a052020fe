"""When a standing order falls due: a reclaim was seen here, and no engine attends to it.

It is pure, so that the simulator's executors judge as the real ones do.
"""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from decamp.events.commands import Orders, Save, StandingOrder
from decamp.events.model import MemberId
from decamp.events.notices import Notice

_ENDINGS = ("spot.reclaim", "job.preempt")
"""A scheduler takes back an allocation as a cloud does a machine."""
_FIRST_WORD = 3.0
"""How long the engine has to say that it knows, unless a tenth of the time left is less."""
_BEATS_UNATTENDED = 2.5
_RETRY = 5.0
_OUTLIVED = 600.0
"""A node that is still here this long after the deadline is evidently staying."""


@dataclass
class _Reclaim:
    seen: float
    deadline: float
    members: frozenset[MemberId]
    """Any that come later were sent by an engine that knows better."""
    next_try: dict[MemberId, float] = field(default_factory=dict)

    @property
    def outlived(self) -> float:
        return max(self.deadline, self.seen) + _OUTLIVED

    def calls_for(self, order: StandingOrder, now: float) -> bool:
        first_word = min(_FIRST_WORD, max(self.deadline - self.seen, 5.0) / 10)
        lead = math.inf if order.before is None else order.before
        retry = self.next_try.get(order.member, 0.0)
        start = max(self.seen + max(order.after, first_word), self.deadline - lead, retry)
        return order.member in self.members and start <= now < self.outlived


class Vigil:
    def __init__(self, heartbeat: float, orders: Orders | None = None) -> None:
        self.orders = orders
        self._patience = _BEATS_UNATTENDED * heartbeat
        self._attended = 0.0
        self._reclaims: dict[str | None, _Reclaim] = {}

    def take(self, orders: Orders, now: float) -> None:
        if self.orders and orders.expires < self.orders.expires:
            return
        self.orders = orders
        if orders.attending:
            self._attended = now
        else:  # If the engine knew of a reclaim and no longer does, it has been withdrawn.
            known = [key for key, each in self._reclaims.items() if each.seen <= self._attended]
            for key in known:
                del self._reclaims[key]

    def see(self, notice: Notice, now: float, members: Iterable[MemberId]) -> None:
        if notice.kind == "notice.cancel":
            self._reclaims.pop(notice.id, None)
        elif notice.kind in _ENDINGS and notice.id not in self._reclaims:
            deadline = notice.deadline.timestamp() if notice.deadline else now
            self._reclaims[notice.id] = _Reclaim(now, deadline, frozenset(members))

    def threatened(self, now: float) -> bool:
        return any(now < each.outlived for each in self._reclaims.values())

    def is_attended(self, now: float) -> bool:
        """Whether an engine has lately said that it is dealing with a reclaim of this node."""
        return bool(self.orders and self.orders.attending) and self._lately_attended(now)

    def take_engines_word(self, members: Iterable[MemberId]) -> None:
        """Count a reclaim that only the engine has heard of as seen, until the engine drops it."""
        self._reclaims[None] = _Reclaim(self._attended, self._attended, frozenset(members))

    def _lately_attended(self, now: float) -> bool:
        return now <= self._attended + self._patience

    def number_for(self, member: MemberId) -> int | None:
        orders = self.orders.orders if self.orders else ()
        return next((each.checkpoint for each in orders if each.member == member), None)

    def next_save(self, now: float, running: Container[MemberId]) -> Save | None:
        """Ask only when the last one is over: jobs are saved one at a time."""
        orders = self.orders
        if orders is None or self._lately_attended(now):
            return None
        for order in orders.orders:
            for reclaim in self._reclaims.values():
                if order.member in running and reclaim.calls_for(order, now):
                    reclaim.next_try[order.member] = now + _RETRY
                    return Save(
                        node=orders.node,
                        incarnation=orders.incarnation,
                        expires=orders.expires,
                        member=order.member,
                        serial=order.checkpoint,
                        method=order.method,
                        final=True,
                    )
        return None
