"""Recognising a job's NCCL ranks from /proc, and deciding whether the driver may suspend them.

Every PyTorch process maps libnccl, so the library proves nothing. A communicator is detected by its
socket, whose name has its rank, or before NCCL 2.19 by its shared memory.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from decamp.events.model import JobSpec
from decamp.events.unsupported import UnsupportedFeature
from decamp.executors.cuda import cuda_threads
from decamp.executors.linux import inventory, processes

_SOCKET = re.compile(rb" (\d+) @?/tmp/nccl-socket-(\d+)-")
_SHARED_MEMORY = b"/dev/shm/nccl-"
_PYTORCH_THREAD = b"pt_nccl_"
_WORLD_SIZE = re.compile(rb"(?:^|\0)(?:OMPI_COMM_)?WORLD_SIZE=(\d{1,9})\0")


@dataclass(frozen=True)
class Rank:
    """A process that uses NCCL."""

    pid: int
    connected: bool
    """Whether it has a communicator. PyTorch makes one only at a group's first collective."""
    has_peers: bool
    """Whether other ranks exist, perhaps as its own threads or on other nodes."""


def find_ranks(pids: Iterable[int]) -> list[Rank]:
    return [rank for pid in pids if (rank := _as_rank(pid))]


def _as_rank(pid: int) -> Rank | None:
    numbers, connected = [], False
    if cuda_threads.of_driver(pid):  # A forked worker has its parent's sockets, but no such thread.
        held = processes.open_files(pid)
        sockets = _SOCKET.findall(processes.read(pid, "net/unix"))
        numbers = [int(rank) for inode, rank in sockets if f"socket:[{int(inode)}]" in held]
        connected = bool(numbers) or _SHARED_MEMORY in processes.read(pid, "maps")
    if not (connected or processes.threads_named(pid, _PYTORCH_THREAD)):
        return None
    sizes = map(int, _WORLD_SIZE.findall(processes.read(pid, "environ")))
    return Rank(pid, connected, has_peers=any(numbers) or any(size > 1 for size in sizes))


def obstacle(
    spec: JobSpec, ranks: Sequence[Rank], *, after_hook: bool
) -> UnsupportedFeature | None:
    """Return why these ranks of one member must not be suspended, or None.

    A `pre_stop` hook is trusted to destroy the communicators, until it has run and they remain.
    """
    if share_a_gpu(spec, ranks):
        return "nccl_shared_card"
    if not _are_several(spec, ranks) or spec.profile == "dumpable":
        return None
    if spec.pre_stop and not (after_hook and any(rank.connected for rank in ranks)):
        return None
    return "nccl_p2p"


def share_a_gpu(spec: JobSpec, ranks: Sequence[Rank]) -> bool:
    """Whether these ranks, with any other member's on their GPUs, outnumber the GPUs in use.

    Only a count tells, since a rank often has an idle context on its neighbour's GPU too.
    """
    if not _are_several(spec, ranks):
        return False
    if len(ranks) > spec.gpus:
        return True
    gpus_of = inventory.gpus_by_pid()
    used = {uuid for rank in ranks for uuid in gpus_of.get(rank.pid, ())}
    return len(find_ranks(pid for pid, uuids in gpus_of.items() if uuids <= used)) > len(used)


def have_peers(ranks: Sequence[Rank]) -> bool:
    return len(ranks) > 1 or any(rank.has_peers for rank in ranks)


def _are_several(spec: JobSpec, ranks: Sequence[Rank]) -> bool:
    return have_peers(ranks) or (bool(ranks) and spec.members > 1)
