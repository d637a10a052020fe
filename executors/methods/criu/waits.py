"""Restarts the sleeps and other waits that a dump has interrupted, on x86-64 only.

CRIU makes such a system call fail with EINTR, both in the job that runs on and in its image. A
program that handles signals expects that of most calls, but not of `sleep`. One that handles none
expects it of no call.
"""

import contextlib
import ctypes
import errno
import os
import platform
import signal
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.linux.init import call
from decamp.executors.methods.criu import protobuf

_INTERRUPTED = -errno.EINTR % 2**64
_RESTART_UNLESS_HANDLED = -514 % 2**64
_GETREGS, _SETREGS, _DETACH, _SEIZE, _INTERRUPT = 12, 13, 17, 0x4206, 0x4207
_ANY_CHILD = 0x40000000

_RESTART_SYSCALL, _FUTEX, _SEMOP = 219, 202, 65
_SLEEPS = {35: ("di", "si"), 230: ("dx", "r10")}
"""nanosleep and clock_nanosleep, with the registers that point to the time asked and left."""
_TIMEOUT_IN_MS = {7: "dx", 232: "r10", 281: "r10"}
"""The register with the timeout, for poll, epoll_wait and epoll_pwait."""
_TIMEOUT_POINTER = {128: "dx", 220: "r10", 441: "r10"} | {it: at[0] for it, at in _SLEEPS.items()}
"""The register that points to the timeout: rt_sigtimedwait, semtimedop, epoll_pwait2, sleeps."""
_FUTEX_COMMAND, _FUTEX_WAIT_UNTIL = 0x7F, 9
_BRIEF = 1.0
"""The longest wait that is restarted in full. Frequent checkpoints could prolong others forever."""
_OF_THE_C_LIBRARY = 0b11 << 31

_Registers = dict[str, int]


def resume(images: Path, pids: Iterable[int]) -> list[int]:
    """Restart the waits of stopped processes. Return the processes that will see one end early."""
    surprised = []
    for pid in pids if platform.machine() == "x86_64" else ():
        handles_signals = int(processes.status(pid).get("SigCgt", "0"), 16) & ~_OF_THE_C_LIBRARY
        for thread, saved in _interrupted(images, pid):
            with contextlib.suppress(OSError):  # It has been killed.
                number = _original_call(pid, saved)
                asked, left = _SLEEPS.get(number, ("", ""))
                if left and saved[left]:
                    _restart(thread, saved, {"orig_ax": number, asked: saved[left]})
                elif handles_signals:
                    continue
                elif _can_start_over(pid, number, saved):
                    _restart(thread, saved, {"orig_ax": number})
                elif number != _FUTEX:  # Its callers expect to be woken for no reason.
                    surprised.append(pid)
    return list(dict.fromkeys(surprised))


def _interrupted(images: Path, pid: int) -> Iterator[tuple[int, _Registers]]:
    for thread in processes.threads(pid):
        record = protobuf.core(images, processes.inner_pid(thread)).thread_info.gpregs
        saved = {name: getattr(record, name) for name in protobuf.REGISTERS}
        native = record.mode in (0, 1)
        if native and saved["ax"] == _INTERRUPTED and saved["orig_ax"] < 2**31:
            yield thread, saved


def _original_call(pid: int, saved: _Registers) -> int:
    """Return the interrupted call's number, read from the code if an earlier stop restarted it."""
    if saved["orig_ax"] == _RESTART_SYSCALL:
        move, number, system_call = _read(pid, saved["ip"] - 7, "<BI2s")
        if (move, system_call) == (0xB8, b"\x0f\x05"):
            return int(number)
    return saved["orig_ax"]


def _can_start_over(pid: int, number: int, saved: _Registers) -> bool:
    if number in _TIMEOUT_IN_MS:  # A negative one is no timeout.
        return ctypes.c_int(saved[_TIMEOUT_IN_MS[number]]).value <= _BRIEF * 1000
    if number in _TIMEOUT_POINTER:
        address = saved[_TIMEOUT_POINTER[number]]
        seconds, nanoseconds = _read(pid, address, "<qq") if address else (0, 0)
        return int(seconds) + int(nanoseconds) / 1e9 <= _BRIEF
    until = number == _FUTEX and saved["si"] & _FUTEX_COMMAND == _FUTEX_WAIT_UNTIL
    return until or number == _SEMOP


def _restart(thread: int, saved: _Registers, changes: _Registers) -> None:
    """Have the kernel make the call again, unless a signal's handler runs first."""
    registers = (ctypes.c_uint64 * len(protobuf.REGISTERS))()
    at = protobuf.REGISTERS.index
    with _traced(thread):
        call("ptrace", _GETREGS, thread, 0, ctypes.addressof(registers))
        if all(registers[at(each)] == saved[each] for each in ("ax", "ip", "sp")):
            for register, value in (changes | {"ax": _RESTART_UNLESS_HANDLED}).items():
                registers[at(register)] = value
            call("ptrace", _SETREGS, thread, 0, ctypes.addressof(registers))


@contextlib.contextmanager
def _traced(thread: int) -> Iterator[None]:
    call("ptrace", _SEIZE, thread, 0, 0)
    call("ptrace", _INTERRUPT, thread, 0, 0)
    # Do not reap an exit, which the shim may need to collect.
    event = os.waitid(os.P_PID, thread, os.WSTOPPED | os.WEXITED | os.WNOWAIT | _ANY_CHILD)
    assert event
    try:
        yield
    finally:
        caught = event.si_status if event.si_status in signal.valid_signals() else 0
        call("ptrace", _DETACH, thread, 0, caught)


def _read(pid: int, address: int, layout: str) -> tuple[int | bytes, ...]:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        return struct.unpack(layout, os.pread(memory.fileno(), struct.calcsize(layout), address))
