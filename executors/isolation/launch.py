"""Starting a job under its init, in the sandbox or as a plain process group."""

import marshal
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from decamp.events.model import JobSpec, Owner
from decamp.events.reports import FailureKind
from decamp.executors.isolation import limits
from decamp.executors.linux import init, privileges, processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.state.member_dir import replace

INIT = (os.path.realpath(sys.executable), "-I", "-S", str(Path(init.__file__).absolute()))
INIT_ENV = {"LC_ALL": "C"}  # Or Python maps a locale's files, which the next node may lack.
if "LD_LIBRARY_PATH" in os.environ:  # Some builds of Python cannot start without it.
    INIT_ENV["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]


def launch(
    spec: JobSpec,
    env: dict[str, str],
    root: Path | None,
    stat_copy: Path,
    descriptors: Sequence[int],
) -> int:
    """Start the job, and return its main process's pid in the job's PID namespace.

    The caller is a subreaper, and so becomes the init's parent. The init's /proc/PID/stat is in
    `stat_copy` before the job can run, so that the job can be found if the caller is killed here.
    """
    program = (spec.command, env, spec.cwd, spec.log, limits.granted(spec))
    return _start_init(spec, program, root, stat_copy, descriptors)


def launch_init(spec: JobSpec, main: int, root: Path, stat_copy: Path) -> None:
    """Start only the init, for a main process that is then restored below it with this pid."""
    _start_init(spec, main, root, stat_copy, ())


def _start_init(
    spec: JobSpec, program: Any, root: Path | None, stat_copy: Path, descriptors: Sequence[int]
) -> int:
    commands = (program, _user(spec.owner), spec.umask, limits.hides_io_uring(spec))
    with subprocess.Popen(
        [*INIT, "start", str(root or "")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=INIT_ENV,
        pass_fds=descriptors,
    ) as starter:
        assert starter.stdin and starter.stdout
        if starter.wait() == 0:
            replace(stat_copy, processes.read(int(starter.stdout.readline()), "stat"))
            starter.stdin.write(marshal.dumps(commands))
        starter.stdin.close()
        said = starter.stdout.read().decode(errors="replace").splitlines()
    match said:
        case [pid] if pid.isdigit():
            return int(pid)
        case [pid, complaint] if pid.isdigit():
            raise _unstartable(spec, *complaint.split(" ", 1))
    raise Failed("init_failed", f"the job's init could not start: {''.join(said[-1:])}")


def _user(owner: Owner) -> tuple[int, int, tuple[int, ...]] | None:
    """Return the ids for the init to take on, or None if it must keep ours."""
    if privileges.may_change_user():
        return owner.uid, owner.gid, owner.groups
    if owner.uid != os.geteuid():
        raise Failed(
            "other_owner",
            f"its executor may not change user, so it cannot start user {owner.uid}'s job; run it "
            "as root with the capabilities CHOWN, SETUID and SETGID",
        )
    return None


def _unstartable(spec: JobSpec, step: str, cause: str) -> Failed:
    what, fix = {
        "cwd": (f"enter the folder {spec.cwd!r}", "it must exist on this node"),
        "log": (f"append to the log {spec.log!r}", "its folder must exist on this node"),
        "program": (f"run {spec.command[0]!r}", "check its name, and the job's PATH"),
    }[step]
    return Failed(
        f"bad_{step}", f"user {spec.owner.uid} cannot {what}: {cause}; {fix}", FailureKind.JOB
    )
