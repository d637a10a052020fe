"""Finds whoever would take an adopted process's disappearance for its end.

The executor cannot do this, since only here is it known who asks.
"""

import itertools
import os
import re
import signal
from collections.abc import Mapping

from decamp.executors.linux import processes
from decamp.executors.linux.processes import Process
from decamp.executors.methods.adoption.checks import named

_SCHEDULERS = {"SLURM_JOB_ID": "Slurm", "PBS_JOBID": "PBS", "LSB_JOBID": "LSF"}
_REAPERS = ("systemd", "tini", "dumb-init", "catatonit", "init")
"""Programs that inherit orphans, as pid 1 does, and do nothing when one ends."""
_SHELLS = ("bash", "sh", "dash", "ash", "zsh", "ksh", "mksh", "fish", "tcsh", "csh")
_TAKE_A_FILE = ("--rcfile", "--init-file")
_SERVICE = re.compile(rb"^\d+:(?:name=systemd)?:.*/([^/\n]+\.service)$", re.MULTILINE)
_WAITS = re.compile(rb"do_wait|sigsuspend")


def objection(process: Process, env: Mapping[str, str]) -> str | None:
    """Say who would be misled, and what to do about it."""
    for variable, scheduler in _SCHEDULERS.items():
        if env.get(variable) not in (None, os.environ.get(variable)):
            return (
                f"it belongs to {scheduler} job {env[variable]}, which would end or be requeued "
                "without it; start it there with `decamp exec`"
            )
    if unit := _service_of(process):
        return (
            f"it is the main process of {unit}, which systemd may start again beside it; "
            "stop that service, and start the program with `decamp run`"
        )
    parent = processes.look(process.parent)
    if parent is None:
        return "its parent cannot be seen from here, and may be waiting for it"
    if _has_inherited(parent, process) or _is_asking(parent):
        return None
    if _is_interactive(parent):
        # A shell keeps the terminal for itself only at its prompt and in `wait`.
        if parent.foreground == parent.group and _WAITS.search(processes.read(parent.pid, "wchan")):
            return f"its shell, {named(parent.pid)}, waits for it; press Ctrl-C there to end `wait`"
        if process.foreground == process.group:
            return "it runs in the foreground of its terminal; press Ctrl-Z there and type `bg`"
        return None
    return (
        f"its parent, {named(parent.pid)}, would take it for killed, and might go on to its next "
        f"step or start it again; adopt {parent.pid} instead, or end that process alone first"
    )


def _service_of(process: Process) -> str | None:
    """Name the unit that it is the oldest process of. Others, as of sshd, were only born there."""
    if not (unit := _SERVICE.search(processes.read(process.pid, "cgroup"))):
        return None
    age = (process.started, process.pid)
    older = (each.pid for each in processes.stats() if (each.started, each.pid) < age)
    if any(unit[0] in processes.read(pid, "cgroup").splitlines() for pid in older):
        return None
    return os.fsdecode(unit[1])


def _has_inherited(parent: Process, process: Process) -> bool:
    """Whether it is an orphan. What a container's first process starts is in that one's session."""
    reaps = parent.pid == 1 or processes.status(parent.pid).get("Name") in _REAPERS
    # A session that began outside our PID namespace shows as 0, and tells nothing.
    return reaps and (parent.session != process.session or not parent.session)


def _is_asking(parent: Process) -> bool:
    """Whether the parent is this program or a script that runs it, and so knows what happens."""
    return (
        parent.pid != 1
        and parent.session == os.getsid(0)
        and (os.getpid() in processes.family(parent.pid))
    )


def _is_interactive(shell: Process) -> bool:
    """Whether it is a shell with job control that reads commands from its terminal."""
    words = [os.fsdecode(it) for it in processes.read(shell.pid, "cmdline").split(b"\0")[:-1]]
    arguments = itertools.pairwise(words)
    has_script = any(not it.startswith("-") and last not in _TAKE_A_FILE for last, it in arguments)
    is_shell = processes.status(shell.pid).get("Name") in _SHELLS
    controls_jobs = shell.foreground > 0 and processes.ignores(shell.pid, signal.SIGTSTP)
    return is_shell and controls_jobs and not has_script
