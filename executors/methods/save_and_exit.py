"""The `application` method for a job that answers its signal by writing its files and exiting."""

import os
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.model import JobSpec
from decamp.events.reports import FailureKind
from decamp.events.values import format_duration
from decamp.executors.linux import processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import handlers, signals
from decamp.executors.runtimes.handlers import Recipients
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig

TIMEOUT = 1800.0

_POLL = 0.05
_TO_FLUSH = 1.0
"""How long a process such as `tee` may outlast the program."""
_LONGEST_START = 600.0
_RUNS_A_LINE = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_GROMACS = ("gmx", "gmx_d", "gmx_mpi", "gmx_mpi_d")
_GROMACS_STOPPED = 1


def ask(job: ProcessTree, spec: JobSpec, number: signal.Signals, give_up: float) -> None:
    """Signal the job and return once it has saved itself. Its wrappers are left stopped."""
    code = None if job.main_pid else job.exit_code(_TO_FLUSH)
    if code is not None and may_be_saved(job, spec, code):
        job.signals.saved_and_exited = True
        return
    found = _await_handlers(job, number, give_up)
    accepted = saved_codes(spec, number, [*map(handlers.program, found.handlers)])
    job.hold_wrappers(found)
    if not job.signals.has_had(number.name):
        processes.send(found.handlers, number)
    job.signals.told_to_stop(number.name)
    for code in _await_exit_codes(job, found, number):
        if code not in accepted:
            message = (
                f"the job exited with code {code} on {number.name}, so its save may be half "
                f"written; if it exits so after a good save, submit it with --saved-code {code}"
            )
            raise Failed("exited_on_signal", message, FailureKind.TRANSIENT)
    job.signals.saved_and_exited = True
    give_up = time.monotonic() + _TO_FLUSH
    while set(job.own_pids).difference(found.wrappers) and time.monotonic() < give_up:
        time.sleep(_POLL)


def may_be_saved(job: ProcessTree, spec: JobSpec, code: int) -> bool:
    """Whether an exit that we did not ask for may be a save all the same.

    A scheduler may have sent the signal itself, and a gang's ranks may tell each other of it.
    """
    if not (spec.saves_and_exits and spec.signal):
        return False
    number = signal.Signals[f"SIG{spec.signal}"]
    asked = spec.members > 1 or job.signals.has_had(number.name)
    return asked and code in saved_codes(spec, number, [Path(it).name for it in spec.command[:1]])


def check_start(command: Prepare, node_config: NodeConfig) -> None:
    """Raise if the job might resume from a half-written save, which cannot be taken back."""
    spec = command.spec
    if command.image:
        safe = node_config.sandboxed or bool(spec.directories)
    else:
        safe = bool(spec.resume_args)
    if command.after_broken_save and not (safe or command.accept_files):
        message = (
            "its last save was cut short, and it might resume from what that left; remove any "
            "half-written files, and go on with `decamp resume --accept-files`"
        )
        raise Failed("files_changed", message, FailureKind.CHANGED)


def resuming(spec: JobSpec) -> JobSpec:
    """Add the resume arguments to a job's command. A line for the shell gets them as its "$@"."""
    command = spec.command
    if spec.resume_args and _ends_in_a_line(command):
        line = command[-1]
        command = (*command[:-1], line if "$@" in line else f'{line.rstrip()} "$@"', "sh")
    return spec.model_copy(update={"command": (*command, *spec.resume_args)})


def warnings(spec: JobSpec, pids: Sequence[int]) -> list[str]:
    """Warn if a wrapper has kept the resume arguments from the program, which then starts over."""
    if not spec.resume_args or spec.signal is None:
        return []
    arguments = os.fsencode("\0".join(spec.resume_args))
    given = [pid for pid in pids if arguments in processes.read(pid, "cmdline")]
    found = handlers.find(given[0], signal.Signals[f"SIG{spec.signal}"]).handlers if given else []
    if found and set(found).isdisjoint(given):
        return [
            f"{handlers.program(found[0])} was started without the resume arguments, and may have "
            'begun anew; have the wrapper script pass "$@" to it'
        ]
    return []


def _ends_in_a_line(command: Sequence[str]) -> bool:
    """Whether a command ends as `bash -e -c LINE` does."""
    shell = any(Path(word).name in handlers.SHELLS for word in command[:-2])
    return shell and _RUNS_A_LINE.fullmatch(command[-2]) is not None


def _await_handlers(job: ProcessTree, number: signal.Signals, give_up: float) -> Recipients:
    main = job.main_pid
    while processes.alive(main):
        found = handlers.find_twice(main, number)
        if found.handlers and not _may_only_forward(job, found):
            return found
        if time.monotonic() > give_up:
            raise signals.no_handler(number.name)
        job.check_not_called_off()
    raise Failed("job_exited", "the job exited before it could be asked to save")


def saved_codes(spec: JobSpec, number: signal.Signals, programs: Sequence[str]) -> set[int]:
    """Return the exit codes that mean a whole save. Any other may be a crash in the midst of it."""
    codes = {0, *spec.saved_codes}
    # From a shell, this code may mean that its trap has only killed a program that had no handler.
    if handlers.SHELLS.isdisjoint(programs):
        codes.add(128 + number)
    if programs and all(each in _GROMACS for each in programs):
        codes.add(_GROMACS_STOPPED)
    return codes


def _await_exit_codes(
    job: ProcessTree, found: Recipients, number: signal.Signals
) -> set[int | None]:
    """Wait for the program to exit. A job that was told to must never be frozen and moved instead.

    A stopped wrapper does not reap its child, whose exit code can therefore still be read. A rank's
    own code is seen only if it is read before its parent has reaped it.
    """
    codes: set[int | None] = set()
    give_up = time.monotonic() + TIMEOUT
    while any(map(processes.alive, (*found.handlers, *found.commands))):
        ended = (pid for pid in found.handlers if not processes.alive(pid))
        codes.update(filter(None, map(processes.exit_code, ended)))
        if job.lapsed:
            job.honour_renewal()
            give_up = time.monotonic() + TIMEOUT
        if time.monotonic() > give_up:
            message = f"the job did not exit within {format_duration(TIMEOUT)} of {number.name}"
            raise Failed("exited_on_signal", f"{message}, so it was ended", FailureKind.TRANSIENT)
        time.sleep(_POLL)
    if found.wrappers:
        return codes.union(map(processes.exit_code, found.commands))
    return codes | {job.exit_code(signals.PROMPTLY)}


def _may_only_forward(job: ProcessTree, found: Recipients) -> bool:
    """Whether a shell's trap may be meant for a program that is yet to set up its own handler."""
    below = (
        pid for it in found.handlers if handlers.is_shell(it) for pid in processes.family(it)[1:]
    )
    young = time.monotonic() < job.since + _LONGEST_START
    return young and any(handlers.program(pid) != "sleep" for pid in below)
