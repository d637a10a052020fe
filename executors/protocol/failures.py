"""How an executor's work fails."""

from decamp.events.reports import Failure, FailureKind

CALLED_OFF = Failure(
    code="called_off", message="another member could not be saved", kind=FailureKind.TRANSIENT
)
HOLD_EXPIRED = Failure(
    code="hold_expired",
    message="a member had already gone on, so the gang's images would not show one instant",
    kind=FailureKind.TRANSIENT,
)
SAVING_OFFLINE = Failure(
    code="out_of_turn", message="its gang has begun an offline save", kind=FailureKind.TRANSIENT
)

REBOOTED = Failure(code="rebooted", message="its machine was restarted", kind=FailureKind.TRANSIENT)
REVOKED = Failure(
    code="lease_revoked",
    message="its lease was revoked while its node was out of touch, so it was ended",
    kind=FailureKind.TRANSIENT,
)
OTHER_COPY = Failure(
    code="other_copy",
    message="the store holds the lease of another copy, which may be running",
    kind=FailureKind.TRANSIENT,
)
_LONGEST = 2000


class ExecutorError(Exception):
    """The executor cannot start. The message names the cause and the fix."""


def printable(message: str) -> str:
    """Escape the non-UTF-8 bytes of any path in a message, since reports must be UTF-8."""
    return message.encode(errors="backslashreplace").decode()


class Failed(Exception):
    """A command cannot be carried out, for a reason that was foreseen."""

    def __init__(self, code: str, message: str, kind: FailureKind = FailureKind.NODE) -> None:
        message = printable(message)[:_LONGEST]
        super().__init__(message)
        self.failure = Failure(code=code, message=message, kind=kind)


def raise_if(refusal: Failure | None) -> None:
    if refusal:
        raise Failed(refusal.code, refusal.message, refusal.kind)


def state_full() -> Failed:
    message = "the disk of the executor's --state-dir is full; it needs room for CRIU's files"
    return Failed("state_full", message, FailureKind.TRANSIENT)
