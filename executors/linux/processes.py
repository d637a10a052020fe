"""Reads processes from /proc. Any process may vanish between two reads."""

import contextlib
import fcntl
import os
import select
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.init import PR_SET_PDEATHSIG, call
from decamp.executors.linux.libc import open_process

_PROC = Path("/proc")
_READ_SIZE = 2**16
_WIDEST_PIPE = 2**20
_FORKED = 0x40
_CAP_SYS_RESOURCE = 24


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    started: int
    """The start time. With the pid and the boot id, it identifies a process uniquely."""
    dead: bool
    forked: bool
    """Whether the process has not called exec since its fork."""
    group: int = 0
    session: int = 0
    foreground: int = -1
    """The process group that has its terminal, or -1 if it has no terminal."""

    @classmethod
    def parse(cls, stat: bytes) -> "Process":
        fields = stat.rpartition(b")")[2].split()
        # A zombie's other threads may still run, and hold its memory, ports and GPUs.
        dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
        forked = bool(int(fields[6]) & _FORKED)
        pid, control = int(stat.partition(b" ")[0]), (int(fields[at]) for at in (2, 3, 5))
        return cls(pid, int(fields[1]), int(fields[19]), dead, forked, *control)


def read(pid: int, name: str) -> bytes:
    """A file under /proc/PID, or nothing if it cannot be had."""
    try:
        # Few system calls, since each waits for the GIL while a transfer's threads are busy.
        with opened(f"{_PROC}/{pid}/{name}", os.O_RDONLY) as file:
            return b"".join(iter(lambda: os.read(file, _READ_SIZE), b""))
    except OSError:
        return b""


def look(pid: int) -> Process | None:
    stat = read(pid, "stat")
    return Process.parse(stat) if stat else None


def alive(pid: int) -> bool:
    process = look(pid)
    return process is not None and not process.dead


def started_at(pid: int) -> float:
    """Return the Unix time of a process's start, erring a little early, as files' times do."""
    ticks = process.started - 2 if (process := look(pid)) else 0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def exit_code(pid: int) -> int | None:
    """Return the exit code of a process that is dead and not yet reaped, as a shell would."""
    if not (stat := read(pid, "stat")):
        return None
    code = os.waitstatus_to_exitcode(int(stat.rpartition(b")")[2].split()[49]))
    return code if code >= 0 else 128 - code


def remembered(stat_copy: Path) -> int | None:
    """Return the pid in a copy of /proc/PID/stat from this boot, if it is still that process."""
    try:
        was = Process.parse(stat_copy.read_bytes())
    except (OSError, ValueError, IndexError):
        return None
    now = look(was.pid)
    return was.pid if now and now.started == was.started else None


def stats() -> list[Process]:
    seen = (look(int(entry.name)) for entry in os.scandir(_PROC) if entry.name.isdigit())
    return [process for process in seen if process]


def family(root: int | None, among: Sequence[Process] | None = None) -> list[int]:
    """A process and its descendants, parents first, without the dead."""
    if root is None:
        return []
    everyone = stats() if among is None else among
    children = defaultdict(list)
    for process in everyone:
        children[process.parent].append(process)
    found = [process for process in everyone if process.pid == root]
    for process in found:
        found += children.pop(process.pid, [])
    return [process.pid for process in found if not process.dead]


def children(pid: int) -> list[int]:
    """List a process's children, oldest first."""
    found = (process for process in stats() if process.parent == pid and not process.dead)
    return [process.pid for process in sorted(found, key=lambda it: (it.started, it.pid))]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_descendants(subreaper: int) -> None:
    """Kill all of a subreaper's descendants, and wait until they are gone. No orphan escapes."""
    while pids := [pid for pid in family(subreaper) if pid != subreaper]:
        send(pids, signal.SIGKILL)
        time.sleep(0.005)


def die_with_parent() -> None:
    """Have this process killed when its parent dies, so that no helper outlives its shim."""
    call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def renice(pid: int) -> None:
    """Raise the priority of a helper that a job waits for while our threads fill every core."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, -10)


def status(pid: int, thread: int | None = None) -> dict[str, str]:
    text = read(pid, f"task/{thread}/status" if thread else "status").decode(errors="replace")
    pairs = (line.partition(":") for line in text.split("\n"))
    return {name: value.strip() for name, _, value in pairs if name}


def threads(pid: int) -> list[int]:
    return [int(entry.name) for entry in entries(pid, "task")]


def threads_named(pid: int, prefix: bytes) -> list[int]:
    """List the threads whose names start so, except the main one, which has the program's name."""
    others = (thread for thread in threads(pid) if thread != pid)
    return [it for it in others if read(pid, f"task/{it}/comm").startswith(prefix)]


def is_still(pid: int, only: Iterable[int] | None = None) -> bool:
    """Whether all of a process's threads, or all in `only`, have actually stopped or exited."""
    return all(_state(pid, thread) in "TtZX" for thread in only or threads(pid))


def cpu_ticks(pid: int) -> int:
    return sum(map(int, read(pid, "stat").rpartition(b")")[2].split()[11:13]))


def await_still(pid: int, deadline: float) -> None:
    while time.monotonic() < deadline and not is_still(pid):
        time.sleep(0.001)


def await_exit(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError), os.fdopen(open_process(pid)) as process:
        select.select([process], [], [])


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped the process. Traced threads do not show it, and are skipped."""
    states = (_state(pid, thread) for thread in threads(pid))
    return next((state for state in states if state != "t"), "") == "T"


def _state(pid: int, thread: int) -> str:
    return status(pid, thread).get("State", "X")[0]


def may_read_all_limits() -> bool:
    """Whether we have CAP_SYS_RESOURCE, which reads other users' limits. Containers often don't."""
    return bool(int(status(os.getpid())["CapEff"], 16) >> _CAP_SYS_RESOURCE & 1)


def inner_pid(pid: int) -> int:
    """Return a process's pid in its own PID namespace, which a move does not change."""
    return int(status(pid).get("NSpid", str(pid)).split()[-1])


def resident_bytes(pid: int) -> int:
    """Return a process's resident anonymous and shared memory, which an image would hold."""
    fields = status(pid)
    return sum(int(fields.get(name, "0").split()[0]) for name in ("RssAnon", "RssShmem")) * 1024


def entries(pid: int, folder: str) -> list[Path]:
    try:
        return list((_PROC / str(pid) / folder).iterdir())
    except OSError:
        return []


def descriptors(pid: int) -> dict[int, str]:
    targets = {}
    for link in entries(pid, "fd"):
        with contextlib.suppress(OSError):
            targets[int(link.name)] = str(link.readlink())
    return targets


def open_files(pid: int) -> set[str]:
    return set(descriptors(pid).values())


def working_folder(pid: int) -> str:
    try:
        return str((_PROC / str(pid) / "cwd").readlink())
    except OSError:
        return ""


def mappings(pid: int) -> set[tuple[str, str]]:
    """The permissions and path of each mapping that has a name."""
    lines = (os.fsdecode(line).split(None, 5) for line in read(pid, "maps").split(b"\n"))
    return {(fields[1], fields[5]) for fields in lines if len(fields) == 6}


def catches(pid: int, number: int) -> bool:
    return bool(int(status(pid).get("SigCgt", "0"), 16) & _bit(number))


def ignores(pid: int, number: int) -> bool:
    return bool(int(status(pid).get("SigIgn", "0"), 16) & _bit(number))


def widen_output(pid: int) -> None:
    """Make room in a process's output pipes, for a time in which their reader is stopped."""
    for number, target in descriptors(pid).items():
        if number in (1, 2) and target.startswith("pipe:"):
            path, flags = _PROC / str(pid) / f"fd/{number}", os.O_RDONLY | os.O_NONBLOCK
            with contextlib.suppress(OSError), opened(path, flags) as pipe:
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _WIDEST_PIPE)


def blocks(pid: int, number: int) -> bool:
    """Whether all of a process's threads block this signal, and apparently on purpose.

    Shells and libraries block every signal at once around a fork, which does not count.
    """
    tids = threads(pid)
    blocked = [int(status(pid, thread).get("SigBlk", "0"), 16) for thread in tids]
    awaited = [_awaited(pid, thread) for thread in tids]
    if not all((one | other) & _bit(number) for one, other in zip(blocked, awaited, strict=True)):
        return False
    blanket = _bit(signal.SIGSEGV) | _bit(signal.SIGCHLD) | _bit(signal.SIGWINCH)
    selective = any(mask & blanket != blanket for mask in blocked)
    return selective or any(awaited) or "anon_inode:[signalfd]" in open_files(pid)


def _bit(number: int) -> int:
    return 1 << (number - 1)


def _awaited(pid: int, thread: int) -> int:
    """Return the mask that a thread is in `sigwait` for, which the kernel shows as unblocked."""
    if b"sigtimedwait" not in read(pid, f"task/{thread}/wchan"):
        return 0
    try:
        address = int(read(pid, f"task/{thread}/syscall").split()[1], 16)
        with (_PROC / str(pid) / "mem").open("rb", buffering=0) as memory:
            return int.from_bytes(os.pread(memory.fileno(), 8, address), "little")
    except (OSError, IndexError, OverflowError):
        return 0
