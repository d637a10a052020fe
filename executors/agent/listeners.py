"""A node's listeners: it follows the engine's list, and remembers where each job listened."""

import contextlib
import logging
import resource
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Literal

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from decamp.events.commands import Listen, Listener, Prepare
from decamp.events.model import MemberId
from decamp.events.reports import ListenerState, Phase
from decamp.events.values import Model
from decamp.executors.agent.held_port import BINDINGS, Binding
from decamp.executors.agent.listener import Here, PortListener
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.state.member_dir import parse
from decamp.executors.state.state_dir import read, write

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 4096
_NEVER_SEEN = "it was never seen to listen on its port"


class _Remembered(Model):
    """A job may stay suspended for longer than its member's folder is kept."""

    v: Literal[1] = 1
    bindings: dict[str, tuple[Binding, ...]] = {}  # noqa: RUF012


class Listeners:
    _tasks: TaskGroup

    def __init__(
        self, state_dir: Path, members: Mapping[MemberId, ShimHandle], on_news: Callable[[], None]
    ) -> None:
        """`on_news` asks for a heartbeat."""
        self._file = state_dir / "listeners.json"
        self._members = members
        self._on_news = on_news
        self._listeners: dict[str, PortListener] = {}
        self._remembered = _Remembered()
        self._restored: dict[str, MemberId] = {}
        """The members that CRIU restores, of the jobs that have listeners."""
        self._unknown: set[str] = set()
        self._expires = 0.0
        # Each connection takes two descriptors, and half of them are left for the agent's work.
        self._room = min(_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        with contextlib.suppress(ValueError):
            self._remembered = parse(_Remembered, await read(self._file) or b"{}", self._file)
        async with anyio.create_task_group() as self._tasks:
            yield
            self._tasks.cancel_scope.cancel()

    async def take(self, command: Listen) -> None:
        if command.expires < self._expires:
            return
        self._expires, orders = command.expires, {each.job: each for each in command.listeners}
        for job in self._listeners.keys() - orders.keys():
            self._listeners.pop(job).end()
            self._restored.pop(job, None)
        self._unknown &= orders.keys()
        for order in orders.values():
            await self._follow(order)
        bindings = {job: each.bindings for job, each in self._listeners.items()}
        if bindings != self._remembered.bindings:
            await write(self._file, (kept := _Remembered(bindings=bindings)).model_dump_json())
            self._remembered = kept

    def make_way(self, command: Prepare) -> None:
        """Call it once the member exists, and before its shim starts."""
        job = command.member.job
        if job in self._listeners and command.image and command.image.method == "criu":
            self._restored[job] = command.member
        self.changed(job)

    def changed(self, job: str) -> None:
        """Call it when one of the job's members has changed, before the engine is told."""
        if listener := self._listeners.get(job):
            listener.update(listener.order, self._here(job))

    def report(self) -> tuple[ListenerState, ...]:
        refused = (ListenerState(job=job, problem=_NEVER_SEEN) for job in sorted(self._unknown))
        return (*(each.report() for each in self._listeners.values()), *refused)

    async def _follow(self, order: Listener) -> None:
        job, listener = order.job, self._listeners.get(order.job)
        if listener is None or order != listener.order:  # It may have run here again since.
            last_seen = await to_thread.run_sync(_last_seen, self._members_of(job))
            if not (bindings := last_seen or self._remembered.bindings.get(job)):
                return self._refuse(order)
            self._unknown.discard(job)
            if listener is None:
                listener = PortListener(order, self._tasks, self._has_room, self._on_news)
                self._listeners[job] = listener
                self._tasks.start_soon(listener.run)
            listener.bindings = bindings
        return listener.update(order, self._here(job))

    def _refuse(self, order: Listener) -> None:
        """A guess could expose a server that had listened only on loopback."""
        if order.job not in self._unknown:
            self._unknown.add(job := order.job)
            log.warning("job %s: no request wakes it, as %s", job, _NEVER_SEEN, extra={"uid": job})
            self._on_news()

    def _members_of(self, job: str) -> list[ShimHandle]:
        return [member for who, member in self._members.items() if who.job == job]

    def _here(self, job: str) -> Here:
        live = [each for each in self._members_of(job) if not each.record.phase.gone]
        if not live:
            return Here.ABSENT
        restored = self._restored.get(job)
        restoring = all(it.id == restored and it.record.phase is Phase.PREPARING for it in live)
        return Here.RESTORING if restoring else Here.PRESENT

    def _has_room(self, connections: int) -> bool:
        """Each job has an equal share, so that one's clients cannot keep another from waking."""
        return connections < max(1, self._room // max(1, len(self._listeners)))


def _last_seen(members: list[ShimHandle]) -> tuple[Binding, ...]:
    for member in sorted(members, key=lambda each: each.id.epoch, reverse=True):
        with contextlib.suppress(OSError, ValueError):
            return BINDINGS.validate_json(member.folder.listening.read_bytes())
    return ()
