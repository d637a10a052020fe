"""The product's own client, held open by a test that is not asynchronous.

A command takes a large part of a second to start. This asks in a millisecond, and can listen.
"""

import contextlib
import json

import anyio
import nats.errors
from anyio.from_thread import start_blocking_portal

from decamp.client import Client
from decamp.events.bus import Address, BusError
from decamp.events.connection import connect
from decamp.events.notices import Notice
from support.fleet import TIMEOUT, wait_for

STREAMS = ("inbox", "journal", "story")


@contextlib.contextmanager
def open_console(url):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(connect(Address(url), "test")) as bus,
    ):
        yield Console(portal, bus)


class Console:
    def __init__(self, portal, bus):
        self.portal = portal
        self.bus = bus
        self.client = Client(bus, lambda _: None)

    def call(self, function, *arguments, timeout=TIMEOUT):
        async def bounded():
            with anyio.fail_after(timeout):
                return await function(*arguments)

        return self.portal.call(bounded)

    def attempt(self, function, *arguments, timeout=1):
        """None if NATS or the engine does not answer soon."""
        with contextlib.suppress(BusError, nats.errors.Error, TimeoutError):
            return self.call(function, *arguments, timeout=timeout)
        return None

    def notify(self, kind, **fields):
        """Store a notice, and return its ticket."""
        return self.call(self.client.notify, Notice(kind=kind, **fields))

    def outcome(self, ticket):
        return self.call(self.client.outcome, ticket)

    def job(self, name):
        return wait_for(lambda: self.attempt(self.client.find_job, name), f"the status of {name}")

    def story(self, job):
        return wait_for(lambda: self.attempt(self.client.history, "job", job, timeout=20), job)

    def on_notice(self, topic):
        """A list that gains each JSON message on a topic, from now on."""
        heard = []

        async def note(message):
            heard.append(json.loads(message.data))

        async def subscribe():
            await self.bus.client.subscribe(self.bus.subjects.under(topic), cb=note)
            await self.bus.client.flush()

        self.call(subscribe)
        return heard

    def stream(self, role):
        name = self.bus.subjects.stream(role)
        return wait_for(lambda: self.attempt(self.bus.jetstream.stream_info, name), name)

    def wait_until_replicated(self):
        """Each stream has a leader, and two followers that are up to date."""

        def whole(role):
            cluster = self.stream(role).cluster
            return cluster.leader and [each.current for each in cluster.replicas] == [True, True]

        wait_for(lambda: all(map(whole, STREAMS)), "three replicas")
