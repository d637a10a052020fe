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


def not_declared(name: str) -> Failed:
    return Failed(
        "not_declared",
        f"the job handles {name} but shows no sign of the handshake, so it gets that signal only "
        f"when it must stop; if it saves on it, give --signal {name.removeprefix('SIG')}, and "
        "--saves-and-exits if it then exits",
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
        self._told_to_stop: set[str] = set()
        self.saved_and_exited = False
        """Whether the job's program has ended in a whole save, so that the run cannot go on."""

    def sent(self, name: str) -> None:
        if name in ASK_TO_STOP:
            self._name, self._stopping_until = name, time.monotonic() + _SLOWEST_STOP

    def told_to_stop(self, name: str) -> None:
        """Note a signal, from us or from a scheduler, that the job may well answer by exiting."""
        self._told_to_stop.add(name)
        self._name, self._stopping_until = name, time.monotonic() + _SLOWEST_STOP

    def has_had(self, name: str) -> bool:
        """Whether the job is answering this signal. A second one might spoil its save."""
        return name in self._told_to_stop and time.monotonic() < self._stopping_until

    def answered(self, *, waits: bool) -> None:
        """Note a marker. A job that lives to create a second one has shown that it `waits`."""
        self._markers += 1
        may_leave = self._markers == 1 and not waits
        self._leaving_until = time.monotonic() + PROMPTLY if may_leave else -math.inf
        self._stopping_until = -math.inf

    def interruption(self, code: int) -> Failure | None:
        """Return the failure that an exit between saves means, or None if it is the job's own."""
        if self.has_had(self._name):
            message = f"the job exited with code {code} after {self._name}, which is not its end"
            return Failure(code="exited_on_signal", message=message, kind=FailureKind.TRANSIENT)
        if time.monotonic() < self._stopping_until:
            return exited_on(self._name, code)
        return LEFT if code == 0 and time.monotonic() < self._leaving_until else None
