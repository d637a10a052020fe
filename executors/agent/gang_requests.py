"""Asks for gangs' offline saves in the store, and looks there for those that others ask for."""

import logging
from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio import to_thread

from decamp.events.commands import OfflineSave
from decamp.executors.agent.node import Node
from decamp.executors.images import ImageError, save_requests
from decamp.executors.images.store import Store, open_store

log = logging.getLogger(__name__)

T = TypeVar("T")

_AT_ONCE = 4


class GangRequests:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._threads = anyio.CapacityLimiter(_AT_ONCE)
        self._store: Store | None = None
        """Kept open until it fails, so that a poll is one request."""

    async def write(self, save: OfflineSave) -> bool:
        try:
            await self._run(save_requests.write, save)
        except ImageError as error:
            about = {"uid": save.member.job}
            log.error("cannot ask the gang of %s to save: %s", save.member, error, extra=about)
            return False
        return True

    async def asked_by(self, save: OfflineSave) -> int | None:
        try:
            return await self._run(save_requests.asked_by, save)
        except ImageError:  # The member's shim says so, as it fails to renew its lease.
            return None

    async def _run(self, work: Callable[[Store, OfflineSave], T], save: OfflineSave) -> T:
        def run() -> T:
            config = self._node.node_config
            store = self._store or open_store(config.store, config.access, expect=config.host.store)
            self._store = store
            return work(store, save)

        try:
            return await to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._threads)
        except ImageError:
            self._store = None
            raise
