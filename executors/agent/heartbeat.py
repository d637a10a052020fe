"""Builds the heartbeat that a node sends every few seconds."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from statistics import fmean

from decamp.events.model import MemberId, NodeInfo
from decamp.events.reports import Failure, Heartbeat, MemberHeartbeat, Phase, Usage
from decamp.executors.agent.activity import ActivityWatch
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.cuda import library
from decamp.executors.isolation import adapters
from decamp.executors.linux import inventory, processes
from decamp.executors.linux.held_memory import HeldMemory
from decamp.executors.linux.socket_table import SocketTables
from decamp.executors.methods import save_and_exit
from decamp.executors.methods.criu import gpus, preflight
from decamp.executors.pods import strays
from decamp.executors.protocol.lease_term import runs_low
from decamp.executors.shim import lease
from decamp.executors.state.member_dir import read_uptime
from decamp.executors.state.reserve import Reserve


class Meter:
    """Measures the node and its members, and keeps what it needs from one heartbeat to the next."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve = reserve
        self._watches: dict[MemberId, tuple[ActivityWatch, HeldMemory]] = {}
        self._refusals: dict[MemberId, list[Failure]] = {}
        self._measured = time.time()

    def measure(self, info: NodeInfo, members: Sequence[ShimHandle]) -> Heartbeat:
        """This blocks if the GPU driver hangs."""
        self._watch(members)
        has_gpus = bool(info.host.gpus)
        gpu_bytes = inventory.gpu_bytes_by_pid() if has_gpus and members else {}
        since, self._measured = self._measured, time.time()
        gpu_samples = inventory.gpu_utilization(since) if has_gpus and members else {}
        everyone, tables = processes.stats() if members else [], SocketTables()
        present, warnings = [], self._reserve.warnings()
        for member in members:
            activity, memory = self._watches[member.id]
            pids = processes.family(processes.remembered(member.folder.init), everyone)
            samples = [gpu_samples.get(uuid, []) for uuid in member.record.gpus]
            refusals = self._find_refusals(member, pids, gpu_bytes)
            in_pod = pids and member.spec and member.spec.pod
            unsaved = strays.warnings(pids[0], everyone, strays.LASTING) if in_pod else []
            usage = _usage(member, pids, gpu_bytes, refusals, (*unsaved, *warnings)).model_copy(
                update={
                    "memory": memory.read(pids),
                    "idle_time": activity.look(member.spec, pids, tables, samples),
                    "gpu_utilization": round(fmean([fmean(it or [0]) for it in samples] or [0])),
                }
            )
            renew = _needs_renewal(member)
            present.append(MemberHeartbeat(member=member.id, usage=usage, renew=renew))
        return Heartbeat(
            node=info.name,
            incarnation=info.incarnation,
            at=time.time(),
            uptime=lease.uptime(),
            members=tuple(present),
            gpu_free=inventory.gpu_free() if has_gpus else {},
        )

    def _find_refusals(
        self, member: ShimHandle, pids: Sequence[int], gpu_bytes: Mapping[int, int]
    ) -> list[Failure]:
        """Keep the last ones during a save, when CRIU in a pod would be taken for a debugger."""
        before = _status_on_disk(member)
        found = preflight.obstacles(pids)
        if pids and (spec := member.spec):
            found += gpus.obstacles(spec, pids, gpu_bytes)
        if not found or (before[0] is not Phase.SAVING and before == _status_on_disk(member)):
            self._refusals[member.id] = found
        return self._refusals.get(member.id, [])

    def _watch(self, members: Sequence[ShimHandle]) -> None:
        for gone in self._watches.keys() - {member.id for member in members}:
            self._watches.pop(gone)[0].close()
            self._refusals.pop(gone, None)
        for member in members:
            if member.id not in self._watches:
                self._watches[member.id] = ActivityWatch(member.folder), HeldMemory()


def _needs_renewal(member: ShimHandle) -> bool:
    held = member.record.store_lease
    left = read_uptime(member.folder.lease_ends) - lease.uptime()
    return held is not None and runs_low(held.seconds, left)


def _status_on_disk(member: ShimHandle) -> tuple[Phase, int]:
    """The agent may not have heard yet that a save has begun."""
    record = member.record
    with contextlib.suppress(OSError):
        record = member.folder.read_record()
    return record.phase, record.answered


def _usage(
    member: ShimHandle,
    pids: Sequence[int],
    gpu_bytes: Mapping[int, int],
    refusals: Sequence[Failure],
    warnings: tuple[str, ...],
) -> Usage:
    if pids and (spec := member.spec):
        warnings += tuple(save_and_exit.warnings(spec, pids))
    files = member.folder.read_file_usage()
    reports = adapters.reports(member.folder, map(processes.inner_pid, pids))
    of_adapters = dict.fromkeys(each.warning for each in reports if each.warning)
    on_gpus = library.measure(pids, gpu_bytes)
    return Usage(
        host_bytes=sum(map(processes.resident_bytes, pids)),
        gpu_bytes=on_gpus.total,
        block_bytes=on_gpus.in_blocks,
        refusal_codes=tuple(dict.fromkeys(each.code for each in refusals)),
        refusals=tuple(refusals),
        file_bytes=files.unsaved_bytes,
        warnings=(*files.warnings, *of_adapters, *warnings),
        adapter=adapters.ready(reports),
    )
