"""Suspends and resumes a job's GPU state around a CRIU dump or restore."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from decamp.events.commands import Prepare
from decamp.events.compatibility import gpu_map, refuse_dump, refuse_restore
from decamp.events.manifest import Manifest
from decamp.events.model import JobSpec
from decamp.events.reports import Failure, FailureKind
from decamp.events.unsupported import INSTEAD, UnsupportedFeature, refusal_for
from decamp.executors.cuda import cuda_threads, gpu_devices, library, nccl
from decamp.executors.images.store import Store
from decamp.executors.isolation import visible_gpus
from decamp.executors.linux import inventory, processes
from decamp.executors.methods.criu import gpu_blocks, memory
from decamp.executors.methods.method import Take
from decamp.executors.protocol.failures import Failed, raise_if
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig

log = logging.getLogger(__name__)

_OPENER_TIMEOUT = 2.0
"""How long to wait for a process that is starting CUDA, or for one run of `nvidia-smi`."""
_RELEASE_TIMEOUT = 5.0
_MOST_NAMED = 4


@dataclass(frozen=True)
class Suspended:
    pids: list[int]
    """The CUDA processes, none of which is on its GPU any more."""
    staging: Mapping[int, set[int]]
    """The start addresses of the mappings that hold each process's GPU memory, by pid."""


class Gpus:
    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        self._job, self._prepare, self._node_config = job, command, node_config
        self._remap: dict[str, str] = {}
        self._own_gpus_only = False
        self._held = library.GpuMemory(0, 0)
        self._blocks: list[tuple[str, int, library.Block]] = []
        if command.spec.pre_stop and job.record.gpus:  # The hook will destroy the communicators.
            self._note_shared_gpu(nccl.find_ranks(job.pids()))

    def check(self) -> int:
        """Raise if the job must not be suspended. Return the GPU memory that it holds."""
        self._check_nccl()
        gpus, pids = self._job.record.gpus, self._job.pids()
        by_pid = inventory.gpu_bytes_by_pid() if gpus else {}
        held = library.measure(pids, by_pid)
        found: list[UnsupportedFeature] = (
            ["mps"] if gpus and inventory.mps_clients() & set(pids) else []
        )
        raise_if(refuse_dump(self._node_config.host, gpus, obstacles=found))
        self._check_host_memory(held.staged)
        self._held = held
        return held.total

    def _check_host_memory(self, staged: int) -> None:
        self._job.make_room(staged)
        free = min(map(inventory.host_free, (os.getpid(), *self._job.pids()[:1])))
        host, gpus = self._node_config.host, self._job.record.gpus
        raise_if(refuse_dump(host, gpus, gpu_bytes=staged, host_free=free))

    @contextlib.contextmanager
    def suspending(self, take: Take | None) -> Iterator[Suspended]:
        """Suspend the job. Its blocks go to `take` during the `with` block, whose end waits.

        Without a `take`, a job that has blocks is refused.
        """

        def on_detached() -> None:
            detached = sum(block.size for each in job.cuda.blocks.values() for block in each)
            if detached < self._held.in_blocks:  # The driver has to copy more than was thought.
                self._check_host_memory(self._held.total - detached)
            if take:
                blocks.save(job.cuda.blocks, take)
            elif detached:
                message = "it has decamp's library for GPU memory; start it with `decamp run`"
                raise Failed("cannot_adopt", message)

        job = self._job
        with gpu_blocks.Transfer(job.record.gpus) as blocks:
            if job.record.gpus and any(map(library.Library.find, job.pids())):
                blocks.warm()
            with job.gpu_processes_running():
                suspended = self._suspend(on_detached)
            blocks.suspended.set()
            yield suspended
        if any(job.cuda.blocks.values()):
            job.watch.lap("blocks")

    def _suspend(self, on_detached: Callable[[], None]) -> Suspended:
        job = self._job
        with job.lock:
            job.check_lease()
            self._await_openers()
        self._check_nccl()  # A job that is starting may have come that far meanwhile.
        mapped = {pid: memory.starts(pid) for pid in job.pids()} if job.record.gpus else {}
        pids = job.suspend_gpu(self._await_closing, on_detached)
        # What the driver has just mapped is its staging buffer.
        staging = {pid: memory.starts(pid) - mapped.get(pid, set()) for pid in pids}
        self._release_children()
        return Suspended(pids, staging)

    def _note_shared_gpu(self, ranks: Sequence[nccl.Rank]) -> None:
        if nccl.share_a_gpu(self._prepare.spec, ranks):
            self._job.cuda.ranks_on_one_card = [rank.pid for rank in ranks]

    def _check_nccl(self) -> None:
        job = self._job
        pids = job.pids() if job.record.gpus else []
        self._note_shared_gpu(ranks := nccl.find_ranks(pids))
        if sharing := [pid for pid in job.cuda.ranks_on_one_card if pid in pids]:
            raise_if(refusal_for("nccl_shared_card", _named(sharing)))
        if obstacle := nccl.obstacle(self._prepare.spec, ranks, after_hook=True):
            raise_if(refusal_for(obstacle, _named(rank.pid for rank in ranks)))

    def _await_openers(self) -> None:
        """Raise unless the driver can suspend every process that has opened a device itself."""
        job, give_up = self._job, time.monotonic() + _OPENER_TIMEOUT
        while openers := _openers(job.pids()):
            known = job.cuda.find(openers) if job.record.gpus else []
            if not (unknown := [pid for pid in openers if pid not in known]):
                return
            if time.monotonic() > give_up:
                raise _in_use(unknown)
            time.sleep(0.05)

    def _await_closing(self) -> None:
        """Wait for any process that opened a device during the suspend, like `nvidia-smi`."""
        give_up = time.monotonic() + _OPENER_TIMEOUT
        while openers := _openers(self._job.pids()):
            if time.monotonic() > give_up:
                for pid in openers:
                    log.warning(
                        "after the suspend, %d still has %s", pid, gpu_devices.describe(pid)
                    )
                raise _in_use(openers)
            time.sleep(0.05)

    def _release_children(self) -> None:
        """Release inherited devices. This follows the suspend, so no new child can inherit one."""
        give_up = time.monotonic() + _RELEASE_TIMEOUT
        while holders := gpu_devices.holders(self._job.pids()):
            if openers := [holder.pid for holder in holders if holder.opened]:
                raise _in_use(openers, just_now=True)
            for holder in holders:
                _release(holder.pid, last_try=time.monotonic() > give_up)

    def before_restore(self, manifest: Manifest, *, on_gpu: bool) -> None:
        """Check that the GPUs have room, and plan the remap, before the sandbox is built."""
        job, image, host = self._job, self._prepare.image, self._node_config.host
        if image and job.record.gpus:
            raise_if(refuse_restore(image, host, job.record.gpus, gpu_free=inventory.gpu_free()))
        self._own_gpus_only = manifest.origin.own_gpus_only and not self._node_config.drill
        if self._own_gpus_only:  # An engine of the first release drops this field from `image`.
            raise_if(refuse_restore(manifest.image(""), host, job.record.gpus))
            job.cuda.hidden_devices = visible_gpus.other_devices(job.record.gpus, host)
        if on_gpu and not self._node_config.drill:
            # The first is from before the suspend, and the second counts what was really staged.
            job.make_room(max(manifest.origin.gpu_bytes, manifest.origin.memory))
            self._remap = gpu_map(manifest.origin, host, job.record.gpus)
            with job.lock:
                job.cuda.warm()

    @contextlib.contextmanager
    def loading(self, store: Store, manifest: Manifest) -> Iterator[None]:
        """Fill the image's blocks during the `with` block, which waits for that."""
        self._blocks = [] if self._node_config.drill else list(gpu_blocks.listed_in(manifest))
        if self._node_config.drill:
            gpu_blocks.verify(store, manifest)
        with gpu_blocks.Transfer(self._job.record.gpus) as blocks:
            for _, _, block in self._blocks:
                self._job.cleanup.callback(block.close)
            blocks.load(store, manifest, {name: block for name, _, block in self._blocks})
            yield
        if self._blocks:
            self._job.watch.lap("blocks")

    def restored(self, pids: list[int]) -> None:
        """Hide the other GPUs, and note the restored, still stopped CUDA processes for `resume`."""
        by_inner_pid = self._job.by_inner_pid()
        for _, inner_pid, block in self._blocks:
            self._job.cuda.blocks.setdefault(by_inner_pid[inner_pid], []).append(block)
        self._job.cuda.check_libraries()
        if self._own_gpus_only and not self._prepare.pod:
            visible_gpus.hide_others(self._job.record.gpus, self._node_config.host)
        self._job.cuda.held = [] if self._node_config.drill else pids
        self._job.restored_cuda = bool(self._job.cuda.held)

    def resume(self) -> None:
        """Let the restored job run, on its present GPUs."""
        self._job.thaw(self._remap)


def obstacles(spec: JobSpec, pids: Sequence[int], gpu_bytes: Mapping[int, int]) -> list[Failure]:
    """List GPU obstacles to a save, for heartbeats, without calling CUDA. `gpu_bytes` is by pid."""
    found = []
    ranks = nccl.find_ranks(pids) if spec.gpus else []
    if obstacle := nccl.obstacle(spec, ranks, after_hook=False):
        found.append(refusal_for(obstacle, _named(rank.pid for rank in ranks)))
    openers = _openers(pids)
    if spec.gpus:
        openers = [pid for pid in openers if not (pid in gpu_bytes or cuda_threads.of_driver(pid))]
    if lasting := [pid for pid in openers if _age(pid) > _OPENER_TIMEOUT]:
        found.append(refusal_for("forked_gpu", _named(lasting)))
    return found


def _release(pid: int, *, last_try: bool) -> None:
    try:
        gpu_devices.release(pid)
    except OSError as error:  # It may have exited, or been about to exec.
        if last_try and processes.alive(pid):
            message = (
                f"{_named([pid])} has inherited the GPU's devices, which cannot be closed: "
                f"{error.strerror}; detach any debugger, start it with `spawn`, or {INSTEAD}"
            )
            raise Failed("forked_gpu", message) from None
        time.sleep(0.01)


def _in_use(pids: Sequence[int], *, just_now: bool = False) -> Failed:
    """Build the error for processes that hold a device: transient if they may be starting CUDA."""
    failure = refusal_for("forked_gpu", _named(pids))
    starting = just_now or all(b"/libcuda.so" in processes.read(pid, "maps") for pid in pids)
    return Failed(
        failure.code, failure.message, FailureKind.TRANSIENT if starting else FailureKind.NODE
    )


def _openers(pids: Iterable[int]) -> list[int]:
    return [holder.pid for holder in gpu_devices.holders(pids) if holder.opened]


def _age(pid: int) -> float:
    process, now = processes.look(pid), time.clock_gettime(time.CLOCK_BOOTTIME)
    return now - process.started / os.sysconf("SC_CLK_TCK") if process else 0.0


def _named(pids: Iterable[int]) -> str:
    """Name processes by the pids that the job itself sees."""
    names = [
        f"{processes.status(pid).get('Name')} (pid {processes.inner_pid(pid)})" for pid in pids
    ]
    return ", ".join(names[:_MOST_NAMED]) + (" and others" if names[_MOST_NAMED:] else "")
