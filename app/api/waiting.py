"""Follows jobs until they end."""

from collections import deque
from collections.abc import Callable, Sequence

import anyio

from decamp.client import Client
from decamp.errors import NotFound
from decamp.events.api import JobStatus
from decamp.events.bus import BusError, Forbidden

_POLL = 0.25
_MOST_A_POLL = 10
"""Bounds the queries that one wait sends, however many jobs it follows."""


async def until_ended(
    client: Client,
    jobs: Sequence[JobStatus],
    limit: float,
    on_end: Callable[[JobStatus], None] = lambda _: None,
) -> list[JobStatus]:
    """Return each job's last status, in the order given. It outlasts any outage."""
    latest = {job.uid: job for job in jobs}
    left = deque(latest)

    async def describe() -> str:
        unended = [uid for uid, job in latest.items() if not job.state.ended]
        if len(unended) == 1:
            return await client.describe_job(unended[0])
        return f"{len(unended)} of {len(latest)} jobs have not ended"

    async with client.waiting(limit, describe):
        while left:
            job = latest[left[0]] = await _refresh(client, latest[left[0]])
            if job.state.ended:
                on_end(latest[left.popleft()])
            else:
                left.rotate(-1)
                await anyio.sleep(_POLL / min(len(left), _MOST_A_POLL))
    return list(latest.values())


async def look_up(client: Client, uid: str) -> JobStatus | None:
    """Find a job by its UID, however long the engine or NATS is away."""
    while True:
        try:
            found = await client.find_job(uid)
        except Forbidden:
            raise
        except BusError:
            await anyio.sleep(_POLL)
        else:
            return found if found and found.uid == uid else None


async def _refresh(client: Client, job: JobStatus) -> JobStatus:
    if found := job if job.state.ended else await look_up(client, job.uid):
        return found
    raise NotFound(
        f"the engine no longer knows of {job.name}; `decamp explain` tells what became of it"
    )
