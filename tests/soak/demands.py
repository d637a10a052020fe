"""People and clouds who keep asking for moves, whatever state the fleet is in."""

import contextlib
import random

import anyio

from decamp.client import stamp
from decamp.events.api import JobRequest
from decamp.events.bus import BusError, new_ticket
from decamp.events.notices import Notice

_IMPATIENCE = 8


class Demands:
    def __init__(self, client):
        self._client = client
        self.tickets = []
        """Of all that NATS has acknowledged."""
        self.saved_at = {}
        """By job, when the save of the newest checkpoint that the engine has shown was ordered."""

    async def keep_making(self, name, seed):
        chance = random.Random(f"{seed} {name}")
        while True:
            verb = chance.choice(("reclaim", "reclaim", "move", "move", "move", "checkpoint"))
            while (job := await self._look_at(name)).state != "running":  # noqa: ASYNC110
                await anyio.sleep(0.25)
            await anyio.sleep(chance.uniform(0, 0.5))
            await (self._reclaim(job.node) if verb == "reclaim" else self._ask(name, verb))

    async def give_back(self, node):
        await self._notify(Notice(kind="node.ready", node=node))

    async def _look_at(self, name):
        job = await _again(self._client.find_job, name)
        self.saved_at[name] = max(job.last_checkpoint.timestamp(), self.saved_at.get(name, 0.0))
        return job

    async def _ask(self, job, verb):
        request = JobRequest(**stamp(60), verb=verb, job=job)
        await _again(self._client.send, request)
        self.tickets.append(request.ticket)
        with anyio.move_on_after(_IMPATIENCE):
            await self._client.outcome(request.ticket)

    async def _reclaim(self, node):
        """The notice comes twice, and then the machine is given back."""
        notice = Notice(kind="spot.reclaim", node=node, id=new_ticket())
        await self._notify(notice)
        ticket = await self._notify(notice)
        with anyio.move_on_after(_IMPATIENCE):
            await self._client.outcome(ticket)
        await self.give_back(node)

    async def _notify(self, notice):
        self.tickets.append(ticket := await _again(self._client.notify, notice))
        return ticket


async def _again(function, *arguments):
    """Until it works. A try that was given up may have its effect as well."""
    while True:
        with contextlib.suppress(BusError), anyio.move_on_after(2):
            return await function(*arguments)
        await anyio.sleep(0.25)
