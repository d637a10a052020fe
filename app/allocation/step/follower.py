"""A task other than task 0. It runs its member as the leader's engine says, and decides nothing."""

import contextlib
import logging
import math
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Hashable

import anyio
from anyio import to_thread

from decamp.allocation import job_lock, termination
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.schedulers import Step
from decamp.allocation.step import contact, messages
from decamp.allocation.step.contact import TO_JOIN, Contact
from decamp.allocation.step.link import PING_EVERY, Link
from decamp.allocation.step.messages import ToFollower
from decamp.allocation.task import LocalTask, open_workspace
from decamp.errors import DecampError
from decamp.events.commands import Command
from decamp.events.reports import Heartbeat, Report
from decamp.events.values import format_duration
from decamp.executors.agent.allocation import TERMINATED
from decamp.executors.shim import lease

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.1
_RETRY = 0.25
_TO_CONNECT = 5.0
_TO_JOIN_IF_SIGNALLED = 5.0


async def run(options: ExecOptions, step: Step) -> int:
    """Run this task's part of the job, and return the exit status."""
    return await _Follower(options, step).run()


class _Follower:
    """It also implements its executor's `Transport`."""

    _link: Link[ToFollower]
    _task: LocalTask

    def __init__(self, options: ExecOptions, step: Step) -> None:
        self._options = options
        self._step = step
        self._joining = anyio.CancelScope()
        self._early_signals: list[int] | None = []
        """The signals to tell the leader of once there is a link. None from then on."""
        self._own_signals: set[int] = set()
        self._working = anyio.CancelScope()
        self._code: int | None = None
        self._send, self._inbox = anyio.create_memory_object_stream[ToFollower](math.inf)

    @property
    def _terminated(self) -> bool:
        return signal.SIGTERM in self._own_signals

    async def run(self) -> int:
        with termination.signals() as received, self._send, self._inbox:
            async with anyio.create_task_group() as tasks, contextlib.AsyncExitStack() as stack:
                tasks.start_soon(self._listen, received)
                code = await self._follow() if await self._join(stack) else TERMINATED
                tasks.cancel_scope.cancel()
        return code

    async def _listen(self, received: AsyncIterator[signal.Signals]) -> None:
        async for number in received:
            self._own_signals.add(number)
            if self._early_signals is None:
                self._link.post(messages.Signalled(number=number))
                continue
            self._early_signals.append(number)
            if number in termination.ENDING:  # The leader may have had it too, and be gone.
                soon = anyio.current_time() + _TO_JOIN_IF_SIGNALLED
                self._joining.deadline = min(self._joining.deadline, soon)

    async def _join(self, stack: contextlib.AsyncExitStack) -> bool:
        """Connect to the leader. Return False if a signal has ended this task first."""
        found = None
        self._joining.deadline = anyio.current_time() + TO_JOIN
        with self._joining:
            while True:
                found = await to_thread.run_sync(contact.read, self._options, self._step) or found
                for host in found.hosts if found else ():
                    if found and await self._connect(found, host, stack):
                        return True
                await anyio.sleep(_RETRY)
        if any(number in termination.ENDING for number in self._early_signals or ()):
            return False
        if found:
            cause = f"cannot reach task 0 at port {found.port} of {' or '.join(found.hosts)}"
            fix = "the job's nodes must accept TCP connections from each other"
        else:
            cause = f"has found no address of task 0 in {self._options.store}"
            fix = "see task 0's output, and give every task the same --name and a shared --store"
        raise DecampError(f"task {self._step.rank} {cause} in {format_duration(TO_JOIN)}; {fix}")

    async def _connect(self, found: Contact, host: str, stack: contextlib.AsyncExitStack) -> bool:
        try:
            with anyio.fail_after(_TO_CONNECT):
                stream = await anyio.connect_tcp(host, found.port)
        except OSError:
            return False
        async with contextlib.AsyncExitStack() as unless_joined:
            await unless_joined.enter_async_context(stream)
            self._link = Link(stream, messages.TO_FOLLOWER)
            if not await self._link.authenticate(found.secret.encode(), "follower"):
                return False
            stack.push_async_exit(unless_joined.pop_all())
        self._link.post(messages.Join(rank=self._step.rank, node=self._options.node))
        for number in self._early_signals or ():
            self._link.post(messages.Signalled(number=number))
        self._early_signals = None
        return True

    async def _follow(self) -> int:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._work)
            async with anyio.create_task_group() as pings:
                pings.start_soon(self._ping)
                why = await self._link.run(self._handle)
                pings.cancel_scope.cancel()
            self._working.cancel()
        if self._code is not None:
            return self._code
        log.info(
            "%s is stopped in task %d, since task 0 %s", self._options.name, self._step.rank, why
        )
        return TERMINATED if self._terminated else 1

    async def _ping(self) -> None:
        while True:
            self._link.post(messages.Ping(uptime=lease.uptime()))
            await anyio.sleep(PING_EVERY)

    async def _handle(self, message: ToFollower) -> None:
        if isinstance(message, messages.End):
            self._code = message.code
            self._working.cancel()
        elif not self._working.cancel_called:
            self._send.send_nowait(message)

    async def _work(self) -> None:
        with self._working:
            async for message in self._inbox:
                if isinstance(message, messages.Begin):
                    await self._host(message)
        self._link.post(messages.Left())

    async def _host(self, begin: messages.Begin) -> None:
        options = self._options
        store = await to_thread.run_sync(options.open_store)
        with job_lock.share(store, options.folder, leased=begin.lease is not None) as locks:
            async with (
                open_workspace(options, store.id, locks) as workspace,
                anyio.create_task_group() as tasks,
            ):
                self._task = LocalTask(
                    options,
                    workspace,
                    begin.uid,
                    begin.lease,
                    lambda: self._terminated,
                    self._own_signals,
                )
                tasks.start_soon(self._task.serve, self, None)
                await self._send_states()

    async def _send_states(self) -> None:
        """Send the changes that come with no report, such as a new outlook."""
        sent = self._task.state
        while True:
            await anyio.sleep(_LOOK_EVERY)
            if (state := self._task.state) != sent:
                self._link.post(messages.Update(state=(sent := state)))

    @contextlib.asynccontextmanager
    async def open(self, announce: Callable[[], None]) -> AsyncIterator[AsyncIterator[Command]]:
        async with contextlib.aclosing(self._commands()) as commands:
            yield commands

    async def _commands(self) -> AsyncGenerator[Command, None]:
        async for message in self._inbox:
            match message:
                case messages.Forward():
                    yield message.command
                case messages.Pong(renewed=float(uptime)):
                    self._task.allocation.renew(uptime)
                case messages.WatchJob():
                    self._task.watch_job()
                case messages.PassSigterm():
                    self._task.pass_sigterm(message.grace)

    def post(self, topic: Hashable, report: Report) -> None:
        self._link.post(messages.Update(state=self._task.state, report=report))

    @property
    def waiting(self) -> Collection[Hashable]:
        return ()  # A link that fails is never made again, so nothing is kept to be sent twice.

    async def heard(self) -> None:
        """Return at once: the link keeps the order, so no heartbeat passes the registration."""

    async def beat(self, beat: Heartbeat) -> None:
        self._link.post(messages.Beat(beat=beat))
