"""A machine and its executor's agent, which judges commands with the real ledger and vigil."""

from collections.abc import Callable

from decamp.events.commands import (
    CheckLease,
    Command,
    Drill,
    JobStoreCommand,
    ListJobs,
    MemberCommand,
    OfflineSaves,
    Prepare,
    Probe,
    Renew,
    Reregister,
    Save,
    Stop,
)
from decamp.events.compatibility import refuse_job
from decamp.events.model import MemberId, NodeInfo
from decamp.events.notices import Notice
from decamp.events.reports import (
    Failure,
    FailureKind,
    Heartbeat,
    MemberDetails,
    MemberHeartbeat,
    MemberReport,
    Phase,
    Register,
    Report,
)
from decamp.events.values import Instant
from decamp.executors.protocol.command_log import CommandLog, Verdict
from decamp.executors.protocol.offline_schedule import OfflineSchedule
from decamp.simulator.world.bandwidth import Transfer
from decamp.simulator.world.clock import Timer
from decamp.simulator.world.gang import Rank
from decamp.simulator.world.hardware import NO_HEARTBEAT
from decamp.simulator.world.member import Context, Copy

_KEEP_GONE = 24 * 3600.0
_LOOK_EVERY = 1.0
_HANG = 900.0
"""How long a drill hangs before its executor ends it."""


class Machine:
    def __init__(
        self, context: Context, info: NodeInfo, send: Callable[[Report | Heartbeat], None]
    ) -> None:
        self.info = info
        self.skew = 0.0
        """How far its clock is ahead."""
        self.powered = True
        self.connected = False
        self.abandoned = False
        """No agent will ever attend its jobs again."""
        self.copies: dict[MemberId, Copy] = {}
        """Gone ones too, for a day."""
        self._context, self._send = context, send
        self._command_log = CommandLog()
        self._schedule: OfflineSchedule | None = None
        """None while no agent runs."""
        self._orders_on_disk: OfflineSaves | None = None
        self._reclaim: Notice | None = None
        """What its cloud shows it, and so each agent that starts."""
        self._next_beat: Timer | None = None
        self._next_look: Timer | None = None
        self._drills: dict[tuple[str, int], Transfer | Timer] = {}

    @property
    def live(self) -> list[Copy]:
        return [copy for copy in self.copies.values() if not copy.phase.gone]

    def connect(self) -> None:
        """Its agent starts, or reaches the bus again."""
        if self.connected or self.abandoned or not self.powered:
            return
        self.connected = True
        if self._schedule is None:
            self._schedule = OfflineSchedule(self.info.heartbeat, self._orders_on_disk)
            if self._reclaim:
                self.see(self._reclaim)
        self._announce()
        if self.info.heartbeat < NO_HEARTBEAT:
            self._beat()

    def disconnect(self) -> None:
        """It hears and says nothing. Its jobs go on, and so do the saves that they are in."""
        self.connected = False
        if self._next_beat:
            self._next_beat.cancel()

    def kill_agent(self) -> None:
        self.disconnect()
        self._end_drills()
        self._command_log, self._schedule = CommandLog.load(self._command_log.dump()), None

    def see(self, reclaim: Notice) -> None:
        """Its watcher finds a notice. Whether the engine hears of it is another matter."""
        self._reclaim = reclaim
        if self._schedule and self.info.watches:
            self._schedule.see(reclaim, self._now, self.copies)
            self._stand_by()

    def power_off(self, cause: str) -> None:
        self.disconnect()
        self._end_drills()
        self.powered, self._schedule, self._reclaim = False, None, None
        for copy in self.live:
            copy.power_off(cause)

    def boot(self, info: NodeInfo) -> None:
        self.info, self.powered = info, True
        self.connect()

    def receive(self, command: Command) -> None:
        if not self.connected:
            return
        if isinstance(command, Reregister):
            self._announce()
        elif command.incarnation != self.info.incarnation:
            self._register()
        elif isinstance(command, MemberCommand):
            self._judge(command)
        elif isinstance(command, Probe):
            (self._describe if command.details else self._report)(command.member)
        elif isinstance(command, OfflineSaves) and self._schedule:
            self._schedule.take(command, self._now)
            self._orders_on_disk = self._schedule.offline_saves
        elif isinstance(command, Renew):
            for copy in self.live:
                if copy.id in command.members:
                    copy.keeper.engine_renewed(command.uptime)
        elif isinstance(command, ListJobs):
            self._send(self._context.store.survey(command))
        elif isinstance(command, CheckLease):
            if self._context.store.answers(self.info.incarnation) and self._now <= command.expires:
                self._send(self._context.store.check_lease(command))
        elif isinstance(command, Drill) and self._now <= command.expires:
            self._drill(command)
        elif isinstance(command, JobStoreCommand) and self._now <= command.expires:
            self._send(self._context.store.run(command))

    @property
    def _now(self) -> Instant:
        return self._context.clock.now + self.skew

    def _judge(self, command: MemberCommand) -> None:
        copy = self.copies.get(command.member)
        verdict = self._command_log.judge(command, self.info.incarnation, self._now)
        if verdict is Verdict.NEW and (copy or isinstance(command, Prepare | Stop)):
            self._command_log.admit(command)
            if copy is None:
                self._take_on(command)
            elif command.serial <= copy.answered:
                self._report(copy.id)
            else:
                copy.order(command)
        elif verdict is not Verdict.EXPIRED:
            in_hand = verdict is Verdict.REPEAT and copy and copy.answered < command.serial
            upgrades = isinstance(command, Save) and command.final and self._now <= command.expires
            if copy and in_hand and upgrades:
                copy.order(command)
            self._report(command.member)

    def _drill(self, drill: Drill) -> None:
        """It takes as long as a restore, and shares the link with real ones."""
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

    def _take_on(self, command: MemberCommand) -> None:
        self._forget_the_long_gone()
        refusal = self._refuse(command) if isinstance(command, Prepare) else None
        kind = Rank if self._context.accounts[command.member.job].spec.members > 1 else Copy
        copy = kind(self._context, self.info, command.member, self._changed, lambda: self._now)
        self.copies[copy.id] = copy
        if refusal:
            copy.end(Phase.BROKEN, command.serial, failure=refusal)
        else:
            copy.order(command)

    def _refuse(self, command: Prepare) -> Failure | None:
        present = {gpu.uuid for gpu in self.info.host.gpus}
        held = {uuid for copy in self.live for uuid in copy.gpus}
        for uuid in command.gpus:
            if uuid not in present:
                return Failure(code="gpu_missing", message=f"this node has no card {uuid}")
            if uuid in held:
                message = f"{uuid} is still held by another member"
                return Failure(code="gpu_busy", message=message, kind=FailureKind.TRANSIENT)
        return refuse_job(command.spec, self.info)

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
        running = {c.id: c for c in self.live if c.phase in (Phase.RUNNING, Phase.SAVING)}
        if self.live and self._schedule and self._schedule.threatened(self._now):
            busy = any(copy.offline_checkpoint for copy in running.values())
            if not busy and (save := self._schedule.next_save(self._now, running)):
                running[save.member].save_unasked(save)
            self._next_look = self._context.clock.after(_LOOK_EVERY, self._stand_by)

    def _describe(self, member: MemberId) -> None:
        copy = self.copies.get(member)
        if copy is None or copy.phase.gone or self._schedule is None:
            return
        last, begun = copy.last_order, copy.offline_checkpoint
        details = MemberDetails(
            node=self.info.name,
            incarnation=self.info.incarnation,
            member=member,
            phase=copy.phase,
            serial=last.serial if last else copy.answered,
            spec=self._context.accounts[member.job].spec,
            gpus=copy.gpus,
            saving=last.method if isinstance(last, Save) else None,
            offline_checkpoint=begun.serial if begun else self._schedule.number_for(member),
            lease=copy.keeper.lease,
        )
        self._send(details)

    def _changed(self, member: MemberId) -> None:
        self._report(member)
        copy = self.copies[member]
        if copy.keeper.strict and copy.phase is Phase.PREPARED and self.connected:
            self._beat()  # It cannot start before its lease is granted.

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
        # A job's size travels in heartbeats, so without them it needs another way.
        measured = copy and copy.phase is Phase.RUNNING and self.info.heartbeat >= NO_HEARTBEAT
        self._send(
            MemberReport(
                node=self.info.name,
                incarnation=self.info.incarnation,
                member=member,
                phase=copy.phase if copy else Phase.STOPPED,
                answered=copy.answered if copy else 0,
                exit_code=copy.exit_code if copy else None,
                usage=copy.usage if copy and measured else None,
                **(copy.result if copy else {}),
            )
        )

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
        )
        self._send(beat)
        if self._next_beat:
            self._next_beat.cancel()
        leases = [copy.keeper.strict / 4 for copy in live if copy.keeper.strict]
        self._next_beat = clock.after(min([info.heartbeat, *leases]), self._beat)
