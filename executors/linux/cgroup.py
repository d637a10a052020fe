"""A cgroup for each member, so that stopping the executor's service does not stop its jobs.

Only the hierarchies that systemd tracks processes by are touched. Where they cannot be written,
the member does without.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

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


def enter(cgroups: Iterable[Path]) -> None:
    for cgroup in cgroups:
        with contextlib.suppress(OSError):
            cgroup.mkdir(exist_ok=True)
            (cgroup / "cgroup.procs").write_text(str(os.getpid()))


def remove(cgroups: Iterable[Path]) -> bool:
    """Try to remove cgroups, and return whether all are gone. One stays busy briefly after use."""
    for cgroup in cgroups:
        with contextlib.suppress(OSError):
            cgroup.rmdir()
    return not any(cgroup.exists() for cgroup in cgroups)
