"""Running the `runc` program, on a configuration of our own making."""

import contextlib
import errno
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from decamp.events.reports import FailureKind
from decamp.executors.isolation import sandbox
from decamp.executors.linux import processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.bundle import Bundle

_WORK = sandbox.HOME / "runc"
"""runc's state, which exists only in the shim's mount namespace and vanishes with it."""
_EMPTY = "empty"
_TIMEOUT = 120
_BASE: dict[str, Any] = {
    "ociVersion": "1.0.2",
    "mounts": [
        {"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "noexec"]}
    ],
}
_ALLOW_ALL = {
    "defaultAction": "SCMP_ACT_ALLOW",
    # A filter kills the programs of any architecture that it does not name.
    "architectures": {"x86_64": ["SCMP_ARCH_X86"], "aarch64": ["SCMP_ARCH_ARM"]}.get(
        platform.machine(), []
    ),
}
_RING_SETUP = "io_uring_setup"
_HIERARCHIES = Path("/sys/fs/cgroup")


def obstacle() -> str | None:
    """Return why no container can run on this machine, given that a sandbox can, or None."""
    if os.geteuid() != 0:
        return "runc needs root; run the executor as root"
    return None if shutil.which("runc") else "runc is not on PATH; install it"


def version() -> str:
    said = subprocess.run(["runc", "--version"], capture_output=True, text=True, timeout=_TIMEOUT)
    return said.stdout.partition("\n")[0].rpartition(" ")[2]


def configure(bundle: Bundle, env: Mapping[str, str], devices: Iterable[Path]) -> dict[str, Any]:
    """Build runc's config, with no mount namespace, so that it shares the shim's and CRIU's."""
    theirs, user = bundle.config, bundle.owner
    process = {
        "args": bundle.command,
        "env": [f"{name}={value}" for name, value in env.items()],
        "cwd": theirs.process.cwd,
        "user": {
            "uid": user.uid,
            "gid": user.gid,
            "additionalGids": user.groups,
            "umask": theirs.process.user.umask,
        },
        "capabilities": bundle.capabilities,
        "rlimits": [each.within_ours().model_dump() for each in theirs.process.rlimits],
        "noNewPrivileges": True,
    }
    linux = {
        "namespaces": [{"type": kind} for kind in ("pid", "ipc", "uts")],
        "resources": _resources(bundle, devices),
        "seccomp": _seccomp(bundle),
    }
    root = {"path": str(sandbox.ROOT)}
    return _BASE | {"root": root, "hostname": theirs.hostname, "process": process, "linux": linux}


def configure_stand_in(bundle: Bundle, devices: Iterable[Path]) -> dict[str, Any]:
    """Build the config of a container that never starts, and only creates the bundle's cgroups."""
    linux = {
        "namespaces": [{"type": kind} for kind in ("pid", "mount")],
        "resources": _resources(bundle, devices),
    }
    process = {"args": ["/proc/self/exe"], "cwd": "/"}
    return _BASE | {"root": {"path": _EMPTY}, "process": process, "linux": linux}


def _seccomp(bundle: Bundle) -> dict[str, Any] | None:
    """Return the bundle's filter, changed to deny that the kernel has io_uring."""
    theirs = bundle.config.linux.seccomp
    if not bundle.hides_io_uring:
        return theirs
    try:
        rules = [
            rule | {"names": [name for name in rule["names"] if name != _RING_SETUP]}
            for rule in (theirs or {}).get("syscalls") or ()
        ]
    except (TypeError, KeyError):
        raise bundle.refusal("each of linux.seccomp.syscalls needs a list of names") from None
    denial = {"names": [_RING_SETUP], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS}
    return (theirs or _ALLOW_ALL) | {"syscalls": [*rules, denial]}


def _resources(bundle: Bundle, devices: Iterable[Path]) -> dict[str, Any]:
    rules: list[dict[str, Any]] = [{"allow": False, "access": "rwm"}]
    for number in (device.stat().st_rdev for device in devices):
        which = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
        rules.append({"allow": True, "access": "rw"} | which)
    return bundle.config.linux.resources.model_dump(exclude_none=True) | {"devices": rules}


def create(name: str, config: dict[str, Any], output: int = subprocess.DEVNULL) -> int:
    """Create a container, and return the pid of its first process, our child, awaiting `start`."""
    (_WORK / _EMPTY).mkdir(parents=True)
    sandbox.mount("tmpfs", _WORK / _EMPTY, "tmpfs", 0)  # runc binds a root, and HOME is unbindable.
    (_WORK / "config.json").write_text(json.dumps(config))
    _run("create", f"--bundle={_WORK}", f"--pid-file={_WORK / 'pid'}", name, output=output)
    return int((_WORK / "pid").read_text())


def start(name: str) -> None:
    _run("start", name)


def cgroups(pid: int, name: str) -> tuple[Path, ...]:
    """Return the cgroups that runc has made for a container."""
    made = []
    for line in os.fsdecode(processes.read(pid, "cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        for mount in (controllers.removeprefix("name="),) if controllers else ("", "unified"):
            if (cgroup := _HIERARCHIES / mount / path[1:]).name == name and cgroup.is_dir():
                made.append(cgroup)
    return tuple(made)


def _run(verb: str, *arguments: str, output: int = subprocess.DEVNULL) -> None:
    log = _WORK / f"{verb}.log"
    places = (f"--root={_WORK / 'state'}", f"--log={log}", "--log-format=json")
    done = subprocess.run(
        ["runc", *places, verb, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        timeout=_TIMEOUT,
        preexec_fn=processes.die_with_parent,
    )
    if done.returncode:
        cause = f"exit status {done.returncode}"
        with contextlib.suppress(OSError, ValueError, LookupError):
            cause = json.loads(log.read_text().splitlines()[-1])["msg"]
        if "exec: " in cause:
            message = f"the container cannot run {cause.partition('exec: ')[2]}"
            raise Failed(
                "bad_program", f"{message}; it must be in the bundle's rootfs", FailureKind.JOB
            )
        raise Failed("runc_failed", f"runc could not {verb} the container: {cause}")
