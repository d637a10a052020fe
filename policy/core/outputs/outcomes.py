"""Every request and notice gets one outcome, and acts once however often it is delivered."""

import hashlib
from collections.abc import Callable, Sequence

from decamp.events.api import JobOutcome, Outcome
from decamp.events.values import Instant
from decamp.policy.core.state import Job, Seen, Ticket, Waiter
from decamp.policy.core.state.fleet import Fleet

REMEMBER_FOR = 24 * 3600.0
REMEMBER_AT_MOST = 20_000
MAX_WAITERS = 256
"""On one job. Past it only the wait is refused, or a flood could keep a rescue out."""


def close(fleet: Fleet, ticket: str, ok: bool, message: str) -> None:
    fleet.out.outcomes.append(Outcome(ticket=ticket, ok=ok, message=message))


def open_on(
    fleet: Fleet,
    waits: Sequence[tuple[Job, Waiter]],
    message: str = "",
    *,
    node: str | None = None,
    must_empty: bool = False,
) -> None:
    """Put off an outcome until each of these jobs has answered its waiter."""
    ticket = waits[0][1].ticket
    if crowded := next((job for job, _ in waits if len(job.waiters) >= MAX_WAITERS), None):
        for job, _ in waits:
            fleet.touch(job)
        refusal = f"{MAX_WAITERS} others already wait on {crowded.name}, which is the limit"
        close(fleet, ticket, False, f"it goes ahead, but {refusal}; follow it with `decamp status`")
        return
    fleet.state.tickets[ticket] = Ticket(message, len(waits), node, must_empty)
    fleet.out.records["tickets", ticket] = None
    for job, waiter in waits:
        job.waiters.append(waiter)
        fleet.touch(job)


def answer(
    fleet: Fleet, job: Job, ok: bool, message: str, whom: Callable[[Waiter], object] | None = None
) -> None:
    for waiter in [each for each in job.waiters if whom is None or whom(each)]:
        job.waiters.remove(waiter)
        ticket = fleet.state.tickets[waiter.ticket]
        left = job.live is not None and ticket.node in job.live.present
        fine = ok and not (left and ticket.must_empty)
        ticket.results.append(JobOutcome(job=job.name, ok=fine, message=message, left_behind=left))
        fleet.out.records["jobs", job.uid] = None
        fleet.out.records["tickets", waiter.ticket] = None
        if len(ticket.results) == ticket.open:
            del fleet.state.tickets[waiter.ticket]
            outcome = Outcome(
                ticket=waiter.ticket,
                ok=all(result.ok for result in ticket.results),
                message=ticket.message or f"{job.name}: {message}",
                jobs=tuple(ticket.results) if ticket.message else (),
            )
            fleet.out.outcomes.append(outcome)


def recall(fleet: Fleet, *identity: str) -> Seen | None:
    seen = fleet.state.seen.get(_key(identity))
    return seen if seen and fleet.now - seen.at < REMEMBER_FOR else None


def remember(fleet: Fleet, *identity: str, deadline: Instant | None = None) -> None:
    seen, key = fleet.state.seen, _key(identity)
    seen.pop(key, None)
    seen[key] = Seen(fleet.now, deadline)
    fleet.out.records["seen", key] = None
    if len(seen) > REMEMBER_AT_MOST:
        for old in list(seen)[: REMEMBER_AT_MOST // 20]:
            del seen[old]
            fleet.out.records["seen", old] = None


def forget(fleet: Fleet, *identity: str) -> None:
    if fleet.state.seen.pop(key := _key(identity), None):
        fleet.out.records["seen", key] = None


def _key(identity: tuple[str, ...]) -> str:
    return hashlib.blake2b(ascii(identity).encode(), digest_size=12).hexdigest()
