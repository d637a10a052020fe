"""Works out for how long a member may still run, by its node's uptime."""

import math
from typing import Literal

from decamp.events.model import Lease

Status = Literal["held", "missing", "revoked"]
"""What the store shows of a lease."""

RETRY = 2.0
_ABANDONED_AFTER = 1800.0


def runs_low(seconds: float, left: float) -> bool:
    """Whether under half a lease is left, so the store has failed and the engine must renew it."""
    return left < seconds / 2


class Term:
    def __init__(self, lease: Lease | None, strict: float | None) -> None:
        """`strict` is the length that `--lease` gave, which only the engine can renew.

        `lease` is None for an allocation's member, and for one that an older engine began.
        """
        self._lease, self._strict = lease, strict
        self._seconds = strict or (lease.seconds if lease else math.inf)
        self._by_engine = 0.0
        self._acquired = 0.0
        self.ends = 0.0 if lease or strict else math.inf
        self.activated = False

    def holds(self, now: float) -> bool:
        return now < self.ends

    def shows_life(self, now: float) -> bool:
        """Whether to write a renewal. A frozen member that only the engine can thaw writes none."""
        return self._renews_itself or self.holds(now)

    def wants_engine(self, now: float) -> bool:
        return self._strict is not None or runs_low(self._seconds, self.ends - now)

    def engine_renewal_holds(self, now: float) -> bool:
        """Whether the engine's last renewal still counts."""
        return now < self._by_engine

    def is_abandoned(self, now: float, status: Status) -> bool:
        """Whether to end a long-expired member, since its executor may never return to do it."""
        unwanted = status == "missing" or not self.activated
        return unwanted and now > max(self.ends, self._acquired) + _ABANDONED_AFTER

    def acquired(self, since: float) -> None:
        self._acquired = since
        self.ends = max(self._by_engine, 0.0 if self._strict else since + self._seconds)

    def engine_renewed(self, since: float, now: float) -> None:
        """Apply the engine's renewal. An expired lease needs the store: a successor may exist."""
        self._by_engine = max(self._by_engine, since + self._seconds)
        if self.holds(now) or self._lease is None:
            self.ends = max(self.ends, self._by_engine)

    def not_revoked(self, since: float, status: Status) -> None:
        """Extend the term after a store request, begun at `since`, found the lease not revoked."""
        by_store = since + self._seconds if status == "held" and self._renews_itself else 0.0
        self.ends = max(self.ends, self._by_engine, by_store)

    @property
    def _renews_itself(self) -> bool:
        return self.activated and not self._strict
