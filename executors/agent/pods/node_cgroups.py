"""The shims' cgroup on the node. A runtime kills all that is left in a container's cgroups."""

import contextlib
from pathlib import Path

from decamp.executors.linux import mount_table
from decamp.executors.protocol.failures import ExecutorError

CGROUPS = Path("/sys/fs/cgroup")

_NAME = "decamp-pods"
_WEIGHTS = {"cpu.weight": "1000", "cpu.shares": "10240"}
"""As much as ten CPUs' worth of pods, since a save has only the grace period."""
_INHERITED = ("cpuset.cpus", "cpuset.mems")


def make() -> tuple[Path, ...]:
    """Make it in every hierarchy, and return its paths."""
    mounts = (each for each in mount_table.read() if each.kind in ("cgroup", "cgroup2"))
    tops = {Path(each.point): each.kind for each in mounts}
    made = []
    for top in (each for each in tops if each.is_relative_to(CGROUPS)):
        try:
            (cgroup := top / _NAME).mkdir(exist_ok=True)
            for name in _INHERITED:  # In version 1, a cpuset takes no process until it has these.
                if tops[top] == "cgroup" and (top / name).exists():
                    (cgroup / name).write_bytes((top / name).read_bytes())
        except OSError as error:
            raise ExecutorError(
                f"cannot make a cgroup in the node's {top}: {error.strerror}; "
                "make the agent's pod privileged"
            ) from None
        for name, weight in _WEIGHTS.items():
            with contextlib.suppress(OSError):
                (cgroup / name).write_text(weight)
        made.append(cgroup)
    return tuple(made)
