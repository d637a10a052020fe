"""Adapts restored processes to a processor with more register state than they started on.

glibc's loader saves the vector registers on the stack while it binds a function or allocates
thread-local storage. It measures the room for them once, when the process starts, but XSAVE writes
as much as the present processor has. So the remembered sizes are raised. See docs/processors.md.
"""

import os
import platform
import re
import struct
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.methods.criu import cpuid, protobuf
from decamp.executors.protocol.failures import Failed

_AT_BASE, _AT_ENTRY, _AT_MINSIGSTKSZ = 7, 9, 51
_LOADER = re.compile(rb"/ld-[^/]*\.so[^/]*$")

_TRAMPOLINE = re.compile(
    rb"\x48\x2b\x25(?P<variable>.{4})"  # sub variable(%rip), %rsp
    rb".{0,96}?\xb8(?P<mask>.{4})\x31\xd2"  # mov $mask, %eax; xor %edx, %edx
    rb".{0,96}?\x0f(?P<opcode>[\xae\xc7])\x64\x24(?P<offset>.)",  # xsave[c] offset(%rsp)
    re.DOTALL,
)
_XSAVEC = b"\xc7"
_ANY_XSAVEC = re.compile(rb"\x0f\xc7[\x24\x64\xa4]\x24")

# The trampoline for thread-local storage keeps three registers above the frame's other contents.
_SPILL, _SPILLED_BYTES = b"\x48\x89\x5c\x24\xe8", 24  # mov %rbx, -24(%rsp)
_ALIGNMENT = 64
_STOP_TIMEOUT = 30.0

_TILE_DATA = 8192
"""AMX's share of a signal frame, which only a process that enables AMX needs."""


@dataclass(frozen=True)
class _Trampoline:
    variable: int
    """The address of the variable that holds the trampoline's frame size."""
    needs: int
    """The size that this processor needs."""
    committed: range
    """The instructions at which the frame is made, but the registers are not yet saved."""


def adapt(pids: Iterable[int]) -> None:
    """Make these restored, stopped processes safe on this processor, or raise."""
    if platform.machine() != "x86_64":
        return
    for pid in pids:
        try:
            with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
                _adapt(pid, memory.fileno())
        except OSError as error:
            raise _refusal(pid, f"its memory cannot be changed ({error.strerror})") from error


def check_signal_stacks(pids: Iterable[int], images: Path) -> None:
    """Raise if a signal's frame has outgrown an alternate stack, which cannot be enlarged."""
    now = _signal_frame(os.getpid())
    needed = now - _TILE_DATA if now > _TILE_DATA else now
    for pid in pids:
        if not 0 < (was := _signal_frame(pid)) < needed:
            continue
        for thread in processes.entries(pid, "task"):
            core = protobuf.core(images, processes.inner_pid(int(thread.name)))
            if was <= (size := core.thread_core.sas.ss_size) < needed:
                cause = f"they need a signal stack of {needed} bytes, and it has one of {size}"
                raise _refusal(pid, cause)


def _adapt(pid: int, memory: int) -> None:
    trampolines = list(_trampolines(pid, memory))
    for variable in {each.variable for each in trampolines}:
        # XSAVEC's trampoline and XSAVE's share a variable, and nothing shows which is in use.
        # XSAVE's, which needs more, has enough if the process started with an area like ours.
        users = [each for each in trampolines if each.variable == variable]
        least, most = min(each.needs for each in users), max(each.needs for each in users)
        size = int.from_bytes(os.pread(memory, 8, variable), "little")
        if size == 0:  # It started without XSAVE, or has yet to measure.
            continue
        if size >= (least if _growth(pid) == 0 else most):
            continue
        for counter in _program_counters(pid):
            if any(counter in each.committed and size < each.needs for each in users):
                raise _refusal(pid, "it was saved just as it was about to store them")
        os.pwrite(memory, (most + -most % _ALIGNMENT).to_bytes(8, "little"), variable)


def _trampolines(pid: int, memory: int) -> Iterator[_Trampoline]:
    for span, path in _loader_code(pid):
        code = os.pread(memory, len(span), span.start)
        found = list(_TRAMPOLINE.finditer(code))
        if not found and _LOADER.search(path) and _ANY_XSAVEC.search(code) and _growth(pid):
            raise _refusal(pid, f"decamp does not know how {os.fsdecode(path)} stores them")
        for match in found:
            after_sub = span.start + match.end("variable")
            mask = int.from_bytes(match["mask"], "little")
            area = cpuid.xsave_size(mask, compact=match["opcode"] == _XSAVEC)
            spills = _SPILL in code[match.start() - 16 : match.start()]
            yield _Trampoline(
                variable=after_sub + int.from_bytes(match["variable"], "little", signed=True),
                needs=ord(match["offset"]) + area + _SPILLED_BYTES * spills,
                committed=range(after_sub, span.start + match.end()),
            )


def _loader_code(pid: int) -> list[tuple[range, bytes]]:
    """The executable mappings of its loader, with their path. A static program contains its own."""
    vector = _auxiliary_vector(pid)
    inside = vector.get(_AT_BASE) or vector.get(_AT_ENTRY, 0)
    loader, code = None, []
    for line in processes.read(pid, "maps").split(b"\n"):
        if len(fields := line.split(None, 5)) < 6:
            continue
        span = range(*(int(address, 16) for address in fields[0].split(b"-")))
        if inside in span:
            loader = fields[5]
        if b"x" in fields[1]:
            code.append((span, fields[5]))
    return [(span, path) for span, path in code if path == loader or _LOADER.search(path)]


def _growth(pid: int) -> int | None:
    """By how much the whole XSAVE area is larger here than where the process started."""
    was, now = _signal_frame(pid), _signal_frame(os.getpid())
    return now - was if was and now else None


def _signal_frame(pid: int) -> int:
    """Return the signal frame's size where the process started, or 0 before Linux 5.14."""
    return _auxiliary_vector(pid).get(_AT_MINSIGSTKSZ, 0)


def _auxiliary_vector(pid: int) -> dict[int, int]:
    """What the kernel told the process at its start. CRIU restores it."""
    entries = processes.read(pid, "auxv")
    return dict(struct.iter_unpack("QQ", entries[: len(entries) // 16 * 16]))


def _program_counters(pid: int) -> Iterator[int]:
    give_up = time.monotonic() + _STOP_TIMEOUT
    for thread in processes.entries(pid, "task"):
        while (state := (thread / "syscall").read_text().split()) == ["running"]:
            if time.monotonic() > give_up:
                raise _refusal(pid, "it has not stopped")
            time.sleep(0.001)  # CRIU's stop takes a moment to arrive.
        yield int(state[-1], 16)


def _refusal(pid: int, cause: str) -> Failed:
    name = processes.status(pid).get("Name", "?")
    message = (
        f"process {processes.inner_pid(pid)} ({name}) cannot be adapted to this CPU's registers: "
        f"{cause}; restore it on a CPU like the one that it started on"
    )
    return Failed("cpu_features", message)
