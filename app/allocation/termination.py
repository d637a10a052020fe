"""Detects that the allocation is ending, from a signal, the scheduler or the clock."""

import contextlib
import math
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import IntEnum

import anyio
from anyio.abc import TaskStatus

from decamp.allocation.schedulers import Scheduler, Term

_INTERRUPTS = (signal.SIGINT, signal.SIGHUP)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_LOOK_NOW = signal.SIGURG
"""It only has us ask the scheduler. Every program ignores it, so a whole job may be sent it."""
ENDING = (signal.SIGTERM, *_INTERRUPTS)
_TO_REQUEUE = 5.0
_KILL_WAIT = 20.0
"""Somewhat less than Slurm leaves, by default, between its SIGTERM and its SIGKILL."""
_LOOK_AT_LEAST_EVERY = 60.0


class Cause(IntEnum):
    """Why the allocation is ending. A later notice replaces an earlier one with a lower cause."""

    LIMIT = 1
    TIMED_OUT = 2
    PREEMPTED = 3
    DISMISSED = 4
    """With this cause or a higher one, the job is not requeued."""
    ABORTED = 5


@dataclass(frozen=True)
class TerminationNotice:
    cause: Cause
    why: str
    deadline: float
    enforced: bool
    """The scheduler will kill what is left, and perhaps later than the deadline suggests."""


def signals() -> contextlib.AbstractContextManager[AsyncIterator[signal.Signals]]:
    # What `nohup` has told us to ignore stays ignored.
    handled = [each for each in _INTERRUPTS if signal.getsignal(each) is not signal.SIG_IGN]
    return anyio.open_signal_receiver(signal.SIGTERM, *handled, *_WARNINGS, _LOOK_NOW)


class TerminationWatcher:
    def __init__(self, scheduler: Scheduler, grace: float) -> None:
        self._scheduler = scheduler
        self._grace = grace
        self._termination: TerminationNotice | None = None
        self._asking = anyio.Lock()
        self._heard: Counter[tuple[str, int]] = Counter()
        self._obeyed: Counter[int] = Counter()
        self.first_term = Term()
        self.own_signals: set[int] = set()
        """The signals that this wrapper itself has had."""
        self.terminated = False
        """A SIGTERM has come, which some schedulers send to the job as well."""

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        with signals() as received:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._listen, received)
                await tasks.start(self._keep_time)
                yield
                tasks.cancel_scope.cancel()

    async def termination(self) -> TerminationNotice | None:
        """Return the termination notice, if any, after any pending signal has been interpreted."""
        async with self._asking:
            return self._termination

    async def hear(self, number: int, task: str = "") -> None:
        """Act on a signal that this task or another has had. One sent to them all counts once."""
        self._heard[task, number] += 1
        if self._heard[task, number] <= self._obeyed[number]:
            return
        self._obeyed[number] += 1
        name, terminates = signal.Signals(number).name, number == signal.SIGTERM
        if number in _INTERRUPTS:
            again = self._termination is not None and self._termination.cause >= Cause.DISMISSED
            self._terminate(Cause.ABORTED if again else Cause.DISMISSED, name)
            return
        self.terminated |= terminates
        async with self._asking:
            term = await self._scheduler.look() or Term()
            if term.state != "running" or (number in _WARNINGS and term.end):
                self._note(term, name)
            elif number != _LOOK_NOW:
                self._terminate(Cause.PREEMPTED, name, terminates and self._scheduler.kills)

    async def _listen(self, received: AsyncIterator[signal.Signals]) -> None:
        async for number in received:
            self.own_signals.add(number)
            await self.hear(number)

    async def _keep_time(self, task_status: TaskStatus[None]) -> None:
        """Poll the scheduler. By default Slurm signals a preemption only after the grace period."""
        started = time.time()
        term = self.first_term = await self._scheduler.look() or Term()
        task_status.started()  # Nothing is begun in an allocation that is already ending.
        while True:
            end = term.end or math.inf
            # A short allocation gives at least half of its time to the job.
            left = end - min(self._grace, (end - started) / 2) - time.time()
            if term.state != "running" or left <= 0:
                return self._note(term, "the time limit is near")
            await anyio.sleep(min(left, max(self._grace / 2, 1), _LOOK_AT_LEAST_EVERY))
            term = await self._scheduler.look() or term

    def _note(self, term: Term, otherwise: str) -> None:
        cause, why = {
            "running": (Cause.LIMIT, otherwise),
            "timed_out": (Cause.TIMED_OUT, "the time limit has passed"),
            "preempted": (Cause.PREEMPTED, "preempted"),
            "dismissed": (Cause.DISMISSED, "ended by the scheduler"),
        }[term.state]
        end = term.end or time.time() + min(self._grace, _KILL_WAIT)
        self._terminate(cause, why, True, end - _TO_REQUEUE * (cause is Cause.LIMIT))

    def _terminate(
        self, cause: Cause, why: str, enforced: bool = False, deadline: float | None = None
    ) -> None:
        if self._termination is None or cause > self._termination.cause:
            deadline = deadline or time.time() + self._grace
            self._termination = TerminationNotice(cause, why, deadline, enforced)
