"""The driver for a job that runs in a pod, as the child of its container's launcher."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

from decamp.events.commands import Prepare, Save, Stop
from decamp.events.reports import Failure, FailureKind, Phase
from decamp.events.values import Model
from decamp.executors.isolation import sandbox
from decamp.executors.linux import cgroup, inventory, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.methods.criu import link_remap
from decamp.executors.pods.launcher import LauncherError, State
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import pod_tree
from decamp.executors.runtimes.pod_tree import PodTree
from decamp.executors.shim import stop_fallback
from decamp.executors.shim.child_driver import ChildDriver
from decamp.executors.shim.errors import CONTAINER_ENDED, explain
from decamp.executors.shim.standby import start_standby
from decamp.executors.shim.teardown import clear_up
from decamp.executors.state.member_dir import MemberFolder, parse, replace

_UNPROTECTED = Failure(
    code="unprotected",
    message="its pod was told to run unprotected, and decamp has let go of it",
    kind=FailureKind.JOB,
)
_SAVE_CUT_SHORT = Failure(
    code="shim_killed",
    message="its shim was killed during the save, and the job runs on",
    kind=FailureKind.TRANSIENT,
)
_NO_HANDSHAKE = Failure(
    code="no_handshake",
    message="the job began unprotected, without the variables that tell it where to save itself; "
    "save it with CRIU, or replace the pod",
    kind=FailureKind.JOB,
)


class _Run(Model):
    """What a later shim needs in order to take over a job that runs."""

    v: Literal[1] = 1
    prepare: Prepare
    main: int
    restored_cuda: bool


class PodDriver(ChildDriver):
    _job: PodTree

    def __init__(self, folder: MemberFolder) -> None:
        super().__init__(folder, PodTree(folder))
        # This cannot wait for `attach`, which a stop may overtake.
        if self.status.boot_id == inventory.boot_id() and not self.status.phase.gone:
            self._inherit()

    def open(self) -> None:
        cgroups = cgroup.plan_at_root(f"decamp-{self._folder.member}-{os.getpid()}")
        self.update(boot_id=inventory.boot_id(), cgroups=cgroups)
        self._settle_in()

    def _settle_in(self) -> None:
        cgroup.enter(self.status.cgroups)
        self._standby = start_standby(self._folder)

    def _inherit(self) -> None:
        job, folder = self._job, self._folder
        self._settle_in()
        with contextlib.suppress(LauncherError, OSError):
            job.attach()
        activated = self.status.phase not in (Phase.PREPARING, Phase.PREPARED)
        job.leave_running = not (activated or folder.restoring.exists())
        if activated and folder.run.exists():
            run = parse(_Run, folder.run.read_bytes(), folder.run)
            job.main, job.restored_cuda = run.main, run.restored_cuda
            job.was_restored = run.prepare.image is not None
            self._take_up(run.prepare)
        if any(isinstance(each, Stop) and each.grace for each in folder.read_commands()):
            job.signals.told_to_stop("SIGTERM")  # The last shim may have sent it.

    def attach(self) -> None:
        """Take over a job that runs, and undo any save that the last shim had begun."""
        job, folder = self._job, self._folder
        with opened(folder.dumping, os.O_RDWR | os.O_CREAT) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        state = job.state()
        runs = state and state.phase == "running" and hasattr(self, "_start")
        if folder.commit_intent.exists() or not runs or self._may_have_left():
            clear_up(job)
        try:
            self._resume_inherited()
        except Exception as error:
            self.end(Phase.BROKEN, failure=explain(error))
        self._watch()

    def _may_have_left(self) -> bool:
        """Whether the job may have answered the last shim's save by exiting, which is no end."""
        exits = self._start.command.spec.saves_and_exits or self._job.exit_code() is not None
        return exits and self.status.phase is not Phase.RUNNING

    def _resume_inherited(self) -> None:
        job, folder = self._job, self._folder
        sandbox.enter()
        with job.lock:
            link_remap.remove(link_remap.collect(job.pids(), job.root), job.root)
            folder.discard_spool()
            job.expect_frozen()
            job.cuda.held = job.cuda.find(job.pids()) if self.status.gpus else []
        if job.pod_files:
            job.pod_files.take_over()
        if not self._lease.inherit():
            job.lapse()
        job.thaw()
        self._lease.enforce()
        if self.status.phase is not Phase.RUNNING:
            saves = [each.serial for each in folder.read_commands() if isinstance(each, Save)]
            answer = {"failure": _SAVE_CUT_SHORT} if saves else {}
            self.update(min(saves, default=None), phase=Phase.RUNNING, **answer)

    def prepare(self, command: Prepare) -> None:
        job = self._job
        job.leave_running = True
        state = job.attach()
        _check_container(job, command, state)
        if command.image:
            with job.lock:
                job.leave_running = False
                self._folder.restoring.touch()
        self._watch()
        sandbox.enter()
        # The job has the container's output and environment, which a later shim need not keep.
        spec = command.spec.model_copy(update={"log": os.devnull, "env": {}})
        super().prepare(command.model_copy(update={"spec": spec}))

    def activate(self, serial: int, on_exit: Callable[[], None]) -> None:
        super().activate(serial, on_exit)
        job = self._job
        run = _Run(prepare=self._start.command, main=job.main, restored_cuda=job.restored_cuda)
        replace(self._folder.run, run.model_dump_json().encode())

    def save(self, command: Save) -> dict[str, Any]:
        job = self._job
        shakes_hands = (
            command.method == "application" and not self._start.command.spec.saves_and_exits
        )
        if shakes_hands and b"DECAMP_SAVED=" not in processes.read(job.main_pid, "environ"):
            self._saving = None
            return {"image": None, "failure": _NO_HANDSHAKE}
        return super().save(command)

    def poll(self, *, held: bool) -> None:
        job = self._job
        if not job.attached:
            return
        if not (state := job.state()):
            self.end(Phase.BROKEN, failure=CONTAINER_ENDED)
        super().poll(held=held)
        if state.start == "unprotected" and not (held or job.stopping):
            with job.lock:
                # A job that is frozen may have a successor.
                job.leave_running |= self.status.phase is Phase.RUNNING and not job.frozen
                self.end(Phase.BROKEN, failure=_UNPROTECTED)

    def idle(self) -> None:
        super().idle()
        with self._job.lock:
            if not self._job.frozen:
                self._job.memory_limit.put_back()

    def stop(self, command: Stop) -> None:
        if command.ends_job:
            self._job.ends_job, self._job.leave_running = True, False
        super().stop(command)

    def end(self, phase: Phase, serial: int | None = None, **result: Any) -> NoReturn:
        if (failure := result.get("failure")) and failure.code == "exited_on_signal":
            state = self._job.state()
            if not state or (state.stop == "passed" and not state.disrupted):
                result["failure"] = CONTAINER_ENDED  # Kubernetes has ended it, as for a probe.
        super().end(phase, serial, **result)

    def _watch(self) -> None:
        threading.Thread(target=stop_fallback.watch, args=[self._job], daemon=True).start()


def _check_container(job: PodTree, command: Prepare, state: State) -> None:
    """Raise unless the run can begin in this container."""
    if state.phase == "idle" or (command.image and state.keeper):
        message = "its container has started the job already, so only a new pod can take it"
        raise Failed("pod_used", message, FailureKind.TRANSIENT)
    if state.needs_entry_point:
        message = "the container has no command, and its image's could not be read; give it one"
        raise Failed("pod_unsupported", message, FailureKind.TRANSIENT)
    if any(it.startswith("/dev/pts/") for it in pod_tree.standard_streams(job).values()):
        obstacle = "has a terminal; remove `tty: true`"
    elif not Path(f"/proc/{job.launcher.pid}/ns/user").samefile("/proc/self/ns/user"):
        obstacle = "has a user namespace of its own; remove `hostUsers: false`"
    elif command.spec.pre_stop or command.spec.post_ready:
        obstacle = "cannot run decamp's hooks; use the pod's own"
    else:
        return
    message = f"the job cannot be saved, since its container {obstacle}"
    raise Failed("pod_unsupported", message, FailureKind.JOB)
