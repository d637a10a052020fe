"""Running the `criu` program, and reading its log."""

import contextlib
import dataclasses
import errno
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from decamp.events.reports import FailureKind
from decamp.executors.isolation import sandbox, symlinks
from decamp.executors.isolation.launch import INIT, INIT_ENV
from decamp.executors.linux import processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.methods.criu import rpc, sockets
from decamp.executors.methods.criu.page_server import PageServer
from decamp.executors.protocol.failures import Failed, state_full
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import replace

IMAGES = "criu"
"""The folder of CRIU's files in an image."""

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
_RESTORE = ("--skip-file-rwx-check",)
_PLUGINS = "plugins"

_DUMPING_CAPS = (
    "+checkpoint_restore,+sys_ptrace,+sys_admin,+net_admin,+dac_override,+dac_read_search,"
    "+fowner,+ipc_owner,+sys_chroot"
)

_ERROR = re.compile(r"Error \([^)]*\): (.*)")
_NOISE = re.compile(r"RLIMIT_NOFILE|FAILED|Unable to restore capabilities|exited, status=")
_CHANGED = re.compile(r"has bad (size|build-ID)")
_PORT_BUSY = re.compile(r"bind inet socket \(id (\d+)\): Address already in use")
_UNACCEPTED = re.compile(r"Non-empty write queue on an in-flight socket (0x\w+)")
_BAD_MOMENT = re.compile("half of stream unix connection|task interruption")
"""A connection that is being made, or a SIGCONT in the midst of a dump."""

_WithoutLinks = Callable[[], contextlib.AbstractContextManager[None]]


class _Exiting(Failed):
    """CRIU has met a process whose first thread has exited, before it read any memory."""


@dataclass(frozen=True)
class Options:
    external: Sequence[str]
    """CRIU's names for what may lead out of the job."""
    env: Mapping[str, str]


@dataclass(frozen=True)
class Elsewhere:
    """Other namespaces than the shim's for CRIU to run in, where an adoption or a pod needs it."""

    launcher: Sequence[str]
    descriptors: Sequence[int] = ()
    """More for CRIU to inherit."""
    root: int | None = None
    """The pid there of the process to dump, if that leads a session, in another PID namespace."""
    plugin: Path | None = None


def dump(
    job: ProcessTree,
    program: str,
    options: Options,
    meanwhile: Callable[[PageServer], None] | None = None,
    elsewhere: Elsewhere | None = None,
) -> None:
    """Write the job's image, and leave it stopped.

    `meanwhile` runs while CRIU holds the job still, and must tell the server what to leave out.
    """
    try:
        _dump(job, program, options, meanwhile, elsewhere)
    except _Exiting:
        job.freeze()  # This waits for its other threads, and lets no further process begin to exit.
        shutil.rmtree(job.folder.spool / IMAGES)
        _dump(job, program, options, meanwhile, elsewhere)


def _dump(
    job: ProcessTree,
    program: str,
    options: Options,
    meanwhile: Callable[[PageServer], None] | None,
    elsewhere: Elsewhere | None,
) -> None:
    images = job.folder.spool / IMAGES
    images.mkdir(mode=0o700, parents=True)
    command = ["env", *map("=".join, options.env.items())] if options.env else []
    command += _dumper(program, job, dies_with_shim=not elsewhere)
    root = elsewhere.root if elsewhere else None
    command += [f"--tree={root or job.init}", f"--images-dir={images}", *_DUMP]
    command += ["--shell-job"] if elsewhere and not root else []
    start = partial(_start, job, "dump", elsewhere=elsewhere)
    command += [f"--external={name}" for name in options.external]
    if meanwhile is None:
        return _finish(job, "dump", start(command))
    server = PageServer(images)
    with server.far_end:
        fd = server.far_end.fileno()
        criu = start([*command, "--page-server", f"--ps-socket={fd}"], fd)
    processes.renice(criu.pid)
    try:
        # CRIU has given up, or fails without our answer, and its log says why.
        with contextlib.suppress(EOFError, ConnectionError):
            server.await_freeze()
            meanwhile(server)
            server.finish()
    finally:
        server.close()
        criu.wait()
    return _finish(job, "dump", criu)


def restore(
    job: ProcessTree, program: str, meanwhile: Callable[[], None], instead: Mapping[str, int]
) -> None:
    """Bring the processes back, stopped. The caller, a subreaper, becomes their init's parent.

    `meanwhile` runs when their memory is mapped, and before the kernel can put a signal in it.
    `instead` has open files, by the paths whose descriptors they are to replace.
    """
    connection, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with connection:
        with far_end:
            command = _restorer(program, far_end, instead)
            criu = _start(job, "restore", command, far_end.fileno(), *instead.values())
        steps = rpc.Restore(connection, criu.pid, job.folder.data / IMAGES)
        with contextlib.closing(steps):
            _take_steps(job, steps, meanwhile)
    _finish(job, "restore", criu)


def restore_under_init(
    job: ProcessTree, program: str, meanwhile: Callable[[], None], instead: Mapping[str, int]
) -> None:
    """Restore a dump that has no init of its own, below the job's. The rest is as in `restore`.

    CRIU runs in that init's namespaces and root, so the host's paths lead it into the sandbox.
    """
    inside = Elsewhere([*INIT, "enter", str(sandbox.ROOT), str(job.init)])
    without_links = partial(symlinks.not_followed, [str(sandbox.ROOT / "proc")])
    restore_elsewhere(job, program, meanwhile, instead, inside, without_links, job.folder.spool)


def restore_elsewhere(
    job: ProcessTree,
    program: str,
    meanwhile: Callable[[], None],
    instead: Mapping[str, int],
    elsewhere: Elsewhere,
    without_links: _WithoutLinks,
    folder: Path | None = None,
) -> None:
    """Restore into a PID namespace that exists, whose first process then inherits the job.

    `without_links` disables the symlinks that CRIU would meet there.
    """
    connection, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with connection, opened((folder or job.folder.data) / IMAGES, os.O_RDONLY) as images:
        with far_end:
            inside = dataclasses.replace(elsewhere, descriptors=[images, *elsewhere.descriptors])
            command, given = _restorer(program, far_end, instead), instead.values()
            criu = _start(job, "restore", command, far_end.fileno(), *given, elsewhere=inside)
        with contextlib.closing(rpc.Restore(connection, criu.pid, images)) as steps:
            if steps.run_until(rpc.BEGINNING):
                _make_processes(job, steps, lambda: None, meanwhile, without_links)
    _finish(job, "restore", criu)


def _restorer(program: str, far_end: socket.socket, instead: Mapping[str, int]) -> list[str]:
    inherited = (f"--inherit-fd=fd[{fd}]:{it.lstrip('/')}" for it, fd in instead.items())
    return [program, "swrk", str(far_end.fileno()), *_RESTORE, *inherited]


def _take_steps(job: ProcessTree, steps: rpc.Restore, meanwhile: Callable[[], None]) -> None:
    def note_init() -> None:
        replace(job.folder.init, processes.read(steps.init, "stat"))
        with job.lock:
            sandbox.mount_proc(steps.init)

    if steps.run_until(rpc.NAMESPACES_MADE):
        _make_processes(job, steps, note_init, meanwhile)


def _make_processes(
    job: ProcessTree,
    steps: rpc.Restore,
    first: Callable[[], None],
    meanwhile: Callable[[], None],
    without_links: _WithoutLinks = symlinks.not_followed,
) -> None:
    """Step CRIU through a restore, with symlinks disabled whenever it uses the job's paths."""
    try:
        first()
        with _guarded(job, steps, without_links):
            if not steps.run_until(rpc.MEMORY_MAPPED):
                return
        meanwhile()
    except Exception:
        with _guarded(job, steps, without_links):
            steps.abandon()
        raise
    with _guarded(job, steps, without_links):
        steps.run_until(rpc.CLEANED_UP)
    steps.run_until(None)


@contextlib.contextmanager
def _guarded(job: ProcessTree, steps: rpc.Restore, without_links: _WithoutLinks) -> Iterator[None]:
    with without_links():
        yield
        while steps.cut_short and (pids := job.survivors()):  # They would go on opening files.
            processes.send(pids, signal.SIGKILL)
            time.sleep(0.005)


def _dumper(program: str, job: ProcessTree, *, dies_with_shim: bool) -> list[str]:
    command, status = [program, "dump"], processes.status(job.init or 0)
    user, group = (int(status.get(name, "0").split()[0]) for name in ("Uid", "Gid"))
    if user and not processes.may_read_all_limits():
        command = [
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"),
            *(f"--inh-caps={_DUMPING_CAPS}", f"--ambient-caps={_DUMPING_CAPS}"),
            *(["--pdeathsig=KILL"] if dies_with_shim else []),
            *(*command, "--unprivileged"),
        ]
    return command


def _start(
    job: ProcessTree,
    verb: str,
    command: Sequence[str],
    *inherited: int,
    elsewhere: Elsewhere | None = None,
) -> subprocess.Popen[bytes]:
    # CRIU's CUDA plugin hides failed restores and cannot remap GPUs, so it is shown only ours.
    (plugins := sandbox.HOME / _PLUGINS).mkdir(exist_ok=True)
    if elsewhere and elsewhere.plugin:
        with contextlib.suppress(FileExistsError):
            (plugins / elsewhere.plugin.name).symlink_to(elsewhere.plugin)
    with job.lock, job.network.entered(), opened(sandbox.HOME, os.O_RDONLY) as folder:
        home = str(sandbox.HOME)
        if elsewhere:
            home, command = f"/proc/self/fd/{folder}", [*elsewhere.launcher, *command]
            inherited += (folder, *elsewhere.descriptors)
        places = (f"--work-dir={home}", f"--libdir={home}/{_PLUGINS}", f"--log-file={verb}.log")
        # To kill CRIU in a dump kills the processes, and those to be adopted must outlast the shim.
        # So CRIU outlasts it too, and ignores the SIGPIPE from its page server as we do.
        job.criu_process = subprocess.Popen(
            [*command, *places, *_BOTH_WAYS],
            stdin=subprocess.DEVNULL,
            env=INIT_ENV | {"PATH": os.environ.get("PATH", os.defpath)},
            pass_fds=inherited,
            preexec_fn=None if elsewhere else processes.die_with_parent,
            restore_signals=not elsewhere,
        )
        return job.criu_process


def _finish(job: ProcessTree, verb: str, criu: subprocess.Popen[bytes]) -> None:
    if criu.wait():  # It logs errors that it then gets past, so only its status counts.
        raise _failure(verb, criu.returncode, sandbox.HOME / f"{verb}.log", job)


def _failure(verb: str, status: int, log: Path, job: ProcessTree) -> Failed:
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
    if verb == "restore" and os.strerror(errno.ELOOP) in cause:
        message = f"on this node, a link lies on a path that the job uses: {cause}; remove it"
        return Failed("paths_redirected", message)
    if _CHANGED.search(cause):
        message = f"a file that the job had open has changed: {cause}"
        return Failed("files_changed", message, FailureKind.CHANGED)
    if busy := _PORT_BUSY.search(cause):
        port = sockets.ports(folder.data / IMAGES).get(int(busy[1]))
        message = f"the job listens on port {port}, which another program uses here; end that one"
        return Failed("port_busy", message, FailureKind.TRANSIENT)
    if waiting := _UNACCEPTED.search(cause):
        target = f"socket:[{int(waiting[1], 16)}]"
        holders = (pid for pid in job.pids() if target in processes.open_files(pid))
        names = (f"{processes.status(pid).get('Name')} (pid {pid})" for pid in holders)
        message = (
            f"{next(names, 'a process')} has sent data on a Unix socket that its server has not "
            "yet accepted, which CRIU cannot save; a save succeeds once the server has"
        )
        return Failed("dump_failed", message, FailureKind.TRANSIENT)
    kind = FailureKind.TRANSIENT if _BAD_MOMENT.search(cause) else FailureKind.NODE
    error = _Exiting if "Zombies with threads" in cause else Failed
    return error(f"{verb}_failed", f"CRIU could not {verb} the job: {cause} (see {kept})", kind)
