"""The first process of every job: it starts the job, reaps, forwards signals and keeps its status.

It runs as a script under `python -I -S`, and travels in every CRIU image. So it imports little,
nothing of ours, and holds nothing of the executor that started it.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would bring `enum` into every image.
import _struct
import ctypes
import marshal
import os
import sys
import warnings  # noqa: F401  # execvpe imports it, when the library may be out of the owner's reach.

CLONE_NEWTIME = 0x80
CLONE_NEWNS = 0x20000
CLONE_NEWIPC = 0x8000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
MS_RDONLY = 1
MS_NOSUID_NODEV = 2 | 4
MS_NOSUID_NODEV_NOEXEC = 2 | 4 | 8
MS_BIND = 0x1000
MS_REC = 0x4000
MS_UNBINDABLE = 0x20000
MS_SLAVE = 0x80000
NAME = "decamp-init"
MAY_EXIT = _signal.SIGURG
"""The signal that lets the init exit. The shim needs its PID namespace to attribute last writes."""

_LINGER = 5.0

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | str | None) -> None:
    """Call a C library function that `os` lacks, and raise `OSError` if it fails."""
    words = [os.fsencode(a) if isinstance(a, str) else ctypes.c_ulong(a or 0) for a in arguments]
    if getattr(_libc, name)(*words) == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def start(root: str) -> None:
    """Print the pid of a new init, which then waits on stdin to be told what to run."""
    if root:
        call("unshare", CLONE_NEWPID | CLONE_NEWIPC)
        if os.path.exists("/proc/self/ns/time"):  # noqa: PTH110
            call("unshare", CLONE_NEWTIME)
    if pid := os.fork():
        print(pid)
        return
    os.setsid()
    call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    call("prctl", PR_SET_NAME, NAME, 0, 0, 0)
    if not (launch := sys.stdin.buffer.read()):
        os._exit(1)
    program, user, umask, hide_io_uring = marshal.loads(launch)
    if root:
        _mount_proc(root)
        os.chroot(root)
        if hide_io_uring:
            _refuse_io_uring()
    os.chdir("/")
    os.umask(umask)
    if user:
        uid, gid, groups = user
        os.setgroups(groups)
        os.setgid(gid)
        os.setuid(uid)
    verdict = os.dup(1)
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals())
    if isinstance(job := program, int):  # The pid of a process that CRIU is about to restore here.
        os.write(verdict, b"%d\n" % job)
    elif not (job := os.fork()):
        _become(verdict, *program)
    os.close(verdict)
    status = _attend(job)
    if root:
        _signal.sigtimedwait([MAY_EXIT], _LINGER)
    os._exit(status)


def _refuse_io_uring() -> None:
    """Make `io_uring_setup` fail, since CRIU cannot dump a ring. Libraries then use epoll."""
    load_number, skip_unless_equal, answer = 0x20, 0x15, 0x06
    io_uring_setup, no_such_call, allow, filter_mode = 425, 0x50000 | 38, 0x7FFF0000, 2
    steps = (
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, io_uring_setup),
        (answer, 0, 0, no_such_call),
        (answer, 0, 0, allow),
    )
    code = ctypes.create_string_buffer(b"".join(_struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(_struct.pack("HP", len(steps), ctypes.addressof(code)))
    call("prctl", PR_SET_SECCOMP, filter_mode, ctypes.addressof(program), 0, 0)


def _become(
    verdict: int,
    command: list[str],
    env: dict[str, str],
    cwd: str,
    log: str,
    limits: dict[int, tuple[int, int]],
) -> None:
    """Write our pid to `verdict` and run the job. If that fails, add the step and the cause."""
    os.write(verdict, b"%d\n" % os.getpid())
    step = "cwd"
    try:
        os.setpgid(0, 0)
        os.chdir(cwd)
        step = "log"
        # CRIU lets only a write-only, appending file grow between a dump and a restore.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOCTTY | os.O_NONBLOCK
        output = os.open(log, flags, 0o666)
        os.set_blocking(output, True)
        os.dup2(output, 1)
        os.dup2(output, 2)
        step = "program"
        for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        for number, values in limits.items():
            limit = ctypes.create_string_buffer(_struct.pack("ll", *values))
            call("setrlimit", number, ctypes.addressof(limit))
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        os.write(verdict, f"{step} {getattr(error, 'strerror', error)}\n".encode())
    finally:
        os._exit(127)


def _attend(job: int) -> int:
    while True:
        number = _signal.sigwaitinfo(_signal.valid_signals()).si_signo
        if number != _signal.SIGCHLD:
            if number != _signal.SIGCONT:  # A thaw reaches every process by itself.
                os.kill(job, number)
            continue
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):
            if ended.si_pid == job:
                return ended.si_status + (0 if ended.si_code == os.CLD_EXITED else 128)


def mount_proc(root: str, pid: str) -> None:
    """Give the sandbox the /proc and the queues of the namespaces that CRIU has just made."""
    call("setns", os.open(f"/proc/{pid}/ns/ipc", os.O_RDONLY), CLONE_NEWIPC)
    call("setns", os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY), CLONE_NEWPID)
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    _mount_proc(root)


def enter(root: str, pid: str, *command: str) -> None:
    """Run a command in an init's namespaces and root. What it leaves becomes that init's."""
    for kind in ("ipc", "time", "pid"):
        if os.path.exists(path := f"/proc/{pid}/ns/{kind}"):  # noqa: PTH110
            call("setns", os.open(path, os.O_RDONLY), 0)
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.chroot(root)
    os.chdir("/")
    os.execv(command[0], command)


def probe() -> None:
    """Fail where a sandbox cannot be built."""
    call("unshare", CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWIPC)
    call("mount", None, "/", None, MS_REC | MS_SLAVE, None)
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    _mount_proc("")


def _mount_proc(root: str) -> None:
    call("mount", "proc", f"{root}/proc", "proc", MS_NOSUID_NODEV_NOEXEC, None)
    if os.path.ismount(queues := f"{root}/dev/mqueue") and root:
        call("mount", "mqueue", queues, "mqueue", MS_NOSUID_NODEV_NOEXEC, None)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
