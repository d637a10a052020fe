"""The wrapper's place between its executor and the engine."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Hashable

import anyio

from decamp.allocation.termination import TerminationWatcher
from decamp.events.commands import Command, Prepare, Renew
from decamp.events.model import JobSpec, NodeInfo
from decamp.events.reports import Heartbeat, MemberReport, Phase, Register, Report
from decamp.executors.agent.transport import Transport

STOPPED = 143
"""The exit status after a SIGTERM."""

_LOOK_EVERY = 0.02


class Tap:
    """A `Transport` that starts only the wrapper's own job, as this allocation would run it.

    So a job's environment never reaches the engine or the store, and each run gets a current one.
    """

    def __init__(
        self,
        transport: Transport,
        uid: str,
        spec: JobSpec,
        gpus: tuple[str, ...],
        watcher: TerminationWatcher,
    ) -> None:
        self._transport = transport
        self._watcher = watcher
        self._spec = spec
        self._gpus = gpus
        self._topics: set[Hashable] = set()
        self._renewed = 0.0
        self._send, self._commands = anyio.create_memory_object_stream[Command](math.inf)
        self.uid = uid
        self.info: NodeInfo | None = None
        self.member: MemberReport | None = None
        """Of the latest run."""
        self.checkpointed = False
        """A checkpoint was made in this allocation."""

    @contextlib.asynccontextmanager
    async def open(self, announce: Callable[[], None]) -> AsyncIterator[AsyncIterator[Command]]:
        with self._commands:
            async with (
                self._transport.open(announce) as commands,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(self._pass_on, commands)
                yield self._commands

    def post(self, topic: Hashable, report: Report) -> None:
        if isinstance(report, Register):
            self.info = report.info
        elif (
            isinstance(report, MemberReport) and self.member and report.member == self.member.member
        ):
            self.member = report = self._doubt(report, self.member)
            self.checkpointed |= report.image is not None
            self.renew(self._renewed)
        self._topics.add(topic)
        self._transport.post(topic, report)

    def __contains__(self, topic: Hashable) -> bool:
        return topic in self._transport

    async def heard(self) -> None:
        await self._transport.heard()

    async def beat(self, beat: Heartbeat) -> None:
        await self._transport.beat(beat)

    async def delivered(self) -> None:
        """Wait until the engine is sure to learn all that has been reported, a hello at least."""
        while self.info is None or any(topic in self._transport for topic in self._topics):  # noqa: ASYNC110
            await anyio.sleep(_LOOK_EVERY)

    def renew(self, uptime: float) -> None:
        """Let the job run for a lease from then. It has one if its wrapper's custody does."""
        self._renewed = uptime
        if self.info and self.member and self._spec.lease:
            to = {"node": self.info.name, "incarnation": self.info.incarnation, "expires": 0}
            renewal = Renew.model_validate(to | {"members": [self.member.member], "uptime": uptime})
            with contextlib.suppress(anyio.BrokenResourceError):
                self._send.send_nowait(renewal)

    def _doubt(self, report: MemberReport, before: MemberReport) -> MemberReport:
        """Many a job exits with 0 on SIGTERM. If that counted, its checkpoints would be deleted."""
        if report.phase is not Phase.EXITED:
            return report
        if before.phase is Phase.EXITED:
            return report.model_copy(update={"exit_code": before.exit_code})
        return report.model_copy(update={"exit_code": STOPPED} if self._watcher.terminated else {})

    async def _pass_on(self, commands: AsyncIterator[Command]) -> None:
        async for command in commands:
            if not isinstance(command, Prepare):
                await self._send.send(command)
            elif command.member.job == self.uid:
                if self.member is None or command.member.epoch > self.member.member.epoch:
                    self.member = MemberReport(
                        node=command.node,
                        incarnation=command.incarnation,
                        member=command.member,
                        phase=Phase.PREPARING,
                    )
                ours = {"spec": self._spec, "gpus": self._gpus}
                await self._send.send(command.model_copy(update=ours))
