"""Making system calls in another process through ptrace, and leaving it as it was. x86-64 only."""

import contextlib
import ctypes
import errno
import os
import platform
import re
import signal
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from decamp.executors.cuda.hugepage_tracer import Registers, ptrace
from decamp.executors.linux import processes

SystemCall = Callable[..., int]
"""Makes a system call from its number and arguments. Returns the result or raises `OSError`."""

_CONT, _GETREGS, _SETREGS, _DETACH, _SYSCALL = 7, 12, 13, 17, 24
_SETOPTIONS, _SEIZE, _INTERRUPT = 0x4200, 0x4206, 0x4207
_GETSIGMASK, _SETSIGMASK, _GET_RSEQ = 0x420A, 0x420B, 0x420F
_TRACESYSGOOD, _EXITKILL, _SUSPEND_SECCOMP = 1, 1 << 20, 1 << 21
_OWN_TRACEES = 0x40000000 | 0x20000000
"""`__WALL | __WNOTHREAD`: the children of the shim's other threads are not reaped."""
_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_SYSCALL_INSTRUCTION = b"\x0f\x05"
_CODE_SEGMENT_64 = 0x33
_VDSO = re.compile(rb"^(\w+)-(\w+) .*\[vdso\]$", re.MULTILINE)
_STOP_TIMEOUT = 2.0


def run_in(pid: int, work: Callable[[SystemCall], None]) -> None:
    """Stop all of a process's threads, and let `work` make system calls in it.

    The tracer is a thread that then ends, which is the only way to let go of a thread that never
    stopped. If the caller is killed while the registers are changed, the process is killed too.
    """

    def trace() -> None:
        with _stopped(pid), _borrowed(pid) as call:
            work(call)

    if platform.machine() != "x86_64":
        raise OSError(errno.ENOSYS, f"that is not possible on {platform.machine()}")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(trace).result()


@contextlib.contextmanager
def _stopped(pid: int) -> Iterator[None]:
    """Stop all of a process's threads for the block. One that a signal had stopped stays so."""
    give_up = time.monotonic() + _STOP_TIMEOUT
    seized: set[int] = set()
    try:
        while new := {int(entry.name) for entry in processes.entries(pid, "task")} - seized:
            for tid in new:
                ptrace(_SEIZE, tid, _TRACESYSGOOD)
                ptrace(_INTERRUPT, tid)
            seized |= new
            while new:
                tid, status = os.waitpid(-1, _OWN_TRACEES | os.WNOHANG)
                if tid and (not os.WIFSTOPPED(status) or _is_event(status)):
                    new.discard(tid)
                elif tid:  # A signal came first. It is delivered, which uses up the interrupt.
                    ptrace(_INTERRUPT, tid)
                    ptrace(_CONT, tid, os.WSTOPSIG(status))
                elif time.monotonic() > give_up:
                    raise OSError(errno.ETIMEDOUT, "it is in a wait that cannot be interrupted")
                else:
                    time.sleep(0.0005)
        yield
    finally:
        for tid in sorted(seized, key=lambda each: each != pid):  # Main first, for signals.
            with contextlib.suppress(ProcessLookupError):
                ptrace(_DETACH, tid)


@contextlib.contextmanager
def _borrowed(tid: int) -> Iterator[SystemCall]:
    """Use a stopped thread for system calls. Signals that arrive meanwhile stay pending."""
    saved, mask, everything = Registers(), ctypes.c_long(), ctypes.c_long(-1)
    ptrace(_GETREGS, tid, ctypes.byref(saved))
    if saved.cs != _CODE_SEGMENT_64:
        raise OSError(errno.ENOEXEC, "it is a 32-bit program")
    instruction = _find_syscall_instruction(tid)
    saved.rip = _address_to_resume_at(tid, saved.rip)

    def call(number: int, *arguments: int) -> int:
        registers = Registers.from_buffer_copy(saved)
        registers.rip, registers.rax, registers.orig_rax = instruction, number, -1
        for name, value in zip(_ARGUMENTS, arguments, strict=False):
            setattr(registers, name, value)
        ptrace(_SETREGS, tid, ctypes.byref(registers))
        for _ in ("entry", "exit"):
            _resume_until(tid, _SYSCALL, _is_system_call)
        ptrace(_GETREGS, tid, ctypes.byref(registers))
        if (result := int(registers.rax)) < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    unfiltered = _SUSPEND_SECCOMP if processes.status(tid).get("Seccomp", "0") != "0" else 0
    try:
        ptrace(_SETOPTIONS, tid, _TRACESYSGOOD | _EXITKILL | unfiltered)
    except PermissionError:
        raise OSError(errno.EPERM, "its seccomp filter cannot be suspended") from None
    ptrace(_GETSIGMASK, tid, ctypes.byref(mask), ctypes.sizeof(mask))
    ptrace(_SETSIGMASK, tid, ctypes.byref(everything), ctypes.sizeof(mask))
    try:
        yield call
    finally:
        # Only from this kind of stop does the kernel restart the call that was interrupted.
        ptrace(_INTERRUPT, tid)
        _resume_until(tid, _CONT, _is_event)
        ptrace(_SETREGS, tid, ctypes.byref(saved))
        ptrace(_SETSIGMASK, tid, ctypes.byref(mask), ctypes.sizeof(mask))


def _resume_until(tid: int, request: int, reached: Callable[[int], bool]) -> None:
    deliver = 0
    while True:
        ptrace(request, tid, deliver)
        _, status = os.waitpid(-1, _OWN_TRACEES)
        if not os.WIFSTOPPED(status):  # Its other threads are stopped, so all have been killed.
            raise ProcessLookupError(errno.ESRCH, "it was killed")
        if reached(status):
            return
        deliver = 0 if _is_event(status) else os.WSTOPSIG(status)
        if deliver not in (0, signal.SIGSTOP):  # All others are blocked, so this is a fault.
            raise OSError(errno.EFAULT, f"a system call in it raised signal {deliver}")


def _is_event(status: int) -> bool:
    return bool(status >> 16)


def _is_system_call(status: int) -> bool:
    return os.WSTOPSIG(status) == signal.SIGTRAP | 0x80


def _find_syscall_instruction(pid: int) -> int:
    """Find a `syscall` instruction in the vDSO, so that none of the process's code is changed."""
    if not (vdso := _VDSO.search(processes.read(pid, "maps"))):
        raise OSError(errno.ENOEXEC, "it has no vDSO")
    start, end = (int(each, 16) for each in vdso.groups())
    return start + _read(pid, start, end - start).index(_SYSCALL_INSTRUCTION)


def _address_to_resume_at(tid: int, address: int) -> int:
    """Return `address`, or the abort handler of the rseq it is in, which the kernel will forget."""
    configuration = (ctypes.c_uint64 * 3)()
    with contextlib.suppress(OSError):  # Before Linux 5.13, it cannot be asked for.
        ptrace(_GET_RSEQ, tid, ctypes.byref(configuration), ctypes.sizeof(configuration))
    if configuration[0] and (sequence := struct.unpack("8xQ", _read(tid, configuration[0], 16))[0]):
        start, length, abort = struct.unpack("8xQQQ", _read(tid, sequence, 32))
        if start <= address < start + length:
            return int(abort)
    return address


def _read(pid: int, address: int, size: int) -> bytes:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
