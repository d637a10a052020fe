"""A machine and its executor's agent, which judges commands with the real ledger and vigil."""

from collections.abc import Callable

from decamp.events.commands import (
    CheckLease,
    Command,
    Drill,
    Introduce,
    JobErrand,
    MemberCommand,
    Orders,
    Prepare,
    Probe,
    Renew,
    Save,
    Stop,
    Survey,
)
from decamp.events.compatibility import refuse_job
from decamp.events.model import MemberId, NodeInfo
from decamp.events.notices import Notice
from decamp.events.reports import (
    Blame,
    Claim,
    Failure,
    Heartbeat,
    Hello,
    MemberReport,
    Phase,
    Presence,
    Report,
)
from decamp.events.values import Instant
from decamp.executors.protocol.command_log import Ledger, Verdict
from decamp.executors.protocol.offline_schedule import Vigil
from decamp.simulator.world.bandwidth import Transfer
from decamp.simulator.world.clock import Timer
from decamp.simulator.world.gang import Rank
from decamp.simulator.world.hardware import NO_HEARTBEAT
from decamp.simulator.world.member import Copy, Surroundings

_KEEP_GONE = 24 * 3600.0
_LOOK_EVERY = 1.0
_HANG = 900.0
"""How long a drill hangs before its executor ends it."""


class Machine:
    def __init__(
        self, around: Surroundings, info: NodeInfo, send: Callable[[Report | Heartbeat], None]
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
        self._around, self._send = around, send
        self._ledger = Ledger()
        self._vigil: Vigil | None = None
        """None while no agent runs."""
        self._orders_on_disk: Orders | None = None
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
        if self._vigil is None:
            self._vigil = Vigil(self.info.heartbeat, self._orders_on_disk)
            if self._reclaim:
                self.see(self._reclaim)
        self._introduce()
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
        self._ledger, self._vigil = Ledger.load(self._ledger.dump()), None

    def see(self, reclaim: Notice) -> None:
        """Its watcher finds a notice. Whether the engine hears of it is another matter."""
        self._reclaim = reclaim
        if self._vigil and self.info.watches:
            self._vigil.see(reclaim, self._now, self.copies)
            self._stand_by()

    def power_off(self, cause: str) -> None:
        self.disconnect()
        self._end_drills()
        self.powered, self._vigil, self._reclaim = False, None, None
        for copy in self.live:
            copy.power_off(cause)

    def boot(self, info: NodeInfo) -> None:
        self.info, self.powered = info, True
        self.connect()

    def receive(self, command: Command) -> None:
        if not self.connected:
            return
        if isinstance(command, Introduce):
            self._introduce()
        elif command.incarnation != self.info.incarnation:
            self._hello()
        elif isinstance(command, MemberCommand):
            self._judge(command)
        elif isinstance(command, Probe):
            (self._claim if command.claim else self._report)(command.member)
        elif isinstance(command, Orders) and self._vigil:
            self._vigil.take(command, self._now)
            self._orders_on_disk = self._vigil.orders
        elif isinstance(command, Renew):
            for copy in self.live:
                if copy.id in command.members:
                    copy.keeper.engine_renewed(command.uptime)
        elif isinstance(command, Survey):
            self._send(self._around.store.survey(command))
        elif isinstance(command, CheckLease):
            if self._around.store.answers(self.info.incarnation) and self._now <= command.expires:
                self._send(self._around.store.check_lease(command))
        elif isinstance(command, Drill) and self._now <= command.expires:
            self._drill(command)
        elif isinstance(command, JobErrand) and self._now <= command.expires:
            self._send(self._around.store.run(command))

    @property
    def _now(self) -> Instant:
        return self._around.clock.now + self.skew

    def _judge(self, command: MemberCommand) -> None:
        copy = self.copies.get(command.member)
        verdict = self._ledger.judge(command, self.info.incarnation, self._now)
        if verdict is Verdict.NEW and (copy or isinstance(command, Prepare | Stop)):
            self._ledger.admit(command)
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
        around, key = self._around, (drill.job, drill.serial)

        def forget() -> None:
            del self._drills[key]

        def done() -> None:
            report, mishap = around.store.run(drill), around.drill_mishap(drill)
            if mishap and mishap.fatal:
                # It counts as under way, so repeats of the command are ignored too.
                self._drills[key] = around.clock.after(_HANG, forget)
                return
            forget()
            if mishap and mishap.failure.blame is Blame.PASSING:
                report = report.model_copy(update={"failure": mishap.failure, "damaged": {}})
            elif mishap and not (report.failure or report.damaged):
                damaged = {drill.images[0].checkpoint: mishap.failure}
                report = report.model_copy(update={"damaged": damaged})
            if self.connected:
                self._send(report)

        if key in self._drills:
            return
        if (seconds := around.accounts[drill.job].workload.restore) is None:
            size = sum(image.size for image in drill.images)
            self._drills[key] = around.store.reads.start(self.info, size, done)
        else:
            self._drills[key] = around.clock.after(seconds * len(drill.images), done)

    def _end_drills(self) -> None:
        for task in self._drills.values():
            task.cancel()
        self._drills.clear()

    def _take_on(self, command: MemberCommand) -> None:
        self._forget_the_long_gone()
        refusal = self._refuse(command) if isinstance(command, Prepare) else None
        kind = Rank if self._around.accounts[command.member.job].spec.members > 1 else Copy
        copy = kind(self._around, self.info, command.member, self._changed, lambda: self._now)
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
                return Failure(code="gpu_busy", message=message, blame=Blame.PASSING)
        return refuse_job(command.spec, self.info)

    def _forget_the_long_gone(self) -> None:
        horizon = self._around.clock.now - _KEEP_GONE
        kept = {
            member: copy
            for member, copy in self.copies.items()
            if copy.since > horizon or not copy.phase.gone
        }
        if len(kept) < len(self.copies):
            self.copies = kept
            self._ledger.forget(self._now, kept)

    def _stand_by(self) -> None:
        if self._next_look:
            self._next_look.cancel()
        running = {c.id: c for c in self.live if c.phase in (Phase.RUNNING, Phase.SAVING)}
        if self.live and self._vigil and self._vigil.threatened(self._now):
            busy = any(copy.last_resort for copy in running.values())
            if not busy and (save := self._vigil.next_save(self._now, running)):
                running[save.member].save_unasked(save)
            self._next_look = self._around.clock.after(_LOOK_EVERY, self._stand_by)

    def _claim(self, member: MemberId) -> None:
        copy = self.copies.get(member)
        if copy is None or copy.phase.gone or self._vigil is None:
            return
        last, begun = copy.last_order, copy.last_resort
        claim = Claim(
            node=self.info.name,
            incarnation=self.info.incarnation,
            member=member,
            phase=copy.phase,
            serial=last.serial if last else copy.answered,
            spec=self._around.accounts[member.job].spec,
            gpus=copy.gpus,
            saving=last.method if isinstance(last, Save) else None,
            last_resort=begun.serial if begun else self._vigil.number_for(member),
            lease=copy.keeper.lease,
        )
        self._send(claim)

    def _changed(self, member: MemberId) -> None:
        self._report(member)
        copy = self.copies[member]
        if copy.keeper.strict and copy.phase is Phase.PREPARED and self.connected:
            self._beat()  # It cannot start before its lease is granted.

    def _hello(self) -> None:
        self._send(Hello(info=self.info, at=self._now))

    def _introduce(self) -> None:
        self._hello()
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
        info, clock, live = self.info, self._around.clock, self.live
        beat = Heartbeat(
            node=info.name,
            incarnation=info.incarnation,
            at=self._now,
            uptime=clock.now,
            members=tuple(
                Presence(member=copy.id, usage=copy.usage, renew=copy.keeper.runs_low)
                for copy in live
            ),
        )
        self._send(beat)
        if self._next_beat:
            self._next_beat.cancel()
        leases = [copy.keeper.strict / 4 for copy in live if copy.keeper.strict]
        self._next_beat = clock.after(min([info.heartbeat, *leases]), self._beat)
