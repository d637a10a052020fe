"""The agent's handle on one member's shim: commands go into its folder, and statuses come out."""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import cached_property

import aiofiles.os
import anyio
from anyio import to_thread

from decamp.events.commands import MemberCommand
from decamp.events.model import JobSpec, NodeInfo
from decamp.events.pods import WaitingPod
from decamp.events.reports import Failure, MemberDetails, Phase
from decamp.executors.agent.shim_pool import ShimPool
from decamp.executors.linux import cgroup
from decamp.executors.pods.container import PodContainer
from decamp.executors.protocol import dispatch, member
from decamp.executors.protocol.failures import Failed
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.state import state_dir
from decamp.executors.state.member_dir import MemberFolder, notify

log = logging.getLogger(__name__)

_RETRY = 1.0


class ShimHandle:
    def __init__(
        self, folder: MemberFolder, record: MemberStatus, on_change: Callable[["ShimHandle"], None]
    ) -> None:
        self.id = folder.member
        self.folder = folder
        self.record = record
        self._on_change = on_change
        self.settled = False
        """Whether the member and its shim have both ended, so that the agent writes the status."""
        self._lock = anyio.Lock()
        self._refused: tuple[int, Failure] | None = None

    @property
    def reported(self) -> MemberStatus:
        """The status to report, including a later refusal that could not be written to disk."""
        if self._refused and self._refused[0] > self.record.answered and not self.record.phase.gone:
            return self.record.answering(self._refused[0], failure=self._refused[1])
        return self.record

    def refuse(self, serial: int, failure: Failure) -> None:
        self._refused = serial, failure

    @cached_property
    def spec(self) -> JobSpec | None:
        """The job's spec, or None if the member had ended before the first access. It blocks."""
        with contextlib.suppress(FileNotFoundError):
            return JobSpec.model_validate_json(self.folder.spec.read_bytes())
        return None

    async def send(self, command: MemberCommand) -> None:
        async with self._lock:
            if self.settled:
                await self._write(member.answer_when_gone(self.record, command))
            else:
                await state_dir.write(
                    self.folder.command_file(command.serial), command.model_dump_json()
                )
                notify(self.folder.shim_fifo)

    async def details(self, node: NodeInfo, offline_checkpoint: int | None) -> MemberDetails | None:
        """Describe the member for the engine, or return None if it has ended."""
        if not (spec := await state_dir.read(self.folder.spec)):
            return None
        commands = await to_thread.run_sync(self.folder.read_commands)
        parsed = JobSpec.model_validate_json(spec)
        found = dispatch.details(node, self.id, self.record, parsed, commands, offline_checkpoint)
        if container := await self.container():
            pod = WaitingPod(uid=container.pod, attempt=container.attempt, gpus=self.record.gpus)
            return found.model_copy(update={"pod": pod})
        return found

    async def container(self) -> PodContainer | None:
        """Return the pod's container that the member runs in, if any."""
        with contextlib.suppress(ValueError):  # A power cut may have emptied the file.
            return PodContainer.model_validate_json(await state_dir.read(self.folder.pod) or b"")
        return None

    async def follow(self, shims: ShimPool) -> None:
        """Keep a shim running for the member, and report status changes until the member ends."""
        while not self.settled:
            try:
                await self._follow(shims)
            except (OSError, Failed) as error:
                log.error("member %s: %s", self.id, error, extra={"uid": self.id.job})
                await anyio.sleep(_RETRY)

    async def _follow(self, shims: ShimPool) -> None:
        agent_fifo = os.open(self.folder.agent_fifo, os.O_RDONLY | os.O_NONBLOCK)
        try:
            started = 0
            while True:
                shim_alive = _drain(agent_fifo)  # First, so that a dead shim's last status is seen.
                if data := await state_dir.read(self.folder.record):
                    self._see(self.folder.parse_record(data))
                if shim_alive:
                    await anyio.wait_readable(agent_fifo)
                elif self.record.phase.gone:
                    return await self._settle()
                else:
                    await anyio.sleep(_RETRY if started > 1 else 0)
                    started += 1
                    await self._start_shim(shims)
        finally:
            os.close(agent_fifo)

    async def _start_shim(self, shims: ShimPool) -> None:
        try:
            await to_thread.run_sync(shims.assign, self.folder)
        except Failed as error:
            if self.folder.read_record().boot_id is not None:
                raise  # Its processes may live, and only a shim can end them safely.
            await self._write(self.record.but(phase=Phase.BROKEN, failure=error.failure))

    async def _settle(self) -> None:
        async with self._lock:
            record = self.record
            for command in await to_thread.run_sync(self.folder.read_commands):
                record = member.answer_when_gone(record, command)
            await self._write(record)
            self.settled = True
        with contextlib.suppress(OSError):
            await aiofiles.os.remove(self.folder.spec)
        with contextlib.suppress(OSError):
            for name in await aiofiles.os.listdir(self.folder.commands):  # One may hold secrets.
                await aiofiles.os.remove(self.folder.commands / name)
        await to_thread.run_sync(self.folder.discard_data)
        with anyio.move_on_after(1):
            while not cgroup.remove(self.record.cgroups):  # noqa: ASYNC110
                await anyio.sleep(0.02)

    async def _write(self, record: MemberStatus) -> None:
        if record != self.record:
            await state_dir.write(self.folder.record, record.model_dump_json())
            self._see(record)

    def _see(self, record: MemberStatus) -> None:
        was, self.record = self.record, record
        if (record.phase, record.answered, record.offline) != (
            was.phase,
            was.answered,
            was.offline,
        ):
            self._on_change(self)


def _drain(fifo: int) -> bool:
    """Empty a FIFO, and return whether its write end is still open."""
    try:
        while os.read(fifo, 4096):
            pass
    except BlockingIOError:
        return True
    return False
