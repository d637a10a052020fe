"""A cgroup for each member, so that stopping the executor's service does not stop its jobs.

Outside Kubernetes, only the hierarchies that systemd tracks processes by are touched. Where they
cannot be written, the member does without.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from decamp.executors.linux import mount_table

_MOUNTS = {
    "": ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"),
    "name=systemd": ("/sys/fs/cgroup/systemd",),
}


def plan(name: str) -> tuple[Path, ...]:
    """Return paths for new cgroups: inside this process's own, or beside it if that is a unit."""
    planned = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for mount in _MOUNTS.get(controllers, ()):
            own = Path(mount + path)
            if os.access(own / "cgroup.procs", os.W_OK):
                planned.append((own.parent if own.suffix in (".service", ".scope") else own) / name)
    return tuple(planned)


def plan_at_root(name: str) -> tuple[Path, ...]:
    """Return paths for new cgroups at the top of every hierarchy, outside any container's."""
    return tuple(Path(mount.point, name) for mount, _ in _memberships(os.getpid()))


def of(pid: int) -> list[Path]:
    """Return a process's cgroup in every hierarchy."""
    return [Path(mount.point, path.relative_to(mount.root)) for mount, path in _memberships(pid)]


def _memberships(pid: int) -> Iterator[tuple[mount_table.Entry, Path]]:
    mounts = {each.point: each for each in mount_table.read()}
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        usual = f"/sys/fs/cgroup/{controllers.removeprefix('name=')}"
        found = (mounts.get(os.path.realpath(it)) for it in _MOUNTS.get(controllers, (usual,)))
        for mount in filter(None, found):
            if mount.kind.startswith("cgroup") and Path(path).is_relative_to(mount.root):
                yield mount, Path(path)


def enter(cgroups: Iterable[Path]) -> None:
    for cgroup in cgroups:
        with contextlib.suppress(OSError):
            cgroup.mkdir(exist_ok=True)
            if (cgroup / "tasks").exists():  # In version 1, a new cpuset has no cores or memory.
                for file in (*cgroup.glob("cpuset.cpus"), *cgroup.glob("cpuset.mems")):
                    file.write_text((cgroup.parent / file.name).read_text())
            (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def remove(cgroups: Iterable[Path]) -> bool:
    """Try to remove cgroups, and return whether all are gone. One stays busy briefly after use."""
    for cgroup in cgroups:
        with contextlib.suppress(OSError):
            cgroup.rmdir()
    return not any(cgroup.exists() for cgroup in cgroups)
