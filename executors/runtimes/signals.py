"""Whether a job's exit is its own end, or a late answer to the signal that asked it to save."""

import math
import time

from decamp.events.reports import Failure, FailureKind

ASK_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
PROMPTLY = 60.0
"""How soon after a marker or a save signal an exit with 0 counts as caused by it."""
LEFT = Failure(
    code="job_exited",
    message="the job exited after saving itself, and its work is not done",
    kind=FailureKind.TRANSIENT,
)

_SLOWEST_STOP = 3600.0


def exited_on(name: str, code: int) -> Failure:
    message = (
        f"the job exited with code {code} on {name}, and created no $DECAMP_SAVED; "
        "have it save itself on that signal, or use the criu method"
    )
    return Failure(code="exited_on_signal", message=message, kind=FailureKind.TRANSIENT)


class Signals:
    """Tracks a run's save signals. A doubtful exit counts as interrupted, which only costs work."""

    def __init__(self) -> None:
        self._name = ""
        self._stopping_until = self._leaving_until = -math.inf
        self._markers = 0

    def sent(self, name: str) -> None:
        if name in ASK_TO_STOP:
            self._name, self._stopping_until = name, time.monotonic() + _SLOWEST_STOP

    def answered(self, *, waits: bool) -> None:
        """Note a marker. A job that lives to create a second one has shown that it `waits`."""
        self._markers += 1
        may_leave = self._markers == 1 and not waits
        self._leaving_until = time.monotonic() + PROMPTLY if may_leave else -math.inf
        self._stopping_until = -math.inf

    def interruption(self, code: int) -> Failure | None:
        """Return the failure that an exit between saves means, or None if it is the job's own."""
        if time.monotonic() < self._stopping_until:
            return exited_on(self._name, code)
        return LEFT if code == 0 and time.monotonic() < self._leaving_until else None
