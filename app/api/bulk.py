"""Cancels or removes many jobs, with one request for each."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Literal, TypeVar

import anyio

from decamp.api.selection import Selection
from decamp.client import Client, stamp
from decamp.errors import NotFound
from decamp.events.api import JobOutcome, JobRequest, JobStatus, Outcome
from decamp.events.model import JobState

T = TypeVar("T")
Verb = Literal["cancel", "remove"]

_AT_ONCE = 32
_BATCH = 5000
"""Well below the number of requests that NATS stores for one sender."""
_QUEUED = (JobState.PENDING, JobState.WAITING)


async def act_on(client: Client, verb: Verb, selection: Selection, limit: float) -> Outcome:
    """Return one outcome, which has an entry for each job and no ticket."""
    await client.await_engine()
    results: list[JobOutcome] = []
    others = 0
    if selection.names is None:
        jobs, others = await _matching(client, verb, selection)
    else:
        jobs, results = await _named(client, selection)
    # Queued jobs go first, or they would start on the hardware that the rest give up.
    jobs.sort(key=lambda job: job.state not in _QUEUED)
    total, give_up = len(jobs) + len(results), time.time() + limit

    async def describe() -> str:
        return f"{len(results)} of {_count(total)} done"

    async with client.waiting(limit, describe):
        for at in range(0, len(jobs), _BATCH):
            await _ask_each(client, verb, jobs[at : at + _BATCH], give_up, results.append)
    message = f"{verb} {_count(total)}" if total else f"no job to {verb} matches"
    if others:
        message += f" (not counting {_count(others)} of other users)"
    results.sort(key=lambda result: result.job)
    return Outcome(ticket="", ok=all(it.ok for it in results), message=message, jobs=tuple(results))


async def _matching(
    client: Client, verb: Verb, selection: Selection
) -> tuple[list[JobStatus], int]:
    """List the matching jobs that the credentials may act on, and count the rest."""
    # A label alone spares failed jobs from a cancel, after which they could not be resumed.
    usual = tuple(state for state in JobState if state.ended == (verb == "remove"))
    found = await selection.model_copy(update={"states": selection.states or usual}).find(client)
    ours = []

    async def check(job: JobStatus) -> None:
        if await client.may_act_on(job.uid):
            ours.append(job)

    await _for_each(found, check)
    return ours, len(found) - len(ours)


async def _named(client: Client, selection: Selection) -> tuple[list[JobStatus], list[JobOutcome]]:
    """List the named jobs that match, and a failure for each unknown name."""
    jobs: dict[str, JobStatus] = {}
    unknown = []

    async def look_up(name: str) -> None:
        try:
            if selection.matches(job := await client.job(name)):
                jobs[job.uid] = job
        except NotFound as error:
            unknown.append(JobOutcome(job=name, ok=False, message=str(error)))

    await _for_each(selection.names or (), look_up)
    return list(jobs.values()), unknown


async def _ask_each(
    client: Client,
    verb: Verb,
    jobs: Sequence[JobStatus],
    give_up: float,
    report: Callable[[JobOutcome], None],
) -> None:
    """Send all the requests before waiting for any, so that the jobs' grace periods overlap."""
    # By UID, since a new job may have taken the name in the meantime.
    left = give_up - time.time()
    requests = {job.uid: JobRequest(verb=verb, job=job.uid, **stamp(left)) for job in jobs}

    async def collect(job: JobStatus) -> None:
        outcome = await client.outcome(requests[job.uid].ticket)
        message = outcome.message.removeprefix(f"{job.name}: ").removeprefix(f"{job.name} is ")
        report(JobOutcome(job=job.name, ok=outcome.ok, message=message))

    await _for_each(list(requests.values()), client.store)
    await _for_each(jobs, collect)


async def _for_each(items: Sequence[T], act: Callable[[T], Awaitable[None]]) -> None:
    async def work(shared: Iterator[T]) -> None:
        for item in shared:
            await act(item)

    remaining = iter(items)
    async with anyio.create_task_group() as tasks:
        for _ in items[:_AT_ONCE]:
            tasks.start_soon(work, remaining)


def _count(jobs: int) -> str:
    return f"{jobs} job{'s' * (jobs != 1)}"
