"""Remembers requests and notices, so that each acts once however often it is delivered."""

import hashlib

from decamp.events.values import Instant
from decamp.policy.core.state.durable import Seen
from decamp.policy.core.state.fleet import Fleet

REMEMBER_FOR = 24 * 3600.0
REMEMBER_AT_MOST = 20_000


def lookup(fleet: Fleet, *identity: str) -> Seen | None:
    seen = fleet.state.seen.get(_key(identity))
    return seen if seen and fleet.now - seen.at < REMEMBER_FOR else None


def remember(fleet: Fleet, *identity: str, deadline: Instant | None = None) -> None:
    seen, key = fleet.state.seen, _key(identity)
    seen.pop(key, None)
    seen[key] = Seen(fleet.now, deadline)
    fleet.journal("seen", key)
    if len(seen) > REMEMBER_AT_MOST:
        for old in list(seen)[: REMEMBER_AT_MOST // 20]:
            del seen[old]
            fleet.journal("seen", old)


def forget(fleet: Fleet, *identity: str) -> None:
    if fleet.state.seen.pop(key := _key(identity), None):
        fleet.journal("seen", key)


def _key(identity: tuple[str, ...]) -> str:
    return hashlib.blake2b(ascii(identity).encode(), digest_size=12).hexdigest()
