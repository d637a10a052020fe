"""A test that lacks a program says how to get it."""

import pytest

from support.manual import ROOT
from support.programs import program


@pytest.fixture(autouse=True)
def _nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CI", raising=False)


@pytest.mark.parametrize("name", ["criu", "nats-server"])
def test_what_make_obtains_is_said_to_come_from_it(name):
    with pytest.raises(pytest.skip.Exception, match=f"{name} is not on PATH; `make test` obtains"):
        program(name)
    assert name in (ROOT / "app/programs.py").read_text()


@pytest.mark.parametrize("name", ["runc", "etcd", "weed"])
def test_any_other_is_said_to_come_from_the_script_that_installs_it(name):
    with pytest.raises(pytest.skip.Exception, match=f"{name} is not on PATH; `sudo .ci/run`"):
        program(name)
    assert name in (ROOT / ".ci/run").read_text()


def test_in_ci_a_missing_program_fails_the_test(monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception, match="runc is not on PATH"):
        program("runc")
