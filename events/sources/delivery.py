"""Getting a notice into the fleet's inbox, and learning what came of it."""

import contextlib
import logging
from collections.abc import Iterator

import anyio
import nats.errors

from decamp.events.api import Outcome
from decamp.events.bus import Bus, BusError, new_ticket
from decamp.events.notices import Notice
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
    """Try until it is stored. Returns a ticket whose outcome even a node may read."""
    ticket, waits, complaint = f"{token(sender)}.{new_ticket()}", pauses(0.1, 2), ""
    while True:
        try:
            await store(bus, sender, notice, ticket)
            return ticket
        except BusError as error:
            if complaint != (complaint := str(error)):
                log.warning("%s is not yet stored, and will be tried again: %s", notice.kind, error)
        await anyio.sleep(next(waits))


async def outcome(bus: Bus, ticket: str) -> Outcome:
    """Raises `Forbidden` for a user who may not read it.

    It asks ever less often, since a whole fleet's watchers may be waiting at once.
    """
    story, subject = bus.subjects.stream("story"), bus.subjects.outcome(ticket)
    waits = pauses(0.1, 3)
    while True:
        await anyio.sleep(next(waits))
        with (
            contextlib.suppress(nats.errors.Error, TimeoutError),
            bus.permitted(f"$JS.API.DIRECT.GET.{story}.{subject}"),
        ):
            message = await bus.jetstream.get_msg(story, subject=subject, direct=True)
            return Outcome.model_validate_json(message.data or b"")


def was_refused(outcome: Outcome) -> bool:
    """The fleet knows no such node or job."""
    return not (outcome.ok or outcome.jobs)
