"""What a wrapper needs of an engine, wherever that runs."""

from collections.abc import Callable
from typing import Protocol

from decamp.events.api import Decision, JobStatus, Outcome, Request
from decamp.events.notices import Notice
from decamp.executors.agent.transport import Transport

DecisionCallback = Callable[[Decision], None]
"""A callback that receives each decision about the job."""


class Engine(Protocol):
    """The engine as a wrapper uses it. Every method waits while the engine is unreachable."""

    @property
    def transport(self) -> Transport:
        """The transport that connects the executor to this engine."""

    async def job(self) -> JobStatus | None:
        """Return the newest job with the wrapper's job name."""

    async def ask(self, request: Request) -> Outcome: ...

    async def tell(self, notice: Notice) -> str:
        """Send a notice, and return its ticket as soon as the notice cannot be lost."""

    async def outcome(self, ticket: str) -> Outcome: ...

    async def finish(self) -> None:
        """Clean up, once the job's processes are gone and no more requests will be sent."""
