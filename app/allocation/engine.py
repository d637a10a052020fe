"""What a wrapper needs of an engine, wherever that runs."""

from collections.abc import Callable
from typing import Protocol

from decamp.events.api import Decision, JobStatus, Outcome, Request
from decamp.events.notices import Notice
from decamp.executors.agent.transport import Transport

Hear = Callable[[Decision], None]
"""Is given the job's history as it goes on."""


class Engine(Protocol):
    """While it is out of reach, every method waits for it."""

    @property
    def transport(self) -> Transport:
        """The executor's end."""

    async def job(self) -> JobStatus | None:
        """The newest job of the wrapper's name."""

    async def ask(self, request: Request) -> Outcome: ...

    async def tell(self, notice: Notice) -> str:
        """Returns its ticket, as soon as it cannot be lost."""

    async def outcome(self, ticket: str) -> Outcome: ...

    async def finish(self) -> None:
        """The job's processes are gone, and nothing more will be asked."""
