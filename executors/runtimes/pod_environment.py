"""What surrounds a job in a pod. The kubelet has built all of it, but for the handshake folder."""

import time
from collections.abc import Callable
from pathlib import Path

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.kubernetes import names
from decamp.events.manifest import Manifest
from decamp.events.values import Model
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.linux import mount_namespace, processes, safe_open
from decamp.executors.pods import pids
from decamp.executors.pods.identity import Identity
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import pod_tree
from decamp.executors.runtimes.environment import Environment
from decamp.executors.runtimes.pod_files import PodFiles
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.runtimes.runtime import Runtime
from decamp.executors.state.member_dir import NodeConfig

HANDSHAKE = Path(names.HOME, "handshake")
"""The launcher's `install` makes this mount point."""


class _Layout(Model):
    pod: Identity | None = None


class _InPod(Runtime):
    @property
    def variables(self) -> dict[str, str]:
        return pod_tree.variables(pod_tree.in_pod(self._job))

    def build(self) -> None:
        """Mount the handshake folder. We write to it no more, as the pod may then plant links."""
        job = pod_tree.in_pod(self._job)
        try:
            mount_namespace.unmount_in(job.launcher.pid, HANDSHAKE)  # An earlier member's.
            with safe_open.opened(HANDSHAKE, root=job.root) as place:
                mount_namespace.bind_into(job.launcher.pid, job.folder.handshake, place.descriptor)
        except OSError as error:
            raise Failed(
                "sandbox_failed", f"cannot mount {HANDSHAKE} in the pod: {error}"
            ) from None

    def launch(self, env: dict[str, str]) -> int:
        """Start the job, or take over one that the launcher has started by itself."""
        job, own = pod_tree.in_pod(self._job), self.variables
        if (state := job.launcher.state()).phase == "waiting":
            pids.skip_low(job.launcher.pid)
            state = job.launcher.start({k: v for k, v in env.items() if own.get(k) != v})
        job.note_keeper(state.keeper, job.launcher.pid)
        while (keeper := job.init) and processes.alive(keeper):
            if children := processes.children(keeper):  # Orphans come after the main process.
                return processes.inner_pid(children[0])
            time.sleep(0.002)
        return 0

    def restored(self) -> None:
        job = pod_tree.in_pod(self._job)
        mounts = Path(f"/proc/{job.launcher.pid}/ns/mnt")
        if not (job.pids() and all(mounts.samefile(f"/proc/{it}/ns/mnt") for it in job.pids())):
            raise Failed("restore_failed", "CRIU has not made the processes in the pod's container")


class PodEnvironment(Environment):
    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        super().__init__(job, command, node_config)
        self._pod = pod_tree.in_pod(job)
        self._files = self._pod.pod_files = self._pod.pod_files or PodFiles(
            job, command, node_config, self._pod.container
        )
        self.runtime = _InPod(job, command.spec, node_config)
        self.handshake = HANDSHAKE
        self.own_mounts = self._pod.root

    @property
    def addresses(self) -> tuple[str, ...]:
        return self._pod.container.addresses

    def pack(self) -> tuple[list[Callable[[Upload], None]], dict[str, JsonValue]]:
        additions, layout = self._files.pack()
        return additions, layout | _Layout(pod=Identity.of(self._pod.container)).model_dump()

    def unpack(self, store: Store, manifest: Manifest) -> Manifest:
        Identity.of(self._pod.container).check_claim(_Layout.model_validate(manifest.layout).pod)
        return self._files.unpack(store, manifest)

    def build(self, own_shm: bool | None = None) -> None:
        if (image := self._prepare.image) and image.method == "criu":  # Otherwise `launch` does it.
            self.runtime.build()

    def watch(self) -> None:
        self._files.watch()

    def keep(self) -> None:
        """Count the job as running, so that the pod's startup probe succeeds."""
        self._files.keep()
        self._pod.launcher.start()

    def launch(self, env: dict[str, str]) -> int:
        if not (runs := self._pod.launcher.state().phase == "running"):
            self._files.watch()
        with self._pod.lock:
            self.runtime.build()
            main = self.runtime.launch(env)
            self._pod.leave_running = False
        (self._files.take_over if runs else self._files.keep)()
        return main
