"""One suspended server's stand-in: it holds the port, and keeps clients until the job runs."""

import contextlib
import logging
import math
import socket
from collections.abc import Callable
from enum import Enum, auto

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from decamp.events.commands import Listener
from decamp.events.reports import ListenerState
from decamp.executors.agent import held_port, relay
from decamp.executors.agent.held_port import Binding

log = logging.getLogger(__name__)

MAX_WAITING = 256
PATIENCE = 300.0
"""How long a client is kept waiting for the job."""

_PREPARE_FOLLOWS_WITHIN = 0.1
_RETRY = 0.25


class Here(Enum):
    """What the job is doing on this node."""

    ABSENT = auto()
    RESTORING = auto()
    """CRIU is about to bind the port, which it can do while we still hold it."""
    PRESENT = auto()


class PortListener:
    def __init__(
        self,
        order: Listener,
        tasks: TaskGroup,
        has_room: Callable[[int], bool],
        on_news: Callable[[], None],
    ) -> None:
        """`has_room` is given the count of its connections. `on_news` asks for a heartbeat."""
        self.order = order
        self.bindings: tuple[Binding, ...] = ()
        self._tasks, self._has_room, self._on_news = tasks, has_room, on_news
        self._here = Here.ABSENT
        self._socks: list[socket.socket] = []
        self._let_go_at = math.inf
        self._waiting: dict[socket.socket, bool] = {}
        """The clients that are not yet passed on, and whether a heartbeat has told of each."""
        self._connections = 0
        self._reported: ListenerState | None = None
        self._changed = anyio.Event()
        self._ended = False
        self._problem = self._complaint = ""

    def update(self, order: Listener, here: Here) -> None:
        """By the time this returns, the job can bind its port if it is to."""
        if (order, here) == (self.order, self._here):
            return
        if order.bind != self.order.bind:
            self._let_go_at = anyio.current_time() + _PREPARE_FOLLOWS_WITHIN
        self.order, self._here = order, here
        held_port.share(self._socks, not self._is_to_hold)
        if here is Here.PRESENT or (order.endpoint and not order.bind):
            self._let_go()
        self._wake()

    def end(self) -> None:
        """Free the port and drop the waiting clients. Those that were passed on carry on."""
        self._ended = True
        self._let_go()
        self._wake()

    def report(self) -> ListenerState:
        """Return its state for a heartbeat."""
        self._reported = self._state()
        self._waiting = dict.fromkeys(self._waiting, True)
        return self._reported

    async def run(self) -> None:
        """Take and free the port as the orders change, and tell of new clients."""
        try:
            while not self._ended:
                changed, pause = self._changed, math.inf
                if self._is_to_hold and not self._socks:
                    await self._take_port()
                    pause = math.inf if self._socks else _RETRY
                elif not self._is_to_hold and self._socks and self._here is Here.ABSENT:
                    pause = self._let_go_at - anyio.current_time()
                    if pause <= 0:  # Another executor on this machine has the job.
                        self._let_go()
                if self._state() != self._reported:
                    self._on_news()
                    await anyio.sleep(_PREPARE_FOLLOWS_WITHIN)  # Clients must not flood the bus.
                with anyio.move_on_after(pause):
                    await changed.wait()
        finally:
            self._close()

    @property
    def _is_to_hold(self) -> bool:
        return self.order.bind and self._here is Here.ABSENT and not self._ended

    @property
    def _is_local(self) -> bool:
        return all(each.is_local for each in self.bindings)

    def _state(self) -> ListenerState:
        waiting = any(
            not (relay.has_finished(client) if told else relay.has_gone(client))
            for client, told in self._waiting.items()
        )
        return ListenerState(
            job=self.order.job,
            bound=bool(self._socks),
            problem=self._problem if self._is_to_hold else "",
            waiting=waiting,
            local=self._is_local,
        )

    def _wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _take_port(self) -> None:
        try:
            self._socks = await to_thread.run_sync(held_port.listen, self.bindings, self.order.port)
        except OSError as error:
            self._problem = f"its port cannot be held: {error.strerror}"
            self._complain(f"no request wakes it, as {self._problem}")
            return
        self._problem = ""
        if not self._is_to_hold:  # That has changed meanwhile.
            self._let_go()
        for sock in self._socks:
            self._tasks.start_soon(self._accept, sock)

    def _let_go(self) -> None:
        for sock in self._socks:
            self._admit(sock)  # Closing would reset those that are queued.
        self._close()

    def _close(self) -> None:
        while self._socks:
            anyio.notify_closing(sock := self._socks.pop())
            sock.close()

    async def _accept(self, sock: socket.socket) -> None:
        with contextlib.suppress(anyio.ClosedResourceError):
            while sock in self._socks:
                await anyio.wait_readable(sock)
                if not self._admit(sock):  # The agent may be out of descriptors.
                    await anyio.sleep(_RETRY)

    def _admit(self, sock: socket.socket) -> bool:
        """Take in the queued clients, and return whether there were any."""
        client = None
        for client in held_port.arrivals(sock):
            if len(self._waiting) < MAX_WAITING and self._has_room(self._connections):
                self._waiting[client] = False
                self._connections += 1
                self._tasks.start_soon(self._serve, client)
            else:
                client.close()
                self._complain("too many clients are connected, so new ones are turned away")
        if not self.order.endpoint:
            self._wake()
        return client is not None

    async def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(self._forget, client)
            relay.tune(client)
            if server := await self._reach_job(client):
                del self._waiting[client]
                with server:
                    await relay.pass_on(client, server)

    def _forget(self, client: socket.socket) -> None:
        self._waiting.pop(client, None)
        self._connections -= 1

    async def _reach_job(self, client: socket.socket) -> socket.socket | None:
        give_up = anyio.current_time() + PATIENCE
        while not (self._ended or relay.has_gone(client)) and anyio.current_time() < give_up:
            changed = self._changed
            if endpoint := self.order.endpoint:
                if self._is_to_hold and self._is_local:  # Whatever answers there is not the job.
                    self._complain(f"it listens only on loopback, and has moved to {endpoint}")
                    break
                try:
                    if self._is_to_hold:
                        return await relay.connect_to(client, endpoint)
                    if not self._socks:
                        return await relay.connect_here(client)
                except OSError as error:  # A job with no readiness URL may not listen yet.
                    self._complain(f"cannot reach {endpoint}: {error.strerror or 'no answer'}")
            with anyio.move_on_after(_RETRY):
                await changed.wait()
        return None

    def _complain(self, message: str) -> None:
        if message != self._complaint:
            self._complaint, job = message, self.order.job
            log.warning("job %s, port %d: %s", job, self.order.port, message, extra={"uid": job})
