"""A TCP connection between two tasks, which carries one message on each line."""

import contextlib
import hmac
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, Literal, TypeVar

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from pydantic import TypeAdapter, ValidationError

from decamp.events.values import Model

T = TypeVar("T")

Role = Literal["leader", "follower"]

PING_EVERY = 1.0
SILENT_AFTER = 60
"""In periods of `PING_EVERY`. They are counted, not timed, as Slurm may suspend all tasks."""

_TO_AUTHENTICATE = 10.0
_TOKEN = 32
_LONGEST_LINE = 4 * 2**20
_BROKEN = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead)


class Link(Generic[T]):
    def __init__(self, stream: ByteStream, incoming: TypeAdapter[T]) -> None:
        self._stream = stream
        self._reader = BufferedByteReceiveStream(stream)
        self._incoming = incoming
        self._unsent: deque[Model] = deque()
        self._posted = anyio.Event()
        self._silence = 0

    async def authenticate(self, secret: bytes, role: Role) -> bool:
        """Prove that each side knows the secret, without sending it or parsing anything."""
        with anyio.move_on_after(_TO_AUTHENTICATE), contextlib.suppress(*_BROKEN):
            await self._stream.send(ours := secrets.token_bytes(_TOKEN))
            theirs = await self._reader.receive_exactly(_TOKEN)
            # The role keeps one side's proof from being replayed as the other's.
            other: Role = "follower" if role == "leader" else "leader"
            await self._stream.send(_proof(secret, role, theirs + ours))
            proof = await self._reader.receive_exactly(_TOKEN)
            return hmac.compare_digest(proof, _proof(secret, other, ours + theirs))
        return False

    def post(self, message: Model) -> None:
        self._unsent.append(message)
        self._posted.set()

    async def run(self, handle: Callable[[T], Awaitable[None]]) -> str:
        """Exchange messages until the other task is lost, and say what has become of it."""
        why = "has ended"

        async def count_silence() -> None:
            nonlocal why
            while self._silence < SILENT_AFTER:
                await anyio.sleep(PING_EVERY)
                self._silence += 1
            why = f"has not answered for {SILENT_AFTER * PING_EVERY:g} seconds"
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(count_silence)
            tasks.start_soon(self._deliver)
            while True:
                try:
                    line = await self._reader.receive_until(b"\n", _LONGEST_LINE)
                    message = self._incoming.validate_json(line)
                except _BROKEN:
                    break
                except (anyio.DelimiterNotFound, ValidationError):
                    why = "has sent what cannot be read, and may run another release of decamp"
                    break
                self._silence = 0
                await handle(message)
            tasks.cancel_scope.cancel()
        return why

    async def _deliver(self) -> None:
        with contextlib.suppress(*_BROKEN):  # The reader reports it, after what is left to read.
            while True:
                self._posted = anyio.Event()
                while self._unsent:
                    await self._stream.send(
                        f"{self._unsent.popleft().model_dump_json()}\n".encode()
                    )
                await self._posted.wait()


def _proof(secret: bytes, role: Role, challenges: bytes) -> bytes:
    return hmac.digest(secret, role.encode() + challenges, "sha256")
