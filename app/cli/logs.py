"""`decamp logs`: a job's output."""

import contextlib
import sys

import click
from anyio import to_thread

from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import option
from decamp.cli.output import Toned
from decamp.cli.values import JOB
from decamp.events.api import JobStatus
from decamp.events.model import JobState
from decamp.logs import read_log


@command()
@click.argument("job", type=JOB)
@option("-f", "--follow", is_flag=True, help="Keep printing, across moves, until the job ends.")
@option("-n", "--tail", type=click.IntRange(0), metavar="N", help="Begin at the last N lines.")
@session.asynchronous
async def logs(job: str, follow: bool, tail: int | None) -> None:
    """Print a job's output, byte for byte, on any machine.

    The log comes from the node where the job runs or last ran. If that node is gone, it comes from
    the job's newest checkpoint or a network file system, and failing those from the file on this
    machine. A warning on stderr says when it may be incomplete. If a gang's members write to
    different disks, their files are printed in the order of their ranks.

    Credentials that are bound to a user read only the logs of that user's jobs.

    \b
    Example:
      decamp logs train --tail 20 --follow
    """
    standing = ""

    def observe(now: JobStatus) -> None:
        nonlocal standing
        if standing != (standing := _standing(now)) and sys.stderr.isatty():
            output.remark(Toned(f"-- {now.name}: {standing}", "faint"))

    async with session.connect() as client:
        found = await client.job(job)
        standing = _standing(found)
        async with session.until_interrupted() if follow else contextlib.nullcontext():
            pieces = read_log(client, found, follow=follow, tail=tail, warn=_warn, observe=observe)
            async for data in pieces:
                # NATS drops a client that does not answer it while a pager holds up the output.
                await to_thread.run_sync(_print, data)


def _print(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _warn(words: str) -> None:
    output.remark(Toned("warning: ", "warn"), words)


def _standing(job: JobStatus) -> str:
    """Describe the job's state, to explain a gap in its output. A save counts as running."""
    if job.state in (JobState.RUNNING, JobState.CHECKPOINTING):
        return f"running on {job.node}"
    return job.state
