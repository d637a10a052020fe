"""The ways decamp's parts talk over NATS.

Under `decamp.<fleet>.`, three streams keep what must not be lost:

- inbox: `notice.<sender>`, `request.<sender>` and `report.<node>`, in one order;
- journal: `journal`, the engine's state;
- story (the decision log): `decision.job.<name>`, `decision.node.<name>` and `outcome.<ticket>`.

The rest, such as commands, heartbeats, queries and logs, are not kept, since they are sent again.
"""

import contextlib
import logging
import secrets
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import anyio
import anyio.lowlevel
import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api

from decamp.events.credentials import Credentials
from decamp.events.retry import hedged, retry_publish
from decamp.events.subjects import Subjects
from decamp.events.values import Model

log = logging.getLogger(__name__)

MAX_MESSAGE = 256 * 1024
PART = MAX_MESSAGE - 1024
"""The body of one part of a longer payload, leaving room for headers."""
TICKET = "Decamp-Ticket"
"""The header by which a notice's sender chooses the subject of its outcome."""
MORE = "Decamp-More"
"""The header on every part of a longer payload but the last."""

_TIMEOUT = 5.0
_SENT_AT_ONCE = 128
NO_SUCH_STREAM = 10059
_BACKLOG_FULL = 10077


class BusError(Exception):
    """NATS did not do what was asked. The message names the cause and the fix."""


class Unanswered(BusError):
    """NATS is unreachable or electing a leader. A retry may succeed."""


class Forbidden(BusError):
    """The server's permissions refuse it, so trying again is of no use."""


@dataclass(frozen=True)
class Address:
    url: str
    """Server URLs, separated by commas. Each may include a user and password, or a token."""
    fleet: str = "default"
    credentials: Credentials = Credentials()  # noqa: RUF009 (it is frozen)

    @property
    def servers(self) -> list[str]:
        urls = (url.strip() for url in self.url.split(","))
        return [url if "://" in url else f"nats://{url}" for url in urls]

    def __repr__(self) -> str:
        """Show the servers' URLs without their credentials."""
        return ",".join(
            f"{url.partition('://')[0]}://{url.partition('://')[2].rpartition('@')[2]}"
            for url in self.servers
        )


class Bus:
    def __init__(self, client: Client, address: Address) -> None:
        self.client = client
        self.jetstream = client.jetstream(timeout=_TIMEOUT)
        self.address = address
        self.subjects = Subjects(address.fleet)
        self.on_reconnect: list[Callable[[], None]] = []
        self.on_refusal: list[Callable[[str, str], None]] = []

    @property
    def authenticated(self) -> bool:
        """Whether the server asks anyone who connects for credentials."""
        return bool(self.client._server_info.get("auth_required"))

    @property
    def has_jetstream(self) -> bool:
        return bool(self.client._server_info.get("jetstream"))

    @property
    def clustered(self) -> bool:
        return bool(self.client._server_info.get("cluster"))

    @contextlib.contextmanager
    def permitted(self, subject: str | None = None) -> Iterator[None]:
        """Raise `Forbidden` from a block if the server refuses `subject`, or with None, any.

        The server reports a refusal separately from the request, which would only time out.
        """
        refused = []

        def on_violation(verb: str, named: str) -> None:
            if subject is None or subject.lower() == named.lower():  # nats-py lowers its case.
                refused.append(
                    f"{'publish' if verb == 'publish' else 'listen'} on {subject or named}"
                )
                scope.cancel()

        with anyio.CancelScope() as scope:
            self.on_refusal.append(on_violation)
            try:
                yield
            finally:
                self.on_refusal.remove(on_violation)
        if refused:
            user = self.address.credentials.user
            raise Forbidden(
                f"NATS at {self.address} does not let {f'user {user!r}' if user else 'this user'} "
                f"{refused[0]}; check --fleet and any --node, or use the --config of a role that "
                "may (see `decamp access --help`)"
            )

    async def send(
        self, subject: str, message: Model | bytes, headers: dict[str, str] | None = None
    ) -> None:
        """Publish with no delivery guarantee. The caller resends whatever must arrive."""
        with contextlib.suppress(nats.errors.OutboundBufferLimitError):
            await self.client.publish(subject, _encode(message), headers=headers)
        await anyio.lowlevel.checkpoint()  # nats-py's publish swallows cancellation.

    async def send_all(self, messages: Iterable[tuple[str, Model | bytes]]) -> None:
        """Like `send`, in fewer writes. A message that is too large is logged and skipped."""
        for count, (subject, message) in enumerate(messages, start=1):
            try:
                with contextlib.suppress(nats.errors.OutboundBufferLimitError):
                    await self.client.publish(subject, _encode(message))
            except BusError as error:
                log.error("cannot send to %s: %s", subject, error)
            if count % _SENT_AT_ONCE == 0:
                await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()

    async def store(
        self, subject: str, message: Model | bytes, headers: dict[str, str] | None = None
    ) -> int:
        """Publish to a stream and return the sequence. After an error it may still have arrived."""
        publish = partial(self.jetstream.publish, subject, _encode(message), headers=headers)
        try:
            with self.permitted(subject):
                ack = await (retry_publish(publish) if self.clustered else publish())
        except nats.js.errors.NoStreamResponseError:
            raise self._no_stream() from None
        except (nats.errors.Error, TimeoutError) as error:
            cause = str(error)
            if getattr(error, "err_code", None) == _BACKLOG_FULL and "per subject" in cause:
                cause = f"too many wait on {subject}; send fewer, and see that an engine runs"
            raise BusError(f"NATS at {self.address} did not store a message: {cause}") from error
        await anyio.lowlevel.checkpoint()
        return ack.seq

    async def enqueue(self, topic: str, sender: str, payload: bytes, ticket: str) -> None:
        """Store a notice or a request. The server drops a second copy under one ticket."""
        headers = {TICKET: ticket, "Nats-Msg-Id": ticket}
        await self.store(self.subjects.of(topic, sender), payload, headers)

    @contextlib.asynccontextmanager
    async def subscribe(self, subject: str) -> AsyncIterator[AsyncIterator[Msg]]:
        with self.permitted(subject):
            subscription = await self.client.subscribe(subject)
            try:
                yield subscription.messages
            finally:
                with anyio.move_on_after(1, shield=True), contextlib.suppress(nats.errors.Error):
                    await subscription.unsubscribe()

    async def read(
        self, stream: str, subject: str, *, start: int = 1, follow: bool = False
    ) -> AsyncGenerator[api.RawStreamMsg, None]:
        """A stream's messages on `subject`, oldest first. With `follow`, those to come too.

        It asks for each by sequence, so there is no consumer to lose when a server restarts.
        """
        name = self.subjects.stream(stream)
        while True:
            try:
                with self.permitted(f"$JS.API.STREAM.MSG.GET.{name}"):
                    message = await hedged(
                        partial(self.jetstream.get_msg, name, start, subject, next=True)
                    )
            except nats.js.errors.NotFoundError as error:
                if error.err_code == NO_SUCH_STREAM:
                    raise self._no_stream() from None
                if not follow:
                    return
                await anyio.sleep(0.05)
            except (nats.errors.Error, TimeoutError) as error:
                if not follow:
                    raise Unanswered(f"NATS at {self.address} did not answer: {error}") from error
                await anyio.sleep(0.5)
            else:
                start = (message.seq or start) + 1
                yield message

    async def await_stored(self, stream: str, subject: str) -> bytes:
        """The newest message on `subject` once there is one, through any outage.

        Unlike `read`, it needs no right to the rest of the stream.
        """
        name = self.subjects.stream(stream)
        while True:
            try:
                with self.permitted(f"$JS.API.DIRECT.GET.{name}.{subject}"):
                    message = await hedged(
                        partial(self.jetstream.get_msg, name, subject=subject, direct=True)
                    )
                return message.data or b""
            except nats.js.errors.NotFoundError:
                await anyio.sleep(0.05)
            except (nats.errors.Error, TimeoutError):
                await anyio.sleep(0.5)

    async def ask(self, subject: str, question: Model, timeout: float = 30.0) -> bytes:
        """Send a question to the engine and put together its answer, however long."""
        inbox = self.client.new_inbox()
        with anyio.move_on_after(timeout), self.permitted(subject):
            async with self.subscribe(inbox) as replies:
                await self.client.publish(subject, _encode(question), reply=inbox)
                if answer := await join(replies):
                    return zlib.decompress(answer)
        raise BusError(
            f"no engine answers for fleet {self.address.fleet!r} at {self.address}; "
            "start one with `decamp engine`"
        )

    async def answer(self, question: Msg, answer: Model | bytes) -> None:
        """Reply to a question, in parts if needed. Bytes must be zlib-compressed JSON."""
        *most, last = split(answer if isinstance(answer, bytes) else pack(answer))
        for part in most:
            await self.send(question.reply, part, {MORE: "1"})
        await self.send(question.reply, last)

    def _no_stream(self) -> BusError:
        return BusError(
            f"fleet {self.address.fleet!r} has no streams at {self.address}; check --fleet, "
            "or run `decamp engine` once to create them"
            + ("; or else too few of the cluster's servers are up" if self.clustered else "")
        )


def new_ticket() -> str:
    return secrets.token_hex(8)


def is_inbox(subject: str) -> bool:
    """Whether a subject is a reply inbox. A sender could otherwise ask for a reply on any subject.

    The server uses the prefix `_R_.` for a question from another account.
    """
    return subject.startswith(("_INBOX", "_R_."))


def pack(answer: Model) -> bytes:
    return zlib.compress(answer.model_dump_json().encode(), 1)


def split(payload: bytes) -> list[bytes]:
    return [payload[at : at + PART] for at in range(0, len(payload) or 1, PART)]


async def join(messages: AsyncIterator[Msg]) -> bytes:
    """Reassemble the next split payload. It is empty if there were no responders."""
    parts = []
    async for message in messages:
        parts.append(message.data)
        if MORE not in (message.headers or {}):
            return b"".join(parts)
    return b""


def _encode(message: Model | bytes) -> bytes:
    payload = message if isinstance(message, bytes) else message.model_dump_json().encode()
    # Past the server's own limit, it closes the connection for good.
    if len(payload) > PART:
        raise BusError(f"a message of {len(payload)} bytes is over the limit of {PART}")
    return payload
