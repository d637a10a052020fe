"""What holds for every command, with no fleet to talk to."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from decamp.cli import cli, values
from decamp.cli.options import Option
from support.fleet import DECAMP


def commands(group=cli, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def test_help_imports_nothing_heavy():
    said = subprocess.run(
        [sys.executable, "-X", "importtime", *DECAMP[1:], "--help"], capture_output=True, text=True
    )
    imported = {
        line.rpartition("|")[2].strip().partition(".")[0] for line in said.stderr.split("\n")
    }
    assert "explain" in said.stdout
    assert "click" in imported
    heavy = {"anyio", "asyncio", "cel_expr_python", "nats", "pydantic", "pynvml", "rich", "ruamel"}
    assert not imported & heavy


def test_version_is_the_packages(terminal):
    assert terminal.decamp("--version").out == f"decamp {importlib.metadata.version('decamp')}\n"


def test_every_command_has_an_example_that_parses():
    for path, _ in commands():
        shown = CliRunner().invoke(cli, [*path, "--help"]).output
        examples = re.findall(
            rf"^ +(?:\S+=\S+ |exec )?decamp ({' '.join(path)}\b[^|&>\n]*)", shown, re.M
        )
        assert examples, path
        for example in examples:
            command, words = cli, shlex.split(example)
            ctx = None
            while isinstance(command, click.Group):
                ctx = click.Context(command, parent=ctx)
                command = command.get_command(ctx, words.pop(0))
            command.make_context("example", words, parent=ctx)


def test_every_option_has_a_variable_unless_it_must_be_typed():
    for path, command in commands():
        if not isinstance(command, click.Group):
            for option in command.params:
                if isinstance(option, click.Option):
                    assert isinstance(option, Option), (path, option)
                    variable = "DECAMP_" + option.key.upper().replace("-", "_")
                    assert option.envvar == (None if option.typed_only else variable)


CONTRACT = {
    "setup": "",
    "doctor": "--drill --json",
    "demo": "",
    "up": "--nodes",
    "engine": "--rules --http",
    "executor": "--node --store --state-dir --label --capacity --allow-root --watch",
    "run": "--name --node --gpus --priority --label --log --method --signal -f",
    "notify": "--node --job --deadline --id --wait",
    "node drain": "--wait --timeout",
    "node cordon": "",
    "node uncordon": "",
    "node fence": "",
    "decode": "--self --path --at --context",
    "status": "--json",
    "explain": "--json",
    "logs": "-f",
    "watch": "--json",
    "checkpoint": "",
    "move": "--to",
    "suspend": "",
    "resume": "",
    "cancel": "",
    "checkpoints list": "--json",
    "checkpoints verify": "",
    "checkpoints drill": "",
    "checkpoints pin": "",
    "checkpoints rescan": "",
    "pause": "",
    "unpause": "",
    "rules check": "",
    "rules test": "",
    "rules schema": "",
    "plan": "--json",
    "simulate": "--trace --rules --dump --restore --notice --json",
    "exec": "--name --grace",
}


@pytest.mark.parametrize("name", CONTRACT)
def test_the_commands_that_outside_programs_rely_on_exist_with_their_flags(name):
    command = dict(commands())[tuple(name.split())]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert flags >= {*CONTRACT[name].split(), "--nats", "--fleet", "--config"}
    assert "Example" in command.help


def test_the_generated_parts_of_the_manual_are_current():
    generator = Path(__file__).parents[2] / "docs" / "reference"
    done = subprocess.run([sys.executable, generator, "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    events = (generator.parent / "messages.md").read_text().partition("### Events")[2]
    unexplained = re.findall(r"^\| `(\w+)` \|  \|$", events, re.MULTILINE)
    assert unexplained == [], "give their meanings in docs/reference/decisions.py"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("stauts", "Did you mean 'status'?"),
        ("notify spot.reclam --node a", "did you mean 'spot.reclaim'?"),
        ("notify spot.reclaim", "--node or --job"),
        ("notify spot.reclaim --node a --deadline soon", "write it like 90s"),
        ("notify spot.reclaim --node a --deadline 2027-01-05T10:02:00", "has no time zone"),
        ("notify spot.reclaim --node a --deadline 1799143320", "looks like a Unix time"),
        ("notify node.lost --job a", "needs a 'node'"),
        ("run --name a", "has no command"),
        ("run true", "has no name"),
        ("run --name a --signal KILL true", "no program can handle SIGKILL"),
        ("run --name a --signal USR3 true", "is not a signal"),
        ("run --name a --label zone true", "zone=us-east-1a"),
        ("run --name a --gpus -1 true", "gpus"),
        ("run --name 'a\x1b[2J' true", "control characters"),
        ("status --fleet a.b", "cannot name a fleet"),
        ("cancel a --timeout 0", "more than zero"),
        ("cancel", "say which jobs"),
        ("cancel ''", "at least 1 character"),
        ("cancel --label ''", "is not a label"),
        ("cancel --label a=1 --label a=2", "two values"),
        ("rm --state done", "'succeeded'"),
        ("wait", "say which jobs"),
        ("logs a --tail -1", "x>=0"),
        ("run --name a --memory 4096 true", "give its unit"),
        ("run --name a --cpus nan true", "cpus"),
        ("run --name a --env UNSET_ true", "NAME=VALUE"),
        ("run --name a --wait --plan true", "only one of"),
        ("up --capacity node-2:cheap", "'on-demand'"),
        ("up --label node-3:a=b", "raise --nodes"),
        ("engine --http 8080", "127.0.0.1:8080"),
        ("explain a --node b", "not both"),
    ],
)
def test_wrong_usage_exits_2_and_says_how(words, complaint):
    result = CliRunner().invoke(cli, shlex.split(words))
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_a_deadline_is_a_duration_or_a_time():
    assert values.DEADLINE("2027-01-05t11:02:00+01:00") == datetime(2027, 1, 5, 10, 2, tzinfo=UTC)
    assert 100 < (values.DEADLINE("2m") - datetime.now(UTC)).total_seconds() <= 120


@pytest.mark.parametrize("written", ["USR1", "SIGUSR1", "usr1", "10"])
def test_a_signal_is_read_however_it_is_written(written):
    assert values.SIGNAL(written) == "USR1"


def test_with_no_fleet_a_command_says_how_to_get_one(terminal):
    ran = terminal.decamp("status", "--json", code=1)
    assert ran.out == ""
    assert "decamp up" in ran.err
    assert "--nats" in ran.err


def test_a_password_is_never_printed(fleet):
    ran = fleet.decamp("status", "--nats", fleet.nats.url.replace("secret", "hunter2"), code=1)
    assert "uthorization" in ran.err
    assert "hunter2" not in ran.text
    assert "hunter2" not in fleet.decamp("pause", "nats://a:hunter2@127.0.0.1", code=2).text


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*DECAMP, "rules", "schema"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_rules_check_gives_each_mistakes_place(terminal):
    rules = terminal.folder / "rules.yaml"
    rules.write_text("version: 1\nrules:\n  - name: a\n    on: spot.reclaim\n    do: migrat\n")
    assert terminal.decamp("rules", "check", "rules.yaml", code=1).out.startswith(
        "rules.yaml:5:9: "
    )
    report = terminal.decamp("rules", "check", "rules.yaml", "--json", code=1).json()
    assert (report["ok"], [each["line"] for each in report["problems"]]) == (False, [5])
    assert terminal.decamp("engine", "--rules", "rules.yaml", code=1).err.startswith(
        "rules.yaml:5:"
    )


def test_a_warning_fails_rules_check_only_when_strict(terminal):
    rule = "  - {name: %s, on: spot.reclaim, do: migrate}\n"
    (terminal.folder / "rules.yaml").write_text("version: 1\nrules:\n" + rule % "a" + rule % "b")
    assert "warning: " in terminal.decamp("rules", "check", "rules.yaml").out
    terminal.decamp("rules", "check", "--strict", "rules.yaml", code=1)


def test_rules_schema_is_json_schema():
    assert "rules" in json.loads(CliRunner().invoke(cli, ["rules", "schema"]).stdout)["properties"]


@pytest.mark.parametrize(
    "words",
    [
        "decode aws /dev/zero",
        "decode aws /dev/null --context /dev/zero",
        "rules check /dev/zero",
        "run -f /dev/zero",
        "simulate --trace /dev/zero",
        "status --nats 127.0.0.1:1 --nats-token-file /dev/zero",
    ],
)
def test_a_file_without_end_is_refused_at_a_stated_size(terminal, words):
    assert re.search(r"limit of \d+", terminal.decamp(*words.split(), code=None).text)
