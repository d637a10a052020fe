"""Ends a live job with its allocation: by a save if one can be had, or else by SIGTERM."""

import contextlib
import logging
import time
from collections.abc import Sequence

from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream

from decamp.allocation.ending import AGAIN, Ending
from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.schedulers import Scheduler
from decamp.allocation.task import Task, TaskState
from decamp.allocation.termination import Cause, TerminationNotice
from decamp.errors import DecampError
from decamp.events.bus import new_ticket
from decamp.events.notices import Notice
from decamp.events.reports import Phase
from decamp.events.values import as_datetime, format_duration
from decamp.executors.agent.allocation import TERMINATED

log = logging.getLogger(__name__)

_TO_START = 10.0
"""How long to wait for the shim to report a start, since the job is running before it does."""
_TO_TRY = 15.0
"""Seconds within which a save will have begun, as an offline save if necessary."""
_TO_HANDLE = 10.0
"""The least time that a handler gets, however late its signal."""
_OVERTIME = 3600.0
"""How long past the deadline a handler may run, where the scheduler will kill it when it must."""


class Departure:
    def __init__(
        self,
        options: ExecOptions,
        engine: Engine,
        tasks: Sequence[Task],
        scheduler: Scheduler,
        seen: MemoryObjectSendStream[Notice],
        background: TaskGroup,
    ) -> None:
        self._options = options
        self._engine = engine
        self._tasks = tasks
        self._scheduler = scheduler
        self._seen = seen
        self._background = background
        self._announced: tuple[TerminationNotice, int] | None = None
        """The notice that the engine was last given, and the epoch of the run that it was for."""
        self._began = self._tried_by = self._started_by = 0.0
        self._refused = False
        self._requeued = False
        self.passed_sigterm = False

    def advance(self, termination: TerminationNotice) -> Ending | None:
        """Take the next step for a job that has live members. None means keep waiting."""
        states = [task.state for task in self._tasks]
        members = [each.member for each in states if each.member and each.live]
        phases = {member.phase for member in members}
        if termination.cause is Cause.ABORTED or Phase.PREPARING in phases:
            return self.leave(termination)
        if Phase.PREPARED in phases:
            self._started_by = self._started_by or time.time() + _TO_START
            return None if time.time() < self._started_by else self.leave(termination)
        if self.passed_sigterm:
            self._requeue_if_late(termination)
            return None
        self._announce(termination, members[0].member.epoch)
        outlooks = [each.outlook for each in states if each.outlook and each.live]
        if len(outlooks) < len(members):
            return None

        saving = phases != {Phase.RUNNING}
        if self._runs_on(termination) or (saving and any(each.cooperates for each in outlooks)):
            self._requeue_if_late(termination)
        elif any(it.handles_sigterm for it in outlooks) and self._gives_up(termination, states):
            self._pass_sigterm(termination)
        elif self._may_yet_be_saved(termination, saving=saving):
            self._requeue_if_late(termination)
        elif any(each.catches_sigterm for each in outlooks):
            self._pass_sigterm(termination)
        else:
            return self.leave(termination)
        return None

    def leave(self, termination: TerminationNotice) -> Ending:
        name, states = self._options.name, [task.state for task in self._tasks]
        failures = [each.member.failure for each in states if each.member]
        answer = next((it for it in failures if it and it.code == "exited_on_signal"), None)
        if all(each.saved for each in states):
            words = f"{name} is saved and stopped"
        elif self.passed_sigterm and not any(each.live for each in states):
            words = f"{name} has ended after its SIGTERM"
        else:
            words = f"{name} is stopped without a save"
        if answer and not self.passed_sigterm:
            log.info("%s: %s", name, answer.message)
        if termination.cause >= Cause.DISMISSED:
            how = "the same command" + ("" if self._options.named else f", with --name {name},")
            return Ending(TERMINATED, f"{words}; {how} goes on with it", suspend=True)
        if termination.cause < Cause.PREEMPTED and not self._checkpointed:
            words += ", and is not requeued, since it has made no checkpoint here"
            if self.passed_sigterm:
                words += "; if it saves itself on SIGTERM, say so with --saves-and-exits"
            return Ending(1, words)
        return Ending(AGAIN, words)

    @property
    def _checkpointed(self) -> bool:
        return all(task.state.checkpointed for task in self._tasks)

    def _runs_on(self, termination: TerminationNotice) -> bool:
        """Whether the job may use all its time, as a requeue would only repeat the allocation."""
        return termination.cause is Cause.LIMIT and not self._checkpointed

    def _may_yet_be_saved(self, termination: TerminationNotice, *, saving: bool) -> bool:
        """One save is always tried. Retries until the deadline are for a job that is requeued."""
        in_time = time.time() < termination.deadline
        retries = in_time and termination.cause < Cause.DISMISSED
        may_answer = saving and (in_time or termination.enforced)
        return time.time() < self._tried_by or retries or may_answer

    def _gives_up(self, termination: TerminationNotice, states: Sequence[TaskState]) -> bool:
        """Whether the rest of the time is better spent in the job's own handler than on a save."""
        # A warning of the time limit may come hours ahead, and the job can use those.
        early = termination.cause is Cause.LIMIT
        began = max(self._began, termination.deadline - self._options.grace if early else 0.0)
        retries = termination.cause < Cause.DISMISSED and any(it.retry_may_help for it in states)
        hopeless = self._refused and not retries
        return time.time() >= (began if hopeless else (began + termination.deadline) / 2)

    def _pass_sigterm(self, termination: TerminationNotice) -> None:
        resumable = all(task.state.resumable for task in self._tasks)
        log.info(
            "%s cannot be saved, so it gets SIGTERM; its next run %s",
            self._options.name,
            "can resume from its last checkpoint" if resumable else "starts its command again",
        )
        left = max(termination.deadline - time.time(), _TO_HANDLE)
        self.passed_sigterm = True
        for task in self._tasks:
            task.pass_sigterm(left + _OVERTIME * termination.enforced)

    def _announce(self, termination: TerminationNotice, epoch: int) -> None:
        if self._announced == (termination, epoch):
            return
        if self._announced is None:
            self._began = time.time()
            left = format_duration(termination.deadline - self._began)
            log.info("%s: %s to save %s", termination.why, left, self._options.name)
            for task in self._tasks:
                task.watch_job()
        self._announced, self._tried_by = (termination, epoch), time.time() + _TO_TRY
        self._background.start_soon(self._tell_engine, termination)

    async def _tell_engine(self, termination: TerminationNotice) -> None:
        notice = Notice(
            kind="job.preempt",
            node=self._options.node,
            job=self._options.name,
            deadline=as_datetime(termination.deadline),
            id=new_ticket(),
            reason=termination.why,
        )
        self._seen.send_nowait(notice)
        outcome = await self._engine.outcome(await self._engine.tell(notice))
        self._tried_by, self._refused = 0.0, not outcome.ok

    def _requeue_if_late(self, termination: TerminationNotice) -> None:
        """Requeue before the time limit, as later is too late. The job gets Slurm's KillWait."""
        late = termination.cause is Cause.LIMIT and time.time() >= termination.deadline
        tried = time.time() >= self._tried_by or self.passed_sigterm
        if late and tried and self._checkpointed and not self._requeued:
            self._requeued = True
            self._background.start_soon(self._requeue)

    async def _requeue(self) -> None:
        with contextlib.suppress(DecampError):
            await self._scheduler.requeue()
