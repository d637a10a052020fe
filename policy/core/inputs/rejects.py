"""Handles messages that are malformed or refused: a few are logged in full, and the rest counted.

The counts are not journalled, so a sender that is past its allowance costs no write at all.
"""

from collections import Counter

from decamp.policy.core.outputs import outcomes
from decamp.policy.core.state.fleet import Fleet, Refused

LOGGED = 20
"""How many of one sender's rejected messages are logged individually, in an hour."""
ANSWERED = 500
"""How many of them get an outcome, which someone may be waiting for."""
FLOOD = 5000
"""How many make it a flood, which the engine then slows down."""
_HOUR = 3600.0
_SUMMARY_EVERY = 60.0
_SENDERS = 100
"""The most senders counted separately. On an open server, anyone can use any number of names."""


def malformed(fleet: Fleet, what: str, cause: str, ticket: str, sender: str) -> None:
    text = f"malformed {what} from {sender or 'a sender'}: {cause}"
    count = _count(fleet, sender)
    if count <= LOGGED:
        fleet.record(None, "malformed", text)
    if count <= ANSWERED:
        outcomes.close(fleet, ticket, False, text)


def refused(fleet: Fleet, kind: str, refusal: Refused, ticket: str, sender: str) -> None:
    count = _count(fleet, sender)
    if count <= LOGGED:
        text = f"{kind} from {sender or 'a sender'} has no effect: {refusal}"
        fleet.record(None, "refused", text, cause=kind)
        outcomes.close(fleet, ticket, False, str(refusal))
    elif count <= ANSWERED:
        outcomes.close(fleet, ticket, False, refusal.args[0])


def summarise(fleet: Fleet) -> None:
    for sender, count in fleet.rejects.unpublished.items():
        message = f"{count} more from {sender or 'a sender'} were malformed or had no effect"
        fleet.record(None, "junk", message, figures={"count": count})
    fleet.rejects.unpublished.clear()


def flooders(fleet: Fleet) -> list[str]:
    counts = fleet.rejects.counts if fleet.now < fleet.rejects.until else Counter()
    return [sender for sender, count in counts.items() if count > FLOOD]


def _count(fleet: Fleet, sender: str) -> int:
    rejects = fleet.rejects
    if fleet.now >= rejects.until:
        rejects.until = fleet.now + _HOUR
        rejects.counts.clear()
    if sender not in rejects.counts and len(rejects.counts) >= _SENDERS:
        sender = "other senders"
    rejects.counts[sender] += 1
    if rejects.counts[sender] > LOGGED:
        rejects.unpublished[sender] += 1
        fleet.timers.set(("rejects", ""), fleet.now + _SUMMARY_EVERY)
    return rejects.counts[sender]
