"""Finds what a hook or `kubectl exec` has left running in a container. No image holds it.

It ends with its pod whether or not the job is saved, so it is no reason to refuse a save.
"""

import time
from collections.abc import Sequence

from decamp.executors.linux import processes
from decamp.executors.pods.launcher import Launcher
from decamp.executors.protocol.failures import printable

LASTING = 30.0
"""One that is younger may be a probe's, and gone by the next save."""


def warnings(
    keeper: int | None, everyone: Sequence[processes.Process], older_than: float = 0.0
) -> list[str]:
    """Name the first of the launcher's descendants that is not the keeper's."""
    process = processes.look(keeper) if keeper else None
    if not (process and Launcher.at(process.parent)):
        return []
    own = set(processes.family(keeper, everyone))
    for pid in processes.family(process.parent, everyone)[1:]:
        name = None if pid in own else processes.status(pid).get("Name")
        if name and time.time() - processes.started_at(pid) >= older_than:
            return [
                f"{printable(name)} (pid {processes.inner_pid(pid)}) runs in the container but not "
                "under its command, and is not saved; to keep it, start it from the command and "
                "not from a hook or `kubectl exec`"
            ]
    return []
