"""Describes a running process as a job, from what /proc shows its user."""

import contextlib
import os
import re
import resource
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from decamp.api.adoption import supervisors
from decamp.api.arguments import build, plain_faults
from decamp.errors import DecampError
from decamp.events.limits import oversized_spec
from decamp.events.model import JobSpec, Owner, RunningProcess
from decamp.executors.cuda import cuda_threads
from decamp.executors.linux import init, inventory, processes
from decamp.executors.linux.processes import Process
from decamp.executors.methods.adoption.checks import named
from decamp.jobfile import JobFile, is_unicode, limits_of, passed_on

_NO_FRESH_START = (
    *("/bin/sh", "-c"),
    "echo 'decamp: this job was adopted, and its command line cannot start it again' >&2; exit 1",
)
_GPU_DEVICE = re.compile(r"/dev/nvidia(\d+)")


def describe(
    pid: int, name: str | None, uid: str, options: Mapping[str, object]
) -> tuple[JobSpec, RunningProcess]:
    """Raise a `DecampError` for what can be seen here to rule an adoption out."""
    process, status = _find(pid)
    pairs = (each.partition("=") for each in _strings(pid, "environ"))
    env = passed_on({key: value for key, equals, value in pairs if key and equals})
    if objection := supervisors.objection(process, env):
        raise _refusal(pid, objection)
    gpus = _gpus(processes.family(pid))
    paths = {key: _from_here(options.get(key)) for key in ("directories", "exclude")}
    job = build(
        JobFile,
        **{**options, **paths},
        name=name or _name(pid, status),
        command=_command(process),
        cwd=_folder(pid),
        log=_log(pid),
        gpus=len(gpus),
        method="criu",  # It was given none of the variables of the handshake.
        gpu_library=False,
    )
    gid, groups = int(status["Gid"].split()[0]), tuple(map(int, status["Groups"].split()))
    own = {
        "env": env,
        "owner": Owner(uid=os.getuid(), gid=gid, groups=groups),
        "umask": int(status["Umask"], 8),
        "limits": _limits(pid),
    }
    with plain_faults():
        spec = JobSpec.model_validate(dict(job.spec(uid)) | own)
    if cause := oversized_spec(spec):
        raise ValueError(cause)
    boot_id = inventory.boot_id()
    return spec, RunningProcess(boot_id=boot_id, pid=pid, started=process.started, gpus=gpus)


def _refusal(pid: int, cause: str) -> DecampError:
    return DecampError(f"{named(pid)} cannot be adopted: {cause}")


def _find(pid: int) -> tuple[Process, dict[str, str]]:
    process, status = processes.look(pid), processes.status(pid)
    if not process or process.dead or "Umask" not in status:
        raise DecampError(f"no process {pid} runs here; run this on the machine where it does")
    if status["Tgid"] != str(pid):
        raise _refusal(pid, f"it is a thread; adopt its process, {status['Tgid']}")
    if others := set(map(int, status["Uid"].split())) - {os.getuid()}:
        raise _refusal(pid, f"it runs as user {min(others)}, and only that user can adopt it")
    if os.getpid() in processes.family(pid):
        raise _refusal(pid, "this command is part of its tree; name the program, not its shell")
    ancestor: Process | None = process
    while ancestor:
        if processes.status(ancestor.pid).get("Name") == init.NAME:
            raise _refusal(pid, "it is part of a decamp job already; see `decamp status`")
        ancestor = processes.look(ancestor.parent)
    if not processes.working_folder(pid):
        raise _refusal(pid, "it has privileges, or memory that its user may not read")
    return process, status


def _strings(pid: int, file: str) -> list[str]:
    return list(map(os.fsdecode, processes.read(pid, file).removesuffix(b"\0").split(b"\0")))


def _name(pid: int, status: Mapping[str, str]) -> str:
    return f"{re.sub(r'[^A-Za-z0-9._-]+', '', status['Name']) or 'job'}-{pid}"


def _command(process: Process) -> Sequence[str]:
    """The command for a start afresh. One that fails is better than one that does other work.

    A subshell has its shell's command line, and a program that read its input would find none.
    Either could exit with 0 at once.
    """
    words, source = _strings(process.pid, "cmdline"), _status_of(process.pid, 0)
    has_input = source is not None and not stat.S_ISCHR(source.st_mode)
    usable = words[0] and all(map(is_unicode, words))
    return words if usable and not (process.forked or has_input) else _NO_FRESH_START


def _folder(pid: int) -> str:
    if not Path(folder := processes.working_folder(pid)).is_dir():
        raise _refusal(pid, f"its working folder is gone: {folder}")
    return folder


def _log(pid: int) -> str:
    """The file that has its output, or else its errors."""
    held = processes.descriptors(pid)
    for fd in (1, 2):
        file = _status_of(pid, fd)
        if file and stat.S_ISREG(file.st_mode) and file.st_nlink:
            return held[fd]
    return os.devnull


def _status_of(pid: int, fd: int) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/fd/{fd}").stat()
    return None


def _limits(pid: int) -> tuple[tuple[str, int, int], ...]:
    try:
        return limits_of(lambda number: resource.prlimit(pid, number))
    except PermissionError:  # The kernel shows them only to the same group.
        return limits_of(resource.getrlimit)


def _gpus(pids: Sequence[int]) -> tuple[str, ...]:
    if not (on_gpu := [pid for pid in pids if cuda_threads.of_driver(pid)]):
        return ()
    by_pid, gpus = inventory.gpus_by_pid(), inventory.read_gpus()[1]
    used = {uuid for pid in on_gpu for uuid in by_pid.get(pid, ())}
    if not used:  # In a container, the driver may know processes by other pids.
        held = (_GPU_DEVICE.fullmatch(path) for pid in on_gpu for path in processes.open_files(pid))
        minors = {int(each[1]) for each in held if each}
        used = {gpu.uuid for gpu in gpus if gpu.minor in minors}
    return tuple(gpu.uuid for gpu in gpus if gpu.uuid in used)


def _from_here(paths: object) -> object:
    """Make paths absolute, since a job's own are relative to its folder, and these are to ours."""
    return (
        [Path(it).expanduser().absolute() for it in paths]
        if isinstance(paths, list | tuple)
        else paths
    )
