"""A gang's members, which get work done only while all of them run."""

from collections.abc import Callable
from functools import partial

from decamp.events.commands import MemberCommand, Release, Save
from decamp.events.model import Image, MemberId, NodeInfo
from decamp.events.reports import Blame, Failure, Phase
from decamp.simulator.world.accounting import Activity
from decamp.simulator.world.member import Copy, Crew, Surroundings

_EXPIRED = Failure(code="hold_expired", message="it was not held", blame=Blame.PASSING)


class Rank(Copy):
    """Rank 0 keeps the job's account."""

    def __init__(
        self,
        around: Surroundings,
        node: NodeInfo,
        member: MemberId,
        changed: Callable[[MemberId], None],
        local_time: Callable[[], float],
    ) -> None:
        super().__init__(around, node, member, changed, local_time)
        self.crew = around.crews.setdefault((member.job, member.epoch), Crew())
        self.crew.ranks[member.rank] = self

    def book(self) -> None:
        if self.id.rank == 0:
            super().book()
            return
        now = self._around.clock.now
        self.progress += now - self.since if self._activity == "running" else 0.0
        self.since = now

    @property
    def _activity(self) -> Activity | None:
        activity = super()._activity
        return "waiting" if activity == "running" and not self.crew.in_step else activity

    def _enter(self, phase: Phase) -> None:
        crew = self.crew
        for each in crew.ranks.values():
            each.book()
        super()._enter(phase)
        ready = sum(each.keeps_up for each in crew.ranks.values())
        crew.in_step = ready == self._account.spec.members
        for each in crew.ranks.values():
            each.pace()

    def _close(self, cause: str) -> None:
        """Until the last is gone, the others may yet complete a checkpoint."""
        crew, patience = self.crew, self._account.workload.patience
        crew.cause = crew.cause or cause
        left = [each for each in crew.ranks.values() if not each.phase.gone]
        if not left:
            super()._close(crew.cause)
        for each in left if cause and patience is not None else ():
            self._around.clock.after(patience or 0.0, partial(each.exit, 1))

    def _obey(self, order: MemberCommand) -> None:
        if not isinstance(order, Release):
            super()._obey(order)
        elif self.phase is Phase.HELD:
            self._answer(order, Phase.RUNNING)
        else:
            self._answer(order, self.phase, failure=_EXPIRED)

    def _saved(self, order: Save, image: Image) -> None:
        if self._around.store.is_one_instant(
            image.job, image.checkpoint, self._account.spec.members
        ):
            self._account.bank(self.id.epoch)
        self._answer(order, Phase.HELD, image=image)
        if self.phase is Phase.HELD and order.hold and not image.final:
            self._task = self._around.clock.after(order.hold, self._go_on)

    def _go_on(self) -> None:
        self._enter(Phase.RUNNING)
        self._changed(self.id)
