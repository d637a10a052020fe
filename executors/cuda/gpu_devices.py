"""Which of a job's processes hold the GPU's devices, and releasing those that were inherited.

The driver closes the devices only in a process that has started CUDA, and CRIU cannot dump them.
Children inherit them, but CUDA never uses an inherited descriptor or mapping.

To tell what was inherited, each open device is marked with the oldest process that holds it, by
`F_SETOWN`. All copies of a descriptor share that mark, it outlasts the opener's own copy, and it
has no effect, because the driver sends no SIGIO.
"""

import contextlib
import fcntl
import mmap
import os
import signal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from decamp.executors.cuda import tracee
from decamp.executors.isolation import sandbox
from decamp.executors.linux import processes
from decamp.executors.linux.libc import copy_descriptor

_PREFIX = "/dev/nvidia"
_SYS_CLOSE, _SYS_MMAP, _SYS_FCNTL, _SYS_EVENTFD2, _SYS_DUP3 = 3, 9, 72, 290, 292
_PROT_NONE, _MAP_FIXED, _MAP_NORESERVE = 0, 0x10, 0x4000
_RESERVATION = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED | _MAP_NORESERVE


@dataclass
class Holder:
    pid: int
    opened: bool = False
    """Whether the process opened or mapped a device itself. True if that is uncertain."""
    descriptors: list[int] = field(default_factory=list)
    """The device descriptors that the process inherited."""
    mappings: list[range] = field(default_factory=list)


def holders(pids: Iterable[int]) -> list[Holder]:
    """Return the processes that hold a GPU device, and mark the devices that have no mark yet."""
    oldest_first = sorted(filter(None, map(processes.look, pids)), key=lambda it: it.started)
    looked = map(_look, oldest_first)
    return [each for each in looked if each.opened or each.descriptors or each.mappings]


def describe(pid: int) -> str:
    """List a process's descriptors and mappings of devices, for a log."""
    numbers = {it: path for it, path in processes.descriptors(pid).items() if _is_device(path)}
    return f"descriptors {numbers}, mappings {[(hex(it.start), len(it)) for it in _mappings(pid)]}"


def release(pid: int) -> None:
    """Replace a process's inherited GPU descriptors and mappings with placeholders."""

    def replace(call: tracee.SystemCall) -> None:
        for holder in holders([pid]):  # Check again, now that the process is stopped.
            if not holder.opened:
                _replace(holder, call)

    tracee.run_in(pid, replace)


def _replace(holder: Holder, call: tracee.SystemCall) -> None:
    # Unlike /dev/null, an eventfd needs no path in the process's memory, and never polls readable.
    placeholder = call(_SYS_EVENTFD2, 0, os.EFD_NONBLOCK)
    try:
        for number in holder.descriptors:
            closes_on_exec = call(_SYS_FCNTL, number, fcntl.F_GETFD) & fcntl.FD_CLOEXEC
            call(_SYS_DUP3, placeholder, number, os.O_CLOEXEC if closes_on_exec else 0)
    finally:
        call(_SYS_CLOSE, placeholder)
    for addresses in holder.mappings:  # A read would fault, and so never gives a wrong value.
        call(_SYS_MMAP, addresses.start, len(addresses), _PROT_NONE, _RESERVATION, -1, 0)


def _look(process: processes.Process) -> Holder:
    holder = Holder(process.pid, mappings=list(_mappings(process.pid)))
    holder.opened = bool(holder.mappings) and not process.forked
    for number, path in processes.descriptors(process.pid).items():
        if _is_device(path):
            try:
                opener = _find_opener(process.pid, number)
            except PermissionError:
                opener = process.pid
            except OSError:  # It has just closed the descriptor, or exited.
                continue
            if opener == process.pid:
                holder.opened = True
            elif opener is not None:
                holder.descriptors.append(number)
    return holder


def _find_opener(pid: int, number: int) -> int | None:
    """Mark a device if it has no mark, and return its opener: 0 if that has exited."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, copy := copy_descriptor(pid, number))
        if not _is_device(os.readlink(f"/proc/self/fd/{copy}")):  # noqa: PTH115
            return None  # The number has been reused, and a socket's owner does matter.
        if not fcntl.fcntl(copy, fcntl.F_GETSIG):  # Unlike the owner, this survives its exit.
            fcntl.fcntl(copy, fcntl.F_SETOWN, pid)
            fcntl.fcntl(copy, fcntl.F_SETSIG, signal.SIGIO)
        return fcntl.fcntl(copy, fcntl.F_GETOWN)


def _mappings(pid: int) -> Iterator[range]:
    for line in processes.read(pid, "maps").splitlines():
        if _PREFIX.encode() in line and _is_device(os.fsdecode(line.split(None, 5)[5])):
            start, end = line.split()[0].split(b"-")
            yield range(int(start, 16), int(end, 16))


def _is_device(path: str) -> bool:
    return sandbox.outside(path).startswith(_PREFIX)
