"""Whether a job's exit is its own end, or a late answer to the signal that asked it to save."""

import math
import time

from decamp.events.reports import Failure, FailureKind
from decamp.executors.protocol.failures import Failed

ASK_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
PROMPTLY = 60.0
"""How soon after a marker or a save signal an exit with 0 counts as caused by it."""
LEFT = Failure(
    code="job_exited",
    message="the job exited after saving itself, and its work is not done",
    kind=FailureKind.TRANSIENT,
)

_SLOWEST_STOP = 3600.0


def no_handler(name: str) -> Failed:
    return Failed(
        "no_handler",
        f"none of the job's processes catches or blocks {name}, which would kill it, "
        "so it was not sent; handle it, or name another signal",
        FailureKind.TRANSIENT,
    )


def exited_on(name: str, code: int) -> Failure:
    message = (
        f"the job exited with code {code} on {name}, and created no $DECAMP_SAVED; "
        "if that exit is its save, submit it with --saves-and-exits"
    )
    return Failure(code="exited_on_signal", message=message, kind=FailureKind.TRANSIENT)


class Signals:
    """Tracks a run's save signals. A doubtful exit counts as interrupted, which only costs work."""

    def __init__(self) -> None:
        self._name = ""
        self._stopping_until = self._leaving_until = -math.inf
        self._markers = 0
        self._exits = False
        self.saved_and_exited = False
        """Whether the job's program has ended in a whole save, so that the run cannot go on."""

    @property
    def is_awaiting_exit(self) -> bool:
        return self._exits and time.monotonic() < self._stopping_until

    def sent(self, name: str, *, exits: bool = False) -> None:
        """Note a signal. With `exits`, the job is known to answer it by exiting."""
        self._exits |= exits
        if exits or name in ASK_TO_STOP:
            self._name, self._stopping_until = name, time.monotonic() + _SLOWEST_STOP

    def answered(self, *, waits: bool) -> None:
        """Note a marker. A job that lives to create a second one has shown that it `waits`."""
        self._markers += 1
        may_leave = self._markers == 1 and not waits
        self._leaving_until = time.monotonic() + PROMPTLY if may_leave else -math.inf
        self._stopping_until = -math.inf

    def interruption(self, code: int) -> Failure | None:
        """Return the failure that an exit between saves means, or None if it is the job's own."""
        if self.is_awaiting_exit:
            message = (
                f"the job exited with code {code} on {self._name}, too late to count as a save"
            )
            return Failure(code="exited_on_signal", message=message, kind=FailureKind.TRANSIENT)
        if time.monotonic() < self._stopping_until:
            return exited_on(self._name, code)
        return LEFT if code == 0 and time.monotonic() < self._leaving_until else None
