"""The memory that travels beside CRIU, with real CRIU."""

import ctypes
import hashlib
import mmap
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from decamp.events.commands import Save
from decamp.events.reports import FailureKind, Phase
from decamp.executors.cuda import hugepage_tracer
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.linux import processes
from decamp.executors.methods.criu import memory
from decamp.executors.shim import saving
from support.bench import until
from support.jobs import python
from support.programs import need_criu, program
from support.slow_disk import SlowDisk

MIB = 2**20
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86-64")

PRELUDE = """
import ctypes, itertools, mmap, os, signal, struct, time
libc, MIB = ctypes.CDLL(None), 2**20
def mapping(size, filled=True, flags=mmap.MAP_PRIVATE):
    made = mmap.mmap(-1, size, flags)
    made.write(os.urandom(size * filled))
    return made
def at(made, offset=0):
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(made)) + offset)
"""

VARIED = """
inherited, common = mapping(6 * MIB), mapping(2 * MIB, flags=mmap.MAP_SHARED)
if not os.fork():
    inherited[MIB : 3 * MIB] = os.urandom(2 * MIB)
dense, guarded = mapping(9 * MIB + 4096), mapping(12 * MIB)
dense[: 5 * MIB] = bytes(5 * MIB)
libc.mprotect(at(guarded, 2 * MIB), 2 * MIB, mmap.PROT_READ)
libc.mprotect(at(guarded, 6 * MIB), 2 * MIB, 0)
libc.munmap(at(guarded, 10 * MIB), 4096)
sparse = mapping(64 * MIB, filled=False)
sparse.madvise(mmap.MADV_NOHUGEPAGE)
sparse[4096 : 3 * MIB] = os.urandom(3 * MIB - 4096)
sparse[40 * MIB] = 1 + sum(sparse[50 * MIB : 53 * MIB])
os.write(1, b"%d %d\\n" % (at(sparse).value, at(inherited).value))
libc.pause()
"""

RESTLESS = """
block = mapping(16 * MIB)
stack = mapping(4 * MIB)
libc.sigaltstack(struct.pack("PiN", at(stack).value, 0, 4 * MIB), None)
signal.signal(signal.SIGUSR1, lambda *_: None)
for step in itertools.count():
    block[::4096] = marks = bytes([step % 256]) * (len(block) // 4096)
    os.write(1, b"%d\\n" % step); time.sleep(0.005)
    assert block[::4096] == marks
"""


def job(bench, source, *arguments):
    # Without glibc's rseq area, the kernel writes nowhere in a job that sleeps.
    env = {"GLIBC_TUNABLES": "glibc.pthread.rseq=0"}
    return bench.spec(*python(PRELUDE + source), *arguments, env=env)


def contents(pid):
    """Every page of every mapping, with its protection, read by another way than decamp's."""
    found = {}
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as mem:
        for line in processes.read(pid, "maps").decode().splitlines():
            span, protection, *_, name = line.split()
            start, end = (int(each, 16) for each in span.split("-"))
            for page in range(start, end, mmap.PAGESIZE) if not name.startswith("[v") else ():
                try:
                    data = os.pread(mem.fileno(), mmap.PAGESIZE, page)
                except OSError:  # Past the end of its file.
                    data = b""
                found[page] = protection, hashlib.md5(data).digest()
    return found


def pages(pid, start, size):
    """For each page, whether it is resident in this process alone."""
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        entries = os.pread(pagemap.fileno(), size // 4096 * 8, start // 4096 * 8)
    return [top & 0x81 == 0x81 for top in entries[7::8]]


def bytes_in_ranges(bench, image):
    streams = transfer.read_manifest(open_store(str(bench.store)), image).streams
    return sum(stream.size for stream in streams if stream.kind == "range")


@pytest.mark.parametrize("final", [True, False], ids=["move", "checkpoint"])
def test_every_page_comes_back_as_it_was_untouched_or_shared_or_protected(bench, pair, final):
    a, b = pair
    source = bench.member(a, job(bench, VARIED)).start()
    until(lambda: len(bench.lines()) == 2)
    pids = source.pids()[1:]
    until(lambda: all(processes.status(pid)["State"][0] == "S" for pid in pids))
    sparse, inherited = map(int, bench.lines()[0].split())

    def look(pids):
        return [(contents(pid), pages(pid, inherited, 6 * MIB)) for pid in pids]

    before = look(pids)
    image = source.save(final=final).image
    source.stop()
    assert bytes_in_ranges(bench, image) > 40 * MIB
    target = bench.member(b, source.spec)
    assert target.prepare(image).failure is None
    pids = target.pids()[1:]
    assert [sum(pages(pid, sparse, 64 * MIB)) for pid in pids] == [3 * MIB // 4096] * 2
    assert look(pids) == before


def test_a_job_that_is_signalled_and_woken_throughout_a_move_comes_back_whole(bench, pair):
    a, b = pair
    source = bench.member(a, job(bench, RESTLESS)).start()
    bench.await_progress()
    pid, order = source.pids()[1], source.send(Save, method="criu", final=False)

    def pester():
        processes.send([pid], signal.SIGCONT)
        return source.reports()[-1].answered == order.serial

    until(pester)
    if failure := (saved := source.answer(order)).failure:
        assert failure.kind is FailureKind.TRANSIENT and "task interruption" in failure.message
        saved = source.save()
    assert saved.image, saved.failure
    source.stop()
    member = bench.member(b, source.spec).start(saved.image)
    bench.await_progress()
    bench.log.write_text("")
    pid, order = member.pids()[1], member.send(Save, method="criu", final=True)
    until(lambda: processes.send([pid], signal.SIGUSR1) or not processes.alive(pid))
    bench.member(a, source.spec).start(member.answer(order).image)
    bench.await_progress()
    steps = list(map(int, bench.lines()))
    assert steps == list(range(steps[0], steps[-1] + 1))


def test_what_the_kernel_tells_a_restored_thread_is_not_written_over():
    block = mmap.mmap(-1, 4096)
    start = ctypes.addressof(ctypes.c_char.from_buffer(block))
    spared = [range(start + 2, start + 4), range(start + 5, start + 9)]
    sink = memory.Range(os.getpid(), 1, start, 12, spared)
    sink.write(0, memoryview(bytearray(b"abcdef")))
    sink.write(6, memoryview(bytearray(b"ghijkl")))
    assert block[:13] == b"ab\0\0e\0\0\0\0jkl\0"


@x86_only
def test_a_thread_whose_rseq_area_lies_in_a_range_is_told_the_truth_after_a_move(bench, pair):
    a, b = pair
    source = """
block = mapping(8 * MIB)
block[4 * MIB : 4 * MIB + 32] = bytes(32)
print(libc.syscall(334, at(block, 4 * MIB), 32, 0, 0x53053053), at(block, 4 * MIB).value)
libc.pause()
"""
    member = bench.member(a, job(bench, source)).start()
    status, address = map(int, until(bench.lines)[0].split())
    assert status == 0
    pid = member.pids()[1]
    until(lambda: processes.status(pid)["State"][0] == "S")
    with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as mem:
        os.pwrite(mem.fileno(), b"stale", address + 27)  # Padding, which no kernel writes yet.
    with Path(f"/proc/{member.move(b).pids()[1]}/mem").open("rb", buffering=0) as mem:
        area = os.pread(mem.fileno(), 40, address)
    assert area[28:32] == bytes(4) and area[32:] != bytes(8)


def test_a_checkpoint_of_mostly_unchanged_memory_stores_little(bench, pair):
    source = """
blocks = [mapping(80 * MIB)]
signal.signal(signal.SIGUSR1, lambda *_: None)
while True:
    print("ready"); signal.pause()
    blocks[0][: 4 * MIB] = os.urandom(4 * MIB)
    blocks.append(mapping(MIB + 4096))  # A neighbour, with which the kernel merges it.
"""
    member = bench.member(pair[0], job(bench, source)).start()
    until(bench.lines)
    first = member.save().image
    until(lambda: processes.status(member.pids()[1])["State"][0] == "S")
    os.kill(member.pids()[1], signal.SIGUSR1)
    until(lambda: len(bench.lines()) > 1)
    second = member.answer(member.send(Save, method="criu", final=False, base=first)).image
    assert second.stored < first.stored / 5


def test_an_unknown_criu_copies_all_memory_itself_and_the_report_says_so(bench):
    need_criu()
    (wrapper := bench.folder / "bin/criu").parent.mkdir()
    script = f'[ "$1" = --version ] && exec echo Version: 9.0; exec {program("criu")} "$@"'
    wrapper.write_text(f"#!/bin/sh\n{script}\n")
    wrapper.chmod(0o755)
    node = bench.start("a", env={"PATH": f"{wrapper.parent}:{os.environ['PATH']}"})
    member = bench.member(node, job(bench, RESTLESS)).start()
    bench.await_progress()
    saved = member.save(final=True)
    assert "not 9.0" in saved.remark
    assert bytes_in_ranges(bench, saved.image) == 0
    bench.member(node, member.spec).start(saved.image)
    bench.assert_counted()


@pytest.fixture
def disk(bench):
    need_criu()
    return SlowDisk(bench.folder / "disk")


@pytest.fixture
def member(bench, disk):
    member = bench.member(bench.start("a", env=disk.env), job(bench, RESTLESS)).start()
    bench.await_progress()
    return member


def test_a_job_runs_while_its_checkpoint_is_uploaded(bench, disk, member):
    with disk.held():
        order = member.send(Save, method="criu", final=False)
        until(disk.waiting.exists)
        captured_by = len(bench.lines())
        bench.await_progress()
        assert member.reports()[-1].answered < order.serial
    saved = member.answer(order)
    assert "behind" in saved.laps
    member.stop()
    before = len(bench.lines())
    bench.member(member.node, member.spec).start(saved.image)
    bench.await_progress()
    assert int(bench.lines()[before]) <= captured_by


def test_a_checkpoint_made_final_during_its_upload_captures_the_job_anew(bench, disk, member):
    with disk.held():
        order = member.send(Save, method="criu", final=False)
        until(disk.waiting.exists)
        bench.await_progress()
        member.send(Save, method="criu", final=True, serial=order.serial)
        until(lambda: member.folder.wants_final(order))
        time.sleep(saving._LOOK_EVERY)  # Or the rest of the upload could end before its next look.
    saved = member.answer(order)
    assert (saved.phase, saved.image.final) == (Phase.SAVED, True)
    bench.member(member.node, member.spec).start(saved.image)
    bench.assert_counted()


def test_a_stop_does_not_wait_for_an_upload_during_which_criu_holds_the_job(bench, disk):
    threaded = "import threading; threading.Thread(target=libc.pause).start()" + RESTLESS
    member = bench.member(bench.start("a", env=disk.env), job(bench, threaded)).start()
    bench.await_progress()
    pids = member.pids()
    with disk.held():
        member.send(Save, method="criu", final=True)
        until(disk.waiting.exists)
        assert processes.status(pids[1])["TracerPid"] != "0"
        assert member.stop().phase is Phase.STOPPED
    assert not any(map(processes.alive, pids))


@x86_only
def test_a_traced_thread_gets_a_populated_mapping_of_huge_pages_and_runs_on():
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no huge pages")
    source = f"""
input()
made = mapping({hugepage_tracer.LEAST} + 4096, False, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
print(at(made).value)
input()
print(made[:] == bytes(len(made)))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(python(PRELUDE + source), **pipes) as target:
        with subprocess.Popen(
            [sys.executable, hugepage_tracer.__file__, str(target.pid)], **pipes
        ) as tracer:
            tracer.stdout.read()
            target.stdin.write(b"\n")
            start = int(target.stdout.readline())
            tracer.terminate()
        described = processes.read(target.pid, "smaps").partition(b"\n%x-" % start)[2]
        assert b" hg" in described.partition(b"VmFlags:")[2].partition(b"\n")[0]
        assert all(pages(target.pid, start, hugepage_tracer.LEAST + 4096))
        assert target.communicate(b"\n")[0] == b"True\n"
