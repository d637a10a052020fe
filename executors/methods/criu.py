"""Running the `criu` program, and reading its log."""

import contextlib
import os
import re
import select
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from decamp.events.reports import Blame
from decamp.executors import processes
from decamp.executors.failures import Failed, state_full
from decamp.executors.job import Job
from decamp.executors.methods import listeners
from decamp.executors.methods.pages import PageServer
from decamp.executors.runtimes import sandbox
from decamp.executors.runtimes.launch import INIT_ENV

IMAGES = "criu"
"""The folder of its files, in an image."""

_BOTH_WAYS = (
    "--no-default-config",
    "--leave-stopped",
    "--manage-cgroups=ignore",
    "--file-locks",
    "--ext-unix-sk",
    "--tcp-close",  # Those that can be kept are put back afterwards; see `connections`.
    "-v2",
)
_DUMP = ("--skip-in-flight", "--link-remap", "--ghost-limit=64G")
# A log made anew on this node may have another mode than the one left behind.
_RESTORE = ("--restore-detached", "--skip-file-rwx-check")

_DUMPING_CAPS = (
    "+checkpoint_restore,+sys_ptrace,+sys_admin,+net_admin,+dac_override,+dac_read_search,"
    "+fowner,+ipc_owner"
)

_ERROR = re.compile(r"Error \([^)]*\): (.*)")
_NOISE = re.compile(r"RLIMIT_NOFILE|FAILED|Unable to restore capabilities|exited, status=")
_CHANGED = re.compile(r"has bad (size|build-ID)")
_PORT_BUSY = re.compile(r"bind inet socket \(id (\d+)\): Address already in use")
_UNACCEPTED = re.compile(r"Non-empty write queue on an in-flight socket (0x\w+)")
_NEW_CONNECTION = "half of stream unix connection"


@dataclass(frozen=True)
class Options:
    external: Sequence[str]
    """CRIU's names for what may lead out of the job."""
    env: Mapping[str, str]


def dump(
    job: Job, program: str, options: Options, meanwhile: Callable[[PageServer], None] | None = None
) -> None:
    """Write the job's image, and leave it stopped.

    `meanwhile` runs while CRIU holds the job still, and must tell the server what to leave out.
    """
    images = job.folder.spool / IMAGES
    images.mkdir(mode=0o700, parents=True)
    command = ["env", *map("=".join, options.env.items())] if options.env else []
    command += [*_dumper(program, job), f"--tree={job.init}", f"--images-dir={images}", *_DUMP]
    command += [f"--external={name}" for name in options.external]
    if meanwhile is None:
        return _finish(job, "dump", _start(job, "dump", command))
    server = PageServer(images)
    with server.far_end:
        socket = server.far_end.fileno()
        criu = _start(job, "dump", [*command, "--page-server", f"--ps-socket={socket}"], socket)
    processes.favour(criu.pid)
    try:
        # CRIU has then given up, or fails for want of our answer, and its log says why.
        with contextlib.suppress(EOFError, ConnectionError):
            server.await_freeze()
            meanwhile(server)
            server.finish()
    finally:
        server.close()
        criu.wait()
    return _finish(job, "dump", criu)


def restore(
    job: Job, program: str, meanwhile: Callable[[], None], instead: Mapping[str, int]
) -> None:
    """Bring the processes back, stopped. The caller, a subreaper, becomes their init's parent.

    `meanwhile` runs when their memory is mapped, and before the kernel can put a signal in it.
    `instead` has open files, by the paths whose descriptors they are to replace.
    """
    with contextlib.ExitStack() as stack:
        for fifo in (sandbox.MAPPED, sandbox.FILLED):
            os.mkfifo(fifo, 0o600)
        mapped = stack.enter_context(sandbox.MAPPED.open("r+b", 0))
        filled = stack.enter_context(sandbox.FILLED.open("r+b", 0))
        hook, images = sandbox.restore_hook(job.folder.init), job.folder.data / IMAGES
        command = [program, "restore", f"--action-script={hook}", f"--images-dir={images}"]
        command += [f"--inherit-fd=fd[{fd}]:{path.lstrip('/')}" for path, fd in instead.items()]
        criu = _start(job, "restore", [*command, *_RESTORE], *instead.values())
        stack.callback(os.close, ended := os.pidfd_open(criu.pid))
        if mapped.fileno() in select.select([mapped.fileno(), ended], [], [])[0]:
            meanwhile()
            filled.write(b"\n")
        _finish(job, "restore", criu)


def _dumper(program: str, job: Job) -> list[str]:
    command, status = [program, "dump"], processes.status(job.init or 0)
    user, group = (int(status.get(name, "0").split()[0]) for name in ("Uid", "Gid"))
    if user and not processes.may_read_all_limits():
        command = [
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"),
            *(f"--inh-caps={_DUMPING_CAPS}", f"--ambient-caps={_DUMPING_CAPS}", "--pdeathsig=KILL"),
            *(*command, "--unprivileged"),
        ]
    return command


def _start(job: Job, verb: str, command: Sequence[str], *inherited: int) -> subprocess.Popen[bytes]:
    # CRIU's CUDA plugin hides failed restores and cannot remap cards, so it is shown no plugins.
    no_plugins = sandbox.HOME / "no-plugins"
    no_plugins.mkdir(exist_ok=True)
    places = (f"--work-dir={sandbox.HOME}", f"--libdir={no_plugins}", f"--log-file={verb}.log")
    with job.gate, job.network.entered():
        job.tracer = subprocess.Popen(
            [*command, *places, *_BOTH_WAYS],
            stdin=subprocess.DEVNULL,
            env=INIT_ENV | {"PATH": os.environ.get("PATH", os.defpath)},
            pass_fds=inherited,
            preexec_fn=processes.die_with_parent,
        )
        return job.tracer


def _finish(job: Job, verb: str, criu: subprocess.Popen[bytes]) -> None:
    if criu.wait():  # It logs errors that it then gets past, so only its status counts.
        raise _failure(verb, criu.returncode, sandbox.HOME / f"{verb}.log", job)


def _failure(verb: str, status: int, log: Path, job: Job) -> Failed:
    folder = job.folder
    text = log.read_text(errors="replace") if log.exists() else ""
    if "No space left on device" in text:
        return state_full()
    kept = folder.path / log.name
    kept.write_text(text)
    # The first errors name the cause. Later ones are its callers giving up.
    errors = dict.fromkeys(line for line in _ERROR.findall(text) if not _NOISE.search(line))
    cause = " / ".join(list(errors)[:2]) or f"exit status {status}"
    cause = re.sub(rf"/?{str(sandbox.ROOT)[1:]}", "", cause)
    if _CHANGED.search(cause):
        message = f"a file that the job had open has changed: {cause}"
        return Failed("files_changed", message, Blame.CHANGED)
    if busy := _PORT_BUSY.search(cause):
        port = listeners.ports(folder.data / IMAGES).get(int(busy[1]))
        message = f"the job listens on port {port}, which another program uses here; end that one"
        return Failed("port_busy", message, Blame.PASSING)
    if waiting := _UNACCEPTED.search(cause):
        socket = f"socket:[{int(waiting[1], 16)}]"
        holders = (pid for pid in job.pids() if socket in processes.open_files(pid))
        names = (f"{processes.status(pid).get('Name')} (pid {pid})" for pid in holders)
        message = (
            f"{next(names, 'a process')} has sent data on a Unix socket that its server has not "
            "yet accepted, which CRIU cannot save; a save succeeds once the server has"
        )
        return Failed("dump_failed", message, Blame.PASSING)
    blame = Blame.PASSING if _NEW_CONNECTION in cause else Blame.NODE
    return Failed(f"{verb}_failed", f"CRIU could not {verb} the job: {cause} (see {kept})", blame)
