"""Children that hold the GPU's devices, with real CRIU and a fake driver that has device files."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from decamp.events.reports import Phase
from decamp.executors.cuda import tracee
from decamp.executors.linux import processes
from support.bench import until
from support.fake_driver import FakeDriver
from support.jobs import python
from support.owners import NOBODY, python_for_all
from support.programs import need_criu

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="this needs x86-64")

# Each step goes through a worker that lives on, one that is forked for it, and a helper program.
LOADERS = """
import ctypes, itertools, os, signal, subprocess, sys, threading, time
cuda = ctypes.CDLL(sys.argv[1])
cuda.fakeAllocate(ctypes.c_uint64(1))
asks, answers = os.pipe(), os.pipe()
def fork(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
def serve():
    threading.Thread(target=time.sleep, args=(600,)).start()
    while True:
        os.write(answers[1], os.read(asks[0], 99))
fork(serve)
os.kill(fork(lambda: time.sleep(600)), signal.SIGSTOP)
helper = subprocess.Popen(["cat"], stdin=-1, stdout=-1, bufsize=0, close_fds=False)
for step in itertools.count():
    cuda.fakeCompute()
    os.write(asks[1], b"%d" % step)
    helper.stdin.write(os.read(answers[0], 99))
    assert os.waitpid(fork(lambda: time.sleep(0.01)), 0)[1] == 0
    print(int(helper.stdout.read(99)), flush=True)
"""

LATE = """
import ctypes, os, subprocess, sys, time
cuda = ctypes.CDLL(sys.argv[1])
if len(sys.argv) == 2:
    cuda.fakeAllocate(ctypes.c_uint64(1))
    children = [[*sys.orig_argv, when] for when in (".", "go")]
    [each.wait() for each in [subprocess.Popen(words, close_fds=False) for words in children]]
print("waiting", flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.01)
cuda.fakeAllocate(ctypes.c_uint64(1))
print("started on", cuda.fakeCompute(), flush=True)
time.sleep(600)
"""

MONITOR = """
import ctypes, os, sys, time
ctypes.CDLL(sys.argv[1]).fakeAllocate(ctypes.c_uint64(1))
if not os.fork():
    ctypes.CDLL(None).prctl(15, b"monitor")
    os.open("/dev/nvidiactl", os.O_RDWR)
    print("open", flush=True)
    while not os.path.exists("finish"):
        time.sleep(0.01)
    os._exit(0)
os.wait()
time.sleep(600)
"""


@pytest.fixture
def driver(bench):
    need_criu()
    return FakeDriver(bench.folder / "driver")


@pytest.fixture
def nodes(bench, driver):
    return bench.start("a", "b", env=driver.env, wrapper=driver.wrapper())


def devices(pid):
    """Its devices' descriptors, each with whether it closes on exec."""
    held = (fd for fd, path in processes.descriptors(pid).items() if "/dev/nvidia" in path)
    return {fd: closes_on_exec(pid, fd) for fd in held}


def closes_on_exec(pid, fd):
    return bool(int(processes.read(pid, f"fdinfo/{fd}").split()[3], 8) & os.O_CLOEXEC)


def test_workers_and_helpers_are_released_and_compute_on_through_saves(bench, driver, nodes):
    spec = bench.spec(python_for_all(), "-c", LOADERS, driver.library, gpus=1, owner=NOBODY)
    member = bench.member(nodes[0], spec, driver.cards[:1]).start()
    bench.await_progress()
    children = sorted(member.pids(), key=processes.inner_pid)[2:5]
    held = {pid: devices(pid) for pid in children}
    assert [sorted(each.values()) for each in held.values()] == [[False, True]] * 2 + [[False]]
    assert b"/dev/nvidia" in processes.read(children[0], "maps")
    heard = len(bench.heartbeats)
    until(lambda: bench.heartbeats[heard + 3 :])
    assert not any(each.usage.refusals for beat in bench.heartbeats for each in beat.members)

    assert member.save().failure is None
    for pid, descriptors in held.items():
        assert not devices(pid) and b"/dev/nvidia" not in processes.read(pid, "maps")
        assert {fd: closes_on_exec(pid, fd) for fd in descriptors} == descriptors
    for node, card in zip(nodes[::-1], driver.cards[::-1], strict=True):
        bench.await_progress()
        member = member.move(node, gpus=[card])
    bench.assert_counted()


def test_children_that_start_cuda_before_and_after_a_move_use_the_present_gpu(bench, driver, nodes):
    spec = bench.spec(*python(LATE), driver.library, gpus=1)
    member = bench.member(nodes[0], spec, driver.cards[:1]).start()
    until(lambda: len(bench.lines()) == 3)
    member = member.move(nodes[1], gpus=driver.cards[1:])
    (bench.folder / "go").touch()
    until(lambda: "started on 1" in bench.lines(), bench.lines)
    assert [driver.card_of(pid) for pid in member.pids()[1:]] == driver.cards[1:] * 3
    assert [len(devices(pid)) for pid in member.pids()[1:]] == [2, 2, 2]


def test_a_helper_that_outlives_the_process_that_opened_the_devices_is_released(
    bench, driver, nodes
):
    first_step = (
        "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]).fakeAllocate(ctypes.c_uint64(1)); "
        "os.system('sleep 600 & echo open; until [ -e go ]; do sleep 0.01; done')"
    )
    script = ("sh", "-c", '"$@"; echo done; sleep 600', "-", *python(first_step), driver.library)
    member = bench.member(nodes[0], bench.spec(*script, gpus=1), driver.cards[:1]).start()
    until(bench.lines)
    heard = len(bench.heartbeats)
    until(lambda: sum(bool(beat.members) for beat in bench.heartbeats[heard:]) > 1)
    (bench.folder / "go").touch()
    until(lambda: "done" in bench.lines())
    assert any(map(devices, member.pids()))
    assert not any(map(devices, member.move(nodes[1]).pids()))


def test_a_process_that_opened_a_device_itself_is_named_and_left_alone(bench, driver, nodes):
    spec = bench.spec(*python(MONITOR), driver.library, gpus=1)
    member = bench.member(nodes[0], spec, driver.cards[:1]).start()
    until(bench.lines)
    held = devices(monitor := member.pids()[2])

    def refusals():
        beats = bench.heartbeats[-2:]
        return [it for beat in beats for each in beat.members for it in each.usage.refusals]

    said = until(refusals)[0]
    report = member.save(final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "forked_gpu")
    assert report.failure.message == said.message
    assert f"monitor (pid {processes.inner_pid(monitor)})" in said.message
    assert "pre_stop" in said.message
    assert (driver.calls(), devices(monitor)) == ([], held)
    (bench.folder / "finish").touch()
    assert member.save().failure is None


INTERRUPTED = """
import ctypes, os, signal, threading, time
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"signal\\n"))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])  # Only the main thread may take it.
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
print("ready", flush=True)
libc = ctypes.CDLL(None, use_errno=True)
print({call}, ctypes.get_errno(), flush=True)
"""
GETPID = 39


@pytest.fixture
def run():
    started = []

    def run(call):
        words = [sys.executable, "-Sc", INTERRUPTED.format(call=call)]
        started.append(subprocess.Popen(words, stdin=-1, stdout=-1, text=True))
        assert started[-1].stdout.readline() == "ready\n"
        syscall = Path(f"/proc/{started[-1].pid}/syscall")
        until(lambda: syscall.read_text().split()[0] in ("0", "230"))  # In read or in a sleep.
        return started[-1]

    yield run
    for each in started:
        with each:
            each.kill()


def ask_pid(process, meanwhile=lambda: None):
    answers = []
    tracee.run_in(process.pid, lambda call: (meanwhile(), answers.append(call(GETPID))))
    assert answers == [process.pid]


READ = "libc.read(0, ctypes.create_string_buffer(9), 9)"


def test_an_interrupted_call_goes_on_as_if_nothing_had_happened(run):
    reader, sleeper = run(READ), run("libc.usleep(2000000)")
    for _ in range(3):
        ask_pid(sleeper)
        ask_pid(reader)
    assert sleeper.communicate()[0] == "0 0\n"
    assert reader.communicate("abc")[0] == "3 0\n"


def test_a_signal_that_comes_meanwhile_is_delivered_afterwards(run):
    process = run(READ)
    ask_pid(process, lambda: process.send_signal(signal.SIGUSR1))
    assert process.stdout.readline() == "signal\n"
    assert process.stdout.readline().startswith("-1 4")


@pytest.mark.parametrize("before", [True, False])
def test_a_process_that_is_stopped_before_or_meanwhile_stays_stopped(run, before):
    process = run(READ)

    def stop():
        os.kill(process.pid, signal.SIGSTOP)

    if before:
        stop()
        until(lambda: processes.is_still(process.pid))
    ask_pid(process, (lambda: None) if before else stop)
    until(lambda: processes.status(process.pid)["State"].startswith("T"))
    os.kill(process.pid, signal.SIGCONT)
    assert process.communicate("abc")[0].startswith("3 0")


def test_a_process_never_runs_on_with_the_registers_of_a_tracer_that_was_killed(run):
    process = run(READ)
    work = f"lambda call: (call({GETPID}), os.kill(os.getpid(), 9))"
    source = f"import os, {tracee.__name__} as it; it.run_in({process.pid}, {work})"
    assert subprocess.run([sys.executable, "-c", source]).returncode == -signal.SIGKILL
    assert process.wait() == -signal.SIGKILL


def test_another_architecture_is_refused_before_the_process_is_touched(monkeypatch):
    monkeypatch.setattr(tracee.platform, "machine", lambda: "aarch64")
    with pytest.raises(OSError, match="aarch64"):
        tracee.run_in(os.getpid(), time.sleep)
