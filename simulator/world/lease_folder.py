"""The leases in the store."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from decamp.events.model import Lease
from decamp.events.reports import Success
from decamp.executors.protocol.lease_term import Status


@dataclass(slots=True)
class _Stored:
    lease: Lease
    revoked: bool = False
    success: Success | None = None


class LeaseFolder:
    def __init__(self) -> None:
        self._held: defaultdict[str, dict[str, _Stored]] = defaultdict(dict)
        self._renewals: dict[tuple[str, str], int] = {}
        self._tokens = itertools.count(1)

    def acquire(self, lease: Lease, ended: Collection[str]) -> tuple[Lease, ...]:
        others = self._of_rank(lease)
        if other_leases := tuple(each for each in others if each.name not in (*ended, lease.name)):
            return other_leases
        self.remove(lease.member.job, [each.name for each in others])
        self._held[lease.member.job][lease.name] = _Stored(lease)
        return ()

    def renew(self, lease: Lease) -> Status:
        self._renewals[lease.member.job, lease.name] = next(self._tokens)
        return self.status(lease)

    def status(self, lease: Lease) -> Status:
        if stored := self._held[lease.member.job].get(lease.name):
            return "revoked" if stored.revoked else "held"
        later = any(each.member.epoch > lease.member.epoch for each in self._of_rank(lease))
        return "revoked" if later else "missing"

    def revoke(self, job: str, name: str) -> None:
        if stored := self._held[job].get(name):
            stored.revoked = True

    def last_renewal(self, job: str, name: str) -> str:
        return str(self._renewals.get((job, name), ""))

    def write_success(self, lease: Lease) -> None:
        if stored := self._held[lease.member.job].get(lease.name):
            stored.success = Success(catches_sigterm=False)

    def read_success(self, job: str, name: str) -> Success | None:
        return stored.success if (stored := self._held[job].get(name)) else None

    def read_all(self, job: str) -> tuple[Lease, ...]:
        return tuple(each.lease for each in self._held[job].values())

    def remove(self, job: str, names: Collection[str]) -> None:
        for name in names:
            self._held[job].pop(name, None)
            self._renewals.pop((job, name), None)

    def _of_rank(self, lease: Lease) -> list[Lease]:
        held = self.read_all(lease.member.job)
        return [each for each in held if each.member.rank == lease.member.rank]
