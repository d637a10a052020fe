"""`decamp up`: a local fleet that stays up, and keeps its jobs from one time to the next."""

import signal
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import click

from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.daemons import http_options
from decamp.cli.explain import decision_lines
from decamp.cli.node_options import Setting, executor_flags, node_options
from decamp.cli.options import common, option, was_typed
from decamp.cli.output import Toned
from decamp.cli.values import timeout_option
from decamp.client import Client, stamp
from decamp.errors import DecampError
from decamp.events.api import Decision, JobRequest, JobStatus
from decamp.events.bus import BusError
from decamp.events.model import JobState, NodeState
from decamp.folders import FleetFolder

_LIVE = (JobState.RUNNING, JobState.CHECKPOINTING, JobState.RESTORING)


@command()
@option(
    "--nodes",
    type=click.IntRange(1, 64),
    default=2,
    show_default=True,
    metavar="N",
    help="How many executors to start.",
)
@node_options
@option("--rules", type=Path, metavar="PATH", help="A rule file or folder for its engine.")
@http_options("Where its engine serves the page and metrics. By default, nowhere.")
@timeout_option
@session.asynchronous
async def up(
    nodes: int,
    rules: Path | None,
    http: tuple[str, int] | None,
    http_token: str | None,
    http_token_file: Path | None,
    timeout: float,
    **settings: tuple[Setting, ...],
) -> None:
    """Run a local fleet until interrupted: NATS, an engine, and nodes node-1, node-2...

    Your other commands find it unaided. On Ctrl-C it suspends its running jobs, waiting up to
    --timeout, and the next `decamp up` resumes them. It names any job that it could not save.

    An option that describes nodes holds for all of them, unless its value begins with one's name.

    \b
    Examples:
      decamp up --nodes 3 --rules rules.yaml --http localhost:9470
      decamp up --cpus 2 --capacity node-2:spot --label node-2:zone=b
    """
    from decamp.http import read_token
    from decamp.local import LocalFleet

    if was_typed("nats"):
        raise click.UsageError("`up` starts its own server; to use yours, run `decamp engine`")
    site = http and (f"[{http[0]}]:{http[1]}" if ":" in http[0] else f"{http[0]}:{http[1]}")
    flags = [f"--{name}={value}" for name, value in (("rules", rules), ("http", site)) if value]
    names = [f"node-{number}" for number in range(1, nodes + 1)]
    token = read_token(http_token, http_token_file) if http else None
    secrets = (http and http_token_file, common().secret_config)
    hidden = [f"--private={path}" for path in secrets if path]
    executors = {name: [*own, *hidden] for name, own in executor_flags(names, settings).items()}
    fleet = LocalFleet(session.local_folder(), executors, flags, token)
    async with session.interruptions(signal.SIGHUP) as signals, fleet.running() as client:
        async with signals.phase(), anyio.create_task_group() as tasks:
            tasks.start_soon(_narrate, await client.new_decisions())
            tasks.start_soon(fleet.supervise, _warn)
            await _greet(client, names, fleet.folder, site)
            await _resume_jobs(client, fleet.folder, timeout)
        unsaved: set[str] = set()
        async with signals.phase():
            await _suspend_jobs(client, fleet.folder, timeout, unsaved)
        for name in sorted(unsaved):
            _warn(f"{name} is stopped without being saved; the next `decamp up` recovers it")
    output.remark(f"Stopped. The fleet's history and checkpoints stay in {fleet.folder.path}")


def _warn(words: str) -> None:
    output.remark(Toned("warning: ", "warn"), words)


async def _greet(client: Client, names: list[str], folder: FleetFolder, site: str | None) -> None:
    flag = "" if folder.fleet == "default" else f" --fleet {folder.fleet}"
    output.say(Toned(f"Fleet {folder.fleet} is up: ", "strong"), ", ".join(names))
    output.say(f"  files  {folder.path}")
    if site:
        output.say(f"  page   http://{site}/")
    output.say(f"  try    decamp{flag} run --name hello -- sleep 600")
    output.say("  stop   Ctrl-C, which suspends running jobs until the next `decamp up`")
    nodes = [node for node in (await client.status()).nodes if node.name in names]
    for node in nodes:
        if node.state is not NodeState.READY:
            fix = f"`decamp{flag} node uncordon {node.name}` ends that"
            _warn(f"{node.name} is still {node.state} from last time; {fix}")
    if not all(node.criu for node in nodes):
        _warn("CRIU cannot run here, so only jobs that save themselves move; see `decamp doctor`")
    if common().nats:
        _warn("DECAMP_NATS or the config file names another server, which other commands will use")


async def _narrate(decisions: AsyncIterator[Decision]) -> None:
    async for decision in decisions:
        for line in decision_lines(decision, named=True):
            output.remark(*line)


async def _resume_jobs(client: Client, folder: FleetFolder, timeout: float) -> None:
    """Resume the jobs that `up` itself suspended. A job suspended by hand stays suspended."""
    ours = folder.recall("suspended").get("jobs", ())
    for job in (await client.status()).jobs:
        if job.uid in ours and job.state is JobState.SUSPENDED:
            await client.send(JobRequest(verb="resume", job=job.name, **stamp(timeout)))
    folder.forget("suspended")


async def _suspend_jobs(
    client: Client, folder: FleetFolder, timeout: float, unsaved: set[str]
) -> None:
    """Suspend all jobs. `unsaved` always lists those not yet saved, since this may be cancelled."""

    async def suspend(job: JobStatus) -> None:
        request = JobRequest(verb="suspend", job=job.name, **stamp(timeout))
        try:
            outcome = await client.request(request, timeout, lambda: client.describe_job(job.uid))
        except (BusError, DecampError) as error:
            _warn(str(error))
            return
        if outcome.ok:
            unsaved.discard(job.name)
            output.remark(f"{job.name} is suspended; the next `decamp up` resumes it")
        elif job.name in unsaved:
            _warn(outcome.message)

    try:
        jobs = (await client.status()).jobs
    except BusError as error:
        _warn(str(error))
        unsaved.add("every running job")
        return
    # Suspend waiting jobs too, or they would start on the GPUs that the others free.
    jobs = tuple(job for job in jobs if not job.state.ended and job.state != JobState.SUSPENDED)
    unsaved |= {job.name for job in jobs if job.state in _LIVE}
    earlier = folder.recall("suspended").get("jobs", ())
    folder.remember("suspended", jobs=[*earlier, *(job.uid for job in jobs)])
    if unsaved:
        names = ", ".join(sorted(unsaved))
        output.remark(f"Suspending {names}. Interrupt again to stop without saving.")
    async with anyio.create_task_group() as tasks:
        for job in jobs:
            tasks.start_soon(suspend, job)
