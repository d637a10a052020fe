"""Follows a launcher without blocking the agent."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio import to_thread

from decamp.executors.pods.launcher import Launcher, LauncherError, LauncherGone, State

log = logging.getLogger(__name__)

T = TypeVar("T")

_LONGEST_WAIT = 30.0
_RETRY = 1.0


async def ask(request: Callable[[], T]) -> T:
    """Repeat a request until it is answered. Raise `LauncherGone` if the container ends first."""
    complaint = ""
    while True:
        try:
            # Waiting for one pod must take no thread from another, or from the agent's files.
            limiter = anyio.CapacityLimiter(math.inf)
            return await to_thread.run_sync(request, abandon_on_cancel=True, limiter=limiter)
        except LauncherGone:
            raise
        except LauncherError as error:
            if str(error) != complaint:
                log.warning("%s", complaint := str(error))
        await anyio.sleep(_RETRY)


async def next_state(launcher: Launcher, seen: State) -> State:
    while (state := await ask(lambda: launcher.wait(seen, _LONGEST_WAIT))) == seen:
        if state.text != seen.text:  # A later build's launcher has more to say than we read.
            break
    return state
