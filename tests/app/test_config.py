"""Where an option's value comes from: a flag, the environment, a config file or a job file."""

import os
from pathlib import Path

import click
import pytest

from decamp.cli import cli, daemons, run
from decamp.cli.node_options import executor_flags
from decamp.cli.options import Common
from decamp.errors import FileError

EXECUTOR = "node: gpu-7\nstore: images\nstate-dir: state\n"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def parse(line, config=None):
    """The context that a command would run in."""
    words = line.split()
    if config is not None:
        Path("c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        words = ["--config", "c.yaml", *words]
    command, name, ctx = cli, "decamp", None
    while isinstance(command, click.Group):
        ctx = click.Context(command, ctx, name)
        rest = click.Command.parse_args(command, ctx, words)
        name, command, words = command.resolve_command(ctx, rest)
    return command.make_context(name, words, ctx)


def spec_of(line, job_file=None, config=None):
    if job_file is not None:
        Path("job.yaml").write_bytes(job_file if isinstance(job_file, bytes) else job_file.encode())
    with parse(line, config) as ctx:
        not_of_the_job = ("no_wait", "wait", "plan", "timeout", "as_json")
        options = {k: v for k, v in ctx.params.items() if k not in not_of_the_job}
        return run._describe(options.pop("words"), options.pop("file"), options).spec("abc")


def test_a_flag_beats_the_environment_which_beats_the_file(monkeypatch):
    assert parse("cancel a", "timeout: 1m").params["timeout"] == 60
    monkeypatch.setenv("DECAMP_TIMEOUT", "2m")
    assert parse("cancel a", "timeout: 1m").params["timeout"] == 120
    assert parse("cancel a --timeout 3m", "timeout: 1m").params["timeout"] == 180


def test_what_is_set_for_other_commands_neither_chooses_jobs_nor_makes_run_wait(monkeypatch):
    config = "label: {team: vision}\nwait: true\n"
    assert parse("cancel", config).params["labels"] == ()
    assert not parse("run true", config).params["wait"]
    monkeypatch.setenv("DECAMP_LABEL", "team=vision")
    monkeypatch.setenv("DECAMP_WAIT", "1")
    assert parse("rm").params["labels"] == ()
    assert not parse("run true").params["wait"]


def test_resources_and_variables_come_from_flags_over_the_job_file(monkeypatch):
    monkeypatch.setenv("DECAMP_SECRET", "kept")
    job = "name: a\ncpus: 0.5\nmemory: 2GiB\nenv: {A: filed, B: filed}\n"
    line = "run -f job.yaml --memory 500MB --env B=x=y --env C= --env DECAMP_SECRET true"
    spec = spec_of(line, job)
    assert (spec.cpus, spec.memory) == (0.5, 500 * 10**6)
    wanted = {"A": "filed", "B": "x=y", "C": "", "DECAMP_SECRET": "kept"}
    assert wanted.items() <= spec.env.items()
    assert spec_of("run --name a true", config="run: {env: {D: shared}}").env["D"] == "shared"


def test_up_gives_a_node_its_own_settings_after_those_for_all():
    given = parse("up --capacity node-2:on-demand --capacity spot --label node-1:a=b:c").params
    settings = {key: given[key] for key in ("label", "capacity")}
    assert executor_flags(["node-1", "node-2"], settings) == {
        "node-1": ["--label=a=b:c", "--capacity=spot"],
        "node-2": ["--capacity=spot", "--capacity=on-demand"],
    }


def test_a_job_that_runs_jobs_does_not_pass_on_what_it_was_told_of_itself(monkeypatch):
    monkeypatch.setenv("DECAMP_MEMBERS", "2")
    assert spec_of("run --name a true").members == 2
    monkeypatch.setenv("DECAMP_SAVED", "saved")
    monkeypatch.setenv("DECAMP_JOB", "sweep")
    assert spec_of("run --name a true").members == 1
    assert parse("notify spot.reclaim --node a").params["job"] is None


@pytest.mark.parametrize(
    "line",
    [
        "--nats u --fleet f node cordon a",
        "node --nats u --fleet f cordon a",
        "node cordon a --nats u --fleet f",
        "--nats early --fleet f node cordon a --nats u",
    ],
)
def test_common_options_go_anywhere(line, monkeypatch):
    monkeypatch.setenv("DECAMP_NATS", "other")
    common = parse(line).find_object(Common)
    assert (common.nats, common.fleet) == ("u", "f")


def test_the_environment_can_name_the_file(monkeypatch):
    Path("other.yaml").write_text("fleet: 7\njson: true\n")
    monkeypatch.setenv("DECAMP_CONFIG", "other.yaml")
    ctx = parse("status")
    assert (ctx.find_object(Common).fleet, ctx.params["as_json"]) == ("7", True)


def test_one_file_serves_all_commands_and_a_section_serves_one():
    config = """
    timeout: 90
    rules: all.yaml
    executor: {node: gpu-7, store: s, state-dir: d, label: {rack: 12}, allow-root: true}
    node:
      drain: {timeout: 1h}
    """
    executor = parse("executor", config).params
    assert (executor["node"], executor["labels"]) == ("gpu-7", (("rack", "12"),))
    assert executor["allow_root"] is True
    assert parse("engine", config).params["rules"] == Path("all.yaml")
    assert parse("run true", config).params["node"] is None
    assert parse("node drain a", config).params["timeout"] == 3600
    assert parse("node cordon a", config).params["timeout"] == 90


def test_the_section_of_the_watch_command_names_no_source():
    config = EXECUTOR + "watch: {json: true}\n"
    assert parse("watch", config).params["as_json"] is True
    assert parse("executor", config).params["watch"] == ()
    assert parse("doctor", config).params["watch"] == ()
    assert parse("executor", config + "executor: {watch: nvml}").params["watch"] == ("nvml",)
    assert parse("watch", "watch: [nvml]").params["as_json"] is False


@pytest.mark.parametrize("labels", ["{a: b}", "[a=b]", "a=b"])
def test_labels_are_read_in_any_shape(labels):
    assert parse("run true", f"label: {labels}").params["labels"] == (("a", "b"),)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (
            "fleet: a\nstate_dir: x\n",
            "c.yaml:2:1: unknown key 'state_dir'; did you mean 'state-dir'",
        ),
        ("engine:\n  rulse: x\n", "c.yaml:2:3: unknown key 'rulse'; did you mean 'rules'"),
        ("node:\n  drain:\n    wiat: true\n", "c.yaml:3:5: unknown key 'wiat'"),
        ("fleet: a\ntimeout: soon\n", "c.yaml:2:10: timeout: 'soon' is not a duration"),
        ("driver: 580.10\n", "c.yaml:1:9: YAML reads 580.10 as the number 580.1"),
        ("fleet: a\nfleet: b\n", "c.yaml:2:1: "),
        ("nats:\n", "c.yaml:1:1: 'nats' has no value"),
        ("version: 2\n", "c.yaml:1:10: 'version' must be 1"),
    ],
)
def test_a_mistake_in_the_file_is_given_its_line(config, complaint):
    with pytest.raises(FileError) as raised:
        parse("cancel a", config)
    assert str(raised.value).startswith(complaint)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("DECAMP_TIMEOUT", "soon")
    with pytest.raises(click.BadParameter) as raised:
        parse("cancel a")
    assert "DECAMP_TIMEOUT" in raised.value.format_message()


def test_credentials_are_private_wherever_an_executor_found_them(tmp_path):
    def private(config):
        with parse("executor", config) as ctx:
            return daemons._settings(ctx.params)["private"]

    assert private(EXECUTOR + "nats: nats://me:secret@127.0.0.1") == (tmp_path / "c.yaml",)
    assert private(EXECUTOR + "nats: nats://127.0.0.1") == ()
    for token in ("http-token: secret", "engine: {http-token: secret}"):
        assert private(f"{EXECUTOR}nats: nats://127.0.0.1\n{token}") == (tmp_path / "c.yaml",)
    assert private(EXECUTOR) == (tmp_path / "decamp" / "default",)


def test_a_job_gets_the_callers_user_folder_and_environment_less_the_fleets(tmp_path, monkeypatch):
    for name in ("COLOUR", "DECAMP_NATS", "NATS_PASSWORD"):
        monkeypatch.setenv(name, "blue")
    monkeypatch.setitem(os.environb, b"LATIN", b"\xe9")
    spec = spec_of("run --name ../a/b python -u x.py --name other")
    assert spec.command == ("python", "-u", "x.py", "--name", "other")
    assert (spec.owner.uid, spec.owner.groups) == (os.getuid(), tuple(os.getgroups()))
    assert (spec.cwd, spec.log) == (str(tmp_path), f"{tmp_path}/decamp-.._a_b-abc.log")
    assert spec.env["COLOUR"] == "blue"
    assert not spec.env.keys() & {"DECAMP_NATS", "NATS_PASSWORD", "LATIN"}


JOB = """\
name: café
command: [sleep, 600]
priority: 80
signal: SIGUSR2
labels: {team: vision, rack: 12}
env: {EPOCHS: 3}
log: out.log
"""


@pytest.mark.parametrize(
    "content",
    [JOB.encode(), JOB.replace("\n", "\r\n").encode("utf-8-sig"), f"---\n{JOB}".encode("utf-16")],
)
def test_a_job_file_is_read_however_it_was_saved(content, tmp_path):
    spec = spec_of("run -f job.yaml", content)
    assert (spec.name, spec.command, spec.priority) == ("café", ("sleep", "600"), 80)
    assert (spec.signal, spec.env["EPOCHS"], spec.log) == ("USR2", "3", f"{tmp_path}/out.log")
    assert spec.labels == {"team": "vision", "rack": "12"}


def test_flags_beat_a_job_file_which_beats_general_settings():
    spec = spec_of("run -f job.yaml --name b --label rack=1", JOB, "priority: 1\ngpus: 2")
    assert (spec.name, spec.priority, spec.gpus) == ("b", 80, 2)
    assert spec.labels == {"team": "vision", "rack": "1"}


def test_a_command_written_as_a_line_goes_to_the_shell():
    spec = spec_of("run -f job.yaml", "name: a\ncommand: echo $HOME | wc")
    assert spec.command == ("/bin/sh", "-c", "echo $HOME | wc")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("name: a\ncomand: x\n", "job.yaml:2:1: unknown key 'comand'; did you mean 'command'?"),
        ("name: a\ncommand: x\ngpus: two\n", "job.yaml:3:7: 'gpus' must be a whole number"),
        ("name: a\ncommand: x\nsignal: STOP\n", "job.yaml:3:9: "),
        ("name: a\ncommand: []\n", "job.yaml:2:10: 'command' must not be empty"),
        ("name: a\n", "job.yaml:1:1: 'command' is missing"),
    ],
)
def test_a_mistake_in_a_job_file_is_given_its_line(content, complaint):
    with pytest.raises(FileError) as raised:
        spec_of("run -f job.yaml", content)
    assert str(raised.value).startswith(complaint)


def test_the_engines_http_options_at_the_top_make_no_executor_listen():
    config = EXECUTOR + "http: localhost:9470\nhttp-token-file: token\n"
    assert parse("engine", config).params["http"]
    executor = parse("executor", config).params
    assert (executor["http"], executor["http_token_file"]) == (None, None)
    assert parse("executor", config + "executor: {http: localhost:9471}").params["http"]
