"""For how long a member has been idle. What cannot be measured counts as activity."""

import errno
import logging
import math
import os
import time
from collections.abc import Sequence

from decamp.events.model import JobSpec
from decamp.events.reports import Phase
from decamp.executors.agent.held_port import BINDINGS, Binding
from decamp.executors.linux import processes
from decamp.executors.linux.socket_table import SocketTables
from decamp.executors.linux.traffic import Traffic
from decamp.executors.state.member_dir import MemberFolder, replace

log = logging.getLogger(__name__)

CPU_RATE, CPU_BURST = 0.02, 0.1
"""In CPU seconds: what an idle job may use each second, and how far it may get ahead of that."""
IO_RATE, IO_BURST = 8 * 1024, 64 * 1024
"""The same in bytes read and written."""
AFTER_A_SAVE = 2.0
"""The seconds for which a save's effects still show, as in the GPU's utilisation."""

_TICKS = os.sysconf("SC_CLK_TCK")
_IO_COUNTERS = (b"rchar:", b"wchar:", b"read_bytes:")
"""The last of these shows what is read through a mapping."""


class _Allowance:
    """Judges a running total in the same way, however often it is read."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._total, self._ahead = math.inf, 0.0  # The first reading exceeds it.

    def is_exceeded(self, total: float, seconds: float) -> bool:
        # The total falls when a process ends unreaped, whose last work is then unknown.
        used, self._total = abs(total - self._total), total
        ahead = max(0.0, self._ahead + used - self._rate * seconds)
        self._ahead = 0.0 if ahead > self._burst else ahead
        return ahead > self._burst


class ActivityWatch:
    def __init__(self, folder: MemberFolder) -> None:
        self._folder = folder
        self._cpu, self._io = _Allowance(CPU_RATE, CPU_BURST), _Allowance(IO_RATE, IO_BURST)
        self._traffic = Traffic()
        self._bindings: tuple[Binding, ...] = ()
        self._idle_time = 0.0
        self._looked = time.monotonic()
        self._status: tuple[Phase, int] | None = None
        self._saved = -AFTER_A_SAVE
        self._complaint = ""

    def look(
        self,
        spec: JobSpec | None,
        pids: Sequence[int],
        tables: SocketTables,
        gpu_samples: Sequence[Sequence[int]],
    ) -> float:
        """Return the idle time, given each GPU's utilisation since the last call. It blocks."""
        since, self._looked = self._looked, time.monotonic()
        try:
            was, self._status = self._status, self._read_status()
            if not (spec and pids) or self._status[0] in (Phase.PREPARING, Phase.PREPARED):
                self._status, self._idle_time = None, 0.0
                return 0.0
            works, talks = self._measure(spec, pids, tables, gpu_samples, self._looked - since)
            if was and not (was == self._status == self._read_status() and was[0] is Phase.RUNNING):
                self._saved = self._looked
        except OSError as error:
            self._complain(error.strerror or str(error))
            self._idle_time = 0.0
            return 0.0
        # A save uses the job's CPU and GPU, and its hooks may call the job. That cannot be told
        # from the job's own work, so the time neither counts as idle nor resets the count.
        excused = since < self._saved + AFTER_A_SAVE
        has_hooks = bool(spec.pre_stop or spec.post_ready)
        if was is None or (works and not excused) or (talks and not (excused and has_hooks)):
            self._idle_time = 0.0
        elif not (works or talks):
            self._idle_time += self._looked - since
        return self._idle_time

    def close(self) -> None:
        self._traffic.close()

    def _read_status(self) -> tuple[Phase, int]:
        """From the disk, since the agent may not have heard yet that a save has begun."""
        record = self._folder.read_record()
        return record.phase, record.answered

    def _measure(
        self,
        spec: JobSpec,
        pids: Sequence[int],
        tables: SocketTables,
        samples: Sequence[Sequence[int]],
        seconds: float,
    ) -> tuple[bool, bool]:
        """Return whether the job has worked, and whether it has talked to others."""
        computes = self._cpu.is_exceeded(sum(map(_cpu_seconds, pids)), seconds)
        reads = self._io.is_exceeded(sum(map(_io_bytes, pids)), seconds)
        talks = self._traffic.has_flowed(pids, tables)
        if spec.server and spec.server.port:
            self._note_bindings(spec, spec.server.port)
        if not all(samples):
            raise OSError(errno.ENODATA, "the driver does not give its GPU's utilisation")
        is_frozen = processes.is_stopped(pids[0])  # As when its lease has lapsed.
        return computes or reads or is_frozen or any(map(any, samples)), talks

    def _note_bindings(self, spec: JobSpec, port: int) -> None:
        """Record where the job listens. Raise OSError if a request could not wake it."""
        if spec.addresses:
            raise OSError(errno.ENOTSUP, "the node cannot hold a port on the job's own address")
        at_port = (each for each in self._traffic.listening if each.local[1] == port)
        if not (bindings := tuple(sorted(set(map(Binding.of, at_port))))):
            raise OSError(errno.ENOTCONN, f"it does not listen on its port, {port}")
        if bindings != self._bindings:
            replace(self._folder.listening, BINDINGS.dump_json(bindings))
            self._bindings = bindings

    def _complain(self, cause: str) -> None:
        if cause != self._complaint:
            self._complaint, member = cause, self._folder.member
            log.info("member %s cannot count as idle: %s", member, cause, extra={"uid": member.job})


def _cpu_seconds(pid: int) -> float:
    """With those of the children that it has reaped, as `_io_bytes` is too."""
    return sum(map(int, processes.read(pid, "stat").rpartition(b")")[2].split()[11:15])) / _TICKS


def _io_bytes(pid: int) -> int:
    if not (counters := processes.read(pid, "io")) and processes.alive(pid):
        raise OSError(errno.EACCES, "the /proc/PID/io of one of its processes cannot be read")
    lines = map(bytes.split, counters.splitlines())
    return sum(int(count) for name, count in lines if name in _IO_COUNTERS)
