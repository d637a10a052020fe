"""Moves with real CRIU."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import pytest

from decamp.events.reports import FailureKind, Phase
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.linux import processes
from support.bench import until
from support.jobs import COUNTER, python, saver
from support.owners import NOBODY, OWNERS
from support.ports import free_port
from support.programs import need_criu


@pytest.mark.parametrize("owner", OWNERS)
def test_a_job_keeps_its_count_its_owner_and_its_exit_status_through_three_moves(
    bench, pair, owner
):
    a, b = pair
    member = bench.member(a, bench.spec(*COUNTER, owner=owner)).start()
    for node in (b, a, b):
        bench.await_progress()
        member = member.move(node)
    bench.assert_counted()
    status = processes.status(member.pids()[1])
    assert status["Uid"].split() == [str(owner.uid)] * 4
    assert status["Groups"].split() == list(map(str, owner.groups))
    assert bench.log.stat().st_uid == owner.uid
    (bench.folder / "finish").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 7


def test_a_job_moves_between_executors_whose_python_has_no_pidfds(bench):
    need_criu()
    as_conda_builds_it = bench.patched("linux.libc", "vars(it.os).pop('pidfd_open', None)")
    a, b = bench.start("a", "b", env=as_conda_builds_it)
    member = bench.member(a, bench.spec(*COUNTER)).start()
    bench.await_progress()
    member = member.move(b)
    bench.await_progress()
    (bench.folder / "finish").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 7


def test_a_restored_job_runs_only_once_activated(bench, pair):
    a, b = pair
    source = bench.member(a, bench.spec(*COUNTER)).start()
    bench.await_progress()
    saved = source.save(final=True)
    assert saved.image.final and saved.image.size > 0 and saved.seconds > 0
    lines = bench.lines()
    abandoned = bench.member(b, source.spec)
    assert abandoned.prepare(saved.image).phase is Phase.PREPARED
    pids = abandoned.pids()
    until(lambda: all(processes.status(pid)["State"][0] == "T" for pid in pids))
    assert abandoned.stop().phase is Phase.STOPPED
    assert not any(map(processes.alive, pids))
    assert bench.lines() == lines
    bench.member(a, source.spec).start(saved.image)
    bench.assert_counted()


def test_a_checkpoint_leaves_the_job_running_and_restores_after_its_log_has_grown(bench, pair):
    a, b = pair
    source = bench.member(a, bench.spec(*COUNTER)).start()
    bench.await_progress()
    saved = source.save()
    assert (saved.phase, saved.image.final) == (Phase.RUNNING, False)
    bench.assert_counted()
    source.stop()
    before = bench.lines()
    bench.member(b, source.spec).start(saved.image)
    bench.await_progress()
    assert bench.lines()[: len(before)] == before
    assert 0 < int(bench.lines()[len(before)]) < len(before)


def test_a_log_that_the_target_lacks_is_created_as_the_owner(bench, pair):
    a, b = pair
    source = bench.member(a, bench.spec(*COUNTER, owner=NOBODY)).start()
    image = source.save(final=True).image
    bench.log.unlink()
    bench.member(b, source.spec).start(image)
    bench.await_progress()
    assert bench.log.stat().st_uid == NOBODY.uid


ORDINARY = """
import fcntl, itertools, multiprocessing, os, socket, subprocess, sys, tempfile, threading, time
lock = open("lock", "w"); fcntl.flock(lock, fcntl.LOCK_EX)
deleted = tempfile.TemporaryFile(dir="."); deleted.write(b"x" * 2**21); deleted.flush()
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
own = open("/proc/self/status")
child = subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
subprocess.run("setsid sh -c 'sleep 600 &'", shell=True)
queue = multiprocessing.get_context("fork").Queue()
def serve():
    while True:
        with server.accept()[0] as client:
            client.sendall(b"hello")
threading.Thread(target=serve).start()
last = time.monotonic()
for step in itertools.count():
    child.stdin.write(b"%d" % step); queue.put(step)
    assert os.pread(deleted.fileno(), 1, 2**20) == b"x" and queue.get() == step
    assert os.readlink("/proc/self") == str(os.getpid())
    assert last <= (last := time.monotonic())
    os.write(1, child.stdout.read(99) + b"\\n"); time.sleep(0.01)
"""


def test_threads_pipes_daemons_locks_deleted_files_and_listeners_all_move(bench, pair):
    a, b = pair
    port = free_port()
    member = bench.member(a, bench.spec(*python(ORDINARY), port)).start()
    bench.await_progress()
    count = len(member.pids())
    assert member.save().failure is None
    for node in (b, a):
        member = member.move(node)
        bench.assert_counted()
    assert len(member.pids()) == count == 4
    with socket.create_connection(("127.0.0.1", port)) as client:
        assert client.recv(5) == b"hello"


def test_a_job_moves_between_machines_whose_mounts_differ(bench):
    need_criu()
    for name in ("source-only", "target-only"):
        (bench.folder / name).mkdir()

    def with_mount(name):
        script = f'mount -t tmpfs x {bench.folder / name} && touch {bench.folder / name}/here; "$@"'
        return ("unshare", "--mount", "sh", "-c", script.replace('"$@"', 'exec "$@"'), "sh")

    a = bench.start("a", wrapper=with_mount("source-only"))
    b = bench.start("b", wrapper=with_mount("target-only"))
    job = "i=0; while :; do echo $i */here; i=$((i+1)); sleep 0.01; done"
    member = bench.member(a, bench.spec("sh", "-c", job)).start()
    bench.await_progress()
    member.move(b)
    bench.assert_counted()
    assert bench.lines()[0].split()[1:] == ["source-only/here"]
    assert bench.lines()[-1].split()[1:] == ["target-only/here"]


def test_the_handshake_still_works_after_a_transparent_move(bench, pair):
    a, b = pair
    member = bench.member(a, bench.spec(*saver(), owner=NOBODY)).start()
    member = member.move(b, "application").move(a, "criu")
    assert (member.folder.save_dir / "step").exists()
    member.move(b, "application")
    bench.assert_counted()


def test_a_signal_to_a_restored_init_reaches_the_job(bench, pair):
    a, b = pair
    member = bench.member(a, bench.spec("sleep", "600")).start().move(b)
    os.kill(member.pids()[0], signal.SIGTERM)
    assert member.await_phase(Phase.EXITED).exit_code == 128 + signal.SIGTERM


@pytest.mark.parametrize("fault", ["gone", "unwritable"])
def test_a_job_runs_on_when_its_store_is_unavailable(bench, pair, fault):
    member = bench.member(pair[0], bench.spec(*COUNTER)).start()
    if fault == "gone":
        shutil.rmtree(bench.store)
    else:  # It passes the check, and fails the upload.
        (bench.store / "jobs").touch()
    report = member.save(final=True)
    assert (report.phase, report.image) == (Phase.RUNNING, None)
    assert (report.failure.code, report.failure.kind) == (
        "store_unavailable",
        FailureKind.TRANSIENT,
    )
    bench.assert_counted()


def test_a_dump_that_criu_refuses_names_the_cause_and_leaves_the_job_running(bench, pair):
    cork = "s = socket.socket(type=socket.SOCK_DGRAM); s.setsockopt(socket.SOL_UDP, 1, 1); "
    cork += "s.sendto(b'x', ('127.0.0.1', 9))"
    job = python(f"import os, socket; {cork}; s.set_inheritable(True); os.execvp('sh', {COUNTER})")
    member = bench.member(pair[0], bench.spec(*job)).start()
    for _ in ("running", "stopped beforehand, as after any failure"):
        bench.assert_counted()
        report = member.save(final=True)
        assert (report.phase, report.failure.code) == (Phase.RUNNING, "dump_failed")
    assert "corked" in report.failure.message
    assert len(report.failure.message) < 400
    bench.assert_counted()


@pytest.mark.parametrize("padding", [0, 17 * 2**20], ids=["small", "large"])
def test_a_program_that_has_changed_is_given_as_it_was_or_else_not_started(bench, pair, padding):
    a, b = pair
    program = Path(shutil.copy(shutil.which("sleep"), bench.folder))
    os.truncate(program, program.stat().st_size + padding)
    source = bench.member(a, bench.spec(program, 600)).start()
    image = source.save(final=True).image
    program.write_bytes(b"!" + (original := program.read_bytes())[1:])
    report = (member := bench.member(b, source.spec)).prepare(image)
    if padding:
        assert (report.phase, report.failure.kind) == (Phase.BROKEN, FailureKind.CHANGED)
        assert str(program) in report.failure.message
    else:
        assert f"{program} differs on this node" in report.remark
        assert Path(f"/proc/{member.pids()[1]}/exe").read_bytes() == original


def test_a_link_in_place_of_an_open_file_does_not_give_a_job_anothers(bench, pair):
    a, b = pair
    (private := bench.folder / "private").touch(0o600)
    spec = bench.spec("sh", "-c", f"exec 5>>notes; {COUNTER[2]}", owner=NOBODY)
    source = bench.member(a, spec).start()
    bench.await_progress()
    image = source.save(final=True).image
    (bench.folder / "notes").unlink()
    (bench.folder / "notes").symlink_to(private)
    report = bench.member(b, spec).prepare(image)
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "paths_redirected")


def test_a_damaged_image_is_not_started(bench, pair):
    a, b = pair
    source = bench.member(a, bench.spec(sys.executable, "-c", "import time; time.sleep(600)"))
    image = source.start().save(final=True).image
    # The copy of a file that the target has too is never read, so damage there would not show.
    streams = transfer.read_manifest(open_store(str(bench.store)), image).streams
    needed = (it for each in streams if not each.name.startswith(".decamp") for it in each.chunks)
    chunk = max(needed, key=lambda it: it.stored or 0)
    os.truncate(bench.store / chunk.key, chunk.offset + chunk.stored - 1)
    report = bench.member(b, source.spec).prepare(image)
    assert (report.phase, report.failure.kind) == (Phase.BROKEN, FailureKind.IMAGE)


@pytest.mark.parametrize("owner", OWNERS)
def test_a_jobs_monotonic_clock_carries_on_across_machines_with_other_uptimes(bench, owner):
    need_criu()
    a = bench.start("a", wrapper=["unshare", "--time", "--monotonic=864000", "--boottime=864000"])
    b = bench.start("b")
    job = "i=0; while :; do echo $i $(cat /proc/uptime); i=$((i+1)); sleep 0.01; done"
    member = bench.member(a, bench.spec("sh", "-c", job, owner=owner)).start()
    bench.await_progress()
    member.move(b).move(b)
    bench.assert_counted()
    uptimes = [float(line.split()[1]) for line in bench.lines()]
    assert uptimes == sorted(uptimes)


def test_a_state_folder_too_small_for_the_image_leaves_the_job_running(bench):
    need_criu()
    (state := bench.folder / "state-a").mkdir()
    small = f'mount -t tmpfs -o size=1m,mode=700 x {state} && exec "$@"'
    node = bench.start("a", wrapper=["unshare", "--mount", "sh", "-c", small, "sh"])
    member = bench.member(node, bench.spec(*COUNTER), job=f"j{os.getpid()}").start()
    try:
        report = member.save(final=True)
        assert (report.phase, report.failure.code) == (Phase.RUNNING, "state_full")
        bench.assert_counted()
    finally:
        # The bench cannot see into that mount to do this.
        member.stop()
        # `rglob` would raise if another test's cgroup were removed under it.
        name = f"/decamp-{member.id}-"
        until(lambda: not any(name in path for path, _, _ in os.walk("/sys/fs/cgroup")))


_THREADED_CHILDREN = """
import os, threading, time
while True:
    if not os.fork():
        for _ in range(100):
            threading.Thread(target=time.sleep, args=[60]).start()
        os._exit(0)
    os.wait()
"""


def test_a_process_that_is_exiting_fails_no_save(bench, pair):
    member = bench.member(pair[0], bench.spec(*python(_THREADED_CHILDREN))).start()
    assert [member.save().failure for _ in range(8)] == [None] * 8
