"""Finds what a hook or `kubectl exec` has left running in a container. No image would hold it."""

import time
from collections.abc import Sequence

from decamp.events.reports import Failure, FailureKind
from decamp.executors.linux import processes
from decamp.executors.pods.launcher import Launcher
from decamp.executors.protocol.failures import Failed

LASTING = 30.0
"""One that is younger may be a probe's, and gone by the next save."""


def obstacles(
    keeper: int | None, everyone: Sequence[processes.Process], older_than: float = 0.0
) -> list[Failure]:
    """Name the first of the launcher's descendants that is not the keeper's."""
    process = processes.look(keeper) if keeper else None
    if not (process and Launcher.at(process.parent)):
        return []
    own = set(processes.family(keeper, everyone))
    for pid in processes.family(process.parent, everyone)[1:]:
        name = None if pid in own else processes.status(pid).get("Name")
        if name and time.time() - processes.started_at(pid) >= older_than:
            message = (
                f"{name} (pid {processes.inner_pid(pid)}) runs in the container but not "
                "under its command, and would be lost; end it, or start it from the command and "
                "not from a hook or `kubectl exec`"
            )
            return [Failed("unsupported_process", message, FailureKind.TRANSIENT).failure]
    return []
