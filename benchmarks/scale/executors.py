"""Every executor of a fleet, on one connection. They report as real ones do, and run nothing."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from nats.aio.msg import Msg
from scale import population

from decamp.events.api import SourceReport
from decamp.events.bus import Bus
from decamp.events.commands import COMMANDS, Activate, Command, Prepare, Save, Stop, StoreCommand
from decamp.events.model import MemberId, NodeInfo
from decamp.events.reports import (
    Heartbeat,
    MemberHeartbeat,
    MemberReport,
    StoreReport,
    Usage,
)
from decamp.events.sources.health import REPORT_EVERY
from decamp.executors.protocol.member import phase_after
from decamp.policy.core.state.durable import State

_USAGE = Usage(host_bytes=population.HOST_BYTES, gpu_bytes=population.GPU_BYTES)


@dataclass
class Executor:
    info: NodeInfo
    members: dict[MemberId, tuple[str, ...]] = field(default_factory=dict)
    """With the GPUs of each."""
    mute: bool = False
    beat: bytes = b""
    """Kept until the members change, to leave the processor to the engine."""

    def heartbeat(self) -> bytes:
        if not self.beat:
            used = {uuid for uuids in self.members.values() for uuid in uuids}
            beat = Heartbeat(
                **self._sender,
                at=time.time(),
                members=tuple(MemberHeartbeat(member=each, usage=_USAGE) for each in self.members),
                gpu_free={
                    gpu.uuid: gpu.memory - population.GPU_BYTES * (gpu.uuid in used)
                    for gpu in self.info.host.gpus
                },
            )
            self.beat = beat.model_dump_json().encode()
        return self.beat

    def obey(self, command: Command) -> MemberReport | StoreReport | None:
        result = {}
        match command:
            case StoreCommand():
                return StoreReport(**self._sender, job=command.job, serial=command.serial)
            case Prepare():
                self.members[command.member] = command.gpus
            case Activate():
                pass
            case Save(member=member, final=final) if member in self.members:
                uuids = self.members.pop(member) if final else self.members[member]
                made = population.image(
                    member.job, command.serial, self.info.host, uuids, final=final
                )
                result = {"image": made, "seconds": 60.0}
            case Stop():
                self.members.pop(command.member, None)
            case _:
                return None
        self.beat, phase = b"", phase_after(command, result.get("image"))
        return MemberReport(
            **self._sender, member=command.member, phase=phase, answered=command.serial, **result
        )

    @property
    def _sender(self) -> dict[str, str]:
        return {"node": self.info.name, "incarnation": self.info.incarnation}


class Executors:
    def __init__(self, bus: Bus, state: State) -> None:
        self._bus = bus
        self.nodes = {name: Executor(node.info) for name, node in state.nodes.items()}
        self.names = {uid: job.name for uid, job in state.jobs.items()}
        for job in state.jobs.values():
            member = MemberId(job=job.uid, epoch=job.epoch)
            self.nodes[job.run.node].members[member] = job.run.members[0].gpus
        self.inbox: asyncio.Queue[tuple[float, Msg]] = asyncio.Queue()
        """Commands and when each came. They wait for `obey`, as a real dump would take its time."""
        self.beats = 0

    async def listen(self) -> None:
        async def receive(message: Msg) -> None:
            if b'"type":"orders"' not in message.data:  # They need no answer.
                self.inbox.put_nowait((time.perf_counter(), message))

        await self._bus.client.subscribe(self._bus.subjects.under("command"), cb=receive)

    async def beat(self, interval: float) -> None:
        subjects = self._bus.subjects
        turns = [(subjects.of("heartbeat", name), node) for name, node in self.nodes.items()]
        async for subject, node in _spread(turns, interval):
            if not node.mute:
                await self._bus.client.publish(subject, node.heartbeat())
                self.beats += 1

    async def watch(self) -> None:
        """Report as a watcher on each node does."""
        reports = [
            (self._bus.subjects.of("source", name), SourceReport(source="aws", sender=name))
            for name in self.nodes
        ]
        async for subject, report in _spread(reports, REPORT_EVERY):
            await self._bus.client.publish(subject, report.model_dump_json().encode())

    async def obey(self, message: Msg) -> None:
        command = COMMANDS.validate_json(message.data)
        if report := self.nodes[command.node].obey(command):
            await self._bus.send(self._bus.subjects.of("report", command.node), report)

    async def keep_obeying(self) -> None:
        while True:
            await self.obey((await self.inbox.get())[1])

    def jobs(self) -> Iterator[tuple[str, str]]:
        """The names of each job's node and of the job."""
        for name, node in self.nodes.items():
            yield from ((name, self.names[member.job]) for member in node.members)

    def typical(self, count: int) -> list[Executor]:
        """Nodes with the usual number of jobs or, once moves have left too few of those, more."""
        full = [each for each in self.nodes.values() if len(each.members) >= population.JOBS_A_NODE]
        return sorted(full, key=lambda each: len(each.members))[:count]


async def _spread(turns: list, interval: float) -> AsyncIterator:
    """Each once an interval for ever, evenly, which wakes the engine most often."""
    due = time.monotonic()
    for turn in itertools.cycle(turns):
        due += interval / len(turns)
        if (early := due - time.monotonic()) > 0:
            await asyncio.sleep(early)
        yield turn
