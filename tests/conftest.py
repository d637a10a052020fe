import collections
import gc
import os
import signal

import hypothesis
import pytest

from support import hosts
from support.nats import NatsServer
from support.offline import go_offline

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

go_offline()
# A shell starts background commands with Ctrl-C ignored, which those under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Files that take long for their number of tests. Those that mostly wait run beside the busiest.
_FIRST = (
    "adapters/test_benchmark.py",
    "fleet/test_dead_nodes.py",
    "fleet/test_gangs.py",
    "fleet/test_offline_saves.py",
    "fleet/test_gang_offline_saves.py",
    "allocation/test_slurm.py",
    "fleet/test_proof.py",
    "fleet/test_servers.py",
    "fleet/test_soak.py",
    "deploy/test_guide.py",
    "fleet/test_second_machine.py",
    "benchmarks/test_everyday.py",
    "benchmarks/test_engine_benchmark.py",
    "allocation/test_two_nodes.py",
    "fleet/test_pytorch.py",
    "upgrades/test_live_upgrade.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Workers get the long files first, so that none is left to finish one alone."""
    if hasattr(config, "workerinput"):
        places = {config.rootpath / "tests" / name: at for at, name in enumerate(_FIRST)}
        sizes = collections.Counter(item.path for item in items)
        items.sort(key=lambda it: (places.get(it.path, len(places)), -sizes[it.path]))


def pytest_collection_finish():
    gc.freeze()  # All that has been imported stays, so no collection needs to go through it.


@pytest.fixture(autouse=True, scope="session")
def _share_temporary_folders(tmp_path_factory):
    hosts.SHARED.append(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("DECAMP_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_cloud(monkeypatch):
    """The audit hook cannot see obstore's sockets, so `s3://` is tied to loopback by settings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_ENDPOINT", "AWS_METADATA_ENDPOINT"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "nobody")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "nothing")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def nats_server(tmp_path):
    server = NatsServer(tmp_path / "nats").start()
    yield server
    server.kill()
