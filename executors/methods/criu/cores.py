"""Corrections to CRIU's core files, which hold a process's timers and limits."""

import re
from collections.abc import Iterable
from pathlib import Path

from decamp.executors.isolation import limits
from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf

_TIMER = re.compile(rb"^ID: (\d+)\n.*\nnotify: \w+/tid\.(\d+)$", re.M)


def dump_environment(pids: Iterable[int]) -> dict[str, str]:
    """Return the variables that let CRIU get past a timer that signals a main thread.

    CRIU reads that thread's id from uninitialised memory, and gives up on a zero. So its new memory
    is filled with something else, and `aim_timers` corrects the id.
    """
    needed = any(map(_timers_of_main_thread, pids))
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"
    return {"GLIBC_TUNABLES": tunables} if needed else {}


def aim_timers(images: Path, pids: Iterable[int]) -> None:
    """Write the main thread's id into the timers that signal it."""
    for pid in pids:
        if timers := _timers_of_main_thread(pid):
            inner = processes.inner_pid(pid)
            with protobuf.amending(images / f"core-{inner}.img") as (core,):
                for timer in core.tc.timers.posix:
                    if timer.it_id in timers:
                        timer.notify_thread_id = inner


def cap_limits(images: Path) -> None:
    """Lower the job's limits to this executor's. CRIU would exceed those, or fail to."""
    for path in images.glob("core-*.img"):
        with protobuf.amending(path) as (core,):
            for resource, limit in enumerate(core.tc.rlimits.rlimits):
                limit.cur, limit.max = limits.capped(resource, limit.cur, limit.max)


def _timers_of_main_thread(pid: int) -> set[int]:
    aimed = _TIMER.findall(processes.read(pid, "timers"))
    return {int(timer) for timer, thread in aimed if int(thread) == pid}
