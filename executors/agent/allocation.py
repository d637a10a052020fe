"""A node that an outside scheduler has given to one job, as under `decamp exec`.

Such a node supplies the job's spec and its lease itself. The job's environment therefore never
reaches the engine or the store, and each run gets the environment of its own allocation.
"""

from collections.abc import Callable

import anyio

from decamp.events.commands import Prepare
from decamp.events.model import JobSpec
from decamp.events.reports import MemberReport, Phase

TERMINATED = 143
"""The exit status after a SIGTERM."""


class Allocation:
    def __init__(
        self, uid: str, spec: JobSpec, gpus: tuple[str, ...], is_ending: Callable[[], bool]
    ) -> None:
        """`is_ending` says whether the scheduler has begun to signal the job."""
        self.uid = uid
        self.registered = False
        self.member: MemberReport | None = None
        """The last report of the job's latest run."""
        self.checkpointed = False
        """Whether a checkpoint was made in this allocation."""
        self._spec, self._gpus, self._is_ending = spec, gpus, is_ending
        self._renewed = 0.0
        self._changed = anyio.Event()

    def accept(self, command: Prepare) -> Prepare | None:
        """Add the spec and GPUs to this job's `Prepare`. Return None for any other job's."""
        if command.member.job != self.uid:
            return None
        if self.member is None or command.member.epoch > self.member.member.epoch:
            self.member = MemberReport(
                node=command.node,
                incarnation=command.incarnation,
                member=command.member,
                phase=Phase.PREPARING,
            )
        return command.model_copy(update={"spec": self._spec, "gpus": self._gpus})

    def observe(self, report: MemberReport) -> MemberReport:
        """Record a report, and return it with an exit during termination marked as a SIGTERM.

        Many jobs exit with 0 on SIGTERM. If that counted as success, their checkpoints would go.
        """
        if self.member is None or report.member != self.member.member:
            return report
        if report.phase is Phase.EXITED and self.member.phase is Phase.EXITED:
            report = report.model_copy(update={"exit_code": self.member.exit_code})
        elif report.phase is Phase.EXITED and self._is_ending():
            report = report.model_copy(update={"exit_code": TERMINATED})
        self.member = report
        self.checkpointed |= report.image is not None
        self._changed.set()
        return report

    def renew(self, uptime: float) -> None:
        """Let the job run for the length of its lease from this uptime."""
        self._renewed = uptime
        self._changed.set()

    async def next_renewal(self) -> float:
        """Wait until the lease or the member has changed, and return the lease's last renewal."""
        await self._changed.wait()
        self._changed = anyio.Event()
        return self._renewed
