"""One member of a job on one machine: its processes and its shim, as the agent sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from decamp.events.commands import Activate, Drill, MemberCommand, Prepare, Save, Stop
from decamp.events.compatibility import refuse_dump, refuse_restore
from decamp.events.model import Image, MemberId, NodeInfo, Origin
from decamp.events.reports import Failure, FailureKind, Phase, Usage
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
_OUT_OF_TURN = Failure(
    code="out_of_turn", message="it cannot do that now", kind=FailureKind.TRANSIENT
)
_REVOKED = Failure(
    code="lease_revoked", message="its lease was revoked", kind=FailureKind.TRANSIENT
)
_OTHER_COPY = Failure(
    code="other_copy", message="another may be running", kind=FailureKind.TRANSIENT
)
_GONE = Failure(code="gone", message="the job is gone from here", kind=FailureKind.TRANSIENT)
_REBOOTED = Failure(
    code="rebooted", message="its machine was restarted", kind=FailureKind.TRANSIENT
)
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
    """Of the first end that was not a success."""


@dataclass(slots=True)
class Context:
    """What all machines and copies have in common."""

    clock: Clock
    store: Store
    accounts: dict[str, Account]
    copies: dict[str, list["Copy"]]
    """Those whose processes exist, by job."""
    gangs: dict[tuple[str, int], Gang] = field(default_factory=dict)
    """By job and epoch."""
    injected: Callable[[MemberCommand], InjectedFailure | None] = lambda command: None
    """Asked once as each prepare, activation and save begins."""
    injected_in_drill: Callable[[Drill], InjectedFailure | None] = lambda drill: None
    """Asked once as each drill ends. After a fatal one, the drill is never answered."""
    committed: Callable[["Copy", Image], None] = lambda copy, image: None


class Copy:
    """It obeys orders in turn, but a stop at once. `changed` is called when there is news."""

    def __init__(
        self,
        context: Context,
        node: NodeInfo,
        member: MemberId,
        changed: Callable[[MemberId], None],
        local_time: Callable[[], float],
    ) -> None:
        self.id, self.node = member, node
        self.gpus: tuple[str, ...] = ()
        self.phase = Phase.PREPARING
        self.answered = 0
        self.result: dict[str, Any] = {}
        """The fields of its report that tell how the last command went."""
        self.exit_code: int | None = None
        self.progress = 0.0
        self.source: Image | None = None
        self.since = context.clock.now
        self.frozen = False
        """For want of a lease."""
        self.offline_checkpoint: Save | None = None
        """The standing order that it has been given to carry out."""
        self._context, self._changed, self._local_time = context, changed, local_time
        self._account = context.accounts[member.job]
        self.keeper = LeaseKeeper(
            context.clock, context.store, self._account.spec.lease, self._heed_lease, self._revoked
        )
        self._orders: dict[int, MemberCommand] = {}
        self._began = self.since
        self._task: Timer | Transfer | None = None
        """The order in hand or, while it runs, the end of its work."""
        self._busy = self._final = False
        self._account.count_copies(+1, self.since)
        context.copies.setdefault(member.job, []).append(self)

    @property
    def usage(self) -> Usage:
        size = self._account.workload.size
        return Usage(gpu_bytes=size) if self.gpus else Usage(host_bytes=size)

    @property
    def computing(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.SAVING) and not self.frozen

    @property
    def left_saved(self) -> bool:
        """It has written a final image, and has not run since."""
        return self._final and (self.phase is Phase.HELD or self.phase.gone)

    @property
    def keeps_up(self) -> bool:
        """Its gang need not wait for it."""
        return (self.phase is Phase.RUNNING and not self.frozen) or self.exit_code == 0

    @property
    def last_order(self) -> MemberCommand | None:
        """Of those that it has yet to answer."""
        return self._orders[max(self._orders)] if self._orders else None

    def save_unasked(self, order: Save) -> None:
        self.offline_checkpoint = order
        self._next()

    def order(self, command: MemberCommand) -> None:
        if self.phase.gone:
            self._answer_when_gone(command)
        elif isinstance(command, Stop):
            self.end(Phase.STOPPED, command.serial)
        else:
            self._orders[command.serial] = command
            self._next()

    def exit(self, code: int) -> None:
        if self.phase is Phase.RUNNING and not self.frozen:
            self.exit_code = code
            if code == 0:
                self.keeper.note_success()
            self.end(Phase.EXITED, cause="exited" if code else "")

    def terminate(self) -> None:
        """It catches its machine's SIGTERM, and exits with 0 although its work is not done."""
        if self.phase is Phase.RUNNING and not self.frozen:
            self.exit_code = 0
            self._account.shut_down_on.setdefault(self.id.epoch, []).append(self.node.name)
            self.end(Phase.EXITED, cause="shutdown", catches_sigterm=True, ended=self._local_time())

    def power_off(self, cause: str) -> None:
        if not self.phase.gone:
            self.end(Phase.BROKEN, cause=cause, failure=_REBOOTED)

    def end(
        self, phase: Phase, serial: int | None = None, *, cause: str | None = None, **result: Any
    ) -> None:
        self._enter(phase)
        self.keeper.stop()
        self._close(phase.value if cause is None else cause)
        self._account.count_copies(-1, self.since)
        self._context.copies[self.id.job].remove(self)
        self.result = self.result | result if serial is None else result
        self.answered = max(self.answered, serial or 0)
        self._changed(self.id)
        for _, order in sorted(self._orders.items()):
            self._answer_when_gone(order)
        self._orders.clear()

    def book(self) -> None:
        """Bring its job's account up to now."""
        now = self._context.clock.now
        if activity := self._activity:
            self._account.spend(activity, self.node.name, self.since, now, self.id.epoch)
            self.progress += now - self.since if activity == "running" else 0.0
        self.since = now

    def pace(self) -> None:
        """Set the time at which its work is done."""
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
        self.phase = phase
        if self._task:
            self._task.cancel()
        self._task = None
        if phase is Phase.RUNNING:
            self._final = False
            self.frozen = not self.keeper.holds
            self.pace()

    def _heed_lease(self) -> None:
        if self.phase is Phase.PREPARED:
            self._next()
        elif self.phase is Phase.RUNNING and self.frozen == self.keeper.holds:
            self._enter(Phase.RUNNING)
        elif self.phase is Phase.SAVING and not self.keeper.holds:
            self.frozen = True  # It thaws only between saves.

    def _revoked(self) -> None:
        self.end(Phase.BROKEN, cause="stopped", failure=_REVOKED)

    def _next(self) -> None:
        unasked = self.offline_checkpoint if self.phase is Phase.RUNNING else None
        order = self._orders[min(self._orders)] if self._orders else unasked
        if self._busy or order is None:
            return
        starts = isinstance(order, Activate) and self.phase is Phase.PREPARED
        if starts and not self.keeper.holds:
            return
        self._busy, self._began = True, self._context.clock.now
        self._obey(order)

    def _obey(self, order: MemberCommand) -> None:
        match order, self.phase:
            case Prepare(), Phase.PREPARING:
                self._prepare(order)
            case Activate(), Phase.PREPARED:
                self._activate(order)
            case Save(), Phase.RUNNING:
                self._save(order)
            case _:
                self._answer(order, self.phase, failure=_OUT_OF_TURN)

    def _answer(self, order: MemberCommand, phase: Phase, **result: Any) -> None:
        self._enter(phase)
        if (
            order is self.offline_checkpoint
        ):  # Its failure is no answer to any command of the engine's.
            self.offline_checkpoint = None
        else:
            self.answered = max(self.answered, order.serial)
            self.result = result | {"seconds": self.since - self._began}
            del self._orders[order.serial]
        self._busy = False
        self._changed(self.id)
        self._next()

    def _answer_when_gone(self, order: MemberCommand) -> None:
        if order.serial <= self.answered:
            return
        self.answered = order.serial
        if self.phase is Phase.BROKEN:
            self.result.pop("image", None)
        elif self.phase is not Phase.SAVED:
            self.result = {} if isinstance(order, Stop) else {"failure": _GONE}
        self._changed(self.id)

    def _work(self, seconds: float | None, link: Link, then: Action) -> None:
        def done() -> None:
            self._task = None
            then()

        if seconds is None:
            self._task = link.start(self.node, self._account.workload.size, done)
        else:
            self._task = self._context.clock.after(seconds, done)

    def _prepare(self, order: Prepare) -> None:
        store, workload = self._context.store, self._account.workload
        self.gpus, self.source = order.gpus, order.image
        if order.lease and not self._reaches_store:
            self.end(Phase.BROKEN, order.serial, failure=UNAVAILABLE)
            return
        if order.lease and (other_leases := self.keeper.acquire(order.lease, order.ended_leases)):
            self.end(Phase.BROKEN, order.serial, failure=_OTHER_COPY, other_leases=other_leases)
            return
        injected = self._context.injected(order)
        refusal = order.image and refuse_restore(order.image, self.node.host, order.gpus)

        def loaded() -> None:
            failure = refusal or (injected.failure if injected else None)
            if order.image and not failure:
                stored = store.read(order.image) if self._reaches_store else UNAVAILABLE
                if isinstance(stored, Failure):
                    failure = stored
                elif order.image.job == self.id.job:  # A replica's work begins at nothing.
                    self.progress = stored.progress
            if failure:
                self.end(Phase.BROKEN, order.serial, failure=failure)
            else:
                self._answer(order, Phase.PREPARED)

        seconds = workload.restore if order.image else workload.start
        self._work(_REFUSAL_SECONDS if refusal else seconds, store.reads, loaded)

    def _activate(self, order: Activate) -> None:
        if injected := self._context.injected(order):
            self.end(Phase.BROKEN, order.serial, failure=injected.failure)
            return
        self.keeper.enforce()
        for copy in self._context.copies[self.id.job]:
            copy.book()
        self._account.take_over(self.id.epoch, self.progress if self.source else None)
        if self.source and self.source.job == self.id.job:
            self._account.revived = self.source.checkpoint
        self._answer(order, Phase.RUNNING)

    def _save(self, order: Save) -> None:
        store = self._context.store
        self._enter(Phase.SAVING)
        if not self._reaches_store:
            refusal: Failure | None = UNAVAILABLE
        elif self.frozen:
            refusal = _LAPSED
        elif order.method == "criu":
            refusal = refuse_dump(self.node.host, self.gpus)
        else:
            refusal = None if self._account.spec.saves_itself else _NO_HANDLER
        if refusal:
            self._work(
                _REFUSAL_SECONDS, store.writes, lambda: self._fail(order, InjectedFailure(refusal))
            )
            return
        injected = self._context.injected(order)
        draft = store.begin(self.id, order.serial, self.progress)
        self._work(
            self._account.workload.dump,
            store.writes,
            lambda: self._fail(order, injected) if injected else self._commit(order, draft),
        )

    def _fail(self, order: Save, injected: InjectedFailure) -> None:
        if order is self.offline_checkpoint and self._reaches_store:
            self._context.store.discard(self.id, order.serial)
        if injected.fatal:
            self.end(Phase.BROKEN, order.serial, failure=injected.failure)
        else:
            self._answer(order, Phase.RUNNING, failure=injected.failure)

    def _commit(self, order: Save, draft: Stored) -> None:
        store, latest = self._context.store, self.offline_checkpoint or self._orders[order.serial]
        final = isinstance(latest, Save) and latest.final
        if not self._reaches_store:
            if final:  # A write that failed may yet land, so the job stays frozen.
                self._work(_COMMIT_RETRY, store.writes, lambda: self._commit(order, draft))
            else:
                self._fail(order, InjectedFailure(UNAVAILABLE))
            return
        image = Image(
            job=self.id.job,
            checkpoint=order.serial,
            rank=self.id.rank,
            method=order.method,
            digest=f"{self.id}-{order.serial}",
            size=self._account.workload.size,
            stored=self._account.workload.size,
            final=final,
            origin=Origin(
                host=self.node.host,
                gpus=self.gpus,
                gpu_bytes=self.usage.gpu_bytes,
                epoch=self.id.epoch,
                versions=self._account.spec.versions,
            ),
        )
        store.commit(image, draft, self._local_time())
        self._context.committed(self, image)
        self._final = final
        self._saved(order, image)

    def _saved(self, order: Save, image: Image) -> None:
        self._account.bank(self.id.epoch)
        if image.final:
            seconds = self._context.clock.now - self._began
            self.end(Phase.SAVED, order.serial, image=image, seconds=seconds)
        else:
            self._answer(order, Phase.RUNNING, image=image)
