"""Real CRIU, the real library and a fake driver: GPU memory goes around the driver's copy."""

import os
import re
import resource
import signal

import pytest

from decamp.events.reports import FailureKind, Phase
from decamp.executors.cuda import library
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.linux import processes
from support.bench import until
from support.fake_driver import CUDA_CALLS, NOT_READY, OS_CALL_FAILED, OUT_OF_MEMORY, FakeDriver
from support.owners import NOBODY, python_for_all
from support.programs import need_criu

MIB = 2**20
TRACKED = (12 + 8 + 8) * MIB

# One thread counts on the GPU and checks every byte. Another copies, allocates and frees all along.
JOB = f"""
{CUDA_CALLS}
import itertools, os, sys, threading, time
start()
noise = os.urandom(5 * MIB)
counter, small = allocate(11 * MIB), allocate(MIB)
segment, handles = map_segment(8 * MIB, 8 * MIB)
held = {{counter + 8: noise, small: noise[:MIB], segment: bytes(9 * MIB) + noise}}
for address, data in held.items():
    write(address, data)

def keep_busy():
    start()
    for turn in itertools.count():
        assert read(segment + 9 * MIB, 9) == noise[:9]
        if turn % 20 == 0:
            call("cuMemFree", allocate(8 * MIB))
        time.sleep(0.0005)

threading.excepthook = lambda error: (sys.excepthook(*error[:3]), os._exit(1))
if "busy" in sys.argv:
    threading.Thread(target=keep_busy, daemon=True).start()
for step in itertools.count():
    assert all(read(address, len(data)) == data for address, data in held.items())
    print(int.from_bytes(read(counter, 8), "little"), flush=True)
    driver.fakeIncrement(ctypes.c_uint64(counter))
    time.sleep(0.02)
"""


@pytest.fixture
def driver(bench):
    need_criu()
    return FakeDriver(bench.folder / "driver")


def start_node(bench, driver, name="a", env=None):
    env = driver.env | (env or {})
    return bench.start(name, env=env, wrapper=driver.wrapper(), gpu_library=True)


def start_job(bench, driver, node, *arguments, **fields):
    usual = {"gpus": 1, "gpu_library": True, "env": driver.env}
    spec = bench.spec(python_for_all(), "-uc", JOB, *arguments, **usual | fields)
    member = bench.member(node, spec, driver.cards[: spec.gpus]).start()
    bench.await_progress()
    return member


def blocks_in(bench, image):
    manifest = transfer.read_manifest(open_store(str(bench.store)), image)
    return sorted(each.size for each in manifest.streams if each.name.startswith("gpu-"))


def copiers(member):
    family = processes.family(member.shim())
    return [pid for pid in family if b"copier_process" in processes.read(pid, "cmdline")]


def test_a_busy_job_of_another_user_is_saved_and_moved_again_and_again(bench, driver):
    # The image holds its own release of the library, so the other node needs none.
    without = bench.patched("isolation.gpu_library", "it.FILE = it.Path('/none')")
    nodes = [start_node(bench, driver), start_node(bench, driver, "b", without)]
    assert "install a C compiler" in nodes[1].output.read_text()
    limits = [("NOFILE", 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1])]
    member = start_job(bench, driver, nodes[0], "busy", owner=NOBODY, limits=limits)
    for turn in (1, 0, 1):
        saved = member.save()
        assert saved.failure is None and not copiers(member)
        assert sum(blocks_in(bench, saved.image)) in (TRACKED, TRACKED + 8 * MIB)
        assert saved.image.origin.gpu_bytes >= TRACKED
        bench.await_progress()
        member = member.move(nodes[turn], gpus=[driver.cards[turn]])
        bench.assert_counted()
    assert re.search(rb"Max open files +64 ", processes.read(member.pids()[1], "limits"))
    assert member.stop().phase is Phase.STOPPED
    assert driver.calls()[-1] == "Checkpoint"


def test_a_failure_anywhere_in_a_save_gives_the_job_its_memory_back(bench, driver):
    member = start_job(bench, driver, start_node(bench, driver))
    driver.fail("Export", OS_CALL_FAILED, after=1)
    assert blocks_in(bench, member.save().image) == []  # The driver's copy has stood in.
    for call, code, failure in [
        ("Unmap", OS_CALL_FAILED, "library_failed"),
        ("Release", OS_CALL_FAILED, "library_failed"),
        ("Lock", NOT_READY, "lock_timeout"),
        ("Unlock", OS_CALL_FAILED, "lock_failed"),
        ("Checkpoint", OUT_OF_MEMORY, "suspend_failed"),
        ("Read", OS_CALL_FAILED, "gpu_copy_failed"),
        ("Read", "crash", "gpu_copy_failed"),
    ]:
        driver.fail(call, 1 if code == "crash" else code, kills=code == "crash")
        report = member.save(final=True)
        assert (report.phase, report.failure.code) == (Phase.RUNNING, failure), call
        bench.assert_counted()
        assert not copiers(member)
    driver.fail("Lock", NOT_READY, after=2)  # By then, the blocks have been detached.
    assert member.save().failure.code == "lock_timeout"
    bench.assert_counted()
    # A stopped thread that has been handed the driver's lock runs on for a moment.
    driver.fail("Lock", NOT_READY, after=1)
    # With no room on the GPU for the copier, it starts once the driver has made some.
    driver.fail("HostRegister", OUT_OF_MEMORY)
    member.move(member.node)
    bench.assert_counted()


def test_a_restore_that_cannot_fill_its_blocks_never_runs_and_may_be_tried_again(bench, driver):
    node = start_node(bench, driver)
    member = start_job(bench, driver, node)
    image, lines = member.save(final=True).image, bench.lines()
    for call in ("Create", "Write", "Zero"):
        driver.fail(call, OUT_OF_MEMORY)
        report = bench.member(node, member.spec, member.gpus).prepare(image)
        assert (report.phase, report.failure.kind) == (Phase.BROKEN, FailureKind.TRANSIENT)
        assert "out of memory" in report.failure.message and bench.lines() == lines
    bench.member(node, member.spec, member.gpus).start(image)
    bench.assert_counted()


def test_blocks_need_no_host_memory_and_the_engine_is_told_of_them(bench, driver):
    env = bench.patched("linux.inventory", f"it.host_free = lambda _: {10 * MIB}")
    node = start_node(bench, driver, env=env)
    member = start_job(bench, driver, node)
    until(lambda: [it.usage.block_bytes for it in bench.heartbeats[-1].members] == [TRACKED])
    driver.fail("Export", OS_CALL_FAILED)
    assert member.save().failure.code == "host_memory"
    assert blocks_in(bench, member.save().image) == [8 * MIB, 8 * MIB, 12 * MIB]
    member.stop()

    without = start_job(bench, driver, node, gpu_library=False)
    assert not library.Library.find(without.pids()[1])
    assert without.save().failure.code == "host_memory"
    without.stop()
    several = start_job(bench, driver, node, gpus=2)
    assert b"libdecamp" not in processes.read(several.pids()[1], "maps")


def test_a_job_that_was_stopped_is_moved_and_stays_stopped(bench, driver):
    member = start_job(bench, driver, start_node(bench, driver))
    os.kill(member.pids()[1], signal.SIGSTOP)
    until(lambda: processes.is_stopped(member.pids()[1]))
    member = member.move(member.node)
    until(lambda: processes.is_stopped(member.pids()[1]))  # Let go by ptrace, it wakes to stop.
    os.kill(member.pids()[1], signal.SIGCONT)
    bench.assert_counted()


def test_a_node_gives_the_library_only_once_a_test_move_with_it_has_worked(bench, driver):
    driver.fail("Export", OS_CALL_FAILED)
    node = start_node(bench, driver)
    assert "a test move with the library failed" in node.output.read_text()
    assert node.info.host.criu
    member = start_job(bench, driver, node)
    assert blocks_in(bench, member.save().image) == []
    member.stop()

    for _ in range(2):
        node.restart()
    assert node.output.read_text().count("with the library for GPU memory worked") == 1
    assert library.Library.find(start_job(bench, driver, node).pids()[1]).tracked_bytes == TRACKED
