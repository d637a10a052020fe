"""Detects and queries the scheduler that started this process. Only Slurm can be queried."""

import os
import re
import secrets
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio

from decamp.errors import DecampError
from decamp.events.model import MAX_MEMBERS
from decamp.executors.linux import processes

_TIMEOUT = 10.0
_SCONTROL = ("/bin/sh", "-c", "trap '' TERM USR1; exec scontrol \"$@\"", "sh")
"""Slurm signals all of a job's processes, even the command that has asked for its requeue."""
_SLURM_ALLOCATED = ("RUNNING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")

AllocationState = Literal["running", "preempted", "timed_out", "dismissed"]
"""`dismissed` means ended permanently. Slurm does not say whether the job's owner did that."""


@dataclass(frozen=True)
class Term:
    state: AllocationState = "running"
    end: float | None = None
    """When the allocation ends, unless it is already ending."""
    requeued: bool = False
    submitted: float | None = None
    """The submit time, in a first allocation only. Older records are another job's with this id."""


@dataclass(frozen=True)
class Step:
    """The wrappers that the scheduler has started together, and this one's place among them."""

    size: int = 1
    rank: int = 0
    id: str = ""
    hosts: tuple[str, ...] = ()
    """The names by which the others may reach this task's node."""


class Scheduler:
    """The default scheduler: one that only sends signals, or no scheduler at all."""

    grace = 120.0
    keeps_home = True
    """Whether the next allocation will see this one's home folder."""
    kills = False
    """Whether a SIGTERM that `look` does not explain is followed by a SIGKILL."""

    def __init__(self) -> None:
        self.name: str | None = None
        """The default name for a job that the user did not name."""
        self.submission = secrets.token_hex(8)
        """An id shared by all the allocations that result from one submission."""
        self.attempt = self.submission
        """An id of this allocation."""
        self.step = Step()

    async def look(self) -> Term | None:
        return None

    async def requeue(self) -> bool:
        """Requeue the job, and return whether it is now queued. Raise DecampError if refused."""
        return False


class Pod(Scheduler):
    grace = 30.0
    keeps_home = False
    kills = True

    def __init__(self) -> None:
        super().__init__()
        self.name = socket.gethostname()
        # The kubelet mounts /etc/hosts from a folder that is named by the pod's UID.
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
        uid = re.search(r"/pods/([0-9a-f-]{32,36})/", mounts)
        self.submission = uid[1] if uid else self.name
        if first := processes.look(1):  # A container that is restarted has a new first process.
            self.attempt = str(first.started)


class Slurm(Scheduler):
    def __init__(self, job: str) -> None:
        self._job = job
        # One task of an array has the array's own id, by which all of them would be requeued.
        array, task = (os.environ.get(f"SLURM_ARRAY_{each}_ID") for each in ("JOB", "TASK"))
        self._task = f"{array}_{task}" if array and task else job
        self._restarts = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        self.name = f"slurm-{job}"
        self.submission = f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{job}"
        self.attempt = str(self._restarts)
        self.step = _slurm_step(f"{self.submission}/{self.attempt}")

    async def look(self) -> Term | None:
        try:
            return read_term(
                await _scontrol("-o", "show", "job", self._job), self._job, self._restarts
            )
        except DecampError:
            return None

    async def requeue(self) -> bool:
        # Slurm would requeue even a cancelled job, so check its state first.
        if (term := await self.look()) is None:
            raise DecampError(f"`scontrol show job {self._job}` gives no answer")
        if term.state == "dismissed":
            return False
        if not term.requeued:
            await _scontrol("requeue", self._task)
        return True


def detect() -> Scheduler:
    if job := os.environ.get("SLURM_JOB_ID"):
        return Slurm(job)
    return Pod() if "KUBERNETES_SERVICE_HOST" in os.environ else Scheduler()


def _slurm_step(allocation: str) -> Step:
    env = os.environ
    size, rank = env.get("SLURM_STEP_NUM_TASKS", "1"), env.get("SLURM_PROCID", "")
    # `srun --pty` gives only its first task a terminal, in which a person runs what they like.
    if size == "1" or ("SLURM_PTY_PORT" in env and os.isatty(0)) or _is_batch_step():
        return Step()
    if not (size.isdecimal() and rank.isdecimal() and int(rank) < int(size)):
        raise DecampError(
            f"SLURM_PROCID={rank} is not a task of SLURM_STEP_NUM_TASKS={size}; start the tasks "
            "with srun, or unset SLURM_STEP_NUM_TASKS"
        )
    if int(size) > MAX_MEMBERS:
        raise DecampError(
            f"this step has {size} tasks, and a job may have {MAX_MEMBERS}; use "
            "--ntasks-per-node=1, and let a launcher such as torchrun start each node's ranks"
        )
    # The last is srun's own address, for a cluster in which the nodes' names do not resolve.
    hosts = (socket.gethostname(), *map(env.get, ("SLURMD_NODENAME", "SLURM_LAUNCH_NODE_IPADDR")))
    step = f"{allocation}/{env.get('SLURM_STEP_ID')}"
    return Step(int(size), int(rank), step, tuple(dict.fromkeys(filter(None, hosts))))


def _is_batch_step() -> bool:
    """A batch script inherits the variables of any step from which it was submitted."""
    pid = os.environ.get("SLURM_TASK_PID", "")
    task = processes.look(int(pid)) if pid.isdecimal() else None
    return task is not None and b".batch]" in processes.read(task.parent, "cmdline")


def read_term(shown: str, job: str, restarts: int) -> Term | None:
    """Parse `scontrol -o show job`. The id of an array's last task lists all of its tasks."""
    line = next((each for each in shown.splitlines() if each.startswith(f"JobId={job} ")), "")
    fields = dict(reversed(re.findall(r" (\w+)=(\S*)", line.partition(" UserId=")[2])))
    if "JobState" not in fields:
        return None
    times = {key: int(it) for key, it in fields.items() if it.isdecimal()}
    if int(fields.get("Restarts") or 0) > restarts:
        return Term("preempted", requeued=True)
    if fields["JobState"] in _SLURM_ALLOCATED:
        state: AllocationState = "preempted" if "PreemptTime" in times else "running"
        submitted = None if restarts else times.get("SubmitTime")
        return Term(state, times.get("EndTime"), submitted=submitted)
    # While this process runs, the job shows as COMPLETING however it ended.
    return Term("timed_out" if fields.get("Reason") == "TimeLimit" else "dismissed")


async def _scontrol(*arguments: str) -> str:
    env = {name: it for name, it in os.environ.items() if not name.startswith("SCONTROL_")}
    try:
        with anyio.fail_after(_TIMEOUT):
            done = await anyio.run_process(
                [*_SCONTROL, *arguments],
                stdin=subprocess.DEVNULL,
                env=env | {"SLURM_TIME_FORMAT": "%s"},
                check=False,
            )
    except OSError as error:
        raise DecampError(f"scontrol: {error.strerror or 'no answer'}") from None
    if done.returncode:
        raise DecampError(f"scontrol: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout.decode(errors="replace")
