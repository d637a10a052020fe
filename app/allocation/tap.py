"""The wrapper's place between its executor and the engine."""

import contextlib
import math
from collections.abc import AsyncIterator, Callable, Hashable

import anyio

from decamp.allocation.termination import Lookout
from decamp.events.commands import Command, Prepare, Renew
from decamp.events.model import JobSpec, NodeInfo
from decamp.events.reports import Heartbeat, Hello, MemberReport, Phase, Report
from decamp.executors.agent.transport import Link

STOPPED = 143
"""The exit status after a SIGTERM."""

_LOOK_EVERY = 0.02


class Tap:
    """A `Link` that starts only the wrapper's own job, as this allocation would run it.

    So a job's environment never reaches the engine or the store, and each run gets a current one.
    """

    def __init__(
        self, link: Link, uid: str, spec: JobSpec, cards: tuple[str, ...], lookout: Lookout
    ) -> None:
        self._link = link
        self._lookout = lookout
        self._spec = spec
        self._cards = cards
        self._topics: set[Hashable] = set()
        self._renewed = 0.0
        self._send, self._commands = anyio.create_memory_object_stream[Command](math.inf)
        self.uid = uid
        self.info: NodeInfo | None = None
        self.member: MemberReport | None = None
        """Of the latest run."""
        self.banked = False
        """A checkpoint was made in this allocation."""

    @contextlib.asynccontextmanager
    async def open(self, introduce: Callable[[], None]) -> AsyncIterator[AsyncIterator[Command]]:
        with self._commands:
            async with self._link.open(introduce) as commands, anyio.create_task_group() as tasks:
                tasks.start_soon(self._pass_on, commands)
                yield self._commands

    def post(self, topic: Hashable, report: Report) -> None:
        if isinstance(report, Hello):
            self.info = report.info
        elif (
            isinstance(report, MemberReport) and self.member and report.member == self.member.member
        ):
            self.member = report = self._doubt(report, self.member)
            self.banked |= report.image is not None
            self.renew(self._renewed)
        self._topics.add(topic)
        self._link.post(topic, report)

    def __contains__(self, topic: Hashable) -> bool:
        return topic in self._link

    async def heard(self) -> None:
        await self._link.heard()

    async def beat(self, beat: Heartbeat) -> None:
        await self._link.beat(beat)

    async def delivered(self) -> None:
        """Wait until the engine is sure to learn all that has been reported, a hello at least."""
        while self.info is None or any(topic in self._link for topic in self._topics):  # noqa: ASYNC110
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
        return report.model_copy(update={"exit_code": STOPPED} if self._lookout.terminated else {})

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
                ours = {"spec": self._spec, "gpus": self._cards}
                await self._send.send(command.model_copy(update=ours))
