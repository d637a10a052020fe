"""Keeps a container's other processes off the pids that a restore needs."""

import contextlib
import itertools
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path

from decamp.events.reports import FailureKind
from decamp.executors.linux import processes
from decamp.executors.pods import enter
from decamp.executors.protocol.failures import Failed

ENTER = (sys.executable, "-I", "-S", str(Path(enter.__file__).absolute()))

_PATIENCE = 10.0
_LOWEST_REUSED = 300
_FIRST_OF_A_JOB = 1000
"""As in `keeper.c`."""


def skip_low(launcher: int) -> None:
    """Spare the launcher the forks that use these up, which take many seconds on a busy node."""
    _set_last(launcher, _FIRST_OF_A_JOB)


def reserve(launcher: int, wanted: Collection[int]) -> None:
    """Have new processes take the longest run of other pids, and wait until these are free."""
    bounds = sorted({_LOWEST_REUSED, *wanted, int(Path("/proc/sys/kernel/pid_max").read_text())})
    last, _ = max(itertools.pairwise(bounds), key=lambda pair: pair[1] - pair[0])
    if (done := _set_last(launcher, last)).returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise Failed("restore_failed", f"cannot enter the pod's container: {cause}")
    give_up = time.monotonic() + _PATIENCE
    while taken := sorted(_in_use(launcher).intersection(wanted)):
        if time.monotonic() > give_up:
            message = (
                f"another process in the container has the pid {taken[0]}, which the job needs"
            )
            fix = "end any `kubectl exec` in a pod that waits"
            raise Failed("restore_failed", f"{message}; {fix}", FailureKind.TRANSIENT)
        time.sleep(0.05)


def _set_last(launcher: int, pid: int) -> subprocess.CompletedProcess[str]:
    write = ["/bin/sh", "-c", f"echo {pid} >/proc/sys/kernel/ns_last_pid"]
    return subprocess.run([*ENTER, str(launcher), "--", *write], capture_output=True, text=True)


def _in_use(launcher: int) -> set[int]:
    found = set()
    for process in processes.entries(launcher, "root/proc"):
        with contextlib.suppress(OSError):
            if process.name.isdigit():
                found |= {int(thread.name) for thread in (process / "task").iterdir()}
    return found
