"""What stands in the way of a dump or a restore is named, with its remedy, before either begins."""

import os
import shutil

from decamp.events.reports import FailureKind, Phase
from support.bench import until
from support.fake_driver import FakeDriver
from support.jobs import python
from support.owners import NOBODY, python_for_all
from support.programs import need_criu

# Plain files stand in for the devices, in a /dev that only the executor and its jobs see.
DEVICES = """
mkdir "$0" && mount -t tmpfs x "$0" && cd "$0" && cp -ax /dev/. . && mount --bind /dev/pts pts &&
rm -rf kfd infiniband nvidia0 && mkdir infiniband && touch kfd infiniband/uverbs0 nvidia0 &&
mount --rbind . /dev && cd / && exec "$@"
"""

OBSTINATE = """
import ctypes, os, sys, time
cuda = ctypes.CDLL(sys.argv[1])
cuda.fakeAllocate(ctypes.c_uint64(1))
def hold(what):
    if what == "io_uring":
        return ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120))
    held = os.open(what, os.O_RDWR)
    return held
for what in sys.argv[2:]:
    held = hold(what)
    print(held)
    while not os.path.exists("next"):
        time.sleep(0.01)
    os.unlink("next")
    held < 0 or os.close(held)
"""


def test_each_obstacle_is_warned_of_and_refused_with_its_remedy_before_the_job_is_touched(bench):
    need_criu()
    driver = FakeDriver(bench.folder / "driver")
    wrapper = ["unshare", "--mount", "sh", "-c", DEVICES, str(bench.folder / "dev")]
    node = bench.start("a", env=driver.env, wrapper=wrapper)
    obstacles = {
        "io_uring": ("io_uring", "--io-uring"),
        "/dev/infiniband/uverbs0": ("rdma", "pre_stop"),
        "/dev/kfd": ("amd_gpu", "NVIDIA"),
    }
    spec = bench.spec(*python(OBSTINATE), driver.library, *obstacles, "/dev/null", gpus=1)
    spec = spec.model_copy(update={"io_uring": True})
    member = bench.member(node, spec, driver.cards[:1]).start()

    def warnings():
        return [each.usage.refusal_codes for beat in bench.heartbeats[-1:] for each in beat.members]

    for step, (code, remedy) in enumerate(obstacles.values()):
        if until(lambda: bench.lines()[step:]) != ["-1"]:  # noqa: B023 (a kernel without io_uring)
            until(lambda: warnings() == [(code,)], warnings)  # noqa: B023
            report = member.save(final=True)
            assert (report.phase, report.failure.code) == (Phase.RUNNING, code)
            assert remedy in report.failure.message and "application" in report.failure.message
        (bench.folder / "next").touch()
    until(lambda: bench.lines()[len(obstacles) :])
    _, parent = member.pids()
    driver.serve_through_mps(parent)
    assert member.save(final=True).failure.code == "mps"
    assert driver.calls() == []


RINGS = """
import ctypes, itertools, time
libc = ctypes.CDLL(None, use_errno=True)
for step in itertools.count():
    ring = libc.syscall(425, 1, ctypes.create_string_buffer(120))
    print(step, ring, ctypes.get_errno(), flush=True); time.sleep(0.01)
"""


def test_a_job_finds_no_io_uring_before_or_after_a_move(bench, pair):
    spec = bench.spec(python_for_all(), "-c", RINGS, owner=NOBODY)
    member = bench.member(pair[0], spec).start()
    bench.await_progress()
    member.move(pair[1])
    bench.assert_counted()
    assert {line.split(" ", 1)[1] for line in bench.lines()} == {"-1 38"}


LISTENING = """
import itertools, os, socket, time
os.mkdir("absolute"), os.mkdir("relative"), os.mkdir("scratch")
names = os.path.abspath("absolute/own"), "relative/own"
servers = [socket.create_server(name, family=socket.AF_UNIX) for name in names]
deleted = open("scratch/gone", "w"); os.unlink("scratch/gone")
for step in itertools.count():
    for name, server in zip(names, servers):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(name); server.accept()[0].close()
    print(step, flush=True); time.sleep(0.01)
"""


def test_sockets_and_deleted_files_are_made_anew_only_where_their_owner_could(bench, pair):
    a, b = pair
    source = bench.member(a, bench.spec(python_for_all(), "-c", LISTENING, owner=NOBODY)).start()
    bench.await_progress()
    failure = bench.member(b, source.spec, job="j2").prepare(source.save().image).failure
    assert failure.kind is FailureKind.TRANSIENT and "/own" in failure.message
    bench.assert_counted()
    image = source.save(final=True).image
    folders = [bench.folder / name for name in ("absolute", "relative", "scratch")]
    (private := bench.folder / "private").mkdir(0o755)
    (private / "own").write_text("root's")
    untouched = private.stat().st_mtime_ns
    for folder in folders:
        shutil.rmtree(folder)
        folder.symlink_to(private)
        failure = bench.member(b, source.spec).prepare(image).failure
        assert failure.code == "paths_redirected" and str(folder) in failure.message
        folder.unlink()
    assert private.stat().st_mtime_ns == untouched

    folders[0].mkdir(exist_ok=True)
    (results := folders[0] / "own").write_text("the owner's")
    os.chown(results, NOBODY.uid, NOBODY.gid)
    assert str(results) in bench.member(b, source.spec).prepare(image).failure.message
    assert results.read_text() == "the owner's"
    shutil.rmtree(folders[0])
    bench.member(b, source.spec).start(image)
    bench.assert_counted()


FLEETING = """
import itertools, os, threading, time
(thread := threading.Thread(target=time.sleep, args=(1e6,))).start()
for step in itertools.count():
    with open(f"/proc/self/task/{thread.native_id}/stat"):
        os.path.exists("linger") and time.sleep(1e6)
    print(step, flush=True); time.sleep(0.01)
"""


def test_a_save_that_could_not_be_restored_fails_even_if_the_first_look_missed_why(bench):
    need_criu()
    node = bench.start(
        "a", env=bench.patched("methods.criu.preflight", "it.before_dump = lambda pids: None")
    )
    member = bench.member(node, bench.spec(*python(FLEETING))).start()
    bench.await_progress(50)
    assert not any(it.usage.refusals for beat in bench.heartbeats for it in beat.members)
    (bench.folder / "linger").touch()
    until(lambda: any(it.usage.refusals for it in bench.heartbeats[-1].members))
    report = member.save(final=True)
    assert (report.phase, report.image) == (Phase.RUNNING, None)
    assert "/task/" in report.failure.message and not member.is_frozen()
