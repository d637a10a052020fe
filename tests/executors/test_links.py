"""Links and renames on the paths that CRIU uses as root, with real CRIU."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from decamp.events.reports import Phase
from support.owners import NOBODY, python_for_all
from support.programs import need_criu, program

HOLDING = """
import itertools, os, socket, sys, time
os.mkdir("own")
{}
for step in itertools.count():
    print(step, flush=True); time.sleep(0.01)
"""
LISTEN = "held = socket.create_server({}, family=socket.AF_UNIX)"
HOLDS = {
    "deleted-file": "held = open('own/gone', 'w'); os.unlink('own/gone')",
    "socket": LISTEN.format("os.path.abspath('own/name')"),
    "relative-socket": LISTEN.format("'own/name'"),
    "deleted-socket": LISTEN.format("os.path.abspath('own/name')") + "; os.unlink('own/name')",
}

SWAPPING_CRIU = """#!/bin/sh
if [ -e {swap} ]; then (cd {folder}; . {swap}; rm {swap}); fi
exec {criu} "$@"
"""


@pytest.fixture
def node(bench):
    """Its CRIU first runs the script `swap`, once, when all checks are over."""
    need_criu()
    (criu := bench.folder / "bin/criu").parent.mkdir()
    places = {"folder": bench.folder, "swap": bench.folder / "swap", "criu": program("criu")}
    criu.write_text(SWAPPING_CRIU.format(**places))
    criu.chmod(0o755)
    return bench.start("a", env={"PATH": f"{criu.parent}:{os.environ['PATH']}"})


@pytest.mark.parametrize("held", HOLDS)
def test_a_folder_that_is_swapped_for_a_link_leads_criu_nowhere(bench, node, held):
    folder = bench.folder
    spec = bench.spec(python_for_all(), "-c", HOLDING.format(HOLDS[held]), owner=NOBODY)
    source = bench.member(node, spec).start()
    bench.await_progress()
    image = source.save(final=True).image
    (private := folder / "private").mkdir(0o700)
    with socket.create_server(str(private / "name"), family=socket.AF_UNIX):
        os.utime(private, ns=(0, 0))
        (folder / "swap").write_text("mv own moved; ln -s private own")
        report = bench.member(node, spec).prepare(image)
    assert (folder / "own").is_symlink()
    assert private.stat().st_mtime_ns == 0 and (private / "name").stat().st_uid == 0
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "paths_redirected")

    (folder / "own").unlink()
    (folder / "moved").rename(folder / "own")
    bench.member(node, spec).start(image)
    bench.assert_counted()


def test_a_job_is_not_given_anothers_file_that_is_renamed_to_its_path(bench, node):
    holds = "held = open('own/notes', 'a'); " + HOLDS["deleted-file"].replace("held", "other")
    spec = bench.spec(python_for_all(), "-c", HOLDING.format(holds), owner=NOBODY)
    source = bench.member(node, spec).start()
    bench.await_progress()
    image = source.save(final=True).image
    (bench.folder / "swap").write_text("umask 77; echo secret > theirs; mv theirs own/notes")
    failure = bench.member(node, spec).prepare(image).failure
    assert failure.code == "paths_redirected" and "own/notes" in failure.message
    assert not list(bench.folder.glob("own/gone*"))  # CRIU has cleared up after itself.


THROUGH_A_LINK = """
import itertools, os, socket, sys, time
os.mkdir(sys.argv[1]); os.symlink(sys.argv[1], "link")
name = os.path.abspath("link/name")
server = socket.create_server(name, family=socket.AF_UNIX)
for step in itertools.count():
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(name); server.accept()[0].close()
    print(step, flush=True); time.sleep(0.05)
"""


@pytest.mark.parametrize("real", ["short", "long" * 30], ids=["short", "too-long-for-a-socket"])
def test_a_socket_that_was_bound_through_a_link_is_reached_there_after_moves(bench, pair, real):
    spec = bench.spec(python_for_all(), "-c", THROUGH_A_LINK, real, owner=NOBODY)
    member = bench.member(pair[0], spec).start()
    for node in reversed(pair):
        bench.await_progress()
        member = member.move(node)
    bench.assert_counted()


def test_a_restored_job_sees_the_mounts_of_a_new_one(bench):
    need_criu()
    (strict := bench.folder / "strict").mkdir()
    mount = f'mount -t tmpfs -o nosymfollow x {strict} && exec "$@"'
    node = bench.start("a", wrapper=["unshare", "--mount", "sh", "-c", mount, "sh"])
    spec = bench.spec(python_for_all(), "-c", HOLDING.format(HOLDS["socket"]), owner=NOBODY)
    member = bench.member(node, spec).start()
    bench.await_progress()

    def mounts(pid):
        lines = Path(f"/proc/{pid}/mountinfo").read_text().splitlines()
        return sorted(tuple(line.split()[4:6]) for line in lines)

    of_node, before = mounts(node.process.pid), mounts(member.pids()[1])
    assert [point for point, options in before if "nosymfollow" in options].count(str(strict)) == 1
    after = mounts(member.move(node).pids()[1])
    # The node loses its copy of another test's mount when that test removes the mount point.
    lost = dict(of_node).keys() - dict(mounts(node.process.pid))
    assert [it for it in after if it[0] not in lost] == [it for it in before if it[0] not in lost]


ASIDE = """
import os
from decamp.executors.images import threads
from decamp.executors.linux import init
def namespace():
    return os.readlink("/proc/thread-self/ns/mnt")
for _ in range(20):
    assert threads.run_detached(namespace).result() == namespace()
    init.call("unshare", init.CLONE_NEWNS)
"""


def test_a_call_to_the_store_runs_in_its_callers_mount_namespace():
    """Or a lease's renewal could meet the mounts that follow no links."""
    need_criu()
    subprocess.run([sys.executable, "-P", "-c", ASIDE], check=True)
