"""The executor's agent: it takes the engine's commands, hands them to shims, and reports.

It touches no job itself, so it may be stopped, killed or upgraded at any moment.
"""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Iterable

import aiofiles.os
import anyio
from anyio import to_thread
from anyio.abc import ObjectReceiveStream, TaskGroup

from decamp.events.bus import Bus
from decamp.events.commands import (
    CheckLease,
    Command,
    JobStoreCommand,
    Listen,
    ListJobs,
    MemberCommand,
    OfflineSaves,
    Prefetch,
    Prepare,
    Probe,
    Renew,
    Save,
    StoreCommand,
)
from decamp.events.logs import FEATURE as LOGS
from decamp.events.model import MemberId, NodeInfo
from decamp.events.notices import Notice
from decamp.events.reports import (
    Heartbeat,
    MemberDetails,
    Phase,
    Register,
)
from decamp.events.values import format_duration
from decamp.executors.agent.departure import Departure
from decamp.executors.agent.heartbeat import Meter
from decamp.executors.agent.listeners import Listeners
from decamp.executors.agent.log_reader import LogReader
from decamp.executors.agent.log_server import LogServer
from decamp.executors.agent.metrics import Metrics
from decamp.executors.agent.node import Node, Settings, survey
from decamp.executors.agent.offline_saver import OfflineSaver
from decamp.executors.agent.outside_scheduler import Executor, OutsideScheduler
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.agent.shim_pool import ShimPool, stop_members
from decamp.executors.agent.store_worker import StoreWorker
from decamp.executors.agent.transport import NatsTransport, Transport
from decamp.executors.files import kept_layers, retention
from decamp.executors.protocol import dispatch
from decamp.executors.protocol.dispatch import Action
from decamp.executors.protocol.failures import ExecutorError, Failed, state_full
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.shim import lease
from decamp.executors.state.member_dir import discard, member_folders, notify
from decamp.executors.state.reserve import FOR_A_RECORD, FOR_A_SAVE, is_lack_of_room
from decamp.executors.state.state_dir import StateDir, open_state, read, write

__all__ = ["ExecutorError", "Settings", "serve", "serve_over", "stop_members"]

log = logging.getLogger(__name__)

KEEP_GONE = 24 * 3600.0
"""How long an ended member's status and logs are kept."""

_BEATS_BETWEEN_HOUSEKEEPING = 6


async def serve(
    bus: Bus,
    settings: Settings,
    seen: ObjectReceiveStream[Notice] | None = None,
    metrics: Metrics | None = None,
    departure: Departure | None = None,
    scheduler: OutsideScheduler | None = None,
) -> None:
    """Run the agent until cancelled. Jobs outlive it. Raises `ExecutorError` if it cannot start.

    `seen` delivers the notices detected on this node, which it acts on if no engine does.
    """
    logs = LogServer(bus)
    transport = NatsTransport(bus, settings.node, logs.take)
    await serve_over(transport, settings, seen, metrics, logs, departure, scheduler)


async def serve_over(
    transport: Transport,
    settings: Settings,
    seen: ObjectReceiveStream[Notice] | None = None,
    metrics: Metrics | None = None,
    logs: LogServer | None = None,
    departure: Departure | None = None,
    scheduler: OutsideScheduler | None = None,
) -> None:
    scheduler = scheduler or OutsideScheduler()
    async with open_state(settings.state_dir.absolute(), settings.node) as state:
        with contextlib.closing(ShimPool(settings.descriptors)) as shims:
            await to_thread.run_sync(shims.replenish)
            info, node_config = await to_thread.run_sync(
                survey, settings, state.id, seen is not None
            )
            features = info.features | scheduler.features | ({LOGS} if logs else set())
            info = info.model_copy(update={"features": features})
            node = Node(state.path, info, node_config)
            await node.open()
            agent = Agent(transport, state, node, shims, metrics or Metrics(), scheduler)
            await agent.adopt()
            if departure:
                agent.serve_during(departure)
            async with anyio.create_task_group() as tasks:
                if logs:
                    tasks.start_soon(logs.run, LogReader(info, node_config))
                await agent.run(seen)
                tasks.cancel_scope.cancel()


class Agent:
    _tasks: TaskGroup

    def __init__(
        self,
        transport: Transport,
        state: StateDir,
        node: Node,
        shims: ShimPool,
        metrics: Metrics,
        scheduler: OutsideScheduler,
    ) -> None:
        self._transport = transport
        self._state = state
        self._node = node
        self._shims = shims
        self._metrics = metrics
        self._scheduler = scheduler
        self._store_worker = StoreWorker(node, transport)
        self._members: dict[MemberId, ShimHandle] = {}
        self._offline_saver = OfflineSaver(state, self._members, node)
        self._meter = Meter(state.reserve)
        self._listeners = Listeners(state.path, self._members, self._beat_soon)
        self._beat_now = anyio.Event()
        self._turn = anyio.Lock()

    @property
    def _info(self) -> NodeInfo:
        return self._node.info

    async def adopt(self) -> None:
        await self._offline_saver.load()
        for folder in member_folders(self._state.path):
            if (data := await read(folder.record)) is None:  # Its command was never admitted.
                await to_thread.run_sync(discard, folder.path)
            else:
                member = ShimHandle(folder, folder.parse_record(data), self._changed)
                self._members[member.id] = member
                self._metrics.changed(member.id, member.record)

    def serve_during(self, departure: Departure) -> None:
        departure.attach(self._members, self._offline_saver, self._transport)

    async def run(self, seen: ObjectReceiveStream[Notice] | None) -> None:
        async with (
            self._transport.open(self._announce) as commands,
            self._listeners.open(),
            anyio.create_task_group() as tasks,
        ):
            self._tasks = tasks
            self._announce()
            for member in self._members.values():
                tasks.start_soon(member.follow, self._shims)
            tasks.start_soon(self._beat)
            tasks.start_soon(self._housekeep)
            tasks.start_soon(self._remove_expired_files)
            executor = Executor(
                self._members, self._offline_saver, self._beat_soon, self._renew_all
            )
            tasks.start_soon(self._scheduler.run, executor)
            tasks.start_soon(self._offline_saver.join_gangs)
            if seen is not None:
                tasks.start_soon(self._offline_saver.follow, seen)
                tasks.start_soon(self._offline_saver.stand_by)
            async for command in commands:
                try:
                    async with self._turn:
                        await self._handle(command)
                except OSError as error:
                    log.error("cannot record a command, so it waits to be sent again: %s", error)

    async def _handle(self, command: Command) -> None:
        if (own := self._scheduler.accept(command)) is None:
            return
        command = own
        command_log, now = self._state.command_log, time.time()
        if isinstance(command, MemberCommand):
            self._metrics.judged(command, command_log.judge(command, self._info.incarnation, now))
        for action in dispatch.dispatch(command, self._info, command_log, self._status_of, now):
            match action, command:
                case Action.ANNOUNCE, _:
                    self._announce()
                case Action.REGISTER, _:
                    self._register()
                case Action.REPORT, Probe() | MemberCommand():
                    self._report(command.member)
                case Action.DESCRIBE, Probe():
                    await self._describe(command.member)
                case Action.CREATE | Action.FORWARD, MemberCommand():
                    await self._pass_on(command)
                case Action.UPGRADE, MemberCommand():
                    await self._forward(self._members[command.member], command)
                case Action.ADMIT, MemberCommand():
                    command_log.admit(command)
                    await self._state.save_command_log()
                case Action.EXECUTE, _:
                    await self._execute(command)
                case Action.EXPIRE, MemberCommand() | StoreCommand():
                    _log_expired(command)

    async def _execute(self, command: Command) -> None:
        match command:
            case OfflineSaves():
                await self._offline_saver.take(command)
            case Renew():
                await self._renew(command.members, command.uptime)
            case Listen():
                await self._listeners.take(command)
            case ListJobs():
                self._tasks.start_soon(self._store_worker.list_jobs, command)
            case CheckLease():
                self._tasks.start_soon(self._store_worker.check_lease, command)
            case Prefetch():
                self._tasks.start_soon(self._store_worker.prefetch, command)
            case _ if isinstance(command, JobStoreCommand):
                self._tasks.start_soon(self._store_worker.run, command)

    async def _pass_on(self, command: MemberCommand) -> None:
        member = self._members.get(command.member)
        try:
            await (self._forward(member, command) if member else self._create(command))
        except OSError as error:
            if not (is_lack_of_room(error) and await self._refuse(member, command)):
                raise

    async def _forward(self, member: ShimHandle, command: MemberCommand) -> None:
        saves = isinstance(command, Save)
        room = await self._state.reserve.give_up(FOR_A_SAVE if saves else FOR_A_RECORD)
        if saves and room < FOR_A_RECORD:  # Its shim could not even record the failure.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        await member.send(command)

    async def _refuse(self, member: ShimHandle | None, command: MemberCommand) -> bool:
        """Fail a save or start without writing to the full disk. Return False for all else."""
        failure = state_full().failure
        if member and isinstance(command, Save) and member.record.phase is Phase.RUNNING:
            member.refuse(command.serial, failure)
            self._report(member.id)
        elif not member and isinstance(command, Prepare):
            await to_thread.run_sync(discard, self._state.folder(command.member).path)
            self._report(command.member, dispatch.refused(command, failure))
        else:
            return False
        about = {"uid": command.member.job, "code": failure.code}
        log.error("member %s: %s", command.member, failure.message, extra=about)
        return True

    async def _create(self, command: MemberCommand) -> None:
        folder = self._state.folder(command.member)
        await to_thread.run_sync(folder.create)
        try:
            if isinstance(command, Prepare):
                command = await self._scheduler.place(command, folder)
            live = {member.id: member.record for member in self._live()}
            record = dispatch.first_status(command, self._info, live)
        except Failed as error:
            record = dispatch.refused(command, error.failure)
        if isinstance(command, Prepare):
            await write(folder.spec, command.spec.model_dump_json())
        member = ShimHandle(folder, record, self._changed)
        await member.send(command)
        await write(folder.record, record.model_dump_json())
        self._members[member.id] = member
        if isinstance(command, Prepare):
            self._listeners.make_way(command)
        self._tasks.start_soon(member.follow, self._shims)
        if record.phase.gone:
            self._changed(member)

    async def _describe(self, who: MemberId) -> None:
        if member := self._members.get(who):
            offline_checkpoint = await self._offline_saver.number_for(member)
            if details := await member.details(self._info, offline_checkpoint):
                self._transport.post((MemberDetails, who), details)

    async def _renew(self, members: Iterable[MemberId], uptime: float) -> None:
        for member in filter(None, map(self._members.get, members)):
            if float(await read(member.folder.renewed) or 0) < uptime <= lease.uptime():
                await self._state.reserve.give_up(FOR_A_RECORD)
                await write(member.folder.renewed, repr(uptime))
                notify(member.folder.shim_fifo)

    async def _renew_all(self, uptime: float) -> None:
        try:
            async with self._turn:
                await self._renew([each.id for each in self._live()], uptime)
        except OSError as error:
            log.error("cannot record the renewal of the lease: %s", error)

    def _live(self) -> list[ShimHandle]:
        return [member for member in self._members.values() if not member.record.phase.gone]

    def _changed(self, member: ShimHandle) -> None:
        record = member.record
        failure = record.failure if record.phase is not Phase.SAVING else None
        why = f": {failure.message}" if failure else ""
        fields = {"uid": member.id.job, "event": record.phase, "code": failure and failure.code}
        log.info("member %s is %s%s", member.id, record.phase, why, extra=fields)
        self._metrics.changed(member.id, record)
        self._listeners.changed(member.id.job)
        self._scheduler.changed(member)
        self._report(member.id)
        if record.lease and record.phase is Phase.PREPARED:
            self._beat_soon()  # It cannot start before its lease is granted.
        if not self._live():
            self._tasks.start_soon(to_thread.run_sync, self._state.reserve.drop)
        if all(each.record.phase is not Phase.PREPARING for each in self._members.values()):
            self._tasks.start_soon(self._replenish)

    async def _replenish(self) -> None:
        await anyio.sleep(0.1)  # Leave the CPU to the activation that is about to come.
        try:
            await to_thread.run_sync(self._shims.replenish)
        except OSError as error:
            log.warning("cannot start a spare shim: %s", error)

    def _register(self) -> None:
        self._scheduler.node = self._info
        self._transport.post(Register, Register(info=self._info, at=time.time()))

    def _announce(self) -> None:
        self._register()
        for member in self._members:
            self._report(member)

    def _status_of(self, member: MemberId) -> MemberStatus | None:
        return self._members[member].reported if member in self._members else None

    def _report(self, member: MemberId, status: MemberStatus | None = None) -> None:
        report = dispatch.report(self._info, member, status or self._status_of(member))
        self._transport.post(member, self._scheduler.observe(report))

    def _beat_soon(self) -> None:
        self._beat_now.set()

    async def _beat(self) -> None:
        await self._transport.heard()
        while True:
            self._beat_now = anyio.Event()
            beat = await to_thread.run_sync(
                self._meter.measure, self._info, self._live(), abandon_on_cancel=True
            )
            more = {"listeners": self._listeners.report(), "pods": self._scheduler.waiting_pods()}
            beat = beat.model_copy(update=more)
            await self._transport.beat(beat)
            for member in self._live():
                if member.record.offline:  # The engine awaits no answer, so would never ask again.
                    self._report(member.id)
            await self._tend_reserve(beat)
            self._metrics.beat(beat, self._info.heartbeat)
            leases = [each.record.lease / 4 for each in self._live() if each.record.lease]
            with anyio.move_on_after(min([self._info.heartbeat, *leases])):
                await self._beat_now.wait()

    async def _tend_reserve(self, beat: Heartbeat) -> None:
        live, reserve = self._live(), self._state.reserve
        exiting = any(not each.usage.host_bytes for each in beat.members)
        if exiting or any(each.record.phase is not Phase.RUNNING for each in live):
            await reserve.give_up(FOR_A_RECORD)  # A shim blocks until it can write its status.
        elif live and not self._info.allocation:  # Its folder may count as the job's memory.
            await reserve.refill()

    async def _housekeep(self) -> None:
        while True:
            await anyio.sleep(_BEATS_BETWEEN_HOUSEKEEPING * self._info.heartbeat)
            try:
                if await self._node.look_again():
                    self._register()
                await self._forget_the_long_gone()
                await to_thread.run_sync(
                    kept_layers.sweep, self._state.path, time.time(), abandon_on_cancel=True
                )
            except OSError as error:
                log.error("cannot keep the state folder in order: %s", error)

    async def _remove_expired_files(self) -> None:
        """Sweep expired files in a task of its own, since a file server may hang forever."""
        while True:
            try:
                await to_thread.run_sync(
                    retention.sweep, self._state.path, time.time(), abandon_on_cancel=True
                )
            except OSError as error:
                log.error("cannot remove the files that have been kept for a week: %s", error)
            await anyio.sleep(_BEATS_BETWEEN_HOUSEKEEPING * self._info.heartbeat)

    async def _forget_the_long_gone(self) -> None:
        async with self._turn:
            for member in list(self._members.values()):
                if member.settled and member.id not in self._transport.waiting:
                    age = time.time() - await aiofiles.os.path.getmtime(member.folder.record)
                    if age > KEEP_GONE:
                        del self._members[member.id]
                        await to_thread.run_sync(discard, member.folder.path)
            if self._state.command_log.forget(time.time(), self._members):
                await self._state.save_command_log()


def _log_expired(command: MemberCommand | StoreCommand) -> None:
    log.warning(
        "ignored a %s for %s that expired %s ago; if this goes on, this node's clock or the "
        "engine's is wrong",
        type(command).__name__.lower(),
        command.member if isinstance(command, MemberCommand) else command.job,
        format_duration(time.time() - command.expires),
    )
