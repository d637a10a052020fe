"""Finds the work that triggers a bug in the engine, and quarantines it.

After a turn raises, the engine rebuilds its state from the journal. It remembers what it was
working on, so that one item cannot block every rescue. If many items of one kind raise, all work of
that kind is quarantined, provided that rescues can do without it.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence

from nats.aio.msg import Msg

from decamp.events.api import Request, SyncPods
from decamp.events.kinds import traits
from decamp.events.reports import Heartbeat
from decamp.policy.core import Input, Noticed
from decamp.policy.core.inputs.messages import Bound
from decamp.policy.core.state import records
from decamp.policy.engine.inbox import Inbox, ticket_of

log = logging.getLogger(__name__)

SUSPECT_FOR = 600.0

Subject = tuple[str, str]
"""A kind of work and the name of one item. The empty name stands for all items of the kind."""

_MANY = 3
"""Once this many items of one kind have raised, each is quarantined at its first exception."""
_TOO_MANY = 8
_WHOLE = {
    "job": "routine",
    "heartbeat": "heartbeat",
    "saves": "saves",
    "offline_saves": "offline_saves",
}
"""What to quarantine when too many items of a kind raise. Rescues need the other kinds."""
_OWNERS = {"specs": "job", "jobs": "job", "images": "job", "nodes": "node"}


def class_of(message: Msg, read: Input) -> Subject | None:
    """Classify a message by type and sender, or return None if a rescue may depend on it."""
    asked = read.request if isinstance(read, Bound) else read
    if isinstance(asked, Noticed):
        kind = asked.notice.kind
        needed = traits(kind).rescue or traits(kind).essential
        return None if needed else ("messages", f"{kind} on {message.subject}")
    if isinstance(asked, Request) and not isinstance(asked, SyncPods):
        return "messages", f"{type(asked).__name__} on {message.subject}"
    return None


def record_subject(key: records.Key) -> Subject:
    table, name = key
    return (f"{_OWNERS[table]} record", name) if table in _OWNERS else ("record", table)


class Quarantine:
    def __init__(self) -> None:
        self.count = 0
        self.last = -math.inf
        self.subjects: set[Subject] = set()
        """The work that is skipped, or done in a simpler way."""
        self.poison: set[str] = set()
        """The tickets of messages that raised, which are now treated as malformed."""
        self._suspects: dict[Subject, float] = {}
        self._to_hunt = 0
        self._alone = False

    @property
    def withholds_records(self) -> bool:
        return any(kind.endswith("record") for kind, _ in self.subjects)

    def clear(self) -> None:
        self.subjects.clear()
        self._suspects.clear()

    def take(self, inbox: Inbox, batch: int) -> tuple[list[Msg], list[Heartbeat]]:
        """Return the stored messages and heartbeats for one turn.

        After an exception, each message of that batch gets its own turn. Timers and heartbeats run
        in the turns between, so that no message is blamed for their exceptions.
        """
        self._alone = self._to_hunt > 0 and not self._alone
        if self._alone:
            stored = inbox.take_stored(1)
            self._to_hunt -= len(stored)
            return stored, []
        stored = [] if self._to_hunt else inbox.take_stored(batch)
        return stored, inbox.take_heartbeats(busy=bool(stored))

    def blame(
        self, working_on: Subject | None, stored: Sequence[Msg], alike: Subject | None
    ) -> bool:
        """Record what made a turn raise, and return whether many items of its kind did lately.

        An item's first exception is usually tolerated, since a restart may cure it. `alike` is the
        class of the turn's first message.
        """
        self._count()
        self._suspects = {
            each: at for each, at in self._suspects.items() if self.last < at + SUSPECT_FOR
        }
        widespread = False
        # Quarantine the job rather than the notice, which may have other jobs to rescue.
        if working_on and (working_on[0] != "node" or not stored):
            again, of_its_kind = working_on in self._suspects, self._suspect(working_on)
            if (widespread := of_its_kind >= _MANY) or again:
                self._add(working_on)
            if of_its_kind >= _TOO_MANY and (whole := _WHOLE.get(working_on[0])):
                self._add((whole, ""))
        elif self._alone and stored:
            self.poison.add(ticket := ticket_of(stored[0]))
            if alike and self._suspect((alike[1], ticket)) >= _MANY:
                self._add(alike)
        else:
            self._to_hunt = max(self._to_hunt, len(stored))
        self._alone = True  # The first turn after the replay then takes no stored message.
        return widespread

    @contextlib.contextmanager
    def suppress(self, kind: str) -> Iterator[None]:
        """Catch exceptions in work that changes no state, and log the first of each kind."""
        try:
            yield
        except Exception:
            if (kind, "") not in self.subjects:
                self._count()
                self.subjects.add((kind, ""))
                log.exception("a fault in the engine's %s; what trips it is left out", kind)

    def to_journal(self, changed: Iterable[records.Key]) -> Iterable[records.Key]:
        """Filter out quarantined records, so that the journal keeps their last good version."""
        if not self.withholds_records:
            return changed
        return [key for key in changed if record_subject(key) not in self.subjects]

    def _count(self) -> None:
        self.count, self.last = self.count + 1, time.monotonic()

    def _suspect(self, subject: Subject) -> int:
        """Mark a subject as a suspect, and return the number of suspects of its kind."""
        self._suspects[subject] = self.last
        return sum(kind == subject[0] for kind, _ in self._suspects)

    def _add(self, subject: Subject) -> None:
        if subject not in self.subjects:
            log.error(
                "%s trips a fault, so it is set aside until a SIGHUP", " ".join(subject).strip()
            )
            self.subjects.add(subject)
        kind, name = subject
        if kind.endswith(" record"):  # Also skip work that could not be journalled.
            self.subjects.add((kind.removesuffix(" record"), name))
        if kind == "job record":
            self.subjects.add(("reports", name))
