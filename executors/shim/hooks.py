"""A job's `pre_stop` and `post_ready` commands, which run beside it and with its rights."""

import contextlib
import logging
import os
import resource
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

from decamp.events.commands import Prepare
from decamp.events.reports import FailureKind
from decamp.events.values import format_duration
from decamp.executors.isolation import limits, nvidia, sandbox
from decamp.executors.isolation.env_vars import environment
from decamp.executors.linux import init, privileges, processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.bundle import Bundle
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig

log = logging.getLogger(__name__)

TIMEOUT = 60.0

Return = Literal["start", "restore", "resume"]

_Begun = tuple[subprocess.Popen[bytes], os.stat_result | None]

_LEFTOVER_TIMEOUT = 10.0
_CLONE_FS = 0x200
_CLONE_NEWUTS = 0x4000000
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38


class Hooks:
    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        self._job = job
        self._prepare = command
        self._node_config = node_config
        self._due: Return | None = None

    def pre_stop(self, *, final: bool) -> None:
        """Run the `pre_stop` hook. Whatever its result, a `post_ready` is then due."""
        self._due = "resume"
        self._run("pre_stop", self._prepare.spec.pre_stop, "final" if final else "checkpoint")

    def post_ready(self, cause: Return | None = None) -> None:
        """Run the `post_ready` hook for `cause`, or if it is due. An expired lease defers it."""
        self._due = cause or self._due
        if self._due and not self._job.lapsed and self._job.exit_code() is None:
            due, self._due = self._due, None
            try:
                self._run("post_ready", self._prepare.spec.post_ready, due)
            except Failed as error:
                log.warning("%s", error)
                self._job.watch.remark = str(error)

    def _run(self, name: str, command: Sequence[str], cause: str) -> None:
        if not command:
            return
        try:
            with contextlib.ExitStack() as stack:
                trouble = self._finish(*self._start(command, cause, stack))
        except subprocess.SubprocessError:
            trouble = "could not enter the job's folder"
        except (OSError, ValueError) as error:
            trouble = f"could not run {command[0]!r}: {getattr(error, 'strerror', error)}"
        self._job.watch.lap(name)
        if trouble:
            raise Failed("hook_failed", f"its {name} hook {trouble}", FailureKind.TRANSIENT)

    def _finish(self, hook: subprocess.Popen[bytes], brand: os.stat_result | None) -> str:
        """Wait for a hook and return any error. Kill its leftovers, which CRIU cannot restore."""
        try:
            code = hook.wait(TIMEOUT)
            trouble = f"exited with {code if code > 0 else 128 - code}" if code else ""
        except subprocess.TimeoutExpired:
            trouble = f"did not end within {format_duration(TIMEOUT)}"
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(hook.pid, signal.SIGKILL)
        hook.wait()
        give_up = time.monotonic() + _LEFTOVER_TIMEOUT
        while brand and time.monotonic() < give_up:
            if not (left := [pid for pid in self._job.pids() if _bears(pid, brand)]):
                break
            processes.send(left, signal.SIGKILL)
            time.sleep(0.005)
        return trouble and f"{trouble}; see the job's log"

    def _start(self, command: Sequence[str], cause: str, stack: contextlib.ExitStack) -> _Begun:
        job, prepare, spec = self._job, self._prepare, self._prepare.spec
        handshake = sandbox.HOME if self._node_config.sandboxed else job.folder.handshake
        address = (
            spec.addresses[prepare.member.rank] if spec.addresses else self._node_config.address
        )
        env = environment(prepare, job.folder, handshake) | {
            "DECAMP_CAUSE": cause,
            "DECAMP_PID": str(job.main),
            "DECAMP_ADDRESS": address.partition("/")[0],
        }
        cwd, umask, granted = spec.cwd, spec.umask, limits.granted(spec)
        if spec.bundle:
            bundle = Bundle(spec, self._node_config.hidden)
            cwd, env = bundle.config.process.cwd, bundle.env | env
            umask, granted = bundle.config.process.user.umask, {}
            env = nvidia.searching(env) if spec.gpus else env
        output: BinaryIO | int = subprocess.DEVNULL
        with contextlib.suppress(Failed):  # A log that cannot be opened must not fail the save.
            output = stack.enter_context(sandbox.open_log(spec))

        def spawn(host: int) -> _Begun:
            status, brand = processes.status(host), None
            credentials = _credentials(status)  # The job's /proc does not show us.
            if self._node_config.sandboxed:
                brand = _join(host, status, stack)
            hook = subprocess.Popen(
                command,
                preexec_fn=partial(_settle, cwd, granted),
                umask=umask,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **credentials,
            )
            return hook, brand

        with job.lock, ThreadPoolExecutor(1) as thread:
            if (host := job.init) is None:
                raise ProcessLookupError(0, "the job is gone")
            return thread.submit(spawn, host).result()


def _join(pid: int, status: dict[str, str], stack: contextlib.ExitStack) -> os.stat_result:
    """Confine the calling thread permanently as that process is. Our mounts are already its own.

    Return a new copy of the job's UTS namespace, which identifies all that the thread starts: a
    daemon leaves its session, but not this namespace.
    """
    for kind in ("pid", "net", "ipc", "uts"):
        with Path(f"/proc/{pid}/ns/{kind}").open("rb") as namespace:
            init.call("setns", namespace.fileno(), 0)
    init.call("unshare", _CLONE_NEWUTS)
    brand = stack.enter_context(Path("/proc/thread-self/ns/uts").open("rb"))  # noqa: SIM115
    kept = int(status["CapBnd"], 16)
    for capability in range(int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1):
        if not kept >> capability & 1:
            init.call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    if status["NoNewPrivs"] == "1":
        init.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    init.call("unshare", _CLONE_FS)
    os.chroot(sandbox.ROOT)
    os.chdir("/")
    return os.fstat(brand.fileno())


def _settle(cwd: str, granted: Mapping[int, tuple[int, int]]) -> None:
    """Prepare the hook's process. Unlike `Popen`, this enters `cwd` with the owner's rights."""
    os.chdir(cwd)
    for number, values in granted.items():
        resource.setrlimit(number, values)


def _bears(pid: int, brand: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(Path(f"/proc/{pid}/ns/uts").stat(), brand)
    return False


def _credentials(status: dict[str, str]) -> dict[str, Any]:
    if not privileges.may_change_user():
        return {}
    user, group = (int(status[name].split()[0]) for name in ("Uid", "Gid"))
    groups = list(map(int, status["Groups"].split()))
    return {"user": user, "group": group, "extra_groups": groups}
