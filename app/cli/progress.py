"""What a command shows while it waits: saves and restores on a terminal, plain lines elsewhere."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import AsyncIterator

import anyio

from decamp.cli import output
from decamp.cli.output import Piece, Toned
from decamp.client import Client
from decamp.errors import DecampError
from decamp.events.api import JobStatus
from decamp.events.bus import BusError, Forbidden
from decamp.events.model import JobState
from decamp.events.values import format_duration

_FRAME = 0.1
_POLL = 0.25
_MOST_ROWS = 10
_VERBS = {JobState.CHECKPOINTING: "saving", JobState.RESTORING: "restoring"}
_BAR = 16


class Progress:
    """Shows the progress of one job, or of the jobs on one node."""

    def __init__(self, *, job: str | None = None, node: str | None = None) -> None:
        self._job, self._node = job, node
        self._live = _owns_a_terminal()
        self._jobs: list[JobStatus] = []
        self._unshown = 0
        self._words = "waiting"

    def remark(self, words: str) -> None:
        self._words = words
        if not self._live:
            output.remark(Toned(words, "faint"))

    @contextlib.asynccontextmanager
    async def shown(self, client: Client) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            if self._live:
                tasks.start_soon(self._follow, client)
                tasks.start_soon(self._draw)
            yield
            tasks.cancel_scope.cancel()

    async def _follow(self, client: Client) -> None:
        names = None
        while True:
            await anyio.sleep(_POLL)
            jobs = []
            try:
                # Query the whole fleet only once. Queries for one job are cheap at any size.
                if names is None:
                    names = await self._names(client)
                jobs = [await client.find_job(name) for name in names[:_MOST_ROWS]]
                self._unshown = len(names[_MOST_ROWS:])
            except Forbidden:  # The sender role may wait for outcomes, but not query status.
                return
            except (BusError, DecampError):
                self._unshown = 0
            self._jobs = [job for job in jobs if job]

    async def _names(self, client: Client) -> list[str]:
        if self._job or not self._node:
            return [self._job] if self._job else []
        return [job.uid for job in await client.jobs_on(self._node)]

    async def _draw(self) -> None:
        await anyio.sleep(_POLL + _FRAME)  # Show nothing for a command that finishes at once.
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        console = Console(stderr=True)
        with Live(
            console=console, transient=True, auto_refresh=False, redirect_stdout=False
        ) as live:
            console.show_cursor()  # A kill would leave it hidden.
            for spinner in itertools.cycle("-\\|/"):
                lines = [job_line(job, time.time()) for job in self._jobs] or [[self._words]]
                if self._unshown:
                    lines.append([f"and {self._unshown} more"])
                frame = "\n".join(output.painted(spinner, " ", *line) for line in lines)
                live.update(
                    Group(Text.from_ansi(frame, no_wrap=True, overflow="ellipsis")), refresh=True
                )
                await anyio.sleep(_FRAME)


def job_line(job: JobStatus, now: float) -> list[Piece]:
    """Format a job's progress, least important part last, as a narrow terminal truncates it."""
    spent = max(now - job.since.timestamp(), 0)
    doing = _VERBS.get(job.state, job.state) + (f" on {job.node}" if job.node else "")
    line: list[Piece] = [Toned(job.name, "strong"), f"  {doing}"]
    if job.state in _VERBS:
        line.append(f"  {format_duration(round(spent))}")
    if job.state is JobState.CHECKPOINTING and (estimate := job.save_estimate):
        # Only the outcome says that a save is over, so time alone never fills the bar.
        filled = min(int(_BAR * spent / estimate), _BAR - 1)
        about = format_duration(max(round(estimate), 1))
        line += [f" of about {about}  [", Toned("=" * filled, "good"), " " * (_BAR - filled), "]"]
    return [*line, Toned(f"  {job.reason}", "faint")]


def _owns_a_terminal() -> bool:
    """Whether this is a terminal's foreground process. Any other would draw over the prompt."""
    try:
        in_front = os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False
    return in_front and os.environ.get("TERM") != "dumb"
