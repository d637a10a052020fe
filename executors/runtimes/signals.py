"""Whether a job's exit is its own end, or a late answer to the signal that asked it to save."""

import math
import time

from decamp.events.reports import Failure, FailureKind

ASK_TO_STOP = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
PROMPTLY = 60.0
"""An exit with 0 that comes later than this after a marker, or another signal, is the job's own."""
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
    """Those that one run has been sent. In doubt it is interrupted, which only repeats work."""

    def __init__(self) -> None:
        self._name = ""
        self._stopping_until = self._leaving_until = -math.inf
        self._markers = 0

    def sent(self, name: str) -> None:
        if name in ASK_TO_STOP:
            self._name, self._stopping_until = name, time.monotonic() + _SLOWEST_STOP

    def answered(self, *, waits: bool) -> None:
        """A job that lives to create a second marker has shown that it `waits`."""
        self._markers += 1
        may_leave = self._markers == 1 and not waits
        self._leaving_until = time.monotonic() + PROMPTLY if may_leave else -math.inf
        self._stopping_until = -math.inf

    def interruption(self, code: int) -> Failure | None:
        """What an exit amounts to that comes while no save is under way, unless it is its own."""
        if time.monotonic() < self._stopping_until:
            return exited_on(self._name, code)
        return LEFT if code == 0 and time.monotonic() < self._leaving_until else None
