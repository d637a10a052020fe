"""Real CRIU and a fake driver, for the failures that must not be provoked on a real GPU."""

import os
import re
import signal
from pathlib import Path

import pytest

from decamp.events.reports import FailureKind, Phase, Register
from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf, sockets
from support.bench import until
from support.fake_driver import NOT_READY, OS_CALL_FAILED, OUT_OF_MEMORY, FakeDriver
from support.jobs import python
from support.programs import need_criu

SUSPEND = ["Lock", "Checkpoint"]
RESUME = ["Restore", "Unlock"]
FIRST_NAMESPACE_INODE = 0xF0000000


@pytest.fixture
def driver(bench):
    need_criu()
    return FakeDriver(bench.folder / "driver")


@pytest.fixture
def node(bench, driver):
    return bench.start("a", env=driver.env, wrapper=driver.wrapper())


@pytest.fixture
def start(bench, driver, node):
    def start(**job):
        member = bench.member(node, bench.spec(*driver.job(**job), gpus=1), driver.cards[:1])
        member.start()
        bench.await_progress()
        until(lambda: all(b"7a0000000-" in processes.read(p, "maps") for p in member.pids()[1:]))
        return member

    return start


def test_a_job_moves_to_another_gpu_and_is_suspended_before_it_is_killed(bench, driver, start):
    member = start()
    member = member.move(member.node, gpus=driver.cards[1:])
    bench.assert_counted()
    assert (bench.lines()[0].split()[1], bench.lines()[-1].split()[1]) == ("0", "1")
    assert driver.calls() == SUSPEND + RESUME
    assert member.stop().phase is Phase.STOPPED
    assert driver.calls() == SUSPEND + RESUME + SUSPEND


POLLING = """
import ctypes, itertools, sys, threading, time
cuda = ctypes.CDLL(sys.argv[1])
cuda.fakeAllocate(ctypes.c_uint64(1))
for _ in sys.argv[2:]:
    (holder := threading.Thread(target=cuda.fakeHoldHeap)).start()
    holder.join()
for step in itertools.count():
    print(step, cuda.fakeQuery(), flush=True)
    time.sleep(0.001)
"""


def test_a_job_that_polls_its_streams_does_not_run_while_it_is_suspended(bench, driver, node):
    spec = bench.spec(*python(POLLING), driver.library, gpus=1)
    member = bench.member(node, spec, driver.cards[:1]).start()
    bench.await_progress()
    assert member.save().failure is None
    bench.await_progress()
    member = member.move(node)
    bench.assert_counted()
    assert member.stop().phase is Phase.STOPPED


def test_a_thread_that_the_driver_waits_for_goes_on_and_a_sleeping_one_does_not(
    bench, driver, node
):
    spec = bench.spec(*python(POLLING), driver.library, "hold", gpus=1)
    member = bench.member(node, spec, driver.cards[:1]).start()
    pid = member.pids()[1]
    until(lambda: len(processes.threads(pid)) == 3)
    spinning = processes.cpu_ticks(pid) + 5  # By then, the holder has the lock.
    until(lambda: processes.cpu_ticks(pid) > spinning and processes.status(pid)["State"][0] == "S")
    assert member.save().failure is None
    bench.assert_counted()
    assert member.folder.log.read_text().count("waits for a stopped thread") == 1


def test_a_restored_job_claims_no_socket_name_that_cuda_needs_for_another(bench, driver, start):
    first = start()
    image = first.save().image
    replica = bench.member(first.node, first.spec, driver.cards[1:], job="j2")
    replica.start(image)
    listed = Path("/proc/thread-self/net/unix").read_text()
    ours = {
        target
        for each in (first, replica)
        for target in processes.descriptors(each.pids()[1]).values()
    }
    names = re.findall(r"(\d+) @cuda-uvmfd-(\d+)-2@", listed)
    spaces = sorted(int(space) for inode, space in names if f"socket:[{inode}]" in ours)
    assert len(spaces) == 2 and spaces[0] < FIRST_NAMESPACE_INODE <= spaces[1]


def test_cuda_sockets_of_one_pid_in_two_namespaces_stay_two(tmp_path):
    names = [b"\0cuda-uvmfd-%d-2\0" % (FIRST_NAMESPACE_INODE + each) for each in (0, 1, 0)]
    (files := tmp_path / "files.img").write_bytes(bytes(8))
    with protobuf.amending(files) as entries:
        entries += [protobuf.MESSAGES["file"](usk={"name": name}) for name in names]
    sockets.rename_cudas(tmp_path)
    first, second, third = (entry.usk.name for entry in protobuf.read_all(files))
    assert first == third != second and first != names[0]


@pytest.mark.skipif(Path("/dev/nvidia-uvm").exists(), reason="this needs a driver that is unused")
def test_an_executor_has_the_driver_make_its_devices_before_it_takes_a_job(driver, node):
    assert (driver.folder / "initialised").exists()


def test_all_processes_are_locked_before_any_is_suspended(bench, driver, start):
    saved = start(gpu_bytes=1000, processes=3).save()
    assert saved.image.origin.gpu_bytes == 3000
    assert driver.calls() == [call for call in SUSPEND + RESUME for _ in range(3)]
    bench.assert_counted()


def test_heartbeats_carry_usage_and_free_memory(bench, driver, start):
    member = start(gpu_bytes=12345)
    driver.set_free(777)
    # The first of them may have looked at the job before it had its memory.
    beat = until(lambda: [it for it in bench.heartbeats if 777 in it.gpu_free.values()][1:])[0]
    (member_beat,) = beat.members
    assert (member_beat.member, member_beat.usage.gpu_bytes) == (member.id, 12345)
    assert member_beat.usage.host_bytes > 2**20
    assert beat.gpu_free == dict.fromkeys(driver.cards, 777)


@pytest.mark.parametrize(
    ("call", "error", "code", "blame"),
    [
        ("Lock", NOT_READY, "lock_timeout", FailureKind.TRANSIENT),
        ("Checkpoint", OS_CALL_FAILED, "suspend_failed", FailureKind.NODE),
    ],
)
def test_when_one_process_fails_all_are_rolled_back(bench, driver, start, call, error, code, blame):
    member = start(processes=3)
    driver.fail(call, error)
    report = member.save(final=True)
    assert (report.phase, report.image) == (Phase.RUNNING, None)
    assert (report.failure.code, report.failure.kind) == (code, blame)
    assert driver.calls().count("Lock") == driver.calls().count("Unlock")
    member.move(member.node)
    bench.assert_counted()


def test_four_ranks_roll_back_together_and_then_move_to_four_other_gpus(bench):
    need_criu()
    driver = FakeDriver(bench.folder / "driver", cards=8)
    node = bench.start("a", env=driver.env)
    old, new = driver.cards[:4], driver.cards[:3:-1]
    member = bench.member(node, bench.spec(*driver.job(processes=4), gpus=4), old).start()
    until(lambda: sum(b"7a0000000-" in processes.read(p, "maps") for p in member.pids()) == 4)

    def cards():
        return [driver.card_of(pid) for pid in sorted(member.pids(), key=processes.inner_pid)[1:]]

    until(lambda: cards() == old)
    driver.fail("Lock", OS_CALL_FAILED)
    report = member.save(final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "lock_failed")
    rolled_back = ["Lock"] * 3 + ["Unlock"] * 3
    assert driver.calls() == rolled_back
    bench.assert_counted()

    member = member.move(node, gpus=new)
    assert cards() == new
    assert driver.calls() == rolled_back + [call for call in SUSPEND + RESUME for _ in range(4)]
    bench.assert_counted()


@pytest.mark.parametrize("call", SUSPEND)
def test_a_job_that_the_driver_kills_is_broken_and_not_failed(driver, start, call):
    member = start()
    driver.fail(call, OS_CALL_FAILED, kills=True)
    report = member.save(final=True)
    assert (report.phase, report.exit_code) == (Phase.BROKEN, None)
    assert "304" in report.failure.message


def test_a_job_that_cannot_resume_after_a_checkpoint_is_broken_with_its_image(driver, start):
    member = start()
    driver.fail("Restore", OUT_OF_MEMORY)
    report = member.save()
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "gpu_restore_failed")
    assert not member.pids()
    member.bench.member(member.node, member.spec, member.gpus).start(report.image)
    member.bench.assert_counted()


@pytest.mark.parametrize("call", RESUME)
def test_a_failed_gpu_restore_leaves_nothing_alive_and_the_image_good(bench, driver, start, call):
    source = start()
    image = source.save(final=True).image
    target = bench.member(source.node, source.spec, source.gpus)
    target.prepare(image)
    pids = target.pids()
    driver.fail(call, OUT_OF_MEMORY)
    report = target.activate()
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "gpu_restore_failed")
    assert "out of memory" in report.failure.message
    assert not any(map(processes.alive, pids))
    assert driver.calls()[-1] == "Checkpoint"
    bench.member(source.node, source.spec, source.gpus).start(image)
    bench.assert_counted()


def test_too_little_host_memory_is_refused_before_the_job_is_touched(bench, driver, start):
    report = start(gpu_bytes=2**48).save(final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "host_memory")
    assert driver.calls() == []
    bench.assert_counted()


def test_too_little_gpu_memory_is_refused_before_the_restore(bench, driver, start):
    source = start(gpu_bytes=2**20)
    image = source.save(final=True).image
    driver.set_free(2**19)
    report = bench.member(source.node, source.spec, source.gpus).prepare(image)
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "gpu_memory")
    assert report.failure.kind is FailureKind.TRANSIENT


def test_a_gpu_is_not_given_to_two_members_even_across_a_restart(bench, driver, start):
    holder = start()
    holder.node.restart()
    report = bench.member(holder.node, holder.spec, holder.gpus, job="j2").prepare()
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "gpu_busy")
    assert report.failure.kind is FailureKind.TRANSIENT
    holder.stop()
    bench.member(holder.node, holder.spec, holder.gpus, job="j2").start()


def test_a_restored_job_whose_shim_is_killed_is_suspended_before_it_is_ended(driver, start):
    member = start()
    member = member.move(member.node)
    os.kill(member.shim(), signal.SIGKILL)
    member.await_phase(Phase.BROKEN)
    assert driver.calls() == SUSPEND + RESUME + SUSPEND


def test_an_executor_says_registration_again_when_its_gpus_change(bench, driver, node):
    since = len(bench.reports)
    driver.set_cards(1)
    hello = until(lambda: node.said(Register, since))[0]
    assert [gpu.uuid for gpu in hello.info.host.gpus] == driver.cards[:1]


def test_a_cuda_process_that_exits_just_as_a_save_begins_does_not_fail_it(bench, driver, node):
    command = ("sh", "-c", '"$@"; exec sleep 600', "-", *driver.job())
    member = bench.member(node, bench.spec(*command, gpus=1), driver.cards[:1]).start()
    bench.await_progress()
    driver.fail("GetState", OS_CALL_FAILED, kills=True)
    assert member.save().failure is None
    assert driver.calls() == []


def test_a_cuda_process_that_dies_once_it_is_suspended_fails_the_save(bench, driver, node):
    command = ("sh", "-c", '"$@"; exec sleep 600', "-", *driver.job())
    member = bench.member(node, bench.spec(*command, gpus=1), driver.cards[:1]).start()
    bench.await_progress()
    driver.fail("Checkpoint", 0, kills=True)
    assert member.save().image is None
