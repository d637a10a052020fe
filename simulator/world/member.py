"""A simulated member: its processes, and a shim that follows the real `executors.protocol`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from decamp.events.commands import Activate, Drill, MemberCommand, Prepare, Save, Stop
from decamp.events.compatibility import refuse_dump, refuse_restore
from decamp.events.model import Image, MemberId, NodeInfo, Origin
from decamp.events.reports import Failure, FailureKind, Phase, Usage
from decamp.events.values import Instant
from decamp.executors.protocol import member
from decamp.executors.protocol.failures import OTHER_COPY, REBOOTED, REVOKED
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.protocol.offline_schedule import GangSave
from decamp.simulator.world.accounting import Account, Activity
from decamp.simulator.world.bandwidth import Link, Transfer
from decamp.simulator.world.clock import Action, Clock, Timer
from decamp.simulator.world.doubles import InjectedFailure
from decamp.simulator.world.lease import LeaseKeeper
from decamp.simulator.world.store import UNAVAILABLE, Store, Stored

_REFUSAL_SECONDS = 1.0
_COMMIT_RETRY = 1.0
_NO_HANDLER = Failure(
    code="no_handler", message="the job does not handle the signal", kind=FailureKind.TRANSIENT
)
_LAPSED = Failure(code="lease_lapsed", message="it is frozen", kind=FailureKind.TRANSIENT)
_ACTIVITIES: dict[Phase, Activity] = {
    Phase.PREPARING: "restoring",
    Phase.PREPARED: "restoring",
    Phase.RUNNING: "running",
    Phase.SAVING: "dumping",
    Phase.HELD: "dumping",
}


@dataclass(slots=True)
class Gang:
    """The members of one run of a gang."""

    ranks: dict[int, "Copy"] = field(default_factory=dict)
    in_step: bool = False
    cause: str = ""
    """Why the first member that did not succeed ended."""


@dataclass(slots=True)
class Context:
    """What all machines and copies have in common."""

    clock: Clock
    store: Store
    accounts: dict[str, Account]
    copies: dict[str, list["Copy"]]
    """The copies whose processes exist, by job."""
    gangs: dict[tuple[str, int], Gang] = field(default_factory=dict)
    """The gangs, by job and epoch."""
    injected: Callable[[MemberCommand], InjectedFailure | None] = lambda command: None
    """A hook that may inject a failure, called as each prepare, activation and save begins."""
    injected_in_drill: Callable[[Drill], InjectedFailure | None] = lambda drill: None
    """A hook that may inject a failure as each drill ends. A fatal one leaves it unanswered."""
    committed: Callable[["Copy", Image], None] = lambda copy, image: None


class Copy:
    """A member, which runs commands in order but a stop at once, and calls `changed` to report."""

    def __init__(
        self,
        context: Context,
        node: NodeInfo,
        who: MemberId,
        changed: Callable[[MemberId], None],
        local_time: Callable[[], float],
    ) -> None:
        self.id, self.node = who, node
        self.status = MemberStatus(phase=Phase.PREPARING)
        self.commands: dict[int, MemberCommand] = {}
        """The commands that it has yet to answer, by serial."""
        self.progress = 0.0
        self.source: Image | None = None
        self.since = context.clock.now
        self.imaged_at = 0.0
        """When its last image was first committed. A held member may commit the same one again."""
        self.frozen = False
        """Whether it is frozen because its lease has expired."""
        self.offline_save: Save | None = None
        """The save that it has been told to make without the engine."""
        self._gang_save: GangSave | None = None
        """The offline save of its gang, from when it is told of it until it has made its part."""
        self._held_with: Image | None = None
        self._context, self._changed, self._local_time = context, changed, local_time
        self._account = context.accounts[who.job]
        self.keeper = LeaseKeeper(
            context.clock,
            context.store,
            self._account.spec.lease,
            self._on_lease_change,
            self._revoked,
        )
        self._began = self.since
        self._activated: Instant | None = None
        self._task: Timer | Transfer | None = None
        """The timer or transfer of the current command or, while it runs, of its work's end."""
        self._busy = self._final = False
        self._account.count_copies(+1, self.since)
        context.copies.setdefault(who.job, []).append(self)

    @property
    def phase(self) -> Phase:
        return self.status.phase

    @property
    def gpus(self) -> tuple[str, ...]:
        return self.status.gpus

    @property
    def usage(self) -> Usage:
        workload, demand = self._account.workload, self._account.demand
        idle_since = self.idle_since
        return Usage(
            host_bytes=0 if self.gpus else workload.size,
            gpu_bytes=workload.size if self.gpus else 0,
            memory=workload.memory,
            idle_time=0.0 if idle_since is None else self._context.clock.now - idle_since,
            gpu_utilization=demand.gpu_utilization if self.gpus and idle_since is None else 0,
        )

    @property
    def idle_since(self) -> Instant | None:
        """When it was last active, if it is idle. Its own start counts as activity."""
        since = self._account.demand.idle_since
        return None if since is None or self._activated is None else max(since, self._activated)

    @property
    def computing(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.SAVING) and not self.frozen

    @property
    def left_saved(self) -> bool:
        """Whether it has written a final image, and has not run since."""
        return self._final and (self.phase is Phase.HELD or self.phase.gone)

    @property
    def offline_number(self) -> int | None:
        """The number of the offline save that it has begun, alone or with its gang."""
        if self.offline_save:
            return self.offline_save.serial
        return self.status.offline.checkpoint if self.status.offline else None

    @property
    def keeps_up(self) -> bool:
        """Whether it is running or has succeeded, so that its gang need not wait for it."""
        return (self.phase is Phase.RUNNING and not self.frozen) or self.status.exit_code == 0

    def save_offline(self, command: Save) -> None:
        self.offline_save = command
        self._next()

    def join(self, save: GangSave) -> None:
        self._gang_save = self._gang_save or save
        self._next()

    def take(self, command: MemberCommand) -> None:
        if member.is_answered(self.status, command):
            return
        if self.phase.gone:
            self.status = member.answer_when_gone(self.status, command)
            self._changed(self.id)
        elif isinstance(command, Stop):
            self.end(member.phase_after(command), command.serial)
        else:
            self.commands[command.serial] = command
            self._next()

    def exit(self, code: int) -> None:
        if self.phase is Phase.RUNNING and not self.frozen:
            if code == 0:
                self.keeper.note_success()
            self.end(Phase.EXITED, cause="exited" if code else "", exit_code=code)

    def terminate(self) -> None:
        """Simulate catching a shutdown's SIGTERM: exit with 0 although the work is not done."""
        if self.phase is Phase.RUNNING and not self.frozen:
            self._account.shut_down_on.setdefault(self.id.epoch, []).append(self.node.name)
            result = {"exit_code": 0, "catches_sigterm": True, "ended": self._local_time()}
            self.end(Phase.EXITED, None, cause="shutdown", **result)

    def power_off(self, cause: str) -> None:
        if not self.phase.gone:
            self.end(Phase.BROKEN, cause=cause, failure=REBOOTED)

    def end(
        self, phase: Phase, serial: int | None = None, *, cause: str | None = None, **result: Any
    ) -> None:
        self.status = self.status.but(exit_code=result.get("exit_code"))
        self._enter(phase)
        self.keeper.stop()
        self._close(phase.value if cause is None else cause)
        self._account.count_copies(-1, self.since)
        self._context.copies[self.id.job].remove(self)
        if self._activated is not None:
            self._account.demand.refuse(None)
        self.status = member.ended(self.status, phase, serial, **result)
        self._changed(self.id)
        for serial in sorted(self.commands):
            self.take(self.commands.pop(serial))

    def book(self) -> None:
        """Bring its job's account up to now."""
        now = self._context.clock.now
        if activity := self._activity:
            self._account.spend(activity, self.node.name, self.since, now, self.id.epoch)
            self.progress += now - self.since if activity == "running" else 0.0
        self.since = now

    def pace(self) -> None:
        """Schedule the exit for when its work will be done."""
        if self.phase is Phase.RUNNING and (work := self._account.workload.work) is not None:
            if self._task:
                self._task.cancel()
            if self._activity == "running":
                self._task = self._context.clock.after(work - self.progress, lambda: self.exit(0))

    @property
    def _activity(self) -> Activity | None:
        return "waiting" if self.frozen else _ACTIVITIES.get(self.phase)

    @property
    def _reaches_store(self) -> bool:
        return self._context.store.answers(self.node.incarnation)

    def _close(self, cause: str) -> None:
        self._account.end(self.id.epoch, cause)

    def _enter(self, phase: Phase) -> None:
        self.book()
        self.status = self.status.but(phase=phase)
        if self._task:
            self._task.cancel()
        self._task = None
        if phase is Phase.RUNNING:
            self._final = False
            self.frozen = not self.keeper.holds
            self.pace()
            if not self.frozen:
                self._account.demand.serve(self.since)

    def _on_lease_change(self) -> None:
        if self.phase is Phase.PREPARED:
            self._next()
        elif self.phase is Phase.RUNNING and self.frozen == self.keeper.holds:
            self._enter(Phase.RUNNING)
        elif self.phase is Phase.SAVING and not self.keeper.holds:
            self.frozen = True  # It thaws only between saves.

    def _revoked(self) -> None:
        self.end(Phase.BROKEN, cause="stopped", failure=REVOKED)

    def _next(self) -> None:
        unasked = self.offline_save if self.phase is Phase.RUNNING else None
        command = self.commands[min(self.commands)] if self.commands else unasked
        if self._busy:
            return
        if command is None:
            self._save_with_gang()
            return
        starts = isinstance(command, Activate) and self.phase is Phase.PREPARED
        if starts and not self.keeper.holds:
            return
        self._busy, self._began = True, self._context.clock.now
        self._carry_out(command)

    def _save_with_gang(self) -> None:
        save, held = self._gang_save, self._held_with
        if save is None or not member.may_join(self.status, save.part.checkpoint):
            self._gang_save = None
        elif self.phase is Phase.RUNNING:
            self._busy, self.status = True, self.status.but(offline=save.part)
            self._save(save.command)
            self._changed(self.id)
        elif held and held.method == save.command.method and self._reaches_store:
            self._busy, self.status = True, self.status.but(offline=save.part)
            pending = self._context.store.begin(self.id, save.part.checkpoint, self.progress)
            self._commit(save.command, pending)

    def _carry_out(self, command: MemberCommand) -> None:
        self.status = self.status.but(**member.called_off_by(command))
        if failure := member.refusal(self.status, command):
            self._answer(command, self.phase, failure=failure)
        elif isinstance(command, Prepare):
            self._prepare(command)
        elif isinstance(command, Activate):
            self._activate(command)
        elif isinstance(command, Save):
            self._save(command)
        else:
            self._answer(command)

    def _answer(self, command: MemberCommand, phase: Phase | None = None, **result: Any) -> None:
        self._enter(phase or member.phase_after(command))
        if command is self.offline_save:  # An offline save answers no command from the engine.
            self.offline_save = None
        elif self._gang_save and command is self._gang_save.command:
            self.status = self.status.but(offline=self._gang_save.part.model_copy(update=result))
            self._gang_save = None
        else:
            seconds = self.since - self._began
            self.status = self.status.answering(command.serial, seconds=seconds, **result)
            del self.commands[command.serial]
        self._busy = False
        self._changed(self.id)
        self._next()

    def _work(self, seconds: float | None, link: Link, then: Action) -> None:
        def done() -> None:
            self._task = None
            then()

        if seconds is None:
            self._task = link.start(self.node, self._account.workload.size, done)
        else:
            self._task = self._context.clock.after(seconds, done)

    def _prepare(self, command: Prepare) -> None:
        store, workload = self._context.store, self._account.workload
        self.source = command.image
        if command.lease and not self._reaches_store:
            self.end(Phase.BROKEN, command.serial, failure=UNAVAILABLE)
            return
        if command.lease and (
            other_leases := self.keeper.acquire(command.lease, command.ended_leases)
        ):
            self.end(Phase.BROKEN, command.serial, failure=OTHER_COPY, other_leases=other_leases)
            return
        injected = self._context.injected(command)
        refusal = command.image and refuse_restore(command.image, self.node.host, command.gpus)

        def loaded() -> None:
            failure = refusal or (injected.failure if injected else None)
            if command.image and not failure:
                stored = store.read(command.image) if self._reaches_store else UNAVAILABLE
                if isinstance(stored, Failure):
                    failure = stored
                elif command.image.job == self.id.job:  # A replica's progress starts at zero.
                    self.progress = stored.progress
            if failure:
                self.end(Phase.BROKEN, command.serial, failure=failure)
            else:
                self._answer(command)

        seconds = workload.restore if command.image else workload.start
        self._work(_REFUSAL_SECONDS if refusal else seconds, store.reads, loaded)

    def _activate(self, command: Activate) -> None:
        if injected := self._context.injected(command):
            self.end(Phase.BROKEN, command.serial, failure=injected.failure)
            return
        self.keeper.enforce()
        self._activated = self._context.clock.now
        for copy in self._context.copies[self.id.job]:
            copy.book()
        self._account.take_over(self.id.epoch, self.progress if self.source else None)
        if self.source and self.source.job == self.id.job:
            self._account.revived = self.source.checkpoint
        self._answer(command)

    def _save(self, command: Save) -> None:
        store = self._context.store
        self._enter(Phase.SAVING)
        if not self._reaches_store:
            refusal: Failure | None = UNAVAILABLE
        elif self.frozen:
            refusal = _LAPSED
        elif command.method == "criu":
            refusal = refuse_dump(self.node.host, self.gpus)
        else:
            refusal = None if self._account.spec.saves_itself else _NO_HANDLER
        if refusal:
            self._work(
                _REFUSAL_SECONDS,
                store.writes,
                lambda: self._fail(command, InjectedFailure(refusal)),
            )
            return
        injected = self._context.injected(command)
        pending = store.begin(self.id, command.serial, self.progress)
        self._work(
            self._account.workload.dump,
            store.writes,
            lambda: self._fail(command, injected) if injected else self._commit(command, pending),
        )

    def _fail(self, command: Save, injected: InjectedFailure) -> None:
        if command is self.offline_save and self._reaches_store:
            self._context.store.discard(self.id, command.serial)
        if injected.fatal:
            self.end(Phase.BROKEN, command.serial, failure=injected.failure)
        else:
            self._answer(command, failure=injected.failure)

    def _commit(self, command: Save, pending: Stored) -> None:
        store = self._context.store
        latest = self.offline_save or self.commands.get(command.serial, command)
        final = isinstance(latest, Save) and latest.final
        if not self._reaches_store:
            if final:  # A write that failed may yet land, so the job stays frozen.
                self._work(_COMMIT_RETRY, store.writes, lambda: self._commit(command, pending))
            else:
                self._fail(command, InjectedFailure(UNAVAILABLE))
            return
        image = Image(
            job=self.id.job,
            checkpoint=command.serial,
            number=command.number,
            rank=self.id.rank,
            method=command.method,
            digest=f"{self.id}-{command.serial}",
            size=self._account.workload.size,
            stored=self._account.workload.size,
            final=final,
            origin=Origin(
                host=self.node.host,
                gpus=self.gpus,
                gpu_bytes=self.usage.gpu_bytes,
                memory=self._account.workload.memory,
                epoch=self.id.epoch,
                versions=self._account.spec.versions,
            ),
        )
        store.commit(image, pending, self._local_time())
        if self.phase is Phase.SAVING:
            self.imaged_at = self._context.clock.now
        self._context.committed(self, image)
        self._final = final
        self._saved(command, image)

    def _saved(self, command: Save, image: Image) -> None:
        clock, members = self._context.clock, self._account.spec.members
        if self._context.store.is_one_instant(image.job, image.checkpoint, members):
            self._account.bank(self.id.epoch)
        phase = member.phase_after(command, image)
        if phase.gone:
            self.end(phase, command.serial, image=image, seconds=clock.now - self._began)
            return
        self._held_with = image
        self._answer(command, phase, image=image)
        waits = self.phase is Phase.HELD and self._held_with is image
        if waits and math.isfinite(hold := member.hold_seconds(command, image)):
            self._task = clock.after(hold, self._end_hold)

    def _end_hold(self) -> None:
        self._enter(Phase.RUNNING)
        self._changed(self.id)
        self._next()
