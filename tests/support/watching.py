"""Runs watchers in this process, against a real NATS, and keeps what they send. No engine runs."""

import contextlib

import anyio
from anyio.from_thread import start_blocking_portal

from decamp.events import bus
from decamp.events.api import SourceReport
from decamp.events.connection import connect
from decamp.events.notices import read_notice
from decamp.events.sources import publisher
from decamp.policy.engine import streams
from support.fleet import wait_for


class Listener:
    def __init__(self, nats, folder):
        self.overheard = []
        self.trouble = ""
        self._post = publisher.SourceConfig("here", folder, on_notice=self.overheard.append)
        self._address = bus.Address(nats.url, f"fleet-{bus.new_ticket()}")
        self._taken = 0
        self._watching = None

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            connecting = self._portal.wrap_async_context_manager(connect(self._address, "test"))
            self._bus = stack.enter_context(connecting)
            self._portal.call(self._prepare)
            stack.callback(self.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self, watcher):
        self.stop()
        self._watching = self._portal.start_task(self._watch, watcher)

    def stop(self):
        if self._watching:
            self._portal.call(self._watching[1].cancel)
            self.join()

    def join(self):
        (ended, _), self._watching = self._watching, None
        ended.result()

    def stored(self):
        return self._portal.call(self._read)

    def expect(self, *kinds):
        """The next notices, which must be of these kinds and no more."""
        wait_for(
            lambda: len(self.stored()) >= self._taken + len(kinds),
            lambda: f"{kinds} after {self.stored()}; trouble: {self.trouble}",
        )
        fresh = self.stored()[self._taken :]
        self._taken += len(fresh)
        assert [notice.kind for notice in fresh] == list(kinds)
        return fresh

    async def _prepare(self):
        async def on_report(message):
            self.trouble = SourceReport.model_validate_json(message.data).trouble

        await streams.create(self._bus)
        await self._bus.client.subscribe(self._bus.subjects.under("source"), cb=on_report)

    async def _watch(self, watcher, *, task_status):
        with anyio.CancelScope() as scope:
            task_status.started(scope)
            await publisher.serve(self._bus, watcher, self._post)

    async def _read(self):
        try:
            messages = self._bus.read("inbox", self._bus.subjects.under("notice"))
            return [read_notice(message.data) async for message in messages]
        except bus.BusError:
            return []
