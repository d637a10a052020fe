"""A copy's lease, as its shim renews and enforces it."""

import math
from collections.abc import Collection
from functools import partial

from decamp.events.model import Lease
from decamp.events.values import Instant
from decamp.executors.protocol.lease_term import RETRY, Term
from decamp.simulator.world.clock import Action, Clock, Timer
from decamp.simulator.world.store import Store


class LeaseKeeper:
    """Renews one lease, and calls `changed` when the lease is renewed or expires."""

    def __init__(
        self, clock: Clock, store: Store, strict: float | None, changed: Action, revoked: Action
    ) -> None:
        self.strict = strict
        self.lease: Lease | None = None
        self._clock, self._store, self._changed, self._revoked = clock, store, changed, revoked
        self._term = Term(None, strict)
        self._end: Timer | None = None
        self._renewal: Timer | None = None

    @property
    def holds(self) -> bool:
        return self._term.holds(self._clock.now)

    @property
    def runs_low(self) -> bool:
        return self.lease is not None and self._term.wants_engine(self._clock.now)

    def acquire(self, lease: Lease, ended: Collection[str]) -> tuple[Lease, ...]:
        """Acquire the lease and start renewing it, or return the leases that conflict with it."""
        if other_leases := self._store.leases.acquire(lease, ended):
            return other_leases
        self.lease, self._term = lease, Term(lease, self.strict)
        self._term.acquired(self._clock.now)
        self._renew_after(lease, lease.interval)
        self._note_end()
        return ()

    def engine_renewed(self, since: Instant) -> None:
        self._term.engine_renewed(since, self._clock.now)
        if self.lease and not self.holds and self._term.engine_renewal_holds(self._clock.now):
            self._renew_after(self.lease, 0.0)
        self._note_end()

    def enforce(self) -> None:
        self._term.activated = True

    def note_success(self) -> None:
        if self.lease and self._store.answers(self.lease.incarnation):
            self._store.leases.write_success(self.lease)

    def stop(self) -> None:
        for timer in filter(None, (self._end, self._renewal)):
            timer.cancel()

    def _renew_after(self, lease: Lease, seconds: float) -> None:
        if self._renewal:
            self._renewal.cancel()
        self._renewal = self._clock.after(seconds, partial(self._renew, lease))

    def _renew(self, lease: Lease) -> None:
        if not self._store.answers(lease.incarnation):
            self._renew_after(lease, RETRY)
            return
        now, folder = self._clock.now, self._store.leases
        status = (folder.renew if self._term.shows_life(now) else folder.status)(lease)
        if status == "revoked" or self._term.is_abandoned(now, status):
            self._revoked()
            return
        if status == "missing" and self._term.engine_renewal_holds(now):
            folder.acquire(lease, ())
        self._term.not_revoked(now, status)
        self._renew_after(lease, lease.interval)
        self._note_end()

    def _note_end(self) -> None:
        if self._end:
            self._end.cancel()
        if self.holds and math.isfinite(self._term.ends):
            self._end = self._clock.at(self._term.ends, self._changed)
        self._changed()
