"""A node that an outside scheduler has given to one job, as under `decamp exec`.

Such a node supplies the job's spec and its lease itself. The job's environment therefore never
reaches the engine or the store, and each run gets the environment of its own allocation.
"""

from collections.abc import Callable

import anyio

from decamp.events.commands import Command, MemberCommand, Prepare, Save
from decamp.events.model import JobSpec, Method
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase
from decamp.executors.agent.outside_scheduler import Executor, OutsideScheduler

TERMINATED = 143
"""The exit status after a SIGTERM."""

_NOT_MENDED_BY_WAITING = ("no_handler", "called_off")


class Allocation(OutsideScheduler):
    def __init__(
        self, uid: str, spec: JobSpec, gpus: tuple[str, ...], is_ending: Callable[[], bool]
    ) -> None:
        """`is_ending` says whether the scheduler has begun to signal the job."""
        self.uid = uid
        self.member: MemberReport | None = None
        """The last report of the job's latest run."""
        self.has_run = False
        self.saved = False
        """Whether the job has not run since its last image."""
        self.checkpointed = False
        """Whether a checkpoint was made in this allocation."""
        self.resumable = False
        """Whether the job has any checkpoint."""
        self.warned = False
        """Whether the job has been given the scheduler's warning, which a new run would miss."""
        self.method: Method | None = None
        """That of the latest save."""
        self._spec, self._gpus, self._is_ending = spec, gpus, is_ending
        self._failures: dict[Method, Failure] = {}
        self._last_word: MemberReport | None = None
        """Once the job is detached, the report that the engine goes on getting."""
        self._renewed = 0.0
        self._changed = anyio.Event()

    @property
    def retry_may_help(self) -> bool:
        """Whether some method's last failure to save is one that may pass."""
        return any(
            each.kind is FailureKind.TRANSIENT and each.code not in _NOT_MENDED_BY_WAITING
            for each in self._failures.values()
        )

    @property
    def is_unsavable(self) -> bool:
        """Whether the last method that is tried has failed, and no retry will help."""
        return "application" in self._failures and not self.retry_may_help

    def detach(self) -> None:
        """Keep the engine from the job while it is being ended, or it would kill or restart it."""
        self._last_word = self._last_word or self.member

    def accept(self, command: Command) -> Command | None:
        if self._last_word and isinstance(command, MemberCommand):
            return None
        if isinstance(command, Save):
            self.method = command.method
        if not isinstance(command, Prepare):
            return command
        if command.member.job != self.uid or self._is_ending():
            return None
        if self.warned and self.member and self.member.exit_code is None:  # It left on that.
            return None
        if self.member is None or command.member.epoch > self.member.member.epoch:
            self.resumable = command.image is not None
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
        elif report.phase is Phase.EXITED and (self._is_ending() or self._last_word):
            report = report.model_copy(update={"exit_code": TERMINATED})
        self._note(report)
        self.member = report
        self._changed.set()
        if self._last_word and report.phase is not Phase.SAVED:
            return self._last_word.model_copy(update={"own_save": report.own_save})
        return report

    def renew(self, uptime: float) -> None:
        """Let the job run for the length of its lease from this uptime."""
        self._renewed = uptime
        self._changed.set()

    async def run(self, executor: Executor) -> None:
        """Pass on the last renewal whenever the lease or the member has changed."""
        while True:
            await self._changed.wait()
            self._changed = anyio.Event()
            await executor.renew_leases(self._renewed)

    def _note(self, report: MemberReport) -> None:
        if report.phase in (Phase.RUNNING, Phase.SAVING):
            self.has_run, self.saved = True, False
        if report.image:
            self.checkpointed = self.resumable = True
            self.saved |= report.image.final and report.phase in (Phase.HELD, Phase.SAVED)
            self._failures.clear()
        elif report.failure and report.phase is Phase.RUNNING and self.method:
            self._failures[self.method] = report.failure
