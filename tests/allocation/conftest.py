import os

import pytest

from support.fleet import Terminal


@pytest.fixture(autouse=True)
def outside_any_scheduler(monkeypatch):
    """Or a wrapper would requeue the job that runs the tests."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "KUBERNETES_")):
            monkeypatch.delenv(name)


@pytest.fixture
def terminal(tmp_path):
    with Terminal(tmp_path, TMPDIR=str(tmp_path)) as opened:
        yield opened
