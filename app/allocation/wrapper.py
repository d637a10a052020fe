"""`decamp exec` from start to end. Resources are released in the reverse order of acquisition."""

import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

import anyio
from anyio import to_thread

from decamp.allocation import completion_marker, embedded_engine, nats_engine, remarks
from decamp.allocation.completion_marker import CompletionMarker
from decamp.allocation.departure import Departure
from decamp.allocation.embedded_engine import EmbeddedEngine
from decamp.allocation.ending import AGAIN, Ending
from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.job_lock import JobLock, StoreLease, lock_for
from decamp.allocation.schedulers import Scheduler
from decamp.allocation.step import follower
from decamp.allocation.step.leader import Leader
from decamp.allocation.supervisor import TIMEOUT, Supervisor
from decamp.allocation.takeover import node_lost_notice, take_over
from decamp.allocation.task import LocalTask, Task, open_workspace
from decamp.allocation.termination import Cause, TerminationWatcher
from decamp.allocation.workspace import Workspace
from decamp.errors import DecampError
from decamp.events.api import JobRequest, Request
from decamp.events.bus import Address, new_ticket
from decamp.events.notices import Notice
from decamp.events.values import format_duration
from decamp.executors.agent.allocation import TERMINATED, Allocation
from decamp.executors.images import ImageError
from decamp.executors.images.store import Store
from decamp.executors.shim import lease

log = logging.getLogger(__name__)

T = TypeVar("T")

_PATIENT = 30.0
_HURRIED = 5.0
"""Seconds to wait for a fleet's engine on exit. It is short, since a requeue may be waiting."""


async def run(options: ExecOptions, scheduler: Scheduler) -> int:
    """Run the job in this allocation, and return the exit status."""
    if scheduler.step.rank:
        return await follower.run(options, scheduler.step)
    return await _Wrapper(options, scheduler).run()


class _Wrapper:
    def __init__(self, options: ExecOptions, scheduler: Scheduler) -> None:
        self._options = options
        self._scheduler = scheduler
        self._watcher = TerminationWatcher(scheduler, options.grace)
        self._leader = Leader(options, scheduler.step, self._watcher)
        self._patience = _HURRIED if options.managed else _PATIENT

    async def run(self) -> int:
        async with self._watcher.watching(), self._leader.open():
            ending = await self._keep()
            self._leader.dismiss(ending.code)
            await self._leader.await_departures()
            log.info("%s", ending.words)
            if ending.code == AGAIN:
                try:
                    if await self._scheduler.requeue():
                        log.info("%s is back in the queue", self._options.name)
                except DecampError as error:
                    log.error("it may not have been requeued; if not, submit it again: %s", error)
        return ending.code

    async def _keep(self) -> Ending:
        options = self._options
        store = await to_thread.run_sync(partial(options.open_store, create=True))
        gathered = await self._unless_terminated(partial(self._leader.gather, store))
        if isinstance(gathered, Ending):
            return gathered
        lock = await to_thread.run_sync(lock_for, store, options.folder)
        try:
            earlier = await to_thread.run_sync(completion_marker.read, store, options)
            taken = await self._unless_terminated(partial(self._await_lock, lock))
            if isinstance(taken, Ending):
                return taken
            marker = await to_thread.run_sync(completion_marker.read, store, options)
            if marker and marker != earlier:
                return Ending(0, f"{options.name} has finished meanwhile, and is not run again")
            if marker and self._is_repeat(marker):
                words = (
                    f"{options.name} has finished before, and only a new submission runs it again"
                )
                return Ending(0, words)
            async with self._engine(lock) as engine:
                return await self._host(engine, store, lock, marker)
        finally:
            if not (lock.lease and self._leader.may_run_elsewhere):  # Or else it must run out.
                lock.release()

    @property
    def _submitted(self) -> float | None:
        """When the submission was made, if it is known to have had no allocation before this."""
        schedulers_own = self._options.submission == self._scheduler.submission
        return self._watcher.first_term.submitted if schedulers_own else None

    def _is_repeat(self, marker: CompletionMarker) -> bool:
        ours = marker.submission == self._options.submission and self._submitted is None
        return ours and marker.attempt != self._scheduler.attempt

    async def _await_lock(self, lock: JobLock) -> None:
        """Wait for the job's lock. The last wrapper may still be saving, as in a replaced pod."""
        if await to_thread.run_sync(lock.take):
            return
        name, patience = self._options.name, 2 * max(self._options.grace, lock.lease or 0)
        log.info("waiting up to %s for another wrapper of %s", format_duration(patience), name)
        with anyio.move_on_after(patience):
            while not await to_thread.run_sync(lock.take):  # noqa: ASYNC110
                await anyio.sleep(1 if lock.lease else 0.1)
            return
        raise DecampError(f"another `decamp exec` is running {name}; end it, or use another --name")

    def _engine(self, lock: JobLock) -> contextlib.AbstractAsyncContextManager[Engine]:
        decider = self._options.decider
        if isinstance(decider, Address):
            return nats_engine.start(self._options, decider, remarks.log_decision)
        return embedded_engine.start(self._options, decider, lock, remarks.log_decision)

    async def _host(
        self,
        engine: Engine,
        store: Store,
        lock: JobLock,
        marker: CompletionMarker | None,
    ) -> Ending:
        options = self._options
        with anyio.move_on_after(TIMEOUT) as limit:
            finished = marker.job if marker else None
            succeed = partial(take_over, options, engine, store.id, finished, self._submitted)
            taken = await self._unless_terminated(succeed)
        if limit.cancelled_caught:
            raise DecampError("no engine answers; start one, or leave out --nats to do without")
        if isinstance(taken, Ending):
            return taken
        uid, request = taken
        if marker:
            await to_thread.run_sync(completion_marker.withdraw, store, options)
        try:
            async with open_workspace(options, store.id, lock.descriptors) as workspace:
                ending = await self._serve(engine, workspace, lock, uid, request)
            await self._leader.await_departures()
        finally:
            with self._exit_timeout():
                for node in (options.node, *(each.node for each in self._leader.followers)):
                    await engine.tell(node_lost_notice(node))
        if ending.suspend:
            with self._exit_timeout():
                await engine.ask(JobRequest(ticket=new_ticket(), verb="suspend", job=uid))
        with self._exit_timeout():
            await engine.finish()
        return ending

    @contextlib.contextmanager
    def _exit_timeout(self) -> Iterator[None]:
        """Time-limit an engine call on exit, to zero after one timeout. The next run catches up."""
        with anyio.move_on_after(self._patience, shield=True) as limit:
            yield
        if limit.cancelled_caught:
            self._patience = 0.0

    async def _serve(
        self,
        engine: Engine,
        workspace: Workspace,
        lock: JobLock,
        uid: str,
        request: Request | None,
    ) -> Ending:
        options = self._options
        watcher = self._watcher
        own = LocalTask(
            options, workspace, uid, lock.lease, lambda: watcher.terminated, watcher.own_signals
        )
        tasks: list[Task] = [own, *self._leader.followers]
        if isinstance(engine, EmbeddedEngine):
            self._leader.begin(engine, uid, lock)
        see, seen = anyio.create_memory_object_stream[Notice](math.inf)
        with see, seen:
            async with anyio.create_task_group() as background:
                # Offline saves are for an engine that can be out of reach.
                background.start_soon(
                    own.serve, engine.transport, seen if options.managed else None
                )
                background.start_soon(remarks.log_warnings, options, engine, own.allocation)
                if isinstance(lock, StoreLease):
                    background.start_soon(self._keep_lease, lock, own.allocation)
                departure = Departure(options, engine, tasks, self._scheduler, see, background)
                supervisor = Supervisor(options.name, uid, engine, tasks, departure, background)
                ending = await supervisor.supervise(request, self._watcher)
                if ending.code == 0:
                    self._patience = _PATIENT
                    await to_thread.run_sync(self._write_marker, uid)
                with self._exit_timeout():
                    await supervisor.delivered()
                self._leader.dismiss(ending.code)
                background.cancel_scope.cancel()
        return ending

    async def _keep_lease(self, claim: StoreLease, allocation: Allocation) -> None:
        """Keep renewing the lock's lease. Without it the job freezes, as another may take over."""
        while True:
            began = lease.uptime()
            try:
                if await to_thread.run_sync(
                    lambda: claim.renew(self._options.open_store()), abandon_on_cancel=True
                ):
                    allocation.renew(began)
            except ImageError as error:
                log.error("the job is frozen if its claim cannot be renewed: %s", error)
            await anyio.sleep(claim.lease / 6)

    def _write_marker(self, uid: str) -> None:
        options = self._options
        marker = CompletionMarker(
            job=uid, submission=options.submission, attempt=self._scheduler.attempt
        )
        try:
            completion_marker.write(options.open_store(), options, marker)
        except ImageError as error:
            log.error("a requeue would run the job again, as its end is not on record: %s", error)

    async def _unless_terminated(self, work: Callable[[], Awaitable[T]]) -> T | Ending:
        async def keep_watch() -> None:
            while not await self._watcher.termination():  # noqa: ASYNC110
                await anyio.sleep(0.1)
            tasks.cancel_scope.cancel()

        if not await self._watcher.termination():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_watch)
                result = await work()
                tasks.cancel_scope.cancel()
                return result
        termination = await self._watcher.termination()
        assert termination
        code = AGAIN if termination.cause is Cause.PREEMPTED else TERMINATED
        return Ending(code, f"{termination.why}, before {self._options.name} could start")
