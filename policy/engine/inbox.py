"""Receives the engine's messages, and parses them into inputs for the core."""

import contextlib
import re
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator

import anyio
import nats.errors
import nats.js.errors
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig
from pydantic import ValidationError

from decamp.events.api import REQUESTS
from decamp.events.bus import TICKET, Bus, is_inbox
from decamp.events.limits import oversized_host
from decamp.events.notices import read_notice
from decamp.events.reports import REPORTS, Heartbeat, Register
from decamp.events.retry import hedged
from decamp.events.senders import Sender
from decamp.events.subjects import token
from decamp.events.values import describe_invalid, format_size
from decamp.policy.core import Bound, Input, Noticed, Unreadable
from decamp.policy.engine.fairness import FairQueue

_CONSUMER = "engine"
_BYTES_ASIDE = 64 * 2**20
"""The most bytes of deferred messages to keep for one sender that is over its rate limit."""
_DROPPED = "Decamp-Dropped"
_ACK_WAIT = 1800.0
"""Longer than a full backlog can stay deferred. `has_lost_deliveries` detects losses sooner."""
_LOOKS_IN_AN_ELECTION = 5
_QUERIES_WAITING = 256
_HEARTBEATS_A_TURN = 32
"""This many waiting heartbeats start a turn. It is small, since a notice waits behind them."""
_HEARTBEATS_KEEP = 0.25
_TICKET = re.compile(r"(?!\d+_\d+$)[0-9a-z][0-9a-z_]{0,63}")
"""A ticket that a sender may choose. It excludes the engine's own form, which is guessable."""


class Inbox:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._inbox = bus.client.new_inbox()
        self._arrived = anyio.Event()
        self._stored: FairQueue[Msg] = FairQueue()
        self._received = self._missing = self._standstill = 0
        self._heartbeats: dict[str, bytes] = {}
        self._heartbeats_taken = 0.0
        self.queries: deque[Msg] = deque(maxlen=_QUERIES_WAITING)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        client, subjects = self._bus.client, self._bus.subjects
        subscriptions = [
            await client.subscribe(self._inbox, cb=self._on_stored),
            await client.subscribe(subjects.under("heartbeat"), cb=self._on_heartbeat),
            await client.subscribe(subjects.of("query"), cb=self._on_query),
        ]
        try:
            yield
        finally:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(nats.errors.Error):
                for subscription in subscriptions:
                    await subscription.unsubscribe()

    async def rewind(self) -> None:
        """Recreate the consumer, so that all unacknowledged messages are redelivered in order."""
        jetstream, stream = self._bus.jetstream, self._bus.subjects.stream("inbox")
        with contextlib.suppress(nats.js.errors.NotFoundError):
            await hedged(lambda: jetstream.delete_consumer(stream, _CONSUMER))
        self._stored = FairQueue()
        self._received = self._missing = self._standstill = 0
        config = ConsumerConfig(
            durable_name=_CONSUMER,
            deliver_subject=self._inbox,
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=_ACK_WAIT,
            max_ack_pending=-1,  # A limit would let one sender's backlog block the others.
        )
        info = await hedged(lambda: jetstream.add_consumer(stream, config))
        if info.num_pending or info.num_ack_pending:
            await self.wait(1.0)  # Let the backlog arrive before the first turn.

    async def has_lost_deliveries(self) -> bool:
        """Whether deliveries were lost with a server, or redirected by an outgoing leader.

        A message may be in transit, so it must be missing in two checks in a row. A consumer can
        also stay leaderless or miscount, so a stall that outlasts a NATS election counts too.
        """
        stream = self._bus.subjects.stream("inbox")
        self._standstill += 1
        try:
            info = await self._bus.jetstream.consumer_info(stream, _CONSUMER, timeout=0.5)
        except nats.js.errors.NotFoundError:
            return True
        except (nats.errors.Error, TimeoutError):
            return self._standstill > _LOOKS_IN_AN_ELECTION
        leaderless = info.cluster and info.cluster.replicas and not info.cluster.leader
        if not (leaderless or info.num_pending or info.num_ack_pending):
            self._standstill = 0
        before = self._missing
        self._missing = (info.delivered.consumer_seq if info.delivered else 0) - self._received
        return (
            info.config.deliver_subject != self._inbox
            or min(before, self._missing) > 0
            or self._standstill > _LOOKS_IN_AN_ELECTION
        )

    async def wait(self, seconds: float) -> None:
        if not (self._stored.has_more(time.monotonic()) or self.queries):
            self._arrived = anyio.Event()
            with anyio.move_on_after(seconds):
                await self._arrived.wait()

    def wake(self) -> None:
        self._arrived.set()

    def take_stored(self, most: int) -> list[Msg]:
        if taken := self._stored.take(time.monotonic(), most):
            self._standstill = 0
        return taken

    def slow_down(self, senders: Iterable[str]) -> None:
        """Lower the rate limit on these senders' notices. A node's reports are not slowed."""
        notice = self._bus.subjects.of("notice")
        self._stored.slowed = {f"{notice}.{s}{stamp}" for s in senders for stamp in ("", ".node")}

    def take_queries(self) -> Iterator[Msg]:
        """Yield one query, and more until a stored message is ready, since it may be a rescue."""
        for _ in range(len(self.queries)):
            yield self.queries.popleft()
            if self._stored.ready:
                return

    def take_heartbeats(self, *, busy: bool) -> list[Heartbeat]:
        """Return new heartbeats. If `busy`, defer them, but not so long that nodes seem silent."""
        if busy and time.monotonic() < self._heartbeats_taken + _HEARTBEATS_KEEP:
            return []
        self._heartbeats_taken = time.monotonic()
        arrived, self._heartbeats = self._heartbeats, {}
        beats = []
        for subject, payload in arrived.items():
            with contextlib.suppress(ValidationError):
                beat = Heartbeat.model_validate_json(payload)
                if subject.rpartition(".")[2] == token(beat.node):
                    beats.append(beat)
        return beats

    def read(self, message: Msg) -> Input:
        try:
            return self._read(message)
        except ValidationError as error:
            return self.unreadable(message, describe_invalid(error))
        except ValueError as error:
            return self.unreadable(message, str(error))

    def _read(self, message: Msg) -> Input:
        topic, tokens = self._bus.subjects.split(message.subject)
        sender = Sender.read(topic, tokens)
        if _DROPPED in (message.headers or {}):
            raise ValueError(f"over {format_size(_BYTES_ASIDE)} from it were waiting; send less")
        if topic == "notice":
            notice = read_notice(message.data, message.headers)
            return Noticed(notice, ticket_of(message), sender.name[:255], sender.is_node)
        if topic == "request":
            request = REQUESTS.validate_json(message.data)
            if not _TICKET.fullmatch(request.ticket):
                raise ValueError("tickets of the form DIGITS_DIGITS are kept for the engine")
            return Bound(request, sender.owner) if sender.owner else request
        report = REPORTS.validate_json(message.data)
        if sender.name != token(report.node):
            raise ValueError(f"it claims to speak for {report.node!r}")
        if isinstance(report, Register) and (cause := oversized_host(report.info.host)):
            raise ValueError(cause)
        return report

    def unreadable(self, message: Msg, cause: str) -> Unreadable:
        topic, sender = self._bus.subjects.split(message.subject)
        return Unreadable(topic, cause, ticket_of(message), sender.removesuffix(".node")[:100])

    async def _on_stored(self, message: Msg) -> None:
        self._received += 1
        if self._stored.bytes_aside(message.subject) > _BYTES_ASIDE:
            message.data, message.headers = b"", {TICKET: ticket_of(message), _DROPPED: ""}
        size = len(message.data) + len(repr(message.headers))
        self._stored.put(time.monotonic(), message.subject, message, size)
        if self._stored.ready:
            self._arrived.set()

    async def _on_heartbeat(self, message: Msg) -> None:
        # Heartbeats can wait for the next tick, and only a node's latest matters.
        self._heartbeats[message.subject] = message.data
        if len(self._heartbeats) >= _HEARTBEATS_A_TURN:
            self._arrived.set()

    async def _on_query(self, message: Msg) -> None:
        if is_inbox(message.reply):
            self.queries.append(message)
            self._arrived.set()


def ticket_of(message: Msg) -> str:
    """Return the ticket that the sender chose, or else one that is the same on every delivery."""
    chosen = (message.headers or {}).get(TICKET, "")
    sender = message.subject.split(".")[3]
    if _TICKET.fullmatch(chosen.removeprefix(f"{sender}.")):
        return chosen
    stored = message.metadata
    return f"{stored.sequence.stream}_{int(stored.timestamp.timestamp())}"
