"""What can be asked of a fleet. The commands and the blocking client both come through here."""

import contextlib
import math
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Literal, Unpack

import anyio
import anyio.to_thread

from decamp import client
from decamp.api import bulk
from decamp.api.arguments import (
    AdoptOptions,
    Duration,
    JobOptions,
    Path,
    build,
    instant,
    name_of,
    seconds,
    sendable,
)
from decamp.api.selection import Names, Selection
from decamp.api.waiting import until_ended
from decamp.client import Client, Describe, plain_errors, stamp
from decamp.errors import Failed
from decamp.events.api import (
    Decision,
    JobRequest,
    JobStatus,
    Need,
    NodeRequest,
    NodeStatus,
    Outcome,
    Pause,
    Query,
    Request,
    RulesStatus,
    SourceStatus,
    Submit,
)
from decamp.events.bus import BusError
from decamp.events.model import MethodChoice, NodeState
from decamp.events.notices import Notice
from decamp.events.values import Model
from decamp.jobfile import JobFile
from decamp.logs import read_log
from decamp.settings import find_address

TIMEOUT = 600.0

_Until = Callable[[str], Awaitable[Outcome]]
"""Waits for a result, given a ticket. The default waits for the outcome."""


class Status(Model):
    """The fleet at one moment, as `decamp status --json` prints it."""

    v: Literal[1] = 1
    nodes: tuple[NodeStatus, ...]
    jobs: tuple[JobStatus, ...]
    """Those that have not ended, and the newest of each name."""
    needs: tuple[Need, ...]
    brake: str | None
    """Why voluntary moves are held."""
    rules: RulesStatus
    sources: tuple[SourceStatus, ...]


class AsyncFleet:
    """A connection to a fleet, from `decamp.connect_async`.

    A method that returns an `Outcome` waits until the thing is done, and raises `Failed` if it was
    not. With `wait=False` it returns once the thing is accepted.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    async def notify(
        self,
        kind: str,
        *,
        node: str | None = None,
        job: str | int | None = None,
        deadline: datetime | Duration | None = None,
        id: str | None = None,
        reason: str | None = None,
        labels: Mapping[str, str] | None = None,
        xid: int | None = None,
        gpu: str | int | None = None,
        driver: str | None = None,
        wait: bool = True,
        timeout: Duration = TIMEOUT,
    ) -> Outcome:
        """Send a notice, and wait until all that the rules ordered is committed."""
        limit = seconds(timeout)
        notice = build(
            Notice, kind=kind, node=node, job=job, id=id, reason=reason, labels=labels, xid=xid,
            gpu=gpu, driver=driver, deadline=None if deadline is None else instant(deadline),
        )  # fmt: skip
        target = notice.job or notice.node or ""
        with plain_errors():
            ticket = await self._client.notify(notice)
        if not wait:
            return Outcome(ticket=ticket, ok=True, message=f"sent {kind} for {target}")
        describe = self._client.describe_job if notice.job else self._client.describe_node
        return await self._await(ticket, limit, partial(describe, target))

    async def outcome(self, ticket: str, *, timeout: Duration = TIMEOUT) -> Outcome:
        """Wait for what was sent earlier, by this program or another."""
        return await self._await(name_of("ticket", ticket), seconds(timeout), _unanswered)

    async def run(
        self,
        name: str,
        command: str | Sequence[Path] | None = None,
        *,
        warm_from: str | None = None,
        wait: bool = True,
        timeout: Duration = TIMEOUT,
        **options: Unpack[JobOptions],
    ) -> Outcome:
        """Start a job, and wait until it runs. The outcome's `ticket` is its UID."""
        stamped = stamp(limit := seconds(timeout))
        uid = stamped["ticket"]
        spec = sendable(build(JobFile, name=name, command=command, **options), uid)
        describe = partial(self._client.describe_job, uid)

        async def accepted() -> str | None:
            return await describe() if await self._client.find_job(uid) else None

        request = build(Submit, spec=spec, warm_from=warm_from, **stamped)
        early = partial(self._client.acceptance, begun=accepted)
        return await self._ask(request, limit, describe, None if wait else early)

    async def adopt(
        self,
        pid: int,
        name: str | None = None,
        *,
        timeout: Duration = TIMEOUT,
        **options: Unpack[AdoptOptions],
    ) -> Outcome:
        """Take over a running process of yours on this machine, with its descendants, as a job."""
        from decamp.api.adoption.description import describe  # It loads the GPUs' library.

        if unknown := options.keys() - AdoptOptions.__optional_keys__:
            raise ValueError(f"{min(unknown)}: it cannot be set for a process that is running")
        stamped = stamp(limit := seconds(timeout))
        uid = stamped["ticket"]
        spec, process = await anyio.to_thread.run_sync(describe, pid, name, uid, options)
        request = build(Submit, spec=spec, adopt=process, **stamped)
        return await self._ask(request, limit, partial(self._client.describe_job, uid))

    async def plan(
        self, name: str, command: str | Sequence[Path] | None = None, **options: Unpack[JobOptions]
    ) -> list[Decision]:
        """What `run` would cause now, such as which jobs would yield. Nothing is changed."""
        spec = sendable(build(JobFile, name=name, command=command, **options), "plan")
        with plain_errors():
            return list((await self._client.query(Query(about="plan", spec=spec))).decisions)

    async def wait(self, job: str, *, timeout: Duration | None = None) -> JobStatus:
        """Wait until a job has ended, through moves and outages. Its `state` says how it ended."""
        name, limit = name_of("job", job), math.inf if timeout is None else seconds(timeout)
        with plain_errors():
            await self._client.await_engine()
            [ended] = await until_ended(self._client, [await self._client.job(name)], limit)
        return ended

    async def checkpoint(
        self, job: str, *, method: MethodChoice = "auto", timeout: Duration = TIMEOUT
    ) -> Outcome:
        """Save a job, which keeps running."""
        return await self._of_job("checkpoint", job, timeout, method=method)

    async def move(
        self,
        job: str,
        *,
        to: str | None = None,
        method: MethodChoice = "auto",
        force: bool = False,
        timeout: Duration = TIMEOUT,
    ) -> Outcome:
        """Save a job, stop it, and continue it on another node.

        The target first drills a checkpoint, unless `force` is set.
        """
        return await self._of_job("move", job, timeout, to=to, method=method, force=force)

    async def suspend(
        self,
        job: str,
        *,
        method: MethodChoice = "auto",
        force: bool = False,
        timeout: Duration = TIMEOUT,
    ) -> Outcome:
        """Save a job and stop it until it is resumed. `force` overrides a drill that failed."""
        return await self._of_job("suspend", job, timeout, method=method, force=force)

    async def resume(
        self,
        job: str,
        *,
        to: str | None = None,
        cold: bool = False,
        checkpoint: int | None = None,
        accept_files: bool = False,
        timeout: Duration = TIMEOUT,
    ) -> Outcome:
        """Continue a job that is suspended, waiting or has failed.

        `cold` allows a start from nothing, if no checkpoint serves. `checkpoint` is the number of
        the only one to try. `accept_files` lets it go on with files that cannot be put back as
        they were.
        """
        return await self._of_job(
            "resume",
            job,
            timeout,
            to=to,
            cold=cold,
            checkpoint=checkpoint,
            accept_files=accept_files,
        )

    async def cancel(
        self,
        job: Names | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        states: Names | None = None,
        timeout: Duration = TIMEOUT,
    ) -> Outcome:
        """End a job without saving it, or several, chosen by name, label and state."""
        return await self._of_jobs("cancel", Selection.of(job, labels, states), timeout)

    async def remove(
        self,
        job: Names | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        states: Names | None = None,
        timeout: Duration = TIMEOUT,
    ) -> Outcome:
        """Forget ended jobs, and delete their checkpoints. They are chosen as for `cancel`."""
        return await self._of_jobs("remove", Selection.of(job, labels, states), timeout)

    async def drain(self, node: str, *, wait: bool = True, timeout: Duration = TIMEOUT) -> Outcome:
        """Close a node, and wait until no job is left there."""

        async def closed() -> str | None:
            found = await self._client.find_node(node)
            return f"{node} is draining" if found and found.state is not NodeState.READY else None

        early = partial(self._client.acceptance, begun=closed)
        return await self._of_node(
            "drain", node, timeout, partial(self._emptied, node) if wait else early
        )

    async def cordon(self, node: str, *, timeout: Duration = TIMEOUT) -> Outcome:
        """Place no more jobs on a node. Those it has stay."""
        return await self._of_node("cordon", node, timeout)

    async def uncordon(self, node: str, *, timeout: Duration = TIMEOUT) -> Outcome:
        """Put a cordoned or drained node back in service."""
        return await self._of_node("uncordon", node, timeout)

    async def fence(self, node: str, *, timeout: Duration = TIMEOUT) -> Outcome:
        """Declare a node dead, so that its jobs are recovered. Make sure that it is."""
        return await self._of_node("fence", node, timeout)

    async def pause(self, *, timeout: Duration = TIMEOUT) -> Outcome:
        """Hold voluntary moves."""
        limit = seconds(timeout)
        return await self._ask(Pause(paused=True, **stamp(limit)), limit, _unanswered)

    async def unpause(self, *, timeout: Duration = TIMEOUT) -> Outcome:
        """Allow voluntary moves again."""
        limit = seconds(timeout)
        return await self._ask(Pause(paused=False, **stamp(limit)), limit, _unanswered)

    async def status(
        self, *, labels: Mapping[str, str] | None = None, states: Names | None = None
    ) -> Status:
        """The nodes, the jobs, and whatever needs attention. A filter leaves only matching jobs."""
        with plain_errors():
            answer = await Selection.of(None, labels, states).status(self._client)
        return Status.model_validate(answer, from_attributes=True)

    async def job(self, job: str) -> JobStatus:
        """The newest job of that name, or the one with that UID."""
        with plain_errors():
            return await self._client.job(name_of("job", job))

    async def watch(self, job: str | None = None) -> AsyncIterator[Decision]:
        """Every decision made after this returns, or one job's, through any outage."""

        async def chosen() -> AsyncIterator[Decision]:
            with plain_errors():
                async for decision in decisions:
                    if job is None or job in (decision.job, decision.uid):
                        yield decision

        with plain_errors():
            decisions = await self._client.new_decisions()
        return chosen()

    async def logs(
        self, job: str, *, follow: bool = False, tail: int | None = None
    ) -> AsyncIterator[bytes]:
        """A job's output, or its last `tail` lines, in pieces. `follow` goes on until it ends."""
        if tail is not None and not (isinstance(tail, int) and tail >= 0):
            raise ValueError(f"tail: {tail!r} is not a number of lines")

        async def pieces() -> AsyncIterator[bytes]:
            with plain_errors():
                async for data in read_log(
                    self._client, found, follow=follow, tail=tail, warn=warn
                ):
                    yield data

        found, warn = await self.job(job), partial(warnings.warn, category=RuntimeWarning)
        return pieces()

    async def _of_job(self, verb: str, job: str, timeout: Duration, **more: object) -> Outcome:
        limit = seconds(timeout)
        request = build(JobRequest, verb=verb, job=job, **more, **stamp(limit))
        return await self._ask(request, limit, partial(self._client.describe_job, job))

    async def _of_jobs(self, verb: bulk.Verb, selection: Selection, timeout: Duration) -> Outcome:
        if selection.is_everything:
            raise ValueError(f"say which jobs to {verb}, by name or with `labels` or `states`")
        if name := selection.sole_name:
            return await self._of_job(verb, name, timeout)
        with plain_errors():
            outcome = await bulk.act_on(self._client, verb, selection, seconds(timeout))
        if not outcome.ok:
            raise Failed(outcome)
        return outcome

    async def _of_node(
        self, verb: str, node: str, timeout: Duration, until: _Until | None = None
    ) -> Outcome:
        limit = seconds(timeout)
        request = build(NodeRequest, verb=verb, node=node, **stamp(limit))
        return await self._ask(request, limit, partial(self._client.describe_node, node), until)

    async def _ask(
        self, request: Request, limit: float, describe: Describe, until: _Until | None = None
    ) -> Outcome:
        with plain_errors():
            await self._client.send(request)
        return await self._await(request.ticket, limit, describe, until)

    async def _await(
        self, ticket: str, limit: float, describe: Describe, until: _Until | None = None
    ) -> Outcome:
        with plain_errors():
            async with self._client.waiting(limit, describe, ticket):
                outcome = await (until or self._client.outcome)(ticket)
        if not outcome.ok:
            raise Failed(outcome)
        return outcome

    async def _emptied(self, node: str, ticket: str) -> Outcome:
        outcome = await self._client.outcome(ticket)
        if not outcome.ok:
            return outcome
        if any(job.left_behind for job in outcome.jobs):
            return outcome.model_copy(update={"ok": False, "message": f"{node} is not empty"})
        # The caller may switch the node off next, so an image in the store is not enough.
        while True:
            with contextlib.suppress(BusError):
                found = await self._client.find_node(node)
                if found is None or not found.jobs:
                    return outcome
            await anyio.sleep(0.1)


async def _unanswered() -> str:
    return "the engine has not yet answered"


@contextlib.asynccontextmanager
async def connect_async(
    nats: str | None = None, *, fleet: str | None = None, config: Path | None = None
) -> AsyncIterator[AsyncFleet]:
    """Connect for the length of an `async with` block, as `decamp.connect` does."""
    find = partial(find_address, nats=nats, fleet=fleet, config=config)
    address = await anyio.to_thread.run_sync(find)
    async with contextlib.AsyncExitStack() as stack:
        with plain_errors():
            connection = await stack.enter_async_context(client.connect(address))
        yield AsyncFleet(connection)
