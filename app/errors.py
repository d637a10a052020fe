"""Expected failures. The command line reports them in words, without a traceback."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decamp.events.api import Outcome


class DecampError(Exception):
    """Something expected went wrong. The message names the cause and the fix."""


class FileError(DecampError):
    """Mistakes in a file, one `FILE:LINE:COL: message` a line."""


class Unavailable(DecampError):
    """The fleet cannot be found or reached, or no engine answers."""


class Forbidden(DecampError):
    """The role of these credentials does not allow it. Trying again is of no use."""


class NotFound(DecampError):
    """The fleet knows of no such job or node."""


class TimedOut(DecampError, TimeoutError):
    """The wait is over, but what the engine has taken on goes ahead."""

    ticket: str = ""
    """The ticket under which the outcome will be published."""


class Failed(DecampError):
    """The engine has answered, and it was not all done."""

    def __init__(self, outcome: "Outcome") -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        faults = [f"{job.job}: {job.message}" for job in self.outcome.jobs if not job.ok]
        return "; ".join([self.outcome.message, *faults])


def sole(error: BaseException) -> BaseException:
    """Unwrap an exception group to its first exception, unless it holds different types."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    inner = [sole(each) for each in error.exceptions]
    return inner[0] if len({type(each) for each in inner}) == 1 else error
