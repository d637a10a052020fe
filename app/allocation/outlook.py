"""Looks at a live job to tell whether to wait for its save, and whether SIGTERM is of use to it."""

import signal

from decamp.events.values import Model
from decamp.executors.isolation import adapters
from decamp.executors.linux import processes
from decamp.executors.runtimes import handlers, handshake_signs
from decamp.executors.state.member_dir import MemberFolder


class Outlook(Model):
    cooperates: bool = False
    """A save that has begun is likely to end: CRIU makes it, or the job takes part."""
    handles_sigterm: bool = False
    """The job's program has a handler."""
    catches_sigterm: bool = False
    """Some process has one, if only a launcher or a helper."""


def look(folder: MemberFolder, *, cooperates: bool) -> Outlook:
    """`cooperates` is what the caller already knows. This blocks."""
    pids = processes.family(processes.remembered(folder.init))[1:]
    return Outlook(
        cooperates=cooperates or folder.offline_save.exists() or _shakes_hands(folder, pids),
        handles_sigterm=bool(pids and handlers.find(pids[0], signal.SIGTERM).handlers),
        catches_sigterm=any(processes.catches(pid, signal.SIGTERM) for pid in pids),
    )


def _shakes_hands(folder: MemberFolder, pids: list[int]) -> bool:
    """A handler for the save signal proves nothing, since many programs use it otherwise."""
    if handshake_signs.has_saved(folder):
        return True
    return bool(adapters.ready(adapters.reports(folder, map(processes.inner_pid, pids))))
