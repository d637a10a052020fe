"""Corrections to CRIU's core files, which hold a process's timers and limits."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from decamp.executors.isolation import limits
from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf

_TASK, _TIMERS, _LIMITS = 3, 7, 8
_POSIX_TIMER, _TIMER_ID, _NOTIFIED_THREAD = 4, 1, 11
_LIMIT, _SOFT, _HARD = 1, 1, 2
_TIMER = re.compile(rb"^ID: (\d+)\n.*\nnotify: \w+/tid\.(\d+)$", re.M)


def dump_environment(pids: Iterable[int]) -> dict[str, str]:
    """Return the variables that let CRIU get past a timer that signals a main thread.

    It reads that thread's id from memory that it has not yet written, and gives up on a zero.
    So its new memory is filled with something else, and `aim_timers` puts the id right.
    """
    needed = any(map(_timers_of_main_thread, pids))
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"
    return {"GLIBC_TUNABLES": tunables} if needed else {}


def aim_timers(images: Path, pids: Iterable[int]) -> None:
    """Write the main thread's id into the timers that signal it."""
    for pid in pids:
        if timers := _timers_of_main_thread(pid):
            inner = processes.inner_pid(pid)
            _amend(images / f"core-{inner}.img", _TIMERS, partial(_aimed, timers, inner))


def cap_limits(images: Path) -> None:
    """Lower the job's limits to this executor's. CRIU would exceed those, or fail to."""
    for core in images.glob("core-*.img"):
        _amend(core, _LIMITS, _capped)


def _timers_of_main_thread(pid: int) -> set[int]:
    aimed = _TIMER.findall(processes.read(pid, "timers"))
    return {int(timer) for timer, thread in aimed if int(thread) == pid}


def _amend(path: Path, number: int, change: Callable[[bytes], bytes]) -> None:
    core = protobuf.read(path)
    task = protobuf.part(core, _TASK)
    if (old := protobuf.part(task, number)) and (new := change(old)) != old:
        protobuf.write(path, protobuf.replace(core, _TASK, protobuf.replace(task, number, new)))


def _aimed(ids: set[int], thread: int, timers: bytes) -> bytes:
    parts = []
    for number, timer, encoded in protobuf.fields(timers):
        assert isinstance(timer, bytes)
        if number == _POSIX_TIMER and protobuf.numbers(timer)[_TIMER_ID] in ids:
            encoded = protobuf.field(number, protobuf.replace(timer, _NOTIFIED_THREAD, thread))
        parts.append(encoded)
    return b"".join(parts)


def _capped(all_limits: bytes) -> bytes:
    parts = []
    for resource, (_, limit, _) in enumerate(protobuf.fields(all_limits)):
        assert isinstance(limit, bytes)
        was = protobuf.numbers(limit)
        soft, hard = limits.capped(resource, was[_SOFT], was[_HARD])
        pair = protobuf.field(_SOFT, soft) + protobuf.field(_HARD, hard)
        parts.append(protobuf.field(_LIMIT, pair))
    return b"".join(parts)
