"""Runs a watcher, and delivers its notices to the fleet."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import anyio
from anyio.abc import TaskGroup

from decamp.events.api import SourceName
from decamp.events.bus import Bus, Forbidden
from decamp.events.notices import Notice
from decamp.events.sources import delivery
from decamp.events.sources.active_notices import ActiveNotices
from decamp.events.sources.decoding import Reading, Undecodable, is_withdrawal, parse_json
from decamp.events.sources.health import Health, SourceError

log = logging.getLogger(__name__)

_JOINING = 15.0
"""Seconds that an executor which starts with its watcher may take to register its node."""
_TO_BE_ANSWERED = 600.0
"""Seconds to wait for an outcome. The engine gives none to a sender that is over its limit."""


class Watcher(Protocol):
    @property
    def name(self) -> SourceName: ...

    async def check(self) -> str:
        """Query the source once, changing nothing. Describe the answer, or raise `SourceError`."""

    async def watch(self, publisher: "Publisher") -> None:
        """Run until cancelled."""


@dataclass(frozen=True)
class SourceConfig:
    """The identity and the state folder that a process's watchers share."""

    sender: str
    folder: Path
    """The folder in which watchers record the notices that they have sent."""
    node: str | None = None
    """The fleet's name for this machine, if the watchers are about it alone."""
    instance: str | None = None
    on_notice: Callable[[Notice], None] = lambda _: None
    """Gets each notice before NATS is tried."""

    def address(self, notice: Notice) -> Notice:
        if self.node is None:
            return notice
        return notice.model_copy(update={"node": self.node, "instance": self.instance})


async def serve(bus: Bus, watcher: Watcher, config: SourceConfig) -> None:
    """Run until cancelled. Raises `SourceError` only if it cannot start."""
    async with anyio.create_task_group() as tasks:
        publisher = Publisher(bus, watcher.name, config, tasks)
        await publisher.start()
        await watcher.watch(publisher)
        await anyio.sleep_forever()


class Publisher:
    """Queues and delivers a watcher's notices. Queueing never blocks, even while NATS is down."""

    def __init__(
        self, bus: Bus, source: SourceName, config: SourceConfig, tasks: TaskGroup
    ) -> None:
        self.tasks = tasks
        self.health = Health(bus, source, config.sender)
        self.active = ActiveNotices()
        self._bus = bus
        self._config = config
        self._file = anyio.Path(config.folder, f"{source}.json")
        self._saved = ""
        self._queue: deque[tuple[str, Notice]] = deque()
        self._queued = anyio.Event()
        self._drained = anyio.Event()
        self._joined_by = anyio.current_time() + (_JOINING if config.node else 0)

    async def start(self) -> None:
        self.active = await self._load()
        self._enqueue("", self.active.owed)
        self.tasks.start_soon(self._deliver)
        self.tasks.start_soon(self.health.report)

    def hold(self, topic: str, reading: Reading) -> None:
        """Publish a topic's current notices, and withdraw those that are no longer listed.

        A reading with a fault withdraws nothing, and the fault is raised.
        """
        notices = map(self._config.address, reading.notices)
        news = self.active.update(topic, notices, time.time(), complete=not reading.fault)
        self._enqueue(topic, news)
        if reading.fault:
            raise reading.fault

    def tell(self, notices: Iterable[Notice]) -> None:
        """Publish one-off notices, which are never withdrawn."""
        self._enqueue("", map(self._config.address, notices))

    async def stored(self) -> None:
        """Wait until every queued notice is stored in NATS."""
        while self._queue:
            await self._drained.wait()

    async def evacuate(self, notice: Notice) -> bool:
        """Repeat a notice until no job is left on its node. False if the fleet has no such node."""
        waits = delivery.pauses(1, 300)
        while True:
            ticket = await delivery.deliver(self._bus, self._config.sender, notice)
            try:
                outcome = await delivery.outcome(self._bus, ticket)
            except Forbidden as error:
                raise SourceError(f"it cannot learn whether jobs are left: {error}") from None
            if outcome.ok and not any(job.left_behind for job in outcome.jobs):
                return True
            if delivery.was_refused(outcome):
                return False
            await anyio.sleep(next(waits))

    def _enqueue(self, topic: str, notices: Iterable[Notice]) -> None:
        for notice in notices:
            log.info("%s for %s: %s", notice.kind, notice.job or notice.node, notice.reason)
            self._config.on_notice(notice)
            self._queue.append((topic, notice))
            self._queued.set()

    async def _deliver(self) -> None:
        while True:
            await self._queued.wait()
            self._queued = anyio.Event()
            await self._save()  # First, or a crash could leave a notice that nobody withdraws.
            while self._queue and not self._queued.is_set():
                topic, notice = self._queue[0]
                ticket = await delivery.deliver(self._bus, self._config.sender, notice)
                self._queue.popleft()
                if is_withdrawal(notice):
                    self.active.owed = [each for each in self.active.owed if each != notice]
                elif topic and not notice.job and notice.kind != "node.lost":
                    self.tasks.start_soon(self._keep_sending, topic, notice, ticket)
            await self._save()
            self._drained.set()
            self._drained = anyio.Event()

    async def _keep_sending(self, topic: str, notice: Notice, ticket: str) -> None:
        """Resend a notice that arrived before its node registered, for as long as it is active."""
        waits = delivery.pauses(1, 900)
        while True:
            early = anyio.current_time() < self._joined_by
            if await self._may_be_refused(ticket):
                await anyio.sleep(next(waits))
            elif early:  # The engine may have taken it to be about the machine's last boot.
                await anyio.sleep_until(self._joined_by)
            else:
                return
            if not self.active.holds(topic, notice):
                return
            ticket = await delivery.deliver(self._bus, self._config.sender, notice)

    async def _may_be_refused(self, ticket: str) -> bool:
        try:
            with anyio.fail_after(_TO_BE_ANSWERED):
                return delivery.was_refused(await delivery.outcome(self._bus, ticket))
        except TimeoutError:
            return True
        except Forbidden:
            return False

    async def _load(self) -> ActiveNotices:
        try:
            content = parse_json(await self._file.read_bytes())
            if isinstance(content, dict) and content.get("v", 1) != 1:
                raise SourceError(
                    f"{self._file} has version {content['v']!r}, and this decamp reads version 1; "
                    "upgrade decamp, or remove the file"
                )
            return ActiveNotices.model_validate(content)
        except FileNotFoundError:
            return ActiveNotices()
        except (OSError, ValueError) as error:
            cause = error if isinstance(error, OSError | Undecodable) else "it is damaged"
            log.warning("going on without %s: %s", self._file, cause)
            return ActiveNotices()

    async def _save(self) -> None:
        self.active.prune(time.time())
        if (content := self.active.model_dump_json(exclude_none=True)) == self._saved:
            return
        draft = self._file.with_suffix(".new")
        try:
            await self._file.parent.mkdir(parents=True, exist_ok=True)
            await draft.write_text(content, encoding="utf-8")
            await draft.replace(self._file)
            self._saved = content
        except OSError as error:
            log.warning("a restart will forget what was announced: %s", error)
