"""Processes that started with a smaller XSAVE area than this processor's.

These programs shrink glibc's record of the size themselves. `fleet/test_second_machine.py` has one
that really started on another processor.
"""

import contextlib
import os
import platform
import signal
import subprocess
from pathlib import Path

import pytest

from decamp.events.reports import Phase
from decamp.executors.linux import processes
from decamp.executors.methods.criu import xsave
from decamp.executors.protocol.failures import Failed
from support import wide
from support.bench import until
from support.jobs import python
from support.programs import missing, need_criu, program

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="XSAVE is x86-64's")

# The trampoline's first instructions, with a stop after it has made its frame.
_STOPS_IN_A_TRAMPOLINE = """
    .globl _start
_start:
    mov $1, %eax; mov $1, %edi; lea ready(%rip), %rsi; mov $6, %edx; syscall
    and $-64, %rsp
    sub size(%rip), %rsp
    mov $34, %eax; syscall  # pause
    mov $0xee, %eax; xor %edx, %edx
    xsave 64(%rsp)
    .data
ready: .ascii "ready\\n"
size: .quad 640
"""

_HAS_A_SIGNAL_STACK = """
import ctypes, struct, time
stack = ctypes.create_string_buffer(20000)
description = struct.pack("PiN", ctypes.addressof(stack), 0, 20000)
assert not ctypes.CDLL(None).sigaltstack(description, None)
print("ready")
time.sleep(600)
"""


@contextlib.contextmanager
def stopped(command, folder):
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            until(lambda: processes.status(process.pid)["State"][0] == "S")
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            yield process
        finally:
            process.kill()


def computes_right(command, folder, adapt):
    with stopped(command, folder) as process:
        adapt([process.pid])
        (folder / "go").touch()
        process.send_signal(signal.SIGCONT)
        said = process.stdout.read()
        (folder / "go").unlink()
        return said == "right\n"


def under_newest_glibc(*command):
    """`decamp setup` brings the glibc of Debian's testing suite along with CRIU."""
    folder = Path(program("criu")).resolve().parent
    if not (loader := folder / "ld-linux-x86-64.so.2").exists():
        missing("this CRIU is not the one that `decamp setup` fetches")
    return (loader, "--library-path", folder, *command)


@pytest.mark.parametrize("kind", ["dynamic", "static", "newest", "newest-tls"])
def test_a_process_that_a_larger_area_would_corrupt_computes_right_once_adapted(tmp_path, kind):
    command = (*wide.build(tmp_path, static=kind == "static", tls="tls" in kind), "shrink")
    if "newest" in kind:
        command = under_newest_glibc(*command)
    assert not computes_right(command, tmp_path, adapt=lambda _: None)
    assert computes_right(command, tmp_path, xsave.adapt)


def test_a_process_that_started_on_this_processor_is_not_written_to(tmp_path, monkeypatch):
    command = wide.build(tmp_path)
    monkeypatch.delattr(os, "pwrite")
    assert computes_right(command, tmp_path, xsave.adapt)
    assert computes_right(under_newest_glibc(*command), tmp_path, xsave.adapt)


def test_a_thread_that_has_already_made_too_small_a_frame_is_refused(tmp_path):
    gcc = (program("gcc"), "-static", "-nostdlib", "-o", tmp_path / "caught", "-xassembler", "-")
    subprocess.run(gcc, input=_STOPS_IN_A_TRAMPOLINE, text=True, check=True)
    with stopped([tmp_path / "caught"], tmp_path) as process, pytest.raises(Failed) as caught:
        xsave.adapt([process.pid])
    assert caught.value.failure.code == "cpu_features"
    assert f"process {process.pid} (caught)" in caught.value.failure.message


def test_a_restore_adapts_the_job(bench, pair):
    a, b = pair
    member = bench.member(a, bench.spec(*wide.build(bench.folder), "shrink")).start()
    until(lambda: bench.log.read_text() == "ready\n")
    member = member.move(b)
    (bench.folder / "go").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 0
    assert bench.log.read_text() == "ready\nright\n"


def test_a_signal_stack_that_the_targets_registers_would_overflow_is_refused(bench):
    need_criu()
    larger = "it._signal_frame = lambda pid: 40000 if pid == it.os.getpid() else 2000"
    a, b = bench.start("a"), bench.start("b", env=bench.patched("methods.criu.xsave", larger))
    member = bench.member(a, bench.spec(*python(_HAS_A_SIGNAL_STACK))).start()
    until(bench.lines)
    image = member.save(final=True).image
    failure = bench.member(b, member.spec).prepare(image).failure
    assert failure.code == "cpu_features" and "has one of 20000" in failure.message
    bench.member(a, member.spec).start(image)
