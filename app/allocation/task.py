"""A task: one wrapper's part of a job, which is an executor and the member that it runs.

A job has one task, unless `srun` has started several.
"""

import contextlib
import os
import shutil
import signal
import socket
from collections.abc import AsyncIterator, Callable, Container, Sequence
from pathlib import Path
from typing import Protocol

import anyio
from anyio import to_thread
from anyio.abc import ObjectReceiveStream

from decamp.allocation import outlook
from decamp.allocation.exec_options import ExecOptions, digest
from decamp.allocation.outlook import Outlook
from decamp.allocation.workspace import Workspace, own_output
from decamp.events.notices import Notice
from decamp.events.reports import MemberReport
from decamp.events.values import Model
from decamp.executors.agent.agent import serve_over
from decamp.executors.agent.allocation import Allocation
from decamp.executors.agent.node import Settings
from decamp.executors.agent.shim_pool import stop_members
from decamp.executors.agent.transport import Transport
from decamp.executors.linux import privileges, processes
from decamp.executors.runtimes import handlers
from decamp.executors.state.member_dir import member_folders
from decamp.policy.core.scheduler.placers import RANK

_LOOK_EVERY = 0.25
_WARNINGS = (signal.SIGUSR2, signal.SIGXCPU)
"""USR1 is not among them, since the job has had that as a request to save."""


class TaskState(Model):
    """Most fields mean the same as in `Allocation`."""

    registered: bool = False
    member: MemberReport | None = None
    has_run: bool = False
    saved: bool = False
    checkpointed: bool = False
    resumable: bool = False
    retry_may_help: bool = False
    outlook: Outlook | None = None
    """It is known only once the task has been told to `watch_job`."""
    lost: str = ""
    """Why the task's wrapper can no longer be reached."""

    @property
    def live(self) -> bool:
        return bool(self.member and not self.member.phase.gone and not self.lost)


class Task(Protocol):
    @property
    def state(self) -> TaskState: ...

    def watch_job(self) -> None:
        """Keep the state's outlook up to date from now on."""

    def pass_sigterm(self, grace: float) -> None:
        """Take the job from the engine, send it SIGTERM, and kill it after `grace` seconds."""


class LocalTask:
    def __init__(
        self,
        options: ExecOptions,
        workspace: Workspace,
        uid: str,
        lease: float | None,
        is_ending: Callable[[], bool],
        own_signals: Container[int],
    ) -> None:
        """`own_signals` gains each signal that this wrapper is sent."""
        self._own_signals = own_signals
        self._options = options
        self._state_dir = workspace.state_dir
        spec = options.here(workspace.output, lease)
        self.allocation = Allocation(uid, spec, options.gpus or (), is_ending)
        self._outlook: Outlook | None = None
        self._watching, self._passing = anyio.Event(), anyio.Event()
        self._grace = 0.0

    @property
    def state(self) -> TaskState:
        allocation = self.allocation
        return TaskState(
            registered=allocation.node is not None,
            member=allocation.member,
            has_run=allocation.has_run,
            saved=allocation.saved,
            checkpointed=allocation.checkpointed,
            resumable=allocation.resumable,
            retry_may_help=allocation.retry_may_help,
            outlook=self._outlook,
        )

    def watch_job(self) -> None:
        self._watching.set()

    def pass_sigterm(self, grace: float) -> None:
        self.allocation.detach()
        self._grace = grace
        self._passing.set()

    async def serve(self, transport: Transport, seen: ObjectReceiveStream[Notice] | None) -> None:
        """Run the executor until cancelled. `seen` is as for `serve_over`."""
        options = self._options
        rank = {RANK: str(options.rank)} if options.spec.members > 1 else {}
        settings = Settings(
            node=options.node,
            store=options.store,
            state_dir=self._state_dir,
            labels={"host": socket.gethostname()} | rank,
            allow_root=os.geteuid() == 0,
            notice=options.grace,
            key_file=options.key_file,
            spared=own_output(),
            allocation=options.name,
            offered_gpus=options.gpus or (),
            descriptors=() if _may_be_frozen(options) else options.inherited,
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_looking)
            tasks.start_soon(self._stop_when_told)
            tasks.start_soon(self._pass_warnings)
            await serve_over(transport, settings, seen, scheduler=self.allocation)

    async def _keep_looking(self) -> None:
        await self._watching.wait()
        while not self._passing.is_set():
            self._outlook = await to_thread.run_sync(self._look, abandon_on_cancel=True)
            await anyio.sleep(_LOOK_EVERY)

    def _look(self) -> Outlook | None:
        if not (folders := member_folders(self._state_dir)):
            return None
        known = self._options.declares_save or self.allocation.method == "criu"
        return outlook.look(max(folders, key=lambda each: each.member.epoch), cooperates=known)

    async def _pass_warnings(self) -> None:
        """Give a job that cannot be saved the scheduler's warning, as it would have had it."""
        await self._watching.wait()
        while not (self.allocation.is_unsavable or self._passing.is_set()):  # noqa: ASYNC110
            await anyio.sleep(_LOOK_EVERY / 5)
        for number in _WARNINGS:
            if number in self._own_signals:
                self.allocation.warned = True
                await to_thread.run_sync(_warn, self._state_dir, number)

    async def _stop_when_told(self) -> None:
        await self._passing.wait()
        await to_thread.run_sync(stop_members, self._state_dir, self._grace, abandon_on_cancel=True)


def _may_be_frozen(options: ExecOptions) -> bool:
    """Whether CRIU may save the job, which a pipe or a socket that leads outside would prevent."""
    spec = options.spec
    saves_itself = spec.method == "application" or spec.saves_and_exits
    return privileges.may_change_user() and bool(shutil.which("criu")) and not saves_itself


def _warn(state_dir: Path, number: signal.Signals) -> None:
    for folder in member_folders(state_dir):
        init = processes.look(processes.remembered(folder.init) or 0)
        pids = processes.family(init.pid if init else None)[1:]
        if init and pids and (found := handlers.find(pids[0], number).handlers):
            # Its parent is the shim, which then takes no exit for the end of the job's work.
            processes.send([init.parent, *found], number)


@contextlib.asynccontextmanager
async def open_workspace(
    options: ExecOptions, store: str, locks: Sequence[int]
) -> AsyncIterator[Workspace]:
    """Yield a task's workspace. When the block is left, the job's processes there are gone."""
    rank = (options.rank,) if options.spec.members > 1 else ()
    workspace = Workspace(digest(store, options.name, *rank), locks)
    try:
        yield workspace
    finally:
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(workspace.close)
