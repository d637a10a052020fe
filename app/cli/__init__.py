"""The command line. A command's module is imported only when that command is used."""

import importlib
import io
import sys

import click
from click.shell_completion import CompletionItem

from decamp.cli import output
from decamp.cli.command import Group
from decamp.errors import DecampError, FileError

# Under each heading: a command's name, its module, and its line in `decamp --help`.
_SECTIONS = {
    "Getting started": (
        ("demo", "demo", "Watch a job survive a spot reclaim on this machine."),
        ("setup", "setup", "Obtain a missing nats-server or CRIU."),
        ("doctor", "doctor", "Say what this machine can and cannot do."),
        ("up", "up", "Run a local fleet until interrupted."),
        ("completion", "completion", "Print a shell's completion script."),
    ),
    "Jobs": (
        ("run", "run", "Start a job."),
        ("adopt", "adopt", "Make a job of a program that is already running."),
        ("exec", "exec", "Run, or resume, a job inside a Slurm allocation or a pod."),
        ("wait", "wait", "Wait until jobs end, and exit with their code."),
        ("checkpoint", "jobs", "Save a job, which keeps running."),
        ("move", "jobs", "Move a job to another node."),
        ("suspend", "jobs", "Save a job and stop it until it is resumed."),
        ("resume", "jobs", "Continue a suspended job."),
        ("cancel", "jobs", "End jobs."),
        ("rm", "jobs", "Forget ended jobs, and delete their checkpoints."),
        ("checkpoints", "checkpoints", "List, verify and pin stored checkpoints."),
    ),
    "Seeing what happens": (
        ("status", "status", "Show the nodes and jobs."),
        ("explain", "explain", "Tell what happened to a job or a node, and why."),
        ("logs", "logs", "Print a job's output."),
        ("watch", "explain", "Print decisions as they are made."),
        ("export", "export", "Write the fleet's record to a file."),
    ),
    "Notices and rules": (
        ("notify", "notices", "Send a notice, such as a spot reclaim."),
        ("plan", "notices", "Show what a notice would do, and change nothing."),
        ("decode", "decode", "Show what a provider's raw payload means, offline."),
        ("rules", "rules", "Check rule files, offline."),
        ("simulate", "simulate", "Show what rules would lose, on a trace or in a scenario."),
    ),
    "Running a fleet": (
        ("access", "access", "Write NATS's configuration, and credentials for each role."),
        ("engine", "daemons", "Run the engine, which decides."),
        ("executor", "daemons", "Run a node's executor, which acts."),
        ("source", "sources", "Watch a cloud, a queue or a cluster for notices."),
        ("pods", "pods", "Run the parts that rescue Kubernetes pods."),
        ("node", "nodes", "Drain, cordon or fence a node."),
        ("pause", "nodes", "Hold voluntary moves."),
        ("unpause", "nodes", "Allow voluntary moves again."),
    ),
}
_MODULES = {name: module for rows in _SECTIONS.values() for name, module, _ in rows}


class _Commands(Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Complete command names from the table, since click would import every command."""
        rows = (row for rows in _SECTIONS.values() for row in rows if row[0].startswith(incomplete))
        commands = [CompletionItem(name, help=line) for name, _, line in rows]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, rows in _SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), line) for name, _, line in rows])


@click.group("decamp", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="decamp", message="%(prog)s %(version)s")
def cli() -> None:
    """Decides when to freeze a GPU job, and where it comes back.

    Any option can also come from DECAMP_<OPTION>, or from a YAML file given by --config.

    \b
    Example:
      decamp demo
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(cli.main(prog_name="decamp", standalone_mode=False))
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)  # It may quote any argument, so it is cleaned like all output.
        _complain(shown.getvalue())
        sys.exit(error.exit_code)
    except click.Abort:
        _complain("Interrupted.")
    except FileError as error:
        _complain(str(error))
    except (DecampError, OSError) as error:
        _complain(f"Error: {error}")
    sys.exit(1)


def _complain(text: str) -> None:
    for line in text.rstrip("\n").split("\n"):
        output.remark(line)
