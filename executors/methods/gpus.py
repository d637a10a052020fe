"""The GPU's part in a save and a restore by CRIU."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from decamp.events.commands import Prepare
from decamp.events.compatibility import gpu_map, refuse_dump, refuse_restore
from decamp.events.manifest import Manifest
from decamp.events.model import JobSpec
from decamp.events.obstacles import Obstacle, obstructed
from decamp.events.reports import Failure
from decamp.executors import inventory, processes
from decamp.executors.failures import Failed, heed
from decamp.executors.folder import Site
from decamp.executors.job import Job
from decamp.executors.methods import memory
from decamp.executors.runtimes import sandbox

_STRAY_PATIENCE = 2.0


@dataclass(frozen=True)
class Suspended:
    pids: list[int]
    """The CUDA processes, none of which is on its card any more."""
    staging: Mapping[int, set[int]]
    """By pid, where the mappings that hold its GPU memory begin."""


class Gpus:
    def __init__(self, job: Job, order: Prepare, site: Site) -> None:
        self._job, self._order, self._site = job, order, site
        self._remap: dict[str, str] = {}

    def check(self) -> int:
        """Raise if the job must not be suspended. Return the GPU memory that it holds."""
        gpus, pids = self._job.record.gpus, self._job.pids()
        by_pid = inventory.gpu_bytes_by_pid() if gpus else {}
        gpu_bytes = sum(by_pid.get(pid, 0) for pid in pids)
        found: list[Obstacle] = ["mps"] if gpus and inventory.mps_clients() & set(pids) else []
        free = min(map(inventory.host_free, (os.getpid(), *pids[:1])))
        host = self._site.host
        heed(refuse_dump(host, gpus, obstacles=found, gpu_bytes=gpu_bytes, host_free=free))
        return gpu_bytes

    def suspend(self) -> Suspended:
        job = self._job
        with job.gate:
            job.insist_on_lease()
            before_suspend(job.pids(), job.cuda.find)
        mapped = {pid: memory.starts(pid) for pid in job.pids()} if job.record.gpus else {}
        pids = job.suspend_gpu()
        # What the driver has just mapped is its staging buffer.
        return Suspended(pids, {pid: memory.starts(pid) - mapped.get(pid, set()) for pid in pids})

    def before_restore(self, manifest: Manifest, *, on_gpu: bool) -> None:
        """Raise if the cards have no room. It comes before the sandbox is built."""
        job, image, host = self._job, self._order.image, self._site.host
        if image and job.record.gpus:
            heed(refuse_restore(image, host, job.record.gpus, gpu_free=inventory.gpu_free()))
        if on_gpu and not self._site.drill:
            self._remap = gpu_map(manifest.origin, host, job.record.gpus)
            with job.gate:
                job.cuda.warm()

    def restored(self, pids: list[int]) -> None:
        """These are the CUDA processes that CRIU has brought back, still stopped."""
        self._job.cuda.held = [] if self._site.drill else pids

    def resume(self) -> None:
        """Let the restored job run, on its present cards."""
        self._job.thaw(self._remap)


def obstacles(spec: JobSpec, pids: Sequence[int], gpu_bytes: Mapping[int, int]) -> list[Failure]:
    """For each heartbeat, so without asking the driver. `gpu_bytes` is by pid."""
    for pid in pids:
        child = processes.look(pid) if pid not in gpu_bytes and _holds_a_card(pid) else None
        if child and child.parent in gpu_bytes and child.forked:
            return [obstructed("forked_gpu")]
    return []


def _holds_a_card(pid: int) -> bool:
    held = {*processes.open_files(pid), *(path for _, path in processes.mappings(pid))}
    return any(sandbox.outside(path).startswith("/dev/nvidia") for path in held)


def before_suspend(pids: Sequence[int], find_cuda: Callable[[list[int]], list[int]]) -> None:
    """The driver closes a card's devices only in processes that have started CUDA themselves.

    Any child holds them between its fork and its exec, and `nvidia-smi` for as long as it runs.
    """
    give_up, strays = time.monotonic() + _STRAY_PATIENCE, list(pids)
    while strays := [pid for pid in strays if _holds_a_card(pid)]:
        strays = sorted(set(strays) - set(find_cuda(strays)))
        if not strays or time.monotonic() > give_up:
            break
        time.sleep(0.05)
    if strays:
        names = ", ".join(f"{processes.status(pid).get('Name')} ({pid})" for pid in strays[:5])
        failure = obstructed("forked_gpu")
        raise Failed(failure.code, f"{failure.message}. The processes: {names}")
