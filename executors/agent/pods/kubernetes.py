"""Kubernetes as the scheduler of a node: it starts and stops the containers that jobs run in."""

import errno
import logging
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from decamp.events.bus import Bus
from decamp.events.commands import Prepare
from decamp.events.model import MemberId
from decamp.events.notices import Notice
from decamp.events.pods import PODS, PodGroup, WaitingPod
from decamp.events.reports import FailureKind
from decamp.events.sources import delivery
from decamp.events.text import is_printable
from decamp.executors.agent.outside_scheduler import Executor, OutsideScheduler
from decamp.executors.agent.pods import pod_resources, pod_spec
from decamp.executors.agent.pods.api import Api
from decamp.executors.agent.pods.discovery import Discovery, Found
from decamp.executors.agent.pods.termination import Termination
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.pods.container import PodContainer
from decamp.executors.pods.launcher import LauncherGone
from decamp.executors.protocol.failures import Failed
from decamp.executors.state import state_dir
from decamp.executors.state.member_dir import MemberFolder

log = logging.getLogger(__name__)

_TO_DELIVER = 600.0


class Kubernetes(OutsideScheduler):
    features = frozenset({PODS})
    _executor: Executor
    _tasks: TaskGroup

    def __init__(
        self,
        bus: Bus,
        api: Api,
        discovery: Discovery,
        housekeep: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        self._bus, self._api, self._discovery, self._housekeep = bus, api, discovery, housekeep
        self._containers: dict[MemberId, PodContainer] = {}
        self._followed: set[MemberId] = set()
        self._listed: tuple[WaitingPod, ...] = ()
        self._changed = anyio.Event()
        self._running = anyio.Event()

    async def run(self, executor: Executor) -> None:
        self._executor = executor
        for member in list(executor.members.values()):
            if not member.record.phase.gone and (container := await member.container()):
                self._containers[member.id] = container
        self._running.set()
        async with anyio.create_task_group() as self._tasks:
            self._tasks.start_soon(self._discovery.run, lambda: self._changed.set())
            self._tasks.start_soon(self._housekeep)
            while True:
                self._changed = anyio.Event()
                self._review()
                await self._changed.wait()

    def changed(self, member: ShimHandle) -> None:
        self._changed.set()

    def waiting_pods(self) -> tuple[WaitingPod, ...]:
        return tuple(
            WaitingPod(
                uid=found.container.pod,
                attempt=found.container.attempt,
                gpus=self._gpus(found),
                started=state.phase == "running",
            )
            for found in self._discovery.found.values()
            if (state := found.state)
            and state.phase != "idle"
            and state.stop == "none"
            and state.exit_code is None
            and not (state.attached or self._member_in(found))
        )

    async def place(self, command: Prepare, folder: MemberFolder) -> Prepare:
        if not (group := command.spec.pod):
            return command  # `refuse_job` says why it cannot run here.
        if not command.pod:
            raise Failed("pod_mismatch", "the engine has named no pod; upgrade the engine")
        await self._running.wait()
        found = await self._find(command.pod, group)
        if (found.namespace, found.container_name) != (group.namespace, group.container):
            message = (
                f"the job belongs to container {group.container} in namespace {group.namespace}, "
                f"not to {found.container_name} in {found.namespace}; delete the pod"
            )
            raise Failed("pod_mismatch", message, FailureKind.TRANSIENT)
        if other := self._member_in(found):
            message = f"member {other} still runs in pod {found.container.name}"
            raise Failed("pod_busy", message, FailureKind.TRANSIENT)
        gpus = self._gpus(found)
        spec = await to_thread.run_sync(pod_spec.complete, command.spec, found.container, len(gpus))
        if spec is None:
            raise _gone()
        if not is_printable(spec.cwd):
            message = f"the container's working folder is named {spec.cwd!a}; give it a plain name"
            raise Failed("pod_unsupported", message, FailureKind.JOB)
        await state_dir.write(folder.pod, found.container.model_dump_json())
        self._containers[command.member] = found.container
        return command.model_copy(update={"spec": spec, "gpus": gpus})

    async def _find(self, pod: WaitingPod, group: PodGroup) -> Found:
        found = self._discovery.found.get(pod.uid)
        if found and found.state and found.container.attempt == pod.attempt:
            return found
        attempts = await self._discovery.attempts(pod.uid, group.container)
        if pod.attempt in attempts:  # It was listed by the agent before this one.
            raise OSError(errno.EAGAIN, "the launcher of its pod has yet to be found")
        if attempts:
            message = "the pod's container has been restarted since the job was given to it"
            raise Failed("pod_restarted", message, FailureKind.TRANSIENT)
        raise _gone()

    def _gpus(self, found: Found) -> tuple[str, ...]:
        return pod_resources.uuids(found.devices, self.node.host.gpus if self.node else ())

    def _member_in(self, found: Found) -> MemberId | None:
        for who, container in self._containers.items():
            member = self._executor.members.get(who)
            is_same = (container.pod, container.attempt) == (
                found.container.pod,
                found.container.attempt,
            )
            if is_same and member and not member.record.phase.gone:
                return who
        return None

    def _review(self) -> None:
        for who, container in list(self._containers.items()):
            if (member := self._executor.members.get(who)) is None:
                continue  # It is being made.
            if member.record.phase.gone:
                del self._containers[who]
                self._followed.discard(who)
            elif who not in self._followed:
                self._followed.add(who)
                self._tasks.start_soon(self._await_stop, member, container)
        if (listed := self.waiting_pods()) != self._listed:
            self._listed = listed
            self._executor.beat_soon()

    async def _await_stop(self, member: ShimHandle, container: PodContainer) -> None:
        spec = await to_thread.run_sync(lambda: member.spec)
        if spec and spec.pod and self.node:
            saver = self._executor.offline_saver
            try:
                await Termination(
                    member, container, spec.pod, self.node.name, self._api, saver, self._send
                ).run()
            except LauncherGone:
                pass
            except Exception:  # A pod can make its launcher say anything. Its shim steps in.
                log.exception("cannot attend to the stop signal of pod %s", container.name)

    def _send(self, notice: Notice) -> None:
        self._tasks.start_soon(self._deliver, notice)

    async def _deliver(self, notice: Notice) -> None:
        with anyio.move_on_after(_TO_DELIVER):
            await delivery.deliver(self._bus, str(notice.node), notice)


def _gone() -> Failed:
    return Failed("pod_gone", "the pod's container has ended", FailureKind.TRANSIENT)
