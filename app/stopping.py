"""Delays an executor's exit to save its jobs when the machine is shutting down or reclaimed."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

import anyio
from anyio.abc import TaskGroup

from decamp import sources
from decamp.events.bus import Bus
from decamp.events.notices import Notice
from decamp.events.sources import delivery, systemd
from decamp.events.sources.decoding import withdrawal
from decamp.events.sources.publisher import SourceConfig, Watcher
from decamp.executors.agent.departure import LONGEST, Departure
from decamp.executors.agent.node import Settings
from decamp.executors.linux import inventory

log = logging.getLogger(__name__)

_ON_SPOT = 120.0
_TO_TELL = 2.0


class Stopping:
    def __init__(self, settings: Settings, watchers: Sequence[Watcher], post: SourceConfig) -> None:
        self.departure = Departure()
        self._watchers = watchers
        self._post = post
        self._time_left = settings.notice or (_ON_SPOT if settings.capacity == "spot" else LONGEST)
        self._file = anyio.Path(post.folder, "shutdown.json")
        self._id = f"shutdown/{inventory.boot_id()}"
        self._bus: Bus | None = None

    @contextlib.asynccontextmanager
    async def announcing(self, bus: Bus) -> AsyncIterator[None]:
        self._bus = bus
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._withdraw_last, bus)
            yield
            tasks.cancel_scope.cancel()

    async def prepare(self) -> None:
        """Wait until the executor may stop: at once, unless the machine is going down."""
        if (bus := self._bus) is None:
            return
        heard: list[Notice] = []

        def tell(notice: Notice, telling: TaskGroup) -> None:
            log.info("%s for %s: %s", notice.kind, self._post.node, notice.reason)
            heard.append(notice := self._post.address(notice))
            self._post.on_notice(notice)
            telling.start_soon(delivery.deliver, bus, self._post.sender, notice)

        async def ask_the_cloud(telling: TaskGroup) -> None:
            for notice in await sources.ask_for_reclaims(self._watchers):
                tell(notice, telling)

        async with anyio.create_task_group() as telling:
            # Side by side, since a cloud that does not answer must not delay the saves.
            async with anyio.create_task_group() as asking:
                asking.start_soon(ask_the_cloud, telling)
                if await systemd.is_shutting_down():
                    tell(await self._note_shutdown(), telling)
            await self.departure.wait(heard)
            telling.cancel_scope.deadline = anyio.current_time() + _TO_TELL

    async def _note_shutdown(self) -> Notice:
        """Record the shutdown as a `spot.reclaim`, so that rules and offline saves act alike."""
        now = datetime.now(UTC)
        notice = Notice(
            kind="spot.reclaim",
            node=self._post.node,
            deadline=now + timedelta(seconds=min(self._time_left, LONGEST)),
            id=f"{self._id}/{now.timestamp():.3f}",
            reason="the machine is shutting down",
            labels={"shutdown": "begun"},
        )
        with contextlib.suppress(OSError):  # A full disk must not hold up the saves.
            await self._file.parent.mkdir(parents=True, exist_ok=True)
            await self._file.write_text(notice.model_dump_json(exclude_none=True))
        return notice

    async def _withdraw_last(self, bus: Bus) -> None:
        """Withdraw the last shutdown's notice after a soft reboot, which keeps the boot id."""
        with contextlib.suppress(OSError, ValueError):
            notice = Notice.model_validate_json(await self._file.read_bytes())
            if await systemd.is_shutting_down():
                return
            if (notice.id or "").startswith(self._id):
                await delivery.deliver(bus, self._post.sender, withdrawal(notice))
            await self._file.unlink()
