"""Supervises a job in one allocation, from its start until it is known how the wrapper ends."""

import contextlib
import logging
import time
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream

from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.schedulers import Scheduler
from decamp.allocation.termination import Cause, TerminationNotice, TerminationWatcher
from decamp.errors import DecampError
from decamp.events.api import JobStatus, Request
from decamp.events.bus import new_ticket
from decamp.events.model import JobState
from decamp.events.notices import Notice
from decamp.events.reports import MemberReport, Phase
from decamp.events.values import as_datetime, format_duration
from decamp.executors.agent.allocation import TERMINATED, Allocation

log = logging.getLogger(__name__)

AGAIN = 75
"""The exit status that asks to be run again: EX_TEMPFAIL."""
TIMEOUT = 45.0
"""How long an allocation is kept while nothing runs in it."""

_LOOK_EVERY = 0.1
_TO_TRY = 15.0
"""Seconds within which a save will have begun, as an offline save if necessary."""


@dataclass(frozen=True)
class Ending:
    code: int
    words: str
    suspend: bool = False
    """No allocation is to follow, so the engine should not wait for one."""


class Supervisor:
    def __init__(
        self,
        options: ExecOptions,
        engine: Engine,
        allocation: Allocation,
        scheduler: Scheduler,
        seen: MemoryObjectSendStream[Notice],
        tasks: TaskGroup,
    ) -> None:
        self._options = options
        self._engine = engine
        self._allocation = allocation
        self._scheduler = scheduler
        self._seen = seen
        self._tasks = tasks
        self._starting = False
        self._refusal: str | None = None
        self._announced: TerminationNotice | None = None
        self._tried_by = 0.0
        self._overtime = False

    async def supervise(self, request: Request | None, watcher: TerminationWatcher) -> Ending:
        """Supervise the job until the wrapper must exit. `request`, from `take_over`, starts it."""
        if request:
            self._starting = True
            self._tasks.start_soon(self._start, request)
        active = anyio.current_time()
        while True:
            termination, member = await watcher.termination(), self._allocation.member
            if member and not member.phase.gone:
                active = anyio.current_time()
                ending = termination and self._depart(member, termination)
            else:
                ending = await self._idle(
                    member, termination, anyio.current_time() > active + TIMEOUT
                )
            if ending:
                return ending
            await anyio.sleep(_LOOK_EVERY)

    async def delivered(self) -> None:
        """Wait until the node has registered and all its reports are delivered."""
        while not self._allocation.registered or self._engine.transport.waiting:  # noqa: ASYNC110
            await anyio.sleep(_LOOK_EVERY / 5)

    async def _start(self, request: Request) -> None:
        await self.delivered()
        outcome = await self._engine.ask(request)
        self._starting = False
        if not outcome.ok:
            self._refusal = outcome.jobs[0].message if outcome.jobs else outcome.message

    def _depart(self, member: MemberReport, termination: TerminationNotice) -> Ending | None:
        """Wait for a live job's save as long as the scheduler allows. None means keep waiting."""
        if termination.cause is Cause.ABORTED or member.phase not in (Phase.RUNNING, Phase.SAVING):
            return self._leave(termination)
        if termination != self._announced:
            self._tasks.start_soon(self._announce, termination, self._announced is None)
            self._announced, self._tried_by = termination, time.time() + _TO_TRY
        # One save is always tried. Retries until the deadline are only for a job that is requeued.
        retried_by = termination.deadline if termination.cause < Cause.DISMISSED else 0.0
        if time.time() < max(self._tried_by, retried_by):
            return None
        if termination.cause is Cause.LIMIT and not self._allocation.checkpointed:
            return None  # To requeue it would only repeat this allocation, for ever.
        if member.phase is Phase.RUNNING:
            return self._leave(termination)
        if termination.cause is Cause.LIMIT and not self._overtime:
            self._overtime = True
            self._tasks.start_soon(self._requeue_now)
        return None

    async def _announce(self, termination: TerminationNotice, first: bool) -> None:
        left = format_duration(termination.deadline - time.time())
        if first:
            log.info("%s: %s to save %s", termination.why, left, self._options.name)
        notice = Notice(
            kind="job.preempt",
            node=self._options.node,
            job=self._options.name,
            deadline=as_datetime(termination.deadline),
            id=new_ticket(),
            reason=termination.why,
        )
        self._seen.send_nowait(notice)
        await self._engine.outcome(await self._engine.tell(notice))
        self._tried_by = 0.0

    async def _requeue_now(self) -> None:
        """Requeue before the time limit, as later is too late. The save gets Slurm's KillWait."""
        with contextlib.suppress(DecampError):
            await self._scheduler.requeue()

    def _leave(self, termination: TerminationNotice) -> Ending:
        member, name = self._allocation.member, self._options.name
        saved = member is not None and member.phase is Phase.SAVED
        words = f"{name} is saved and stopped" if saved else f"{name} is stopped without a save"
        if termination.cause >= Cause.DISMISSED:
            how = "the same command" + ("" if self._options.named else f", with --name {name},")
            return Ending(TERMINATED, f"{words}; {how} goes on with it", suspend=True)
        if termination.cause < Cause.PREEMPTED and not self._allocation.checkpointed:
            return Ending(1, f"{words}, and is not requeued, since it has made no checkpoint here")
        return Ending(AGAIN, words)

    async def _idle(
        self, member: MemberReport | None, termination: TerminationNotice | None, overdue: bool
    ) -> Ending | None:
        """Decide how to exit while no member is running here. None means keep waiting."""
        name, code = self._options.name, member.exit_code if member else None
        if code == 0:
            return Ending(0, f"{name} has finished")
        # Some schedulers signal the job too. If that has killed it, it has not failed.
        if termination and (code is None or code > 128):
            return self._leave(termination)
        job = None
        with anyio.move_on_after(2):
            job = await self._engine.job()
        if member is not self._allocation.member:
            return None
        if self._refusal and code is None:
            raise DecampError(_with_remedy(name, f"cannot start: {self._refusal}", job))
        if job and job.uid == self._allocation.uid and not self._starting:
            if job.state is JobState.FAILED:
                return Ending(code or 1, f"{name} has failed: {job.reason}")
            if job.state in (JobState.CANCELLED, JobState.SUSPENDED):
                return Ending(TERMINATED, f"{name} is {job.state}: {job.reason}")
            if job.state is JobState.WAITING and member and member.phase is Phase.SAVED:
                return Ending(AGAIN, f"{name} is saved and stopped, to be moved")
        return self._give_up(job, member) if overdue else None

    def _give_up(self, job: JobStatus | None, member: MemberReport | None) -> Ending:
        name = self._options.name
        why = f"it is {job.state}: {job.reason}" if job else "the engine does not answer"
        if member and member.exit_code:
            return Ending(member.exit_code, f"{name} exited with code {member.exit_code}; {why}")
        if self._allocation.checkpointed:
            return Ending(AGAIN, f"{name} cannot go on here; {why}")
        raise DecampError(_with_remedy(name, f"cannot run here; {why}", job))


def _with_remedy(name: str, words: str, job: JobStatus | None) -> str:
    """Put the flags of `exec` in place of the core's own remedies, which need an engine."""
    words = words.replace("`decamp resume --accept-files`", "--accept-files")
    words = words.replace("`decamp resume --cold`", "--fresh")
    if job and job.waits_for == "node" and "--fresh" not in words:
        words += f"; submit it with --name {name} to a node that suits it, or --fresh to start over"
    return f"{name} {words}"
