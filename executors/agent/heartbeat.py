"""Builds the heartbeat that a node sends every few seconds."""

import time
from collections.abc import Mapping, Sequence

from decamp.events.model import NodeInfo
from decamp.events.reports import Heartbeat, MemberHeartbeat, Usage
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.cuda import library
from decamp.executors.isolation import adapters
from decamp.executors.linux import inventory, processes
from decamp.executors.methods import save_and_exit
from decamp.executors.methods.criu import gpus, preflight
from decamp.executors.protocol.lease_term import runs_low
from decamp.executors.shim import lease
from decamp.executors.state.member_dir import read_uptime
from decamp.executors.state.reserve import Reserve


def measure(info: NodeInfo, members: Sequence[ShimHandle], reserve: Reserve) -> Heartbeat:
    """Measure the node and its members for a heartbeat. This blocks if the GPU driver hangs."""
    has_gpus = bool(info.host.gpus)
    gpu_bytes = inventory.gpu_bytes_by_pid() if has_gpus and members else {}
    everyone = processes.stats() if members else []
    present, warnings = [], reserve.warnings()
    for member in members:
        pids = processes.family(processes.remembered(member.folder.init), everyone)
        usage = _usage(member, pids, gpu_bytes, warnings)
        present.append(MemberHeartbeat(member=member.id, usage=usage, renew=_needs_renewal(member)))
    return Heartbeat(
        node=info.name,
        incarnation=info.incarnation,
        at=time.time(),
        uptime=lease.uptime(),
        members=tuple(present),
        gpu_free=inventory.gpu_free() if has_gpus else {},
    )


def _needs_renewal(member: ShimHandle) -> bool:
    held = member.record.store_lease
    left = read_uptime(member.folder.lease_ends) - lease.uptime()
    return held is not None and runs_low(held.seconds, left)


def _usage(
    member: ShimHandle, pids: Sequence[int], gpu_bytes: Mapping[int, int], warnings: tuple[str, ...]
) -> Usage:
    refusals = preflight.obstacles(pids)
    if pids and (spec := member.spec):
        refusals += gpus.obstacles(spec, pids, gpu_bytes)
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
