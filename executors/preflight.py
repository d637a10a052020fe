"""What can be seen to stand in the way, before a job is touched or an image is started."""

import os
from collections.abc import Collection, Iterable, Sequence

from decamp.events.manifest import escape
from decamp.events.obstacles import Obstacle, obstructed
from decamp.events.reports import Failure
from decamp.executors import processes
from decamp.executors.failures import Failed, heed
from decamp.executors.runtimes import sandbox

_SIGNS: dict[str, Obstacle] = {
    "anon_inode:[io_uring]": "io_uring",
    "/dev/infiniband/": "rdma",
    "/dev/gdrdrv": "rdma",
    "/dev/kfd": "amd_gpu",
}
_DELETED = " (deleted)"


def obstacles(pids: Sequence[int]) -> list[Failure]:
    """What CRIU could not save of these processes. It is quick enough for every heartbeat."""
    held = {path for pid in pids for path in processes.open_files(pid)}
    return list(map(obstructed, _obstacles(held)))


def before_dump(pids: Sequence[int]) -> None:
    """Raise if CRIU must not touch these processes."""
    for obstacle in _obstacles(_held(pids)):
        heed(obstructed(obstacle))


def _obstacles(held: Collection[str]) -> list[Obstacle]:
    return [name for sign, name in _SIGNS.items() if _has(held, sign)]


def _has(held: Iterable[str], sign: str) -> bool:
    return any(path.removeprefix(str(sandbox.ROOT)).startswith(sign) for path in held)


def held_paths(pids: Iterable[int]) -> list[str]:
    """Every path that CRIU will open for these processes, escaped."""
    paths = (path for path in _held(pids) if path[:1] == "/" and not path.endswith(_DELETED))
    return sorted(escape(os.fsencode(path)) for path in paths)


def before_activation(
    pids: Iterable[int], paths_at_dump: Iterable[str], given: Iterable[str] = ()
) -> None:
    """CRIU reopens files as root, so a link put in one's place could hand a job any other."""
    expected = {*paths_at_dump, *(escape(os.fsencode(path)) for path in given)}
    if strays := sorted(set(held_paths(pids)) - expected):
        names = ", ".join(map(sandbox.outside, strays[:5]))
        message = f"on this node, paths that the job had open lead through links to {names}"
        raise Failed("paths_redirected", message)


def _held(pids: Iterable[int]) -> set[str]:
    held = set()
    for pid in pids:
        held |= {processes.working_folder(pid), *processes.open_files(pid)}
        held |= {path for _, path in processes.mappings(pid)}
    return held
