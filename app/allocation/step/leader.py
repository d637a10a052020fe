"""Task 0's side of a step: it admits the others, connects them to the engine, and ends them."""

import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from functools import partial

import anyio
from anyio import to_thread
from anyio.abc import Listener, SocketAttribute, SocketStream

from decamp.allocation.embedded_engine import EmbeddedEngine
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.job_lock import JobLock, StoreLease
from decamp.allocation.schedulers import Step
from decamp.allocation.step import contact, messages
from decamp.allocation.step.contact import TO_JOIN, Contact
from decamp.allocation.step.link import Link
from decamp.allocation.step.messages import ToLeader
from decamp.allocation.task import TaskState
from decamp.allocation.termination import TerminationWatcher
from decamp.errors import DecampError
from decamp.events.commands import Command
from decamp.events.values import format_duration
from decamp.executors.images.store import Store

_LOOK_EVERY = 0.05
_TO_LEAVE = 20.0


class RemoteTask:
    def __init__(self, link: Link[ToLeader], node: str) -> None:
        self.link = link
        self.node = node
        self.state = TaskState()
        self.has_left = False

    def watch_job(self) -> None:
        self.link.post(messages.WatchJob())

    def pass_sigterm(self, grace: float) -> None:
        self.link.post(messages.PassSigterm(grace=grace))

    def forward(self, command: Command) -> None:
        self.link.post(messages.Forward(command=command))


class Leader:
    """The followers of one step. A job of one task has none, and then this does nothing."""

    def __init__(self, options: ExecOptions, step: Step, watcher: TerminationWatcher) -> None:
        self._options = options
        self._step = step
        self._watcher = watcher
        self._joined: dict[int, RemoteTask] = {}
        self._listening = anyio.CancelScope()
        self._engine: EmbeddedEngine | None = None
        self._lock: JobLock | None = None
        self._ending: messages.End | None = None

    @property
    def followers(self) -> list[RemoteTask]:
        return [self._joined[rank] for rank in sorted(self._joined)]

    @property
    def may_run_elsewhere(self) -> bool:
        """Whether a follower was told to run the job, and has not said that it has stopped."""
        return self._lock is not None and not all(each.has_left for each in self.followers)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Followers exit only when this block is left, as `srun` may then end the whole step."""
        async with anyio.create_task_group() as self._tasks:
            yield
            self._tasks.cancel_scope.cancel()

    async def gather(self, store: Store) -> None:
        """Wait until every other task has joined."""
        if self._step.size == 1:
            return
        (listener,) = (await anyio.create_tcp_listener(family=socket.AF_INET)).listeners
        ours = Contact(hosts=self._step.hosts, port=listener.extra(SocketAttribute.local_port))
        self._tasks.start_soon(self._listen, listener, ours.secret.encode())
        try:
            await to_thread.run_sync(contact.publish, store, self._options, self._step, ours)
            if not await _until(lambda: len(self._joined) == self._step.size - 1, TO_JOIN):
                raise DecampError(self._why_missing(ours))
        finally:
            self._listening.cancel()
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(contact.withdraw, store, self._options, self._step)

    def begin(self, engine: EmbeddedEngine, uid: str, lock: JobLock) -> None:
        self._engine, self._lock = engine, lock
        for task in self.followers:
            engine.route(task.node, task.forward)
            task.link.post(messages.Begin(uid=uid, lease=lock.lease))

    def dismiss(self, code: int) -> None:
        """Have the followers stop the job. The first call decides their exit status."""
        if self._ending is None:
            self._ending = messages.End(code=code)
            for task in self.followers:
                task.link.post(self._ending)

    async def await_departures(self) -> None:
        await _until(lambda: all(it.has_left or it.state.lost for it in self.followers), _TO_LEAVE)

    def _why_missing(self, ours: Contact) -> str:
        absent = [rank for rank in range(1, self._step.size) if rank not in self._joined]
        return (
            f"task {absent[0]} of {self._step.size} has not joined in {format_duration(TO_JOIN)}; "
            "every task must run `decamp exec` with the same --name and --store, and reach port "
            f"{ours.port} of {ours.hosts[0]}. To run a task alone, unset SLURM_STEP_NUM_TASKS"
        )

    async def _listen(self, listener: Listener[SocketStream], secret: bytes) -> None:
        async with listener:
            with self._listening:
                await listener.serve(partial(self._serve, secret), self._tasks)

    async def _serve(self, secret: bytes, stream: SocketStream) -> None:
        task: RemoteTask | None = None

        async def handle(message: ToLeader) -> None:
            nonlocal task
            if task:
                await self._handle(task, message)
            elif isinstance(message, messages.Join) and self._is_expected(message.rank):
                task = self._joined[message.rank] = RemoteTask(link, message.node)
                if self._ending:
                    link.post(self._ending)

        async with stream:
            link = Link(stream, messages.TO_LEADER)
            if await link.authenticate(secret, "leader"):
                why = await link.run(handle)
                if task:
                    task.state = task.state.model_copy(update={"lost": why})

    def _is_expected(self, rank: int) -> bool:
        return 0 < rank < self._step.size and rank not in self._joined

    async def _handle(self, task: RemoteTask, message: ToLeader) -> None:
        match message:
            case messages.Update():
                task.state = message.state
                if message.report and self._engine:
                    self._engine.post(task.node, message.report)
            case messages.Beat() if self._engine:
                await self._engine.beat(message.beat)
            case messages.Signalled():
                await self._watcher.hear(message.number, task.node)
            case messages.Ping():
                lock = self._lock
                renewed = message.uptime - lock.age() if isinstance(lock, StoreLease) else None
                task.link.post(messages.Pong(renewed=renewed))
            case messages.Left():
                task.has_left = True


async def _until(condition: Callable[[], bool], patience: float) -> bool:
    with anyio.move_on_after(patience):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(_LOOK_EVERY)
    return condition()
