"""The public Python names, which every later release must keep. No fleet is needed."""

import inspect
import pickle
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import click
import pytest

import decamp
from decamp.api.arguments import JobOptions, instant
from decamp.cli import cli
from decamp.cli import config as config_file
from decamp.jobfile import JobFile
from decamp.settings import find_address

NAMES = """
    connect connect_async Fleet AsyncFleet Status NodeStatus JobStatus Outcome JobOutcome Decision
    DecampError Failed Forbidden NotFound TimedOut Unavailable
"""
# Each parameter in order, with `*` before the first that must be named.
METHODS = {
    "adopt": "pid name * timeout options",
    "notify": "kind * node job deadline id reason labels xid gpu driver wait timeout",
    "outcome": "ticket * timeout",
    "run": "name command * warm_from wait timeout options",
    "plan": "name command options",
    "wait": "job * timeout",
    "checkpoint": "job * method timeout",
    "move": "job * to method force timeout",
    "suspend": "job * method force timeout",
    "resume": "job * to cold checkpoint accept_files timeout",
    "cancel": "job * labels states timeout",
    "remove": "job * labels states timeout",
    "drain": "node * wait timeout",
    "cordon": "node * timeout",
    "uncordon": "node * timeout",
    "fence": "node * timeout",
    "pause": "* timeout",
    "unpause": "* timeout",
    "status": "* labels states",
    "job": "job",
    "watch": "job",
    "logs": "job * follow tail",
}


def shape(function):
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words += [each.name] * (each.name != "self")
    return " ".join(words)


def methods(kind):
    return {name: shape(each) for name, each in vars(kind).items() if not name.startswith("_")}


def test_the_public_surface_is_exactly_this():
    assert sorted(decamp.__all__) == sorted(NAMES.split())
    assert [getattr(decamp, name).__name__ for name in decamp.__all__] == decamp.__all__
    assert methods(decamp.AsyncFleet) == METHODS
    assert methods(decamp.Fleet) == METHODS | {"close": ""}
    assert shape(decamp.connect) == shape(decamp.connect_async) == "nats * fleet config"
    assert decamp.Forbidden.__bases__ == (decamp.DecampError,)


def test_run_takes_every_key_of_a_job_file():
    assert {*JobOptions.__annotations__, "name", "command", "version"} == set(JobFile.model_fields)


def test_importing_the_package_needs_only_the_standard_library():
    script = (
        "import sys; before = set(sys.modules); import decamp.handshake; decamp.Failed\n"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    imported = subprocess.check_output([sys.executable, "-Pc", script], text=True).split()
    assert set(imported) - sys.stdlib_module_names == {"decamp"}


def test_a_hook_reads_its_config_without_importing_the_daemons(tmp_path):
    (config := tmp_path / "decamp.yaml").write_text("version: 1\nnats: there\nnats-user: hook\n")
    script = (
        "import sys; from decamp.settings import find_address\n"
        "print(find_address(config=sys.argv[1]).url, *sys.modules)"
    )
    said = subprocess.check_output([sys.executable, "-Pc", script, config], text=True).split()
    assert said[0] == "there" and not {"decamp.executors", "decamp.policy"} & set(said)


def test_an_argument_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "decamp.yaml"
    config.write_text("nats: from-file\nfleet: filed\nnats-user: hook\nnats-password-file: word\n")
    monkeypatch.setenv("DECAMP_CONFIG", str(config))
    monkeypatch.setenv("DECAMP_NATS", "from-variable")
    found = find_address(nats=None)
    assert (found.url, found.fleet) == ("from-variable", "filed")
    assert found.credentials.password_file == tmp_path / "word"
    assert find_address(nats="given").url == "given"


def test_a_client_passes_over_other_commands_keys_but_not_a_misspelt_one_of_its_own(tmp_path):
    root = click.Context(cli)
    keys = {option.key for option in config_file._options(cli, root)} | {*cli.list_commands(root)}
    (config := tmp_path / "decamp.yaml").write_text("".join(f"{key}: 7\n" for key in keys))
    assert find_address(config=config).fleet == "7"
    config.write_text("nats: there\nflet: production\n")
    with pytest.raises(decamp.DecampError, match=r":2:1: .*did you mean 'fleet'"):
        find_address(config=config)


def test_a_failure_to_connect_names_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(decamp.Unavailable, match="start it with `decamp up`"):
        decamp.connect()
    with pytest.raises(decamp.DecampError, match=r"missing\.yaml"):
        decamp.connect(config=tmp_path / "missing.yaml")
    with pytest.raises(ValueError, match="cannot name a fleet"):
        decamp.connect(fleet="a.b")


@pytest.mark.parametrize("soon", [120, "2m", timedelta(minutes=2)])
def test_a_deadline_counts_from_now(soon):
    before = datetime.now(UTC)
    assert (
        before
        <= instant(soon) - timedelta(seconds=119.99)
        <= datetime.now(UTC) + timedelta(seconds=1)
    )


@pytest.mark.parametrize("late", [-5, timedelta(seconds=-5)])
def test_a_deadline_that_has_passed_is_due_at_once(late):
    assert instant(late) <= datetime.now(UTC) + timedelta(seconds=1)


def test_exceptions_cross_to_another_process():
    job = decamp.JobOutcome(job="train", ok=False, message="its save failed")
    failed = decamp.Failed(decamp.Outcome(ticket="t", ok=False, message="reclaim", jobs=[job]))
    copy = pickle.loads(pickle.dumps(failed))
    assert (str(copy), copy.outcome) == ("reclaim; train: its save failed", failed.outcome)
