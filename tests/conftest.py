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
