"""Sends pieces of jobs' logs to their readers, and never holds up the agent or a save."""

import asyncio
import logging

import anyio

from decamp.events.bus import MORE, Bus, split
from decamp.events.logs import LogPiece, ReadLog
from decamp.executors.agent.log_reader import LogReader
from decamp.executors.images import threads

log = logging.getLogger(__name__)

_WAITING = 256
_THREADS = 32
_TIMEOUT = 5.0
"""How long a read waits for an earlier one of the same log."""
_BYTES_A_SECOND = 32 * 1024**2
"""The limit for all readers, after compression, to leave bandwidth for reports and saves."""


class LogServer:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._commands: asyncio.Queue[ReadLog] = asyncio.Queue(_WAITING)
        # A separate pool, with one thread per job at most, limits the harm of a hung mount.
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._reading: dict[str, anyio.Event] = {}
        self._sending = anyio.Lock()

    def take(self, command: ReadLog) -> None:
        try:
            self._commands.put_nowait(command)
        except asyncio.QueueFull:
            log.warning("dropped a request for a log, since too many are waiting")

    async def run(self, reader: LogReader) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                tasks.start_soon(self._answer, reader, await self._commands.get())

    async def _answer(self, reader: LogReader, command: ReadLog) -> None:
        with anyio.move_on_after(_TIMEOUT) as wait:
            while earlier := self._reading.get(command.job):
                await earlier.wait()
        if wait.cancelled_caught:
            error = f"{command.node} is still waiting for an earlier read of {command.path}"
            await self._send(command, LogPiece(error=error).pack())
            return
        self._reading[command.job] = anyio.Event()
        try:
            async with self._threads:
                # One of anyio's threads that hung would keep the executor from exiting.
                reading = threads.run_detached(lambda: reader.read(command).pack())
                await self._send(command, await asyncio.shield(asyncio.wrap_future(reading)))
        except Exception:  # A failed read must not crash the agent.
            log.exception("cannot send the log of job %s", command.job)
        finally:
            self._reading.pop(command.job).set()

    async def _send(self, command: ReadLog, packed: bytes) -> None:
        subject = f"{self._bus.subjects.of('output')}.{command.reader}.{command.ticket}"
        parts = split(packed)
        for number, part in enumerate(parts, start=1):
            async with self._sending:
                if not self._bus.client.is_connected:  # Keep the NATS buffer for reports.
                    return
                await self._bus.send(subject, part, {MORE: "1"} if number < len(parts) else None)
                await anyio.sleep(len(part) / _BYTES_A_SECOND)
