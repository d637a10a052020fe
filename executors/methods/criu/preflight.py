"""Checks for obstacles before and after a dump, and before a restored job runs."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence

from decamp.events.manifest import escape
from decamp.events.reports import Failure, FailureKind
from decamp.executors.isolation import sandbox
from decamp.executors.linux import processes
from decamp.executors.methods.criu import unsupported
from decamp.executors.protocol.failures import Failed, raise_if

_DELETED = " (deleted)"
_INSTANT = 0.1
_TIMEOUT = 1.0
_MOST_REFUSALS = 5
_lasting: deque[unsupported.Finding] = deque(maxlen=1024)
"""The findings that have been seen twice, and need no second check."""


def obstacles(pids: Sequence[int]) -> list[Failure]:
    """List what CRIU could not save of these processes, quickly enough for every heartbeat."""
    if not pids or _is_being_restored(pids[0]):
        return []
    found = _one_of_each(unsupported.find(pids))
    if new := [each for each in found if each not in _lasting]:
        time.sleep(_INSTANT)
        _lasting.extend(set(new).intersection(unsupported.find(pids)))
    return [each.failure() for each in found if each in _lasting]


def before_dump(pids: Sequence[int]) -> None:
    """Raise if CRIU cannot save these processes, unless the obstacle clears within a second."""
    give_up = time.monotonic() + _TIMEOUT
    found = unsupported.find(pids)
    while found:
        if time.monotonic() > give_up:
            raise_if(found[0].failure())
        time.sleep(_INSTANT / 5)
        found = unsupported.find(pids)


def after_dump(pids: Sequence[int]) -> None:
    """Raise if the job had just opened something that CRIU saves, but cannot restore."""
    for finding in unsupported.of_proc_files({pid: processes.descriptors(pid) for pid in pids}):
        raise_if(finding.failure().model_copy(update={"kind": FailureKind.TRANSIENT}))


def _one_of_each(findings: Iterable[unsupported.Finding]) -> list[unsupported.Finding]:
    firsts: dict[str, unsupported.Finding] = {}
    for finding in findings:
        firsts.setdefault(finding.message, finding)
    return list(firsts.values())[:_MOST_REFUSALS]


def _is_being_restored(init: int) -> bool:
    """Whether the init's parent is still CRIU, which unlike a shim is no session leader."""
    with contextlib.suppress(ProcessLookupError):
        if process := processes.look(init):
            return os.getsid(process.parent) != process.parent
    return True


def held_paths(pids: Iterable[int]) -> list[str]:
    """Every path that CRIU will open for these processes, escaped."""
    paths = (path for path in _held(pids) if path[:1] == "/" and not path.endswith(_DELETED))
    return sorted(escape(os.fsencode(path)) for path in paths)


def before_activation(
    pids: Iterable[int], paths_at_dump: Iterable[str], given: Iterable[str] = ()
) -> None:
    """Raise if the processes hold a new path: CRIU reopens as root, and a link could mislead it."""
    expected = {*paths_at_dump, *(escape(os.fsencode(path)) for path in given)}
    if unexpected := sorted(set(held_paths(pids)) - expected):
        names = ", ".join(map(sandbox.outside, unexpected[:5]))
        message = f"on this node, paths that the job had open lead through links to {names}"
        raise Failed("paths_redirected", message)


def _held(pids: Iterable[int]) -> set[str]:
    held = set()
    for pid in pids:
        held |= {processes.working_folder(pid), *processes.open_files(pid)}
        held |= {path for _, path in processes.mappings(pid)}
    return held
