"""A simulated machine and its agent, which follows the real `executors.protocol`."""

from collections.abc import Callable

from decamp.events.commands import (
    CheckLease,
    Command,
    Drill,
    JobStoreCommand,
    Listen,
    ListJobs,
    MemberCommand,
    OfflineSave,
    OfflineSaves,
    Probe,
    Renew,
)
from decamp.events.model import MemberId, NodeInfo
from decamp.events.notices import Notice
from decamp.events.reports import (
    FailureKind,
    Heartbeat,
    MemberHeartbeat,
    Phase,
    Register,
    Report,
)
from decamp.events.values import Instant
from decamp.executors.protocol import dispatch
from decamp.executors.protocol.command_log import CommandLog
from decamp.executors.protocol.dispatch import Action
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.protocol.offline_schedule import POLL_EVERY, OfflineSchedule
from decamp.simulator.world.bandwidth import Transfer
from decamp.simulator.world.clock import Timer
from decamp.simulator.world.demand import Client
from decamp.simulator.world.gang import Rank
from decamp.simulator.world.hardware import HEARTBEAT, NO_HEARTBEAT
from decamp.simulator.world.listeners import Listeners
from decamp.simulator.world.member import Context, Copy

_KEEP_GONE = 24 * 3600.0
_LOOK_EVERY = 1.0
_HANG = 900.0
"""How long a drill hangs before its executor ends it."""
_STALENESS = 0.02
"""The share by which an idle time may lag, on a node whose regular heartbeats are left out."""


class Machine:
    def __init__(
        self, context: Context, info: NodeInfo, send: Callable[[Report | Heartbeat], None]
    ) -> None:
        self.info = info
        self.skew = 0.0
        """How many seconds the machine's clock is ahead."""
        self.powered = True
        self.connected = False
        self.abandoned = False
        """Whether its agent is gone for good, which leaves its jobs unmanaged."""
        self.copies: dict[MemberId, Copy] = {}
        """The members on this machine, including those that ended within the last day."""
        self.listeners = Listeners(info.name, context.accounts)
        self._context, self._send = context, send
        self._command_log = CommandLog()
        self._schedule: OfflineSchedule | None = None
        """The agent's schedule of offline saves, or None while no agent runs."""
        self._saves_on_disk: OfflineSaves | None = None
        self._reclaim: Notice | None = None
        """The reclaim notice that the cloud shows this machine, which a new agent also sees."""
        self._next_beat: Timer | None = None
        self._next_look: Timer | None = None
        self._next_poll: Timer | None = None
        self._drills: dict[tuple[str, int], Transfer | Timer] = {}

    @property
    def live(self) -> list[Copy]:
        return [copy for copy in self.copies.values() if not copy.phase.gone]

    def connect(self) -> None:
        """Start the agent, or reconnect it to NATS."""
        if self.connected or self.abandoned or not self.powered:
            return
        self.connected = True
        if self._schedule is None:
            self._schedule = OfflineSchedule(self.info.heartbeat, self._saves_on_disk)
            if self._reclaim:
                self.see(self._reclaim)
            self._poll_soon()
        self._announce()
        if self.info.heartbeat < NO_HEARTBEAT or self._counting_since():
            self._beat()

    def report_demand(self) -> None:
        """Send a heartbeat for a job that has become idle or busy, unless one is due anyway."""
        if self.connected and self.info.heartbeat >= NO_HEARTBEAT:
            self._beat()

    def accept(self, job: str, client: Client) -> None:
        """Have a client wait at this machine's listener, and tell the engine at once."""
        client.node = self.info.name
        self._context.accounts[job].demand.waiting.append(client)
        if self.connected:
            self._beat()

    def disconnect(self) -> None:
        """Cut the machine off from NATS. Its jobs and their saves continue."""
        self.connected = False
        if self._next_beat:
            self._next_beat.cancel()

    def kill_agent(self) -> None:
        self.disconnect()
        self._end_drills()
        self.listeners.close()
        self._command_log, self._schedule = CommandLog.load(self._command_log.dump()), None

    def see(self, reclaim: Notice) -> None:
        """Show a reclaim notice to the machine's own source, without sending it to the engine."""
        self._reclaim = reclaim
        if self._schedule and self.info.watches:
            self._schedule.see(reclaim, self._now, self.copies)
            self._stand_by()

    def power_off(self, cause: str) -> None:
        self.disconnect()
        self._end_drills()
        self.listeners.close()
        self.powered, self._schedule, self._reclaim = False, None, None
        for copy in self.live:
            copy.power_off(cause)

    def boot(self, info: NodeInfo) -> None:
        self.info, self.powered = info, True
        self.connect()

    def receive(self, command: Command) -> None:
        if not self.connected:
            return
        log = self._command_log
        for action in dispatch.dispatch(command, self.info, log, self._status_of, self._now):
            match action, command:
                case Action.ANNOUNCE, _:
                    self._announce()
                case Action.REGISTER, _:
                    self._register()
                case Action.REPORT, Probe() | MemberCommand():
                    self._report(command.member)
                case Action.DESCRIBE, Probe():
                    self._describe(command.member)
                case Action.CREATE, MemberCommand():
                    self._create(command)
                case Action.FORWARD | Action.UPGRADE, MemberCommand():
                    self.copies[command.member].take(command)
                case Action.ADMIT, MemberCommand():
                    log.admit(command)
                case Action.EXECUTE, _:
                    self._execute(command)

    def _execute(self, command: Command) -> None:
        store = self._context.store
        match command:
            case OfflineSaves() if self._schedule:
                self._schedule.take(command, self._now)
                self._saves_on_disk = self._schedule.offline_saves
                self._poll_soon()
            case Renew():
                for copy in self.live:
                    if copy.id in command.members:
                        copy.keeper.engine_renewed(command.uptime)
            case Listen():
                self.listeners.take(command)
            case ListJobs():
                self._send(store.list_jobs(command))
            case CheckLease():
                if store.answers(self.info.incarnation) and self._now <= command.expires:
                    self._send(store.check_lease(command))
            case Drill():
                self._drill(command)
            case _ if isinstance(command, JobStoreCommand):
                self._send(store.run(command))

    def _status_of(self, member: MemberId) -> MemberStatus | None:
        return self.copies[member].status if member in self.copies else None

    @property
    def _now(self) -> Instant:
        return self._context.clock.now + self.skew

    def _drill(self, drill: Drill) -> None:
        """Run a drill, which takes as long as a restore and shares the link with real restores."""
        context, key = self._context, (drill.job, drill.serial)

        def forget() -> None:
            del self._drills[key]

        def done() -> None:
            report, injected = context.store.run(drill), context.injected_in_drill(drill)
            if injected and injected.fatal:
                # It counts as under way, so repeats of the command are ignored too.
                self._drills[key] = context.clock.after(_HANG, forget)
                return
            forget()
            if injected and injected.failure.kind is FailureKind.TRANSIENT:
                report = report.model_copy(update={"failure": injected.failure, "damaged": {}})
            elif injected and not (report.failure or report.damaged):
                damaged = {drill.images[0].checkpoint: injected.failure}
                report = report.model_copy(update={"damaged": damaged})
            if self.connected:
                self._send(report)

        if key in self._drills:
            return
        if (seconds := context.accounts[drill.job].workload.restore) is None:
            size = sum(image.size for image in drill.images)
            self._drills[key] = context.store.reads.start(self.info, size, done)
        else:
            self._drills[key] = context.clock.after(seconds * len(drill.images), done)

    def _end_drills(self) -> None:
        for task in self._drills.values():
            task.cancel()
        self._drills.clear()

    def _create(self, command: MemberCommand) -> None:
        self._forget_the_long_gone()
        status = dispatch.first_status(command, self.info, {it.id: it.status for it in self.live})
        kind = Rank if self._context.accounts[command.member.job].spec.members > 1 else Copy
        copy = kind(self._context, self.info, command.member, self._changed, lambda: self._now)
        self.copies[copy.id] = copy
        if status.phase.gone:
            copy.end(status.phase, command.serial, failure=status.failure)
        else:
            copy.status = status
            copy.take(command)

    def _forget_the_long_gone(self) -> None:
        horizon = self._context.clock.now - _KEEP_GONE
        kept = {
            member: copy
            for member, copy in self.copies.items()
            if copy.since > horizon or not copy.phase.gone
        }
        if len(kept) < len(self.copies):
            self.copies = kept
            self._command_log.forget(self._now, kept)

    def _stand_by(self) -> None:
        if self._next_look:
            self._next_look.cancel()
        schedule, store = self._schedule, self._context.store
        if self.live and schedule and schedule.threatened(self._now):
            busy = any(copy.offline_save for copy in self.live)
            save = None if busy else schedule.next_save(self._now, self._statuses)
            if save and not save.gang:
                self.copies[save.member].save_offline(schedule.command_for(save))
            elif save and store.answers(self.info.incarnation):
                store.request_save(save)
                self.copies[save.member].join(schedule.gang_save(save, save.member.rank))
            self._next_look = self._context.clock.after(_LOOK_EVERY, self._stand_by)

    @property
    def _statuses(self) -> dict[MemberId, MemberStatus]:
        return {copy.id: copy.status for copy in self.live}

    def _to_join(self) -> list[OfflineSave]:
        return self._schedule.to_join(self._statuses) if self._schedule else []

    def _poll_soon(self) -> None:
        store, saves = self._context.store, self._to_join()
        if not saves:
            store.pollers.pop(self._poll_soon, None)
            return
        store.pollers[self._poll_soon] = None
        if not self._next_poll and any(store.asked_by(each) is not None for each in saves):
            self._next_poll = self._context.clock.after(POLL_EVERY, self._poll)

    def _poll(self) -> None:
        store, self._next_poll = self._context.store, None
        for save in self._to_join() if store.answers(self.info.incarnation) else ():
            if self._schedule and (rank := store.asked_by(save)) is not None:
                self.copies[save.member].join(self._schedule.gang_save(save, rank))
        self._poll_soon()

    def _describe(self, member: MemberId) -> None:
        copy = self.copies.get(member)
        if copy and not copy.phase.gone and self._schedule:
            spec = self._context.accounts[member.job].spec
            number = copy.offline_number or self._schedule.number_for(member)
            commands = copy.commands.values()
            self._send(dispatch.details(self.info, member, copy.status, spec, commands, number))

    def _changed(self, member: MemberId) -> None:
        self._report(member)
        copy = self.copies[member]
        if copy.keeper.strict and copy.phase is Phase.PREPARED and self.connected:
            self._beat()  # It cannot start before its lease is granted.
        elif copy.phase is Phase.RUNNING and copy.idle_since is not None:
            self.report_demand()

    def _register(self) -> None:
        self._send(Register(info=self.info, at=self._now))

    def _announce(self) -> None:
        self._register()
        for member in list(self.copies):
            self._report(member)

    def _report(self, member: MemberId) -> None:
        if not self.connected:
            return
        copy = self.copies.get(member)
        report = dispatch.report(self.info, member, copy.status if copy else None)
        # A job's size travels in heartbeats, so without them it needs another way.
        if copy and copy.phase is Phase.RUNNING and self.info.heartbeat >= NO_HEARTBEAT:
            report = report.model_copy(update={"usage": copy.usage})
        self._send(report)

    def _beat(self) -> None:
        info, clock, live = self.info, self._context.clock, self.live
        beat = Heartbeat(
            node=info.name,
            incarnation=info.incarnation,
            at=self._now,
            uptime=clock.now,
            members=tuple(
                MemberHeartbeat(member=copy.id, usage=copy.usage, renew=copy.keeper.runs_low)
                for copy in live
            ),
            listeners=self.listeners.states(),
        )
        self._send(beat)
        for copy in live:
            if copy.status.offline:
                self._report(copy.id)
        if self._next_beat:
            self._next_beat.cancel()
        leases = [copy.keeper.strict / 4 for copy in live if copy.keeper.strict]
        waits = [max(HEARTBEAT, _STALENESS * (clock.now - it)) for it in self._counting_since()]
        interval = info.heartbeat if info.heartbeat < NO_HEARTBEAT else min([NO_HEARTBEAT, *waits])
        self._next_beat = clock.after(min([interval, *leases]), self._beat)

    def _counting_since(self) -> list[Instant]:
        """List when each idleness, and each client's wait, began. Only heartbeats tell of these."""
        idle = (copy.idle_since for copy in self.live)
        return [*filter(None, idle), *self.listeners.waiting_since()]
