"""Getting a notice into the fleet's inbox, and learning what came of it."""

import contextlib
import logging
from collections.abc import Iterator
from functools import partial

import anyio
import nats.errors

from decamp.events.api import Outcome
from decamp.events.bus import Bus, BusError, new_ticket
from decamp.events.notices import Notice
from decamp.events.retry import is_a, keep_trying
from decamp.events.subjects import token

log = logging.getLogger(__name__)


def pauses(first: float, longest: float) -> Iterator[float]:
    while True:
        yield first
        first = min(2 * first, longest)


async def store(bus: Bus, sender: str, notice: Notice, ticket: str) -> None:
    """Try once."""
    await bus.enqueue("notice", sender, notice.model_dump_json(exclude_none=True).encode(), ticket)


async def deliver(bus: Bus, sender: str, notice: Notice) -> str:
    """Retry until the notice is stored. Return a ticket whose outcome even a node may read."""
    ticket = f"{token(sender)}.{new_ticket()}"
    warn = partial(log.warning, "%s is not yet stored, and will be tried again: %s", notice.kind)
    attempt = partial(store, bus, sender, notice, ticket)
    await keep_trying(attempt, is_a(BusError), pause=0.1, longest_pause=2, warn=warn)
    return ticket


async def outcome(bus: Bus, ticket: str) -> Outcome:
    """Wait for a ticket's outcome. Raise `Forbidden` if this user may not read it.

    It polls with backoff, since a whole fleet's watchers may be waiting at once.
    """
    log_stream, subject = bus.subjects.stream("story"), bus.subjects.outcome(ticket)
    waits = pauses(0.1, 3)
    while True:
        await anyio.sleep(next(waits))
        with (
            contextlib.suppress(nats.errors.Error, TimeoutError),
            bus.permitted(f"$JS.API.DIRECT.GET.{log_stream}.{subject}"),
        ):
            message = await bus.jetstream.get_msg(log_stream, subject=subject, direct=True)
            return Outcome.model_validate_json(message.data or b"")


def was_refused(outcome: Outcome) -> bool:
    """Whether the engine rejected the notice because it knows no such node or job."""
    return not (outcome.ok or outcome.jobs)
