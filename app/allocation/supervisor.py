"""Supervises a job in one allocation, from its start until it is known how the wrapper ends."""

from collections.abc import Sequence

import anyio
from anyio.abc import TaskGroup

from decamp.allocation.departure import Departure
from decamp.allocation.ending import AGAIN, Ending
from decamp.allocation.engine import Engine
from decamp.allocation.task import Task, TaskState
from decamp.allocation.termination import TerminationNotice, TerminationWatcher
from decamp.errors import DecampError
from decamp.events.api import JobStatus, Request
from decamp.events.model import JobState
from decamp.events.reports import Phase
from decamp.executors.agent.allocation import TERMINATED

TIMEOUT = 45.0
"""How long an allocation is kept while nothing runs in it."""

_LOOK_EVERY = 0.1


class Supervisor:
    def __init__(
        self,
        name: str,
        uid: str,
        engine: Engine,
        tasks: Sequence[Task],
        departure: Departure,
        background: TaskGroup,
    ) -> None:
        self._name = name
        self._uid = uid
        self._engine = engine
        self._tasks = tasks
        self._departure = departure
        self._background = background
        self._starting = False
        self._refusal: str | None = None

    async def supervise(self, request: Request | None, watcher: TerminationWatcher) -> Ending:
        """Supervise the job until the wrapper must exit. `request`, from `take_over`, starts it."""
        if request:
            self._starting = True
            self._background.start_soon(self._start, request)
        idle, looked = 0.0, anyio.current_time()
        while True:
            termination, states = await watcher.termination(), self._states
            elapsed, looked = anyio.current_time() - looked, anyio.current_time()
            if ending := self._after_loss(states, termination):
                return ending
            if any(each.live for each in states):
                # A restore that fails each time that it is tried must not keep the allocation.
                if all(each.member and each.member.phase is Phase.RUNNING for each in states):
                    idle = 0.0
                ending = self._departure.advance(termination) if termination else None
            else:
                idle += elapsed
                ending = await self._idle(states, termination, idle > TIMEOUT)
            if ending:
                return ending
            await anyio.sleep(_LOOK_EVERY)

    async def delivered(self) -> None:
        """Wait until every node has registered and all its reports are delivered."""
        while self._engine.transport.waiting or not all(  # noqa: ASYNC110
            each.registered or each.lost for each in self._states
        ):
            await anyio.sleep(_LOOK_EVERY / 5)

    @property
    def _states(self) -> list[TaskState]:
        return [task.state for task in self._tasks]

    async def _start(self, request: Request) -> None:
        await self.delivered()
        outcome = await self._engine.ask(request)
        self._starting = False
        if not outcome.ok:
            self._refusal = outcome.jobs[0].message if outcome.jobs else outcome.message

    def _after_loss(
        self, states: Sequence[TaskState], termination: TerminationNotice | None
    ) -> Ending | None:
        """End the job if it has lost a task that it still needs."""
        for rank, state in enumerate(states):
            if not state.lost or _exit_code([state]) == 0:
                continue
            if not termination:
                return Ending(1, f"{self._name} is stopped, since task {rank} {state.lost}")
            if not (state.saved or self._departure.passed_sigterm):
                return self._departure.leave(termination)
        return None

    async def _idle(
        self, states: Sequence[TaskState], termination: TerminationNotice | None, overdue: bool
    ) -> Ending | None:
        """Decide how to exit while no member is running. None means keep waiting."""
        name, code = self._name, _exit_code(states)
        if code == 0 and not self._departure.passed_sigterm:
            return Ending(0, f"{name} has finished")
        # Some schedulers signal the job too. If that has killed it, it has not failed.
        if termination and (code is None or code > 128 or self._departure.passed_sigterm):
            return self._departure.leave(termination)
        job = None
        with anyio.move_on_after(2):
            job = await self._engine.job()
        if [each.member for each in states] != [each.member for each in self._states]:
            return None
        if self._refusal and code is None and not all(each.has_run for each in states):
            raise DecampError(_with_remedy(name, f"cannot start: {self._refusal}", job))
        if job and job.uid == self._uid and not self._starting:
            if job.state is JobState.FAILED:
                return Ending(code or 1, f"{name} has failed: {job.reason}")
            if job.state in (JobState.CANCELLED, JobState.SUSPENDED):
                return Ending(TERMINATED, f"{name} is {job.state}: {job.reason}")
            # A job that exits for a mere checkpoint is saved too, but is about to start again.
            unsaid = job.state is JobState.WAITING and not job.waits_for and len(states) == 1
            if (job.waits_for == "allocation" or unsaid) and all(each.saved for each in states):
                return Ending(AGAIN, f"{name} is saved and stopped, to be moved")
        return self._give_up(job, code) if overdue else None

    def _give_up(self, job: JobStatus | None, code: int | None) -> Ending:
        name = self._name
        why = f"it is {job.state}: {job.reason}" if job else "the engine does not answer"
        if code:
            return Ending(code, f"{name} exited with code {code}; {why}")
        if all(each.checkpointed for each in self._states):
            return Ending(AGAIN, f"{name} cannot go on here; {why}")
        raise DecampError(_with_remedy(name, f"cannot run here; {why}", job))


def _exit_code(states: Sequence[TaskState]) -> int | None:
    """Return 0 if all members of one run have exited with it, or else any member's other code."""
    codes = [each.member.exit_code if each.member else None for each in states]
    if TERMINATED in codes:  # The others have only lost their peer.
        return TERMINATED
    runs = {each.member and each.member.member.epoch for each in states}
    return 0 if set(codes) == {0} and len(runs) == 1 else next(filter(None, codes), None)


def _with_remedy(name: str, words: str, job: JobStatus | None) -> str:
    """Put the flags of `exec` in place of the core's own remedies, which need an engine."""
    words = words.replace("`decamp resume --accept-files`", "--accept-files")
    words = words.replace("`decamp resume --cold`", "--fresh")
    if job and job.waits_for == "node" and "--fresh" not in words:
        words += f"; submit it with --name {name} to a node that suits it, or --fresh to start over"
    return f"{name} {words}"
