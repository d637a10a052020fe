"""Drills of a job's images, and a node's own trial, with real CRIU."""

import json
import os
import shutil
import socket
from pathlib import Path

from decamp.events.reports import FailureKind
from decamp.executors.images import layout
from decamp.executors.isolation.network import Network
from decamp.executors.linux import processes
from support.bench import until
from support.bundles import stamps
from support.drills import ask_for_drill, drill, report_of
from support.fake_driver import OS_CALL_FAILED, FakeDriver
from support.jobs import python, saver
from support.programs import need_criu, program

# It holds one of each thing that a restore takes, makes or writes to.
_HOLDER = """
import fcntl, itertools, os, socket, time
lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
fcntl.lockf(lock, fcntl.LOCK_EX)
port = socket.create_server(("127.0.0.1", 0))
open("port", "w").write(str(port.getsockname()[1]))
local = socket.socket(socket.AF_UNIX)
local.bind(os.path.abspath("socket"))
local.listen()
os.mkfifo("fifo")
os.write(os.open("fifo", os.O_RDWR), b"once")
ghost = open("ghost", "w")
os.unlink("ghost")
held = open("held")
for step in itertools.count():
    print(step)
    time.sleep(0.01)
"""


def test_a_drill_restores_beside_the_live_job_and_touches_nothing(bench):
    need_criu()
    node, work = bench.start("a"), bench.folder / "home/work"
    (work / "out").mkdir(parents=True)
    (work / "held").write_bytes(bytes(17 * 2**20))  # Too large for the image to hold.
    spec = bench.spec(*python(_HOLDER), cwd=str(work), directories=(str(work / "out"),))
    member = bench.member(node, spec).start()
    bench.await_progress()
    image = member.save().image
    (work / "out/later").touch()
    before, pids = stamps(work.parent), member.pids()

    assert drill(node, spec, image) == {}
    assert (stamps(work.parent), member.pids()) == (before, pids)
    assert not (node.state_dir / "drill").exists()
    with (work / "fifo").open("rb", buffering=0) as fifo:
        assert fifo.read(100) == b"once"
    socket.create_connection(("127.0.0.1", int((work / "port").read_text()))).close()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(work / "socket"))
    bench.assert_counted()

    (work / "held").write_text("no longer as it was")
    failure = drill(node, spec, image)[image.checkpoint]
    assert failure.kind is FailureKind.CHANGED
    assert str(work / "held") in failure.message


def test_a_drill_has_a_loopback_and_no_route_even_on_a_node_without_ip(tmp_path, monkeypatch):
    need_criu()
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    network = Network(tmp_path)
    network.isolate()
    with network.entered(), socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        server.accept()[0].close()
        assert Path("/proc/thread-self/net/route").read_text().splitlines()[1:] == []
    network.remove()


def test_a_drill_finds_damage_by_either_method_and_dies_with_its_executor(bench):
    need_criu()
    # A CRIU that stays after a restore, for as long as the test says.
    (programs := bench.folder / "bin").mkdir()
    stay = bench.folder / "stay"
    script = f'{program("criu")} "$@" || exit\nif [ -e {stay} ]; then exec cat {stay}; fi\n'
    (programs / "criu").write_text(f"#!/bin/sh\n{script}")
    (programs / "criu").chmod(0o755)
    node = bench.start("a", env={"PATH": f"{programs}:{os.environ['PATH']}"})
    spec = bench.spec(*saver(), str(bench.folder), signal="USR1")
    member = bench.member(node, spec).start()
    bench.await_progress()
    images = [member.save(method).image for method in ("application", "criu")]
    member.stop()

    os.mkfifo(stay)
    ask_for_drill(node, spec, images[1])
    until(lambda: processes_with(f"cat\0{stay}"))
    assert processes_with(f"\0{bench.folder}\0")
    node.kill()
    until(lambda: not processes_with(f"cat\0{stay}") + processes_with(f"\0{bench.folder}\0"))

    stay.unlink()
    node.restart()
    # A drill empties its copy of the log, which here stands for any flaw in its view of the store.
    manifest = bench.store / layout.manifest(images[1].job, images[1].checkpoint, 0)
    report = report_of(node, spec.model_copy(update={"log": str(manifest)}), *images)
    assert (report.damaged, report.failure.kind) == ({}, FailureKind.TRANSIENT)
    assert "the image is whole" in report.failure.message

    for chunk in bench.store.glob("jobs/*/packs/**/*"):
        if chunk.is_file():
            chunk.write_bytes(b"rot")
    damaged = drill(node, spec, *images)
    assert [damaged[image.checkpoint].kind for image in images] == [FailureKind.IMAGE] * 2


def processes_with(words):
    pids = (each.pid for each in processes.stats())
    return [pid for pid in pids if words.encode() in processes.read(pid, "cmdline")]


def test_a_node_makes_a_trial_move_when_its_driver_is_new_and_heeds_the_result(bench):
    need_criu()
    driver = FakeDriver(bench.folder / "driver")
    node = bench.start("a", env=driver.env, wrapper=driver.wrapper())
    proven = node.state_dir / "proven.json"
    assert node.info.host.criu and not driver.calls()
    current = json.loads(proven.read_text())
    proven.write_text(json.dumps(current | {"driver": "570.0"}))

    driver.fail("Restore", OS_CALL_FAILED)
    node.restart()
    assert node.info.host.criu is None
    assert "with driver 580.1.1, a test move failed" in node.info.no_criu
    assert "could not restore the GPU memory" in node.info.no_criu

    node.restart()
    assert node.info.host.criu
    assert driver.calls()[-4:] == ["Lock", "Checkpoint", "Restore", "Unlock"]
    assert json.loads(proven.read_text()) == current
    assert not (node.state_dir / "trial").exists()
