"""What CRIU cannot save or restore of a job's processes, as far as /proc shows it.

The rules list what CRIU 4.2 supports, and refuse the rest. NVIDIA's devices are left to `gpus`.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from decamp.events.reports import Failure
from decamp.events.unsupported import INSTEAD, UnsupportedFeature, refusal_for
from decamp.executors.isolation import sandbox
from decamp.executors.linux import mount_table, processes, tcp

_NAMED: dict[str, UnsupportedFeature] = {
    "anon_inode:[io_uring]": "io_uring",
    "/dev/infiniband/": "rdma",
    "/dev/gdrdrv": "rdma",
    "/dev/kfd": "amd_gpu",
}
_KERNEL_OBJECTS = {"eventfd", "eventpoll", "fanotify", "inotify", "pidfd", "signalfd", "timerfd"}
_PROTOCOLS = re.compile(r"UNIX(-STREAM)?|NETLINK|PACKET|(TCP|UDP|UDP-Lite|UDPLITE|RAW|PING)(v6)?")
_DEVICE_MAJORS = {1, 4, 5, *range(128, 144), 188, 204}
"""The device majors that CRIU supports: /dev/null and similar, and terminals."""
_OTHER_DEVICES = {os.makedev(10, 200), os.makedev(10, 235)}
"""The other devices that CRIU supports: /dev/net/tun and /dev/autofs."""
_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts")
_MOST_PIPES = 1024

_ROOT = re.escape(str(sandbox.ROOT))
_SPECIAL_MAPPING = re.compile(rf" (anon_inode:.*|(?:{_ROOT})?/dev/(?!shm/|zero).*)$", re.M)
_OF_A_PROCESS = re.compile(rf"(?:{_ROOT})?/proc/(\d+)(?:/task/(\d+))?")
_CLOSE_IT = "close it in `pre_stop`"


@dataclass(frozen=True)
class Finding:
    pid: int
    code: str
    message: str
    """The text that follows the process's name in the failure."""
    handle: str = ""
    """An id that tells this descriptor from a later one of the same kind."""

    def failure(self) -> Failure:
        name = processes.status(self.pid).get("Name", "a process")
        return Failure(code=self.code, message=f"{name} (pid {self.pid}){self.message}")


def find(pids: Sequence[int], *, sandboxed: bool = True) -> list[Finding]:
    """Return all findings for a job's processes, of which its init, if any, is the first."""
    held = {pid: processes.descriptors(pid) for pid in pids}
    found = [*_of_processes(pids), *_of_pipes(held), *of_proc_files(held)]
    mounts = _mount_ids(pids[0], sandboxed) if pids else set()
    for pid, descriptors in held.items():
        for fd, target in descriptors.items():
            with contextlib.suppress(OSError):  # It has been closed meanwhile.
                if finding := _of_descriptor(pid, fd, target, mounts):
                    found.append(finding)
        found += _of_mappings(pid)
    return found


def of_proc_files(held: Mapping[int, Mapping[int, str]]) -> Iterator[Finding]:
    """Find open /proc files of threads or ended processes, which CRIU saves but cannot reopen."""
    for pid, descriptors in held.items():
        for target in descriptors.values():
            if not (match := _OF_A_PROCESS.match(target)):
                continue
            if match[2] not in (None, match[1]):
                whose = "a thread"
            elif not Path(f"/proc/{pid}/root/proc/{match[1]}").exists():
                whose = "a process that has ended"
            else:
                continue
            yield _held(pid, f"{sandbox.outside(target)}, a file of {whose}", target)


def _of_processes(pids: Sequence[int]) -> Iterator[Finding]:
    if not pids:
        return
    first, home = processes.status(pids[0]), namespaces(pids[0])
    any_user = processes.may_read_all_limits()
    for pid in pids:
        if not (status := processes.status(pid)):
            continue
        # The threads of a killed process also outlast the main one, but that has an exit code.
        if (
            status["State"].startswith("Z")
            and status["Threads"] != "1"
            and processes.exit_code(pid) == 0
        ):
            yield _trait(pid, "has ended its main thread", "have that thread wait for the others")
        if (tracer := int(status["TracerPid"])) and not _is_ours(tracer, pids):
            name = processes.status(tracer).get("Name", "a debugger")
            yield _trait(pid, f"is traced by {name}", "detach the debugger or tracer")
        if own := [kind for kind, it in namespaces(pid).items() if it != home.get(kind, it)]:
            remedy = "run it without `unshare` or a sandbox of its own"
            yield _trait(pid, f"has a namespace of its own ({', '.join(own)})", remedy)
        if first and not any_user and _identity(status) != _identity(first):
            remedy = "give the executor CAP_SYS_RESOURCE, submit the job as that user"
            what = f"has become another user or group (uid {status['Uid'].split()[1]})"
            yield _trait(pid, what, remedy)


def _of_pipes(held: Mapping[int, Mapping[int, str]]) -> Iterator[Finding]:
    pipes = {
        pid: {fd: target for fd, target in descriptors.items() if target.startswith("pipe:")}
        for pid, descriptors in held.items()
    }
    if sum(map(len, pipes.values())) <= _MOST_PIPES:
        return
    read = {it for pid, own in pipes.items() for fd, it in own.items() if _is_readable(pid, fd)}
    if len(read) > _MOST_PIPES:
        what = f"and the rest of the job hold more than {_MOST_PIPES} pipes"
        yield _trait(max(pipes, key=lambda pid: len(pipes[pid])), what, "use fewer workers")


def _of_descriptor(pid: int, fd: int, target: str, mounts: set[str]) -> Finding | None:
    path, link = target.removeprefix(str(sandbox.ROOT)), Path(f"/proc/{pid}/fd/{fd}")
    if named := _named(pid, path):
        return named
    what = None
    if target.startswith("anon_inode:"):
        what = _kernel_object(target)
    elif target.startswith("socket:"):
        what = _socket(pid, fd, link)
    elif path.startswith(("/dev/nvidia", "/memfd:", "pipe:", "pidfd:")):
        return None
    elif path.startswith("/dev/"):
        what = _device(path, link.stat())
    elif target.startswith("/") and path == target and _is_unmounted(pid, fd, mounts):
        what = f"{path}, a POSIX message queue or a file from outside its mounts"
    return _held(pid, what, f"{fd} {target}") if what else None


def _of_mappings(pid: int) -> Iterator[Finding]:
    for target in set(_SPECIAL_MAPPING.findall(os.fsdecode(processes.read(pid, "maps")))):
        path = target.removeprefix(str(sandbox.ROOT))
        if named := _named(pid, path):
            yield named
        elif path.startswith("anon_inode:"):
            yield _held(pid, _kernel_object(path) or path)
        elif not path.startswith("/dev/nvidia"):
            with contextlib.suppress(OSError):
                if not stat.S_ISREG(Path(f"/proc/{pid}/root{path}").stat().st_mode):
                    yield _held(pid, f"the device {path}")


def _named(pid: int, path: str) -> Finding | None:
    for prefix, obstacle in _NAMED.items():
        if path.startswith(prefix):
            return Finding(pid, obstacle, f": {refusal_for(obstacle).message}")
    return None


def _kernel_object(target: str) -> str | None:
    kind = target.removeprefix("anon_inode:").strip("[]")
    return None if kind in _KERNEL_OBJECTS else f"a descriptor of the kind {kind}"


def _socket(pid: int, fd: int, link: Path) -> str | None:
    protocol = os.getxattr(link, "system.sockprotoname").rstrip(b"\0").decode()
    if not _PROTOCOLS.fullmatch(protocol):
        return f"a socket of the protocol {protocol}"
    if protocol == "NETLINK":
        with tcp.borrow(pid, fd) as sock:
            if tcp.has_input(sock.fileno()):
                return "a netlink socket with unread messages"
    return None


def _device(path: str, status: os.stat_result) -> str | None:
    known = os.major(status.st_rdev) in _DEVICE_MAJORS or status.st_rdev in _OTHER_DEVICES
    refused = stat.S_ISBLK(status.st_mode) or (stat.S_ISCHR(status.st_mode) and not known)
    return f"the device {path}" if refused else None


def _held(pid: int, what: str, handle: str = "") -> Finding:
    message = f" holds {what}, which cannot be checkpointed; {_CLOSE_IT}, or {INSTEAD}"
    return Finding(pid, code="unsupported_descriptor", message=message, handle=handle)


def _trait(pid: int, what: str, remedy: str) -> Finding:
    message = f" {what}, so the job cannot be checkpointed; {remedy}, or {INSTEAD}"
    return Finding(pid, code="unsupported_process", message=message)


def _is_ours(tracer: int, pids: Sequence[int]) -> bool:
    """Whether a tracer is the shim or one of its helpers, which trace a job while they save it."""
    init, process = processes.look(pids[0]), processes.look(tracer)
    if not (init and process):
        return True
    thread_of = int(processes.status(tracer).get("Tgid", tracer))
    return thread_of not in pids and init.parent in (thread_of, process.parent)


def namespaces(pid: int) -> dict[str, Path]:
    found = {}
    for kind in _NAMESPACES:
        with contextlib.suppress(OSError):
            found[kind] = Path(f"/proc/{pid}/ns/{kind}").readlink()
    return found


def _identity(status: Mapping[str, str]) -> list[list[str]]:
    """Return the real, effective and saved ids, which the kernel compares with CRIU's."""
    return [status[name].split()[:3] for name in ("Uid", "Gid")]


def _is_readable(pid: int, fd: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/fd/{fd}").lstat().st_mode & stat.S_IRUSR)
    return False


def _mount_ids(init: int, sandboxed: bool) -> set[str]:
    """Return the shim's mount ids, since a confined process sees only some of its namespace's."""
    process = processes.look(init)
    table = processes.read(process.parent if sandboxed else init, "mountinfo") if process else b""
    return {each.id for each in mount_table.parse(table)}


def _is_unmounted(pid: int, fd: int, mounts: set[str]) -> bool:
    found = re.search(rb"^mnt_id:\s*(\d+)", processes.read(pid, f"fdinfo/{fd}"), re.M)
    return bool(mounts and found and found[1].decode() not in mounts)
