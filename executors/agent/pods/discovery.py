"""Finds the launchers of the node's pods.

The API says which pods to expect, and the runtime says which process is a pod's container.
"""

import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread
from anyio.abc import TaskGroup

from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.executors.agent.pods import launchers, pod_resources, pod_spec
from decamp.executors.agent.pods.api import Api
from decamp.executors.agent.pods.cri import Container, ImageConfig, Runtime
from decamp.executors.pods.container import PodContainer
from decamp.executors.pods.launcher import Launcher, LauncherGone, State

log = logging.getLogger(__name__)

_OFTEN, _SELDOM, _OFTEN_FOR = 0.1, 1.0, 10.0
"""The kubelet reports a start up to a second late, so the runtime is asked while a pod is due."""


@dataclass
class Found:
    container: PodContainer
    namespace: str
    container_name: str
    image: ImageConfig
    devices: list[str]
    state: State | None = None
    """None until the launcher has been given its image's settings."""

    @property
    def launcher(self) -> Launcher:
        return Launcher(self.container.pid, self.container.started)


class Discovery:
    def __init__(self, api: Api, runtime: Runtime, node_root: Path, kubelet_dir: Path) -> None:
        self.found: dict[str, Found] = {}
        """By the pod's UID."""
        self._api, self._runtime = api, runtime
        self._node_root, self._kubelet_dir = node_root, kubelet_dir
        self._pods: dict[str, KubernetesObject] = {}
        self._wake = anyio.Event()
        self._woken = -math.inf
        self._complaints: dict[str, str] = {}

    async def run(self, changed: Callable[[], None]) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._api.watch_pods, self._take_pods)
            while True:
                self._wake, pause = anyio.Event(), math.inf
                if due := self._due():
                    await self._look(due, tasks, changed)
                    pause = _OFTEN if anyio.current_time() < self._woken + _OFTEN_FOR else _SELDOM
                with anyio.move_on_after(pause):
                    await self._wake.wait()

    async def attempts(self, pod: str, container: str) -> set[int]:
        """Ask the runtime which attempt of a container runs now, if any. Raises `OSError`."""
        running = await to_thread.run_sync(self._runtime.running, abandon_on_cancel=True)
        return {each.attempt for each in running if (each.pod, each.name) == (pod, container)}

    def _take_pods(self, pods: dict[str, KubernetesObject]) -> None:
        self._pods = pods
        self._complaints = {uid: it for uid, it in self._complaints.items() if uid in pods}
        self._look_soon()

    def _look_soon(self) -> None:
        self._woken = anyio.current_time()
        self._wake.set()

    def _due(self) -> dict[str, KubernetesObject]:
        return {
            uid: pod
            for uid, pod in self._pods.items()
            if uid not in self.found
            and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
        }

    async def _look(
        self, due: dict[str, KubernetesObject], tasks: TaskGroup, changed: Callable[[], None]
    ) -> None:
        try:
            running = await to_thread.run_sync(self._runtime.running, abandon_on_cancel=True)
        except OSError as error:
            self._complain(next(iter(due.values())), error)
            return
        for each in running:
            pod = due.get(each.pod)
            if pod and each.name == pod_spec.container_name(pod) and each.pod not in self.found:
                try:
                    found = await to_thread.run_sync(
                        self._inspect, pod, each, abandon_on_cancel=True
                    )
                except Exception as error:  # One odd pod must not leave the others unprotected.
                    self._complain(pod, error)
                    continue
                if found:
                    self.found[each.pod] = found
                    tasks.start_soon(self._follow, found, changed)

    def _inspect(self, pod: KubernetesObject, container: Container) -> Found | None:
        launcher = Launcher.at(self._runtime.pid(container))
        if launcher is None or self._runtime.pid(container) != launcher.pid:  # Pids are reused.
            return None
        namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        image = self._runtime.image(container)
        described = PodContainer(
            pod=container.pod,
            name=name,
            attempt=container.attempt,
            pid=launcher.pid,
            started=launcher.started,
            image_id=image.id,
            addresses=self._runtime.addresses(container),
            volumes=tuple(pod_spec.volumes(pod)),
            grace=pod["spec"].get("terminationGracePeriodSeconds", 30),
            node_root=self._node_root,
        )
        devices = []
        if pod_spec.asks_for(pod, pod_resources.VENDOR):
            place = (self._node_root, self._kubelet_dir)
            devices = pod_resources.device_ids(*place, namespace, name, container.name)
            if not devices:
                raise OSError("the kubelet does not say which GPUs it has")
        return Found(described, namespace, container.name, image, devices)

    async def _follow(self, found: Found, changed: Callable[[], None]) -> None:
        image, launcher = found.image, found.launcher
        give = partial(launcher.give_image, image.entrypoint, image.cmd, image.stop_signal)
        with contextlib.suppress(LauncherGone):
            found.state = await launchers.ask(give)
            while True:
                changed()
                found.state = await launchers.next_state(launcher, found.state)
        del self.found[found.container.pod]
        changed()
        self._look_soon()

    def _complain(self, pod: KubernetesObject, error: Exception) -> None:
        about = pod["metadata"]
        if self._complaints.get(about["uid"]) != str(error):
            self._complaints[about["uid"]] = str(error)
            log.warning("cannot inspect pod %s/%s: %s", about["namespace"], about["name"], error)
