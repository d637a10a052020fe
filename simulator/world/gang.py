"""A gang's members, which get work done only while all of them run."""

from collections.abc import Callable
from functools import partial

from decamp.events.model import MemberId, NodeInfo
from decamp.events.reports import Phase
from decamp.simulator.world.accounting import Activity
from decamp.simulator.world.member import Context, Copy, Gang


class Rank(Copy):
    """One member of a gang. Only rank 0 records time in the job's account."""

    def __init__(
        self,
        context: Context,
        node: NodeInfo,
        member: MemberId,
        changed: Callable[[MemberId], None],
        local_time: Callable[[], float],
    ) -> None:
        super().__init__(context, node, member, changed, local_time)
        self.gang = context.gangs.setdefault((member.job, member.epoch), Gang())
        self.gang.ranks[member.rank] = self

    def book(self) -> None:
        if self.id.rank == 0:
            super().book()
            return
        now = self._context.clock.now
        self.progress += now - self.since if self._activity == "running" else 0.0
        self.since = now

    @property
    def _activity(self) -> Activity | None:
        activity = super()._activity
        return "waiting" if activity == "running" and not self.gang.in_step else activity

    def _enter(self, phase: Phase) -> None:
        gang = self.gang
        for each in gang.ranks.values():
            each.book()
        super()._enter(phase)
        ready = sum(each.keeps_up for each in gang.ranks.values())
        gang.in_step = ready == self._account.spec.members
        for each in gang.ranks.values():
            each.pace()

    def _close(self, cause: str) -> None:
        """Record the end only once all members are gone, since the rest may finish a checkpoint."""
        gang, patience = self.gang, self._account.workload.patience
        gang.cause = gang.cause or cause
        left = [each for each in gang.ranks.values() if not each.phase.gone]
        if not left:
            super()._close(gang.cause)
        for each in left if cause and patience is not None else ():
            self._context.clock.after(patience or 0.0, partial(each.exit, 1))
