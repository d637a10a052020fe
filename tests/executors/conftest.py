import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.bench import Bench
from support.files import network_folder
from support.owners import NOBODY
from support.pod_container import Pods, build_launcher
from support.programs import need_criu


@pytest.fixture
def bench(nats_server):
    # Unlike pytest's own folders, this one can be entered by a job's owner.
    folder = Path(tempfile.mkdtemp(prefix="decamp-test-"))
    folder.chmod(0o1777)
    with Bench(folder, nats_server.url) as bench:
        yield bench
    for path in (*folder.glob("executor-*.log"), *folder.glob("state-*/members/*/*.log")):
        print(f"{path}:\n{path.read_text()[-3000:]}")  # Shown when a test fails.
    shutil.rmtree(folder)


@pytest.fixture
def pair(bench):
    """Two executors that have CRIU."""
    need_criu()
    return bench.start("a", "b")


@pytest.fixture(params=["disk", "network"])
def work(request, bench):
    """A folder that all nodes share. The kernel reports less of what happens on a network."""
    need_criu()
    with contextlib.ExitStack() as stack:
        on_disk = request.param == "disk"
        top = bench.folder if on_disk else stack.enter_context(network_folder(bench.folder))
        (folder := top / "work").mkdir()
        os.chown(folder, NOBODY.uid, NOBODY.gid)
        yield folder


@pytest.fixture(scope="session")
def launcher_program(tmp_path_factory):
    return build_launcher(tmp_path_factory.mktemp("launcher") / "decamp-launcher")


@pytest.fixture
def pods(tmp_path, launcher_program):
    need_criu()
    with Pods(tmp_path, launcher_program) as made:
        yield made
