"""`decamp exec` from start to end. Each layer of it is undone before the one around it."""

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
from decamp.allocation.completion_marker import Receipt
from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import Plan, digest
from decamp.allocation.job_lock import Claim, Custody, custody_of
from decamp.allocation.schedulers import Scheduler
from decamp.allocation.supervisor import AGAIN, PATIENCE, Ending, Stay
from decamp.allocation.takeover import farewell, take_over
from decamp.allocation.tap import STOPPED, Tap
from decamp.allocation.termination import Cause, Lookout
from decamp.allocation.workspace import Workspace, own_output
from decamp.errors import DecampError
from decamp.events.api import Decision, JobRequest, Request
from decamp.events.bus import Address, new_ticket
from decamp.events.notices import Notice
from decamp.events.values import format_duration
from decamp.executors.agent.agent import serve_over
from decamp.executors.agent.node import Settings
from decamp.executors.images import ImageError
from decamp.executors.images.store import Store
from decamp.executors.shim import lease

log = logging.getLogger(__name__)

T = TypeVar("T")

_WORTH_A_LINE = ("cold_start", "start_failed", "remark", "running", "saved", "save_failed")
_PATIENT = 30.0
_HURRIED = 5.0
"""For a fleet's engine, while a requeue may be waiting."""


async def run(plan: Plan, scheduler: Scheduler) -> int:
    """Returns the exit status."""
    return await _Wrapper(plan, scheduler).run()


class _Wrapper:
    def __init__(self, plan: Plan, scheduler: Scheduler) -> None:
        self._plan = plan
        self._scheduler = scheduler
        self._lookout = Lookout(scheduler, plan.grace)
        self._patience = _HURRIED if plan.managed else _PATIENT

    async def run(self) -> int:
        async with self._lookout.watching():
            ending = await self._keep()
            log.info("%s", ending.words)
            if ending.code == AGAIN:
                try:
                    if await self._scheduler.requeue():
                        log.info("%s is back in the queue", self._plan.name)
                except DecampError as error:
                    log.error("it may not have been requeued; if not, submit it again: %s", error)
        return ending.code

    async def _keep(self) -> Ending:
        plan = self._plan
        store = await to_thread.run_sync(partial(plan.open_store, create=True))
        custody = await to_thread.run_sync(custody_of, store, plan.folder)
        try:
            earlier = await to_thread.run_sync(completion_marker.read, store, plan)
            taken = await self._unless_summoned(partial(self._await_custody, custody))
            if isinstance(taken, Ending):
                return taken
            receipt = await to_thread.run_sync(completion_marker.read, store, plan)
            if receipt and receipt != earlier:
                return Ending(0, f"{plan.name} has finished meanwhile, and is not run again")
            if receipt and self._is_repeat(receipt):
                words = f"{plan.name} has finished before, and only a new submission runs it again"
                return Ending(0, words)
            async with self._engine(custody) as engine:
                return await self._host(engine, store, custody, receipt)
        finally:
            custody.release()

    @property
    def _submitted(self) -> float | None:
        """When the submission was made, if it is known to have had no allocation before this."""
        schedulers_own = self._plan.submission == self._scheduler.submission
        return self._lookout.first_term.submitted if schedulers_own else None

    def _is_repeat(self, receipt: Receipt) -> bool:
        ours = receipt.submission == self._plan.submission and self._submitted is None
        return ours and receipt.attempt != self._scheduler.attempt

    async def _await_custody(self, custody: Custody) -> None:
        """The last wrapper may still be saving, as when a pod is replaced."""
        if await to_thread.run_sync(custody.take):
            return
        name, patience = self._plan.name, 2 * max(self._plan.grace, custody.lease or 0)
        log.info("waiting up to %s for another wrapper of %s", format_duration(patience), name)
        with anyio.move_on_after(patience):
            while not await to_thread.run_sync(custody.take):  # noqa: ASYNC110
                await anyio.sleep(1 if custody.lease else 0.1)
            return
        raise DecampError(f"another `decamp exec` is running {name}; end it, or use another --name")

    def _engine(self, custody: Custody) -> contextlib.AbstractAsyncContextManager[Engine]:
        decider = self._plan.decider
        if isinstance(decider, Address):
            return nats_engine.start(self._plan, decider, _relate)
        return embedded_engine.start(self._plan, decider, custody, _relate)

    async def _host(
        self, engine: Engine, store: Store, custody: Custody, receipt: Receipt | None
    ) -> Ending:
        plan = self._plan
        with anyio.move_on_after(PATIENCE) as limit:
            finished = receipt.job if receipt else None
            succeed = partial(take_over, plan, engine, store.id, finished, self._submitted)
            taken = await self._unless_summoned(succeed)
        if limit.cancelled_caught:
            raise DecampError("no engine answers; start one, or leave out --nats to do without")
        if isinstance(taken, Ending):
            return taken
        uid, request = taken
        if receipt:
            await to_thread.run_sync(completion_marker.withdraw, store, plan)
        try:
            async with self._workspace(digest(store.id, plan.name), custody) as workspace:
                ending = await self._serve(engine, workspace, custody, uid, request)
        finally:
            with self._last_words():
                await engine.tell(farewell(plan.node))
        if ending.suspend:
            with self._last_words():
                await engine.ask(JobRequest(ticket=new_ticket(), verb="suspend", job=uid))
        with self._last_words():
            await engine.finish()
        return ending

    @contextlib.contextmanager
    def _last_words(self) -> Iterator[None]:
        """An engine that is away is waited for once. The next allocation makes up for the rest."""
        with anyio.move_on_after(self._patience, shield=True) as limit:
            yield
        if limit.cancelled_caught:
            self._patience = 0.0

    @contextlib.asynccontextmanager
    async def _workspace(self, key: str, custody: Custody) -> AsyncIterator[Workspace]:
        workspace = Workspace(key, custody.descriptors)
        try:
            yield workspace
        finally:
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(workspace.close)

    async def _serve(
        self,
        engine: Engine,
        workspace: Workspace,
        custody: Custody,
        uid: str,
        request: Request | None,
    ) -> Ending:
        plan = self._plan
        cards = plan.cards or ()
        tap = Tap(
            engine.link, uid, plan.here(workspace.output, custody.lease), cards, self._lookout
        )
        settings = Settings(
            node=plan.node,
            store=plan.store,
            state_dir=workspace.state_dir,
            labels={"host": socket.gethostname()},
            allow_root=os.geteuid() == 0,
            notice=plan.grace,
            key_file=plan.key_file,
            spared=own_output(),
            allocation=plan.name,
            cards=cards,
        )
        see, seen = anyio.create_memory_object_stream[Notice](math.inf)
        with see, seen:
            async with anyio.create_task_group() as tasks:
                # Standing orders are for an engine that can be out of reach.
                tasks.start_soon(serve_over, tap, settings, seen if plan.managed else None)
                if isinstance(custody, Claim):
                    tasks.start_soon(self._keep_claim, custody, tap)
                stay = Stay(plan, engine, tap, self._scheduler, see, tasks)
                ending = await stay.attend(request, self._lookout)
                if ending.code == 0:
                    self._patience = _PATIENT
                    await to_thread.run_sync(self._write_receipt, uid)
                with self._last_words():
                    await tap.delivered()
                tasks.cancel_scope.cancel()
        return ending

    async def _keep_claim(self, claim: Claim, tap: Tap) -> None:
        """While the store is away the job is frozen, since another wrapper may take it over."""
        while True:
            began = lease.uptime()
            try:
                if await to_thread.run_sync(
                    lambda: claim.renew(self._plan.open_store()), abandon_on_cancel=True
                ):
                    tap.renew(began)
            except ImageError as error:
                log.error("the job is frozen if its claim cannot be renewed: %s", error)
            await anyio.sleep(claim.lease / 6)

    def _write_receipt(self, uid: str) -> None:
        plan = self._plan
        receipt = Receipt(job=uid, submission=plan.submission, attempt=self._scheduler.attempt)
        try:
            completion_marker.write(plan.open_store(), plan, receipt)
        except ImageError as error:
            log.error("a requeue would run the job again, as its end is not on record: %s", error)

    async def _unless_summoned(self, work: Callable[[], Awaitable[T]]) -> T | Ending:
        async def keep_watch() -> None:
            while not await self._lookout.summons():  # noqa: ASYNC110
                await anyio.sleep(0.1)
            tasks.cancel_scope.cancel()

        if not await self._lookout.summons():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(keep_watch)
                result = await work()
                tasks.cancel_scope.cancel()
                return result
        summons = await self._lookout.summons()
        assert summons
        code = AGAIN if summons.cause is Cause.PREEMPTED else STOPPED
        return Ending(code, f"{summons.why}, before {self._plan.name} could start")


def _relate(decision: Decision) -> None:
    first_start = decision.event == "running" and "lost" not in decision.figures
    if decision.event in _WORTH_A_LINE and not first_start:  # That has had a line, which said why.
        log.info("%s: %s", decision.job, decision.message)
