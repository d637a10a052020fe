"""Reads and writes members' leases in the store.

A lease is written once, when its member is prepared, and its holder then keeps writing a new token
beside it. Everyone writes before reading, so that of two who act at once, one sees the other. No
clocks are compared.
"""

import contextlib
import secrets
from collections.abc import Collection
from typing import Literal

from pydantic import ValidationError

from decamp.events.model import Lease
from decamp.events.reports import Success
from decamp.events.values import Model
from decamp.executors.images import layout
from decamp.executors.images.errors import ImageError, unavailable
from decamp.executors.images.store import Store
from decamp.executors.protocol.lease_term import Status


class _Stored(Model):
    v: Literal[1] = 1
    lease: Lease
    revoked: bool = False


def acquire(store: Store, lease: Lease, ended: Collection[str]) -> list[Lease]:
    """Take a lease, or return the other leases of its rank that are not known to have `ended`."""
    job = lease.member.job
    _write(store, _Stored(lease=lease))
    others = [name for name in _of_rank(store, lease) if name != lease.name]
    found = (_read(store, job, name) for name in others if name not in ended)
    other_leases = [each.lease for each in found if each]
    remove(store, job, [lease.name] if other_leases else others)
    return other_leases


def renew(store: Store, lease: Lease) -> Status:
    store.put(layout.renewal(lease.member.job, lease.name), secrets.token_hex(16).encode())
    return status(store, lease)


def status(store: Store, lease: Lease) -> Status:
    """Read a lease's status. A missing one may be a mistake, unless a later epoch has a lease."""
    if stored := _read(store, lease.member.job, lease.name):
        return "revoked" if stored.revoked else "held"
    epochs = (int(name.partition("-")[0]) for name in _of_rank(store, lease))
    return "revoked" if any(epoch > lease.member.epoch for epoch in epochs) else "missing"


def revoke(store: Store, job: str, name: str) -> None:
    """Mark a lease as revoked, so that no later renewal counts."""
    if (stored := _read(store, job, name)) and not stored.revoked:
        _write(store, _Stored(lease=stored.lease, revoked=True))


def last_renewal(store: Store, job: str, name: str) -> str:
    """Return the token of a lease's last renewal, or "" before the first."""
    return (_get(store, layout.renewal(job, name)) or b"").decode(errors="replace")[:64]


def write_success(store: Store, lease: Lease, success: Success) -> None:
    store.put(layout.success(lease.member.job, lease.name), success.model_dump_json().encode())


def read_success(store: Store, job: str, name: str) -> Success | None:
    """Read a member's success marker. A damaged one counts as none, so the job is run again."""
    with contextlib.suppress(ValidationError):
        return Success.model_validate_json(_get(store, layout.success(job, name)) or b"")
    return None


def read_all(store: Store, job: str) -> list[Lease]:
    found = (_read(store, job, name) for name in _names(store, job))
    return [each.lease for each in found if each]


def remove(store: Store, job: str, names: Collection[str]) -> None:
    parts = (layout.lease, layout.renewal, layout.success)
    store.delete(*(key(job, name) for name in names for key in parts))


def _names(store: Store, job: str) -> list[str]:
    return list(filter(None, map(layout.lease_of, store.list(layout.lease_folder(job)))))


def _of_rank(store: Store, lease: Lease) -> list[str]:
    rank = str(lease.member.rank)
    return [name for name in _names(store, lease.member.job) if name.split("-")[1] == rank]


def _write(store: Store, stored: _Stored) -> None:
    job = stored.lease.member.job
    store.put(layout.lease(job, stored.lease.name), stored.model_dump_json().encode())
    store.sync(layout.lease_folder(job))


def _read(store: Store, job: str, name: str) -> _Stored | None:
    data = _get(store, key := layout.lease(job, name))
    try:
        return None if data is None else _Stored.model_validate_json(data)
    except ValidationError:
        why = "this lease is damaged; delete it once you know that the job runs nowhere"
        raise unavailable(store.locate(key), why) from None


def _get(store: Store, key: str) -> bytes | None:
    try:
        return store.get(key)
    except ImageError as error:
        if error.failure.code != "image_missing":
            raise
        return None
