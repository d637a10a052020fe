"""`decamp exec` from start to end. Resources are released in the reverse order of acquisition."""

import contextlib
import logging
import math
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

import anyio
from anyio import to_thread

from decamp.allocation import completion_marker, embedded_engine, nats_engine
from decamp.allocation.completion_marker import CompletionMarker
from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import ExecOptions, digest
from decamp.allocation.job_lock import JobLock, StoreLease, lock_for
from decamp.allocation.schedulers import Scheduler
from decamp.allocation.supervisor import AGAIN, TIMEOUT, Ending, Supervisor
from decamp.allocation.takeover import node_lost_notice, take_over
from decamp.allocation.termination import Cause, TerminationWatcher
from decamp.allocation.workspace import Workspace, own_output
from decamp.errors import DecampError
from decamp.events.api import Decision, JobRequest, Request
from decamp.events.bus import Address, new_ticket
from decamp.events.notices import Notice
from decamp.events.values import format_duration
from decamp.executors.agent.agent import serve_over
from decamp.executors.agent.allocation import TERMINATED, Allocation
from decamp.executors.agent.node import Settings
from decamp.executors.images import ImageError
from decamp.executors.images.store import Store
from decamp.executors.shim import lease

log = logging.getLogger(__name__)

T = TypeVar("T")

_WORTH_A_LINE = ("cold_start", "start_failed", "remark", "running", "saved", "save_failed")
_PATIENT = 30.0
_HURRIED = 5.0
"""Seconds to wait for a fleet's engine on exit. It is short, since a requeue may be waiting."""


async def run(options: ExecOptions, scheduler: Scheduler) -> int:
    """Run the job in this allocation, and return the exit status."""
    return await _Wrapper(options, scheduler).run()


class _Wrapper:
    def __init__(self, options: ExecOptions, scheduler: Scheduler) -> None:
        self._options = options
        self._scheduler = scheduler
        self._watcher = TerminationWatcher(scheduler, options.grace)
        self._patience = _HURRIED if options.managed else _PATIENT

    async def run(self) -> int:
        async with self._watcher.watching():
            ending = await self._keep()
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
            return nats_engine.start(self._options, decider, _log_decision)
        return embedded_engine.start(self._options, decider, lock, _log_decision)

    async def _host(
        self, engine: Engine, store: Store, lock: JobLock, marker: CompletionMarker | None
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
            async with self._workspace(digest(store.id, options.name), lock) as workspace:
                ending = await self._serve(engine, workspace, lock, uid, request)
        finally:
            with self._exit_timeout():
                await engine.tell(node_lost_notice(options.node))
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

    @contextlib.asynccontextmanager
    async def _workspace(self, key: str, lock: JobLock) -> AsyncIterator[Workspace]:
        workspace = Workspace(key, lock.descriptors)
        try:
            yield workspace
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(workspace.close)

    async def _serve(
        self,
        engine: Engine,
        workspace: Workspace,
        lock: JobLock,
        uid: str,
        request: Request | None,
    ) -> Ending:
        options = self._options
        spec, gpus = options.here(workspace.output, lock.lease), options.gpus or ()
        allocation = Allocation(uid, spec, gpus, lambda: self._watcher.terminated)
        settings = Settings(
            node=options.node,
            store=options.store,
            state_dir=workspace.state_dir,
            labels={"host": socket.gethostname()},
            allow_root=os.geteuid() == 0,
            notice=options.grace,
            key_file=options.key_file,
            spared=own_output(),
            allocation=options.name,
            offered_gpus=gpus,
        )
        see, seen = anyio.create_memory_object_stream[Notice](math.inf)
        with see, seen:
            async with anyio.create_task_group() as tasks:
                # Offline saves are for an engine that can be out of reach.
                serve = partial(serve_over, engine.transport, settings, allocation=allocation)
                tasks.start_soon(serve, seen if options.managed else None)
                if isinstance(lock, StoreLease):
                    tasks.start_soon(self._keep_lease, lock, allocation)
                supervisor = Supervisor(options, engine, allocation, self._scheduler, see, tasks)
                ending = await supervisor.supervise(request, self._watcher)
                if ending.code == 0:
                    self._patience = _PATIENT
                    await to_thread.run_sync(self._write_marker, uid)
                with self._exit_timeout():
                    await supervisor.delivered()
                tasks.cancel_scope.cancel()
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


def _log_decision(decision: Decision) -> None:
    first_start = decision.event == "running" and "lost" not in decision.figures
    if decision.event in _WORTH_A_LINE and not first_start:  # `take_over` has already logged that.
        log.info("%s: %s", decision.job, decision.message)
