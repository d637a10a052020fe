"""A cluster's cgroups. A group is a list of folders, one for each hierarchy."""

import contextlib
import os
import signal
import time
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_NEEDED = {"cpu", "cpuset", "memory", "pids"}
UNIFIED = (_ROOT / "cgroup.controllers").exists()


def hierarchies():
    """The mount point of each, its controllers, and the folder of this process's cgroup."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        top = _ROOT if UNIFIED else _ROOT / (controllers.removeprefix("name=") or "unified")
        if (top / "cgroup.procs").exists() and not (UNIFIED and controllers):
            # A container may have only its own part of the hierarchy mounted.
            own = top / path.lstrip("/")
            yield top, controllers, own if own.is_dir() else top


def parent():
    """The group in which to make a cluster's, or none if there is no suitable one."""
    own = [folder for _, _, folder in hierarchies()]
    if not UNIFIED:
        return own
    # In version 2, a cgroup that has processes cannot give controllers to its children.
    above = [each for each in (own[0], *own[0].parents) if each.is_relative_to(_ROOT)]
    return [each for each in above if set(_words(each / "cgroup.subtree_control")) >= _NEEDED][:1]


def child(group, name):
    return [folder / name for folder in group]


def make(group):
    for folder in group:
        folder.mkdir()
        if not UNIFIED and (folder / "cpuset.cpus").exists():
            for name in ("cpuset.cpus", "cpuset.mems"):
                (folder / name).write_text((folder.parent / name).read_text())


def prepare_for_children(group):
    for folder in group:
        if UNIFIED:
            offered = _words(folder / "cgroup.controllers")
            (folder / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in offered))
        # By default, all of a cluster would get the processor time of one busy process.
        for name, weight in (("cpu.shares", "4096"), ("cpu.weight", "400")):
            if (folder / name).exists():
                (folder / name).write_text(weight)


def joining(group):
    """The words that run the command after them in the group."""
    script = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
    return ("sh", "-ec", script, "join", *map(str, group), "--")


def destroy(group, timeout=60):
    """Kill the processes in the group and below it, and remove it."""
    give_up = time.monotonic() + timeout
    while not remove(group):
        if time.monotonic() > give_up:
            raise TimeoutError(f"these cgroups are still in use: {group}")
        for folder in _deepest_first(group):
            for pid in filter(None, map(int, _words(folder / "cgroup.procs"))):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            if "FROZEN" in _words(folder / "freezer.state"):  # Frozen processes do not die.
                (folder / "freezer.state").write_text("THAWED")
        time.sleep(0.05)


def remove(group):
    """Remove what is empty, and say whether that was all."""
    for folder in _deepest_first(group):
        with contextlib.suppress(OSError):
            folder.rmdir()
    return not any(folder.exists() for folder in group)


def _deepest_first(group):
    return [Path(each) for top in group for each, _, _ in os.walk(top, topdown=False)]


def _words(path):
    try:
        return path.read_text().split()
    except OSError:
        return []
