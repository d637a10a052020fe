"""Runs the job on a spot node of a temporary fleet, reclaims that node, and checks the result."""

import contextlib
import secrets
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import anyio

from decamp.client import Client, stamp
from decamp.demo import job
from decamp.demo.check import Proof, Step, Transcript, prove
from decamp.errors import DecampError
from decamp.events.api import Decision, JobStatus, NodeStatus, Outcome, Submit
from decamp.events.model import JobState, MethodChoice
from decamp.events.notices import Notice
from decamp.events.values import as_datetime
from decamp.folders import FleetFolder
from decamp.jobfile import JobFile
from decamp.local import LocalFleet

JOB, SOURCE, TARGET = "pi", "node-1", "node-2"
WARNING = 120.0

_STEPS_EACH_SIDE = 30
_TIMEOUT = 120.0


class Audience:
    """Receives the demo's events as they happen. This base class ignores them."""

    def fleet_is_up(self, source: NodeStatus, on_gpu: bool) -> None: ...

    def stepped(self, node: str, step: Step) -> None: ...

    def notice_is_sent(self) -> None: ...

    def decided(self, decision: Decision) -> None: ...

    def job_has_moved(self) -> None: ...


@dataclass(frozen=True)
class Result:
    proof: Proof
    gpu: str | None
    """The GPU that the job computed on."""
    rule: str | None


async def drill(audience: Audience, *, method: MethodChoice = "auto", cpu: bool = False) -> Result:
    async with _fleet() as (client, folder):
        source = next(node for node in (await client.status()).nodes if node.name == SOURCE)
        on_gpu = source.gpus_free > 0 and not cpu
        audience.fleet_is_up(source, on_gpu)
        run = _Run(client, folder, audience)
        with anyio.move_on_after(_TIMEOUT):
            await run.start(method, on_gpu)
            await run.watch_steps(SOURCE)
            rule = await run.reclaim()
            await run.watch_steps(TARGET)
            return Result(await run.finish(), source.chip if on_gpu else None, rule)
        raise DecampError(f"the move did not finish in time: {await client.describe_job(JOB)}")


@contextlib.asynccontextmanager
async def _fleet() -> AsyncIterator[tuple[Client, Path]]:
    with tempfile.TemporaryDirectory(prefix="decamp-demo-") as scratch:
        nodes = {SOURCE: ["--capacity=spot"], TARGET: []}
        async with LocalFleet(FleetFolder(Path(scratch), "demo"), nodes).running() as client:
            yield client, Path(scratch)


class _Run:
    def __init__(self, client: Client, folder: Path, audience: Audience) -> None:
        self._client = client
        self._audience = audience
        self._folder = folder
        self._log = folder / "job.log"
        self._finish = folder / "finish"
        self._seed = secrets.randbits(64)

    async def start(self, method: MethodChoice, on_gpu: bool) -> None:
        arguments = ["gpu" if on_gpu else "cpu", str(self._seed), str(self._finish)]
        described = JobFile(
            name=JOB,
            command=[sys.executable, "-I", job.__file__, *arguments],
            cwd=str(self._folder),
            log=str(self._log),
            node=SOURCE,
            gpus=int(on_gpu),
            method=method,
            signal="USR1",
        )
        stamped = stamp(_TIMEOUT)
        await self._client.send(Submit(spec=described.spec(stamped["ticket"]), **stamped))
        self._require(await self._client.outcome(stamped["ticket"]), "the job did not start")

    async def watch_steps(self, node: str) -> None:
        """Follow the job's next few steps, which it takes on `node`."""
        seen = len(Transcript.read(self._log).steps)
        enough = seen + _STEPS_EACH_SIDE
        while seen < enough:
            await self._until(lambda status: status.node == node)
            for step in Transcript.read(self._log).steps[seen:enough]:
                self._audience.stepped(node, step)
                seen += 1
            await anyio.sleep(0.05)

    async def reclaim(self) -> str | None:
        """Send the notice, and follow the job until it runs again. Returns the rule that fired."""
        decisions = await self._client.new_decisions()
        deadline = as_datetime(time.time() + WARNING)
        ticket = await self._client.notify(
            Notice(kind="spot.reclaim", node=SOURCE, deadline=deadline)
        )
        self._audience.notice_is_sent()

        async def stop_if_it_fails() -> None:
            self._require(await self._client.outcome(ticket), "the job was not rescued")

        rule = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stop_if_it_fails)
            async for decision in decisions:
                if decision.job != JOB:
                    continue
                self._audience.decided(decision)
                rule = rule or decision.rule
                if decision.event in ("start_failed", "ended"):
                    raise self._failure(f"the job did not come back: {decision.message}")
                if decision.event == "running":
                    break
        self._audience.job_has_moved()
        return rule

    async def finish(self) -> Proof:
        self._finish.touch()
        await self._until(lambda status: status.state is JobState.SUCCEEDED)
        return prove(Transcript.read(self._log), self._seed)

    async def _until(self, reached: Callable[[JobStatus], bool]) -> None:
        while not reached(status := await self._client.job(JOB)):
            if status.state.ended:
                break
            await anyio.sleep(0.05)
        if status.state.ended and not (status.exit_code == 0 and self._finish.exists()):
            raise self._failure(f"the job {status.state}: {status.reason}")

    def _require(self, outcome: Outcome, otherwise: str) -> None:
        if not outcome.ok:
            details = [each.message for each in outcome.jobs if each.message not in outcome.message]
            raise self._failure("; ".join([f"{otherwise}: {outcome.message}", *details]))

    def _failure(self, words: str) -> DecampError:
        return DecampError("\n".join([words, *Transcript.read(self._log).stray[-5:]]))
