"""Restores the process state that CRIU drops or gets wrong, or reports its loss."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import JsonValue

from decamp.events.manifest import Manifest
from decamp.events.model import Owner
from decamp.events.values import Model
from decamp.executors.isolation import sandbox
from decamp.executors.linux import init, processes, tcp
from decamp.executors.linux.libc import copy_descriptor
from decamp.executors.methods.criu import cores, external, program, sqlite, waits
from decamp.executors.runtimes.environment import Environment
from decamp.executors.runtimes.process_tree import ProcessTree

_QUEUES = sandbox.HOME / "queues"
_NOTIFIERS = ("inotify", "fanotify")


class _Layout(Model):
    """The process state in a manifest's layout. Ids are those of the job's PID namespace."""

    stopped: list[int] = []  # noqa: RUF012
    affinity: dict[str, list[int]] = {}  # noqa: RUF012
    terminals: list[str] = []  # noqa: RUF012
    databases: list[sqlite.Database] = []  # noqa: RUF012
    losses: list[str] = []  # noqa: RUF012
    """What a restore has to tell the job's owner."""


class ProcessState:
    def __init__(self, job: ProcessTree, place: Environment) -> None:
        self._job, self._environment = job, place
        self._terminals: list[str] = []

    def dump_options(self) -> program.Options:
        pids = self._job.pids()
        self._terminals = [] if self._environment.own_mounts else external.terminals(pids)
        outside = [*external.sockets(pids), *self._terminals]
        return program.Options(outside, cores.dump_environment(pids))

    def describe(self) -> dict[str, JsonValue]:
        """Complete a dump, and return what to add to the manifest's layout."""
        job, images = self._job, self._job.folder.spool / program.IMAGES
        pids = job.pids()
        external.close_connections(images)
        cores.aim_timers(images, pids)
        self._resume_waits(images, pids)
        layout = _Layout(
            stopped=list(map(processes.inner_pid, job.stopped)),
            affinity={str(thread): it for thread, it in job.affinity.read(pids).items()},
            terminals=self._terminals,
            databases=sqlite.find(pids),
            losses=list(self._losses(pids)),
        )
        return layout.model_dump()

    @contextlib.contextmanager
    def provided(self, manifest: Manifest, owner: Owner) -> Iterator[dict[str, int]]:
        """Prepare CRIU's restore, and yield the descriptors that it is to inherit."""
        images = self._job.folder.data / program.IMAGES
        cores.cap_limits(images)
        with self._job.network.entered():
            external.disconnect_absent(images, owner, self._environment.own_mounts)
        with external.stand_ins(_Layout.model_validate(manifest.layout).terminals) as terminals:
            yield terminals

    def restored(self, described: Mapping[str, JsonValue], images: Path) -> None:
        """Fix up the restored processes, while CRIU's image files are still there."""
        job, layout = self._job, _Layout.model_validate(described)
        by_inner_pid = job.by_inner_pid()
        # An adopted job's first init was not in the dump.
        pids = [pid for it, pid in by_inner_pid.items() if (images / f"core-{it}.img").exists()]
        job.stopped = {pid for inner, pid in by_inner_pid.items() if inner in layout.stopped}
        _return_pipes(pids)
        if not job.affinity.restore(pids, {int(it): on for it, on in layout.affinity.items()}):
            self._environment.remark(
                "it was pinned to cores that it cannot have here, and runs on any"
            )
        self._resume_waits(images, pids)
        for database in layout.databases:
            if not sqlite.update(pid := by_inner_pid[database.pid], database):
                path = sandbox.outside(processes.descriptors(pid)[database.descriptors[0]])
                self._environment.remark(
                    f"SQLite may refuse to write to {path} until it is reopened"
                )
        for loss in layout.losses:
            self._environment.remark(loss)

    def _resume_waits(self, images: Path, pids: Sequence[int]) -> None:
        with self._job.lock:  # Meanwhile nobody may wait for the init, or kill it.
            surprised = waits.resume(images, pids)
        if surprised:
            self._environment.remark(f"a wait in {_names(surprised)} was interrupted (EINTR)")

    def _losses(self, pids: Sequence[int]) -> Iterator[str]:
        if not self._job.was_restored:  # It is true of every restore, so it is said once.
            yield "a restore resets each process's CPU time and start time"
        for kind in _NOTIFIERS:
            if readers := [pid for pid in pids if _has_unread(pid, kind)]:
                yield f"{kind} events that {_names(readers)} had not yet read are lost"
        if queues := _message_queues(pids[0]):
            yield f"its POSIX message queues are lost: {', '.join(queues[:5])}"


def _return_pipes(pids: Sequence[int]) -> None:
    """Give the job's pipes back to their user, so that it can reopen them, as via /dev/stdout."""
    for pid in pids:
        status = processes.status(pid)
        user, group = (int(status[name].split()[3]) for name in ("Uid", "Gid"))
        for fd, target in processes.descriptors(pid).items() if user else ():
            if target.startswith("pipe:"):
                os.chown(f"/proc/{pid}/fd/{fd}", user, group)


def _has_unread(pid: int, kind: str) -> bool:
    for fd, target in processes.descriptors(pid).items():
        if target.startswith("anon_inode:") and kind in target:
            with contextlib.suppress(OSError), os.fdopen(copy_descriptor(pid, fd), "rb", 0) as copy:
                if tcp.has_input(copy.fileno()):
                    return True
    return False


def _message_queues(pid: int) -> list[str]:
    """List the job's POSIX message queues. A job from an older image shares the node's."""

    def mount() -> None:
        with namespace.open("rb") as file:
            init.call("setns", file.fileno(), init.CLONE_NEWIPC)
        _QUEUES.mkdir()
        sandbox.mount("mqueue", _QUEUES, "mqueue", 0)

    namespace = Path(f"/proc/{pid}/ns/ipc")
    with contextlib.suppress(OSError):  # The kernel may have no such queues.
        if not (_QUEUES.exists() or namespace.samefile("/proc/self/ns/ipc")):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(mount).result()
        return sorted(
            f"/{each.name}".encode(errors="replace").decode() for each in _QUEUES.iterdir()
        )
    return []


def _names(pids: Sequence[int]) -> str:
    return ", ".join(sorted({processes.status(pid).get("Name", "") for pid in pids})[:3])
