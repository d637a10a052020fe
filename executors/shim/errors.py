"""Turns whatever a command raises into a failure to report."""

import errno
import logging

from decamp.events.reports import Failure, FailureKind
from decamp.executors.images.errors import ImageError
from decamp.executors.pods.launcher import LauncherError, LauncherGone
from decamp.executors.protocol.failures import Failed, state_full

log = logging.getLogger(__name__)

CONTAINER_ENDED = Failure(
    code="container_ended",
    message="its pod's container has ended; `kubectl describe pod` says why",
    kind=FailureKind.TRANSIENT,
)


def explain(error: Exception) -> Failure:
    """Convert any error to a failure to report, so that not even a bug leaves a job stuck."""
    if isinstance(error, Failed | ImageError):
        return error.failure
    if isinstance(error, LauncherGone):
        return CONTAINER_ENDED
    if isinstance(error, LauncherError):
        return Failure(code="pod_used", message=str(error), kind=FailureKind.TRANSIENT)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return state_full().failure
    log.error("unexpected error", exc_info=error)
    message = f"{type(error).__name__}: {error}; see shim.log in the member's state folder"
    return Failed("internal_error", message).failure
