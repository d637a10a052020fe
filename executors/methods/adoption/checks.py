"""Why some running processes cannot be adopted. Nothing here touches them."""

import contextlib
import fcntl
import os
import re
import termios
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from decamp.events.model import Owner
from decamp.events.reports import FailureKind
from decamp.executors.isolation import sandbox
from decamp.executors.linux import processes
from decamp.executors.linux.libc import copy_descriptor
from decamp.executors.methods.criu import unsupported
from decamp.executors.protocol.failures import Failed

_TERMINAL = re.compile(r"/dev/(pts/\d+|tty\w*|console)( \(deleted\))?")
_EXCLUSIVE_LOCK = re.compile(rb"^lock:.* WRITE ", re.MULTILINE)
_OWN_TERMINAL = re.compile(rb"^tty-index:\s*(\d+)", re.MULTILINE)
_TO_A_FILE = "start it with its output in a file, as `nohup` does"
_INSTEAD = "start it with `decamp run`"


def refusal(message: str) -> Failed:
    return Failed("cannot_adopt", message, FailureKind.JOB)


def named(pid: int) -> str:
    return f"{processes.status(pid).get('Name', 'a process')} (pid {processes.inner_pid(pid)})"


def of_rights(pids: Sequence[int], owner: Owner) -> Iterator[str]:
    """Require exactly the owner's ids, since its hooks and restores will have those."""
    for pid in pids:
        for status in filter(None, (processes.status(pid, it) for it in processes.threads(pid))):
            users, groups, more = (
                set(map(int, status[it].split())) for it in ("Uid", "Gid", "Groups")
            )
            if users != {owner.uid}:
                other = min(users - {owner.uid})
                yield (
                    f"{named(pid)} runs as user {other}, not as {owner.uid}; only a process's own "
                    "user can adopt it, and not while a set-id program runs in its tree"
                )
            elif groups != {owner.gid} or more | groups != {owner.gid, *owner.groups}:
                yield f"{named(pid)} has other groups than the job would have; {_INSTEAD}"
            elif owner.uid and (int(status["CapPrm"], 16) or _is_protected(pid, status)):
                yield f"{named(pid)} has privileges, or memory that its user may not read"


def of_confinement(pids: Sequence[int], home: Mapping[str, Path]) -> Iterator[str]:
    """`home` has the executor's namespaces."""
    if os.getpid() in pids:
        yield "its tree holds the executor itself; adopt the program that you mean to move"
    may_gain = processes.status(os.getpid()).get("NoNewPrivs") == "0"
    for pid in pids:
        root, spaces = _link(pid, "root"), unsupported.namespaces(pid)
        if root == str(sandbox.ROOT):
            yield f"{named(pid)} is part of a decamp job already; see `decamp status`"
        elif other := [kind for kind, it in spaces.items() if it != home.get(kind)]:
            yield (
                f"{named(pid)} is in a container, or in other namespaces than the executor "
                f"({', '.join(other)}); run an executor beside it, or {_INSTEAD}"
            )
        # Landlock's rules need this flag. They cannot be read, and a restore would shed them.
        elif root not in ("/", "") or (may_gain and processes.status(pid).get("NoNewPrivs") == "1"):
            yield f"{named(pid)} is confined by a chroot or a sandbox, which it would leave"
        elif int(processes.status(pid).get("TracerPid", "0")):
            yield f"{named(pid)} is traced; detach the debugger or tracer"
        elif (process := processes.look(pid)) and not process.session:
            yield (
                f"{named(pid)} belongs to a session that began outside this container, which "
                f"CRIU cannot save; start it with `setsid`, or {_INSTEAD}"
            )


def of_descriptors(pids: Sequence[int], owner: Owner) -> Iterator[str]:
    """Find what the processes hold that a copy of them could not have."""
    held = {pid: processes.descriptors(pid) for pid in pids}
    outside, terminals = held_outside(pids), _own_terminals(held)
    for pid, descriptors in held.items():
        for fd, target in descriptors.items():
            if _TERMINAL.fullmatch(target) and target not in terminals:
                if fd or _is_in_foreground(pid):
                    yield f"{named(pid)} uses the terminal {target}; {_TO_A_FILE}"
            elif target in outside and _is_pipe(pid, fd):
                yield (
                    f"{named(pid)} shares a pipe with {named(outside[target])}, which is not in "
                    f"its tree; adopt a parent of both, or {_TO_A_FILE}"
                )
            elif _is_unread_named_pipe(pid, fd):  # CRIU would write its data into it once more.
                yield f"{named(pid)} has not yet read what is in the pipe {target}; try again later"
            elif target.startswith("socket:") and pid == pids[0] and fd in (0, 1, 2):
                yield f"{named(pid)} has a socket for its input or output; {_TO_A_FILE}"
            elif _EXCLUSIVE_LOCK.search(processes.read(pid, f"fdinfo/{fd}")):
                yield (
                    f"{named(pid)} holds an exclusive lock on {target}, which another program "
                    "could take meanwhile; adopt it once it has released that"
                )
    for finding in unsupported.find(pids, sandboxed=False):
        yield finding.failure().message.partition("; ")[0]  # Its remedy is for `decamp run`.
    if kind := _system_v(pids, owner):
        yield (
            f"it may use System V {kind}, which would stay behind; "
            "if `ipcs` shows only those of other programs, remove them or wait until they end"
        )


def held_outside(pids: Sequence[int]) -> dict[str, int]:
    """Return one other process for each thing that other processes have open."""
    others = (each.pid for each in processes.stats() if each.pid not in (*pids, os.getpid()))
    return {target: pid for pid in others for target in processes.open_files(pid)}


def outside_terminals(pids: Sequence[int]) -> list[int]:
    """List the processes whose input is a terminal that they have not made themselves."""
    held = {pid: processes.descriptors(pid) for pid in pids}
    own, inputs = _own_terminals(held), {pid: it.get(0, "") for pid, it in held.items()}
    return [pid for pid, it in inputs.items() if _TERMINAL.fullmatch(it) and it not in own]


def _own_terminals(held: Mapping[int, Mapping[int, str]]) -> set[str]:
    masters = (
        processes.read(pid, f"fdinfo/{fd}")
        for pid, descriptors in held.items()
        for fd, target in descriptors.items()
        if target.endswith("/ptmx")
    )
    return {f"/dev/pts/{int(index)}" for it in masters for index in _OWN_TERMINAL.findall(it)}


def _is_pipe(pid: int, fd: int) -> bool:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/fd/{fd}").is_fifo()
    return False


def _is_unread_named_pipe(pid: int, fd: int) -> bool:
    """Whether a pipe has data, and a name by which the copy would open the very same pipe."""
    path = _link(pid, f"fd/{fd}")
    if path.startswith("/") and _is_pipe(pid, fd):
        with contextlib.suppress(OSError), os.fdopen(copy_descriptor(pid, fd), "rb", 0) as pipe:
            unread = fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))
            return any(unread) and os.fstat(pipe.fileno()).st_nlink > 0
    return False


def _is_in_foreground(pid: int) -> bool:
    """Whether a process may read its terminal. One in the background would be stopped for it."""
    process = processes.look(pid)
    return bool(process and process.group == process.foreground)


def _is_protected(pid: int, status: Mapping[str, str]) -> bool:
    """Whether a process is not dumpable, as after a set-id program. /proc then gives it to root."""
    with contextlib.suppress(OSError):
        return "VmSize" in status and Path(f"/proc/{pid}/mem").stat().st_uid == 0
    return False


def _system_v(pids: Sequence[int], owner: Owner) -> str | None:
    """Look for objects that the processes use. Only for memory does the kernel say who does."""
    if any(path.startswith("/SYSV") for pid in pids for _, path in processes.mappings(pid)):
        return "shared memory"
    since = processes.started_at(pids[0])
    for name, kind in (("sem", "semaphores"), ("msg", "message queues")):
        with contextlib.suppress(OSError):
            titles, *rows = map(str.split, Path("/proc/sysvipc", name).read_text().splitlines())
            for row in (dict(zip(titles, each, strict=False)) for each in rows):
                if int(row["cuid"]) == owner.uid and int(row["ctime"]) >= int(since):
                    return kind
    return None


def _link(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return str(Path(f"/proc/{pid}/{name}").readlink())
    return ""
