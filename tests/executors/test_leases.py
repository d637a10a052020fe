"""Leases as they lie in a real store, and how long each lets its member run."""

import pytest

from decamp.events.model import Lease, MemberId
from decamp.events.reports import FailureKind, Success
from decamp.executors.images import layout, leases
from decamp.executors.images.store import open_store
from decamp.executors.protocol.lease_term import Term
from support.images import fails_with


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"), create=True)


def lease(epoch, rank=0):
    member = MemberId(job="j1", epoch=epoch, rank=rank)
    return Lease(member=member, granted=epoch, node="a", incarnation="boot/state", seconds=100)


def running(strict=None):
    term = Term(lease(1), strict)
    term.acquired(0)
    term.activated = True
    return term


def test_a_start_is_refused_until_the_other_lease_of_its_rank_is_known_to_have_ended(store):
    assert leases.acquire(store, lease(1), ()) == []
    assert leases.acquire(store, lease(2, rank=1), ()) == []
    leases.revoke(store, "j1", lease(1).name)
    assert leases.acquire(store, lease(2), ()) == [lease(1)]
    assert leases.status(store, lease(2)) == "missing"
    assert leases.acquire(store, lease(3), [lease(1).name]) == []
    assert set(leases.read_all(store, "j1")) == {lease(2, rank=1), lease(3)}


def test_a_holder_learns_of_a_revocation_even_after_its_successor_has_removed_the_lease(store):
    leases.acquire(store, lease(1), ())
    assert leases.renew(store, lease(1)) == "held"
    leases.revoke(store, "j1", lease(1).name)
    assert leases.renew(store, lease(1)) == "revoked"
    leases.acquire(store, lease(2), [lease(1).name])
    assert leases.status(store, lease(1)) == "revoked"


def test_each_renewal_can_be_told_from_the_last(store):
    leases.acquire(store, lease(1), ())
    seen = {leases.last_renewal(store, "j1", lease(1).name)}
    for _ in range(3):
        leases.renew(store, lease(1))
        seen.add(leases.last_renewal(store, "j1", lease(1).name))
    assert len(seen) == 4


def test_a_damaged_lease_blocks_a_start_and_a_damaged_success_counts_as_none(store):
    store.put(layout.lease("j1", lease(1).name), b"{")
    store.put(layout.success("j1", lease(1).name), b"{")
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "this lease is damaged"):
        leases.acquire(store, lease(2), ())
    assert leases.read_success(store, "j1", lease(1).name) is None


def test_nothing_of_a_lease_outlives_its_removal(store):
    leases.acquire(store, lease(1), ())
    leases.renew(store, lease(1))
    leases.write_success(store, lease(1), Success(catches_sigterm=True))
    assert leases.read_success(store, "j1", lease(1).name).catches_sigterm
    leases.remove(store, "j1", [lease(1).name])
    assert list(store.list(layout.lease_folder("j1"))) == []


def test_a_term_counts_from_when_its_renewal_began():
    term = running()
    term.not_revoked(50, "held")
    assert (term.holds(149), term.holds(150)) == (True, False)


def test_the_engine_is_asked_only_once_half_of_the_term_is_over_and_can_then_extend_it():
    term = running()
    assert (term.wants_engine(49), term.wants_engine(51)) == (False, True)
    term.engine_renewed(60, now=61)
    assert term.holds(159)


def test_the_engine_alone_cannot_thaw_a_copy():
    term = running()
    term.engine_renewed(120, now=121)
    assert not term.holds(121)
    term.not_revoked(122, "held")
    assert term.holds(123)


def test_the_store_does_not_renew_a_lease_that_only_the_engine_may():
    term = running(strict=60)
    term.engine_renewed(0, now=1)
    term.not_revoked(50, "held")
    assert (term.holds(59), term.holds(60)) == (True, False)
