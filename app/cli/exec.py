"""`decamp exec`: run, or resume, a job inside a scheduler's allocation."""

import logging
import os
import secrets
import shutil
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from decamp import programs
from decamp.allocation import gpus, schedulers, wrapper
from decamp.allocation.exec_options import ExecOptions
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import common, option
from decamp.cli.values import (
    LABEL,
    NAME,
    PERIOD,
    SIGNAL,
    accept_files_option,
    build,
    directory_option,
    exclude_option,
    io_uring_option,
    method_option,
    self_save_options,
)
from decamp.errors import DecampError, FileError, sole
from decamp.events.bus import Address
from decamp.events.limits import oversized_spec
from decamp.events.model import JobSpec
from decamp.executors.images import ImageError
from decamp.executors.linux import descriptors, inventory
from decamp.executors.protocol.failures import ExecutorError
from decamp.folders import default_store
from decamp.jobfile import JobFile
from decamp.rules import RulesError, RuleSet, load_rules, parse_rules

_PATH = click.Path(path_type=Path)
_AS_GIVEN = (
    *("method", "priority", "directories", "exclude", "io_uring"),
    *("saves_and_exits", "resume_args", "saved_codes", "adapters"),
)


@command(context_settings={"allow_interspersed_args": False})
@click.argument("words", metavar="[--] COMMAND...", nargs=-1, required=True)
@option("--name", type=NAME, help="The job's name.  [default: slurm-JOBID, or the pod's]")
@option("--grace", type=PERIOD, help="The time to allow a save.  [default: 2m; 30s in a pod]")
@option(
    "--store",
    metavar="URL_OR_DIR",
    help="Where checkpoints are kept.  [default: ~/.local/share/decamp/store]",
)
@option("--every", type=PERIOD, help="The time between checkpoints, without an engine.")
@option("--rules", type=_PATH, help="A rule file, or a folder of them, without an engine.")
@method_option
@option("--signal", type=SIGNAL, help="Asks the job to save.  [default: USR1]")
@self_save_options
@directory_option
@exclude_option
@io_uring_option
@option("--declare", "versions", type=LABEL, multiple=True, help="A version to resume only under.")
@option("--fresh", is_flag=True, help="Resume nothing that an earlier submission left.")
@accept_files_option
@option("--submission", type=NAME, metavar="ID", help="What stays the same when it is run again.")
@option("--priority", type=int, metavar="N", help="For rules to read.  [default: 50]")
@option("--label", "labels", type=LABEL, multiple=True, help="For rules to read.")
@option("--key-file", type=_PATH, metavar="FILE", help="Encrypt images with the first key in it.")
@option("--node", type=NAME, help="The allocation's name, where credentials demand one.")
@session.asynchronous
async def exec(words: tuple[str, ...], **given: Any) -> None:
    """Run, or resume, a job inside a scheduler's allocation.

    It saves the job on a preemption, a SIGTERM or ahead of Slurm's time limit, has it requeued,
    and exits with 75. Otherwise its output and exit status are the job's. It needs no root, and
    uses an engine only if --nats is given. A job that cannot be saved gets SIGTERM in time. The
    tasks of one `srun` are saved and requeued together.

    \b
    Example, as the last line of a batch script:
      exec decamp exec --grace 2m -- python train.py
    """
    _log_plainly()
    scheduler = schedulers.detect()
    options = _options(words, scheduler, given)
    os.environ["PATH"] = programs.search_path()
    try:
        status = await wrapper.run(options, scheduler)
    except* (ExecutorError, ImageError) as errors:
        raise DecampError(str(sole(errors))) from None
    raise click.exceptions.Exit(status)


def _options(
    words: tuple[str, ...], scheduler: schedulers.Scheduler, given: dict[str, Any]
) -> ExecOptions:
    if not (name := given["name"] or scheduler.name):
        raise click.UsageError("outside Slurm and Kubernetes the job needs a name; give --name")
    if not (given["store"] or scheduler.keeps_home):
        raise click.UsageError("a pod's own files go with it; give --store a volume or a bucket")
    if scheduler.step.size > 1:
        _check_for_several_tasks(given)
    store = given["store"] or str(default_store())
    inherited = descriptors.inherited()  # Before any library has opened one of its own.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    uuids = gpus.allotted(visible, inventory.read_gpus()[1])
    spec = _spec(name, words, len(uuids or ()), scheduler.step.size, given)
    return ExecOptions(
        spec=spec,
        named=bool(given["name"]),
        node=given["node"] or f"{socket.gethostname()}-{secrets.token_hex(3)}",
        gpus=uuids,
        store=store if "://" in store else str(Path(store).absolute()),
        key_file=given["key_file"] and given["key_file"].absolute(),
        grace=given["grace"] or scheduler.grace,
        submission=given["submission"] or scheduler.submission,
        fresh=given["fresh"],
        accept_files=given["accept_files"],
        decider=_decider(given["rules"], given["every"]),
        declares_save=bool(
            given["signal"] or given["saves_and_exits"] or given["method"] == "application"
        ),
        rank=scheduler.step.rank,
        inherited=inherited,
    )


def _check_for_several_tasks(given: dict[str, Any]) -> None:
    if common().nats:
        raise click.UsageError(
            "a job of several tasks cannot join a fleet; leave out --nats, and unset DECAMP_NATS"
        )
    if given["method"] == "criu":
        raise click.UsageError(
            "CRIU would break the connections between the tasks; leave out --method criu"
        )
    if given["node"]:
        raise click.UsageError("each task needs a node name of its own; leave out --node")


def _spec(
    name: str, words: tuple[str, ...], gpus: int, tasks: int, given: dict[str, Any]
) -> JobSpec:
    if not shutil.which(words[0]):  # Check first, so that a typo is not taken for a new command.
        raise DecampError(f"cannot run {words[0]!r}; check its name, and PATH")
    fields = {key: given[key] for key in _AS_GIVEN}
    fields["signal"] = given["signal"] or ("TERM" if given["saves_and_exits"] else "USR1")
    fields |= {key: dict(given[key]) for key in ("labels", "versions")}
    if tasks > 1:
        fields |= {"members": tasks, "method": "application"}
    job = build(JobFile, name=name, command=list(words), gpus=gpus, log=os.devnull, **fields)
    try:
        spec = job.spec("")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if cause := oversized_spec(spec.model_copy(update={"env": {}})):
        raise DecampError(cause)
    return spec


def _decider(rules: Path | None, every: float | None) -> Address | RuleSet:
    if common().nats:
        if rules or every:
            logging.getLogger("decamp.allocation").info(
                "--rules and --every are not used, since the engine's rules decide"
            )
        return session.address()
    try:
        loaded = load_rules(*filter(None, [rules]))
        if not every:
            return loaded
        own = f"version: 1\nrules: [{{name: every, every: {every:f}, do: checkpoint}}]"
        return replace(loaded, rules=(parse_rules(own, "--every").rules[0], *loaded.rules))
    except RulesError as error:
        raise FileError(str(error)) from None


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.remark("decamp: ", record.getMessage())


def _log_plainly() -> None:
    """Set up logging without the executor's warnings, which are meant for a node's operator."""
    logging.basicConfig(level=logging.ERROR, handlers=[_Remarks()])
    logging.getLogger("decamp.allocation").setLevel(logging.INFO)
    logging.getLogger("decamp.executors.agent.offline_saver").setLevel(logging.WARNING)
