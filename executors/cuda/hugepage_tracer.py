"""The process that makes the driver's staging buffer quickly, while a CUDA process is suspended.

The driver copies GPU memory into one new mapping, which it has the kernel fill with small pages on
one thread. That takes longer than the copy. So this traces the driver's thread, and turns that one
call into a mapping of huge pages, faulted in on every core. The host and the job stay as they are.

It runs as a script under `python -I -S`, on x86-64. It closes its output once it is tracing, and
lets go on SIGTERM.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import signal
import sys
import threading

LEAST = 64 * 1024**2

_HUGE_PAGE = 2 * 1024**2
_POPULATED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
_MADV_POPULATE_WRITE = 23
_SYS_MMAP, _SYS_MADVISE = 9, 28
_SYSCALL_INSTRUCTION = 2
_GETREGS, _SETREGS, _SYSCALL = 12, 13, 24
_SEIZE, _INTERRUPT, _GETSIGMASK, _SETSIGMASK = 0x4206, 0x4207, 0x420A, 0x420B
_TRACESYSGOOD = 1
_ALL_THREADS = 0x40000000
_WAKERS = {signal.SIGCHLD, signal.SIGTERM}
_REGISTERS = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


class Registers(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in _REGISTERS.split())


def ptrace(request: int, tid: int, data: object = 0, address: int = 0) -> None:
    if _libc.ptrace(request, tid, address, data) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _Thread:
    """A traced thread. When we exit, the kernel lets it go on."""

    def __init__(self, tid: int) -> None:
        self.tid = tid
        self._ptrace(_SEIZE, _TRACESYSGOOD)
        self._ptrace(_INTERRUPT)

    def await_call(self, *, may_quit: bool = False) -> Registers:
        """Wait until the thread enters or leaves a system call, and return its registers."""
        while True:
            stopped, status = os.waitpid(self.tid, _ALL_THREADS | (os.WNOHANG if may_quit else 0))
            if not stopped:
                if signal.sigwait(_WAKERS) == signal.SIGTERM:
                    sys.exit()
            elif os.WSTOPSIG(status) == signal.SIGTRAP | 0x80:
                registers = Registers()
                self._ptrace(_GETREGS, ctypes.byref(registers))
                return registers
            else:
                is_event = status >> 16
                self.go_on(deliver=0 if is_event else os.WSTOPSIG(status))

    def go_on(self, registers: Registers | None = None, deliver: int = 0) -> None:
        if registers:
            self.set(registers)
        self._ptrace(_SYSCALL, deliver)

    def set(self, registers: Registers) -> None:
        self._ptrace(_SETREGS, ctypes.byref(registers))

    def advise(self, after: Registers, advice: int) -> None:
        """Make the thread call madvise on its new mapping. A failure only costs speed."""
        mask, everything = ctypes.c_long(), ctypes.c_long(-1)
        self._ptrace(_GETSIGMASK, ctypes.byref(mask), ctypes.sizeof(mask))
        self._ptrace(_SETSIGMASK, ctypes.byref(everything), ctypes.sizeof(mask))
        call = Registers.from_buffer_copy(after)
        call.rip -= _SYSCALL_INSTRUCTION
        call.rax, call.rdi, call.rdx = _SYS_MADVISE, after.rax, advice
        self.go_on(call)
        self.await_call()
        self.go_on()
        self.await_call()
        self.set(after)
        self._ptrace(_SETSIGMASK, ctypes.byref(mask), ctypes.sizeof(mask))

    def _ptrace(self, request: int, data: object = 0, address: int = 0) -> None:
        ptrace(request, self.tid, data, address)


def _makes_buffer(call: Registers) -> bool:
    entering = call.orig_rax == _SYS_MMAP and call.rax == -errno.ENOSYS
    writable = call.rdx & mmap.PROT_WRITE
    return bool(entering and writable and call.r10 & _POPULATED == _POPULATED and call.rsi >= LEAST)


def _make_buffer(thread: _Thread, call: Registers) -> None:
    call.r10 &= ~mmap.MAP_POPULATE
    thread.go_on(call)
    made = thread.await_call()
    made.r10 |= mmap.MAP_POPULATE
    thread.set(made)
    if made.rax > 0:
        thread.advise(made, mmap.MADV_HUGEPAGE)
        _touch(thread.tid, range(made.rax, made.rax + made.rsi, _HUGE_PAGE))
        thread.advise(made, _MADV_POPULATE_WRITE)  # Fill what got no huge page.


def _touch(tid: int, addresses: range) -> None:
    def touch(share: range) -> None:
        with contextlib.suppress(OSError), open(f"/proc/{tid}/mem", "wb", 0) as memory:  # noqa: PTH123
            for address in share:
                os.pwrite(memory.fileno(), b"\0", address)

    cores = len(os.sched_getaffinity(0))
    each = len(addresses) // cores + 1
    shares = (addresses[first : first + each] for first in range(0, len(addresses), each))
    threads = [threading.Thread(target=touch, args=(share,)) for share in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def main(tid: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAKERS)
    thread = _Thread(tid)
    os.close(1)
    while True:
        if _makes_buffer(call := thread.await_call(may_quit=True)):
            _make_buffer(thread, call)
        thread.go_on()


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except OSError as error:
        sys.exit(f"the driver's staging buffer gets no huge pages: {error.strerror}")
