"""Shows a pod's persistent volumes to its shim, in a mount namespace of the shim's own.

The container's `/data` is `ROOT/data` there, on a copy of its mount that follows no link. So code
that works with paths cannot be led out of a volume.
"""

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from decamp.executors.files import fanotify
from decamp.executors.files.fanotify import FileEvent, Writer
from decamp.executors.files.mounts import Mount, Mounts, covering
from decamp.executors.files.view import View
from decamp.executors.linux import detached_mounts, init, mount_table
from decamp.executors.runtimes.pod_files.mounts import ContainerMounts
from decamp.executors.state.member_dir import FileUsage, MemberFolder

T = TypeVar("T")

ROOT = "/run/decamp-pod"
"""It is empty outside that namespace. Images hold this path."""

_KNOWN_BY_DEVICE = ("xfs", "f2fs")
"""The id of these is their device's number, which changes each time that a volume is attached."""
_WRITERS_REMEMBERED = 4096
_WRITES = fanotify.MODIFY | fanotify.CLOSE_WRITE


class PodView(View):
    has_relay = False
    """A container that may trace processes would gain all of our rights through it."""

    def __init__(self, container: ContainerMounts, report: Callable[[FileUsage], None]) -> None:
        self.opened = contextlib.ExitStack()
        """Keeps the container's mounts open for the tracker's threads, until the shim exits."""
        self._report = report
        self._volumes = container.persistent()
        self._ids = {mount.id for mount, _ in self._volumes}
        self._tracked = {each.point: each.id in self._ids for each in container.table.values()}
        self._container = os.fstat(container.namespace)
        self._writers = OrderedDict[int, Writer]()
        self._noting = threading.Lock()
        self.folders: Sequence[str] = [self.path_of(mount.point) for mount, _ in self._volumes]
        copies = [container.copy(top) for _, top in self._volumes]
        self._namespace = detached_mounts.in_new_thread(lambda: self._build(copies))

    def call(self, call: Callable[[], T]) -> T:
        """Make a call where the volumes are mounted."""
        return detached_mounts.call_in(self._namespace, call)

    def mounts(self) -> Mounts:
        mounts = _PodMounts(self)
        mounts.of_sandbox = [
            replace(mounts.at(self.path_of(mount.point)), point=f"/proc/self/fd/{top}")
            for mount, top in self._volumes
        ]
        return mounts

    def path_of(self, name: str) -> str:
        return os.path.normpath(ROOT + os.path.normpath(f"/{name}"))

    def tracked_path_of(self, name: str) -> str | None:
        """Return our path for one of the container's, if that is on a persistent volume."""
        tops = {f"/proc/self/fd/{top}": mount.point for mount, top in self._volumes}
        name = tops.get(name, name)
        return self.path_of(name) if name[:1] == "/" and covering(self._tracked, name) else None

    def is_the_jobs(self, event: FileEvent) -> bool:
        return mount_table.id_of(event.descriptor) in self._ids

    def note_writer(self, pid: int) -> None:
        self._remember(pid, "job")

    def writer(self, reported: Writer, pid: int, mask: int, catch_up: Callable[[], None]) -> Writer:
        """Tell by a process's mounts, or if it has ended, by those that it wrote through."""
        with contextlib.suppress(OSError):
            inside = os.path.samestat(Path(f"/proc/{pid}/ns/mnt").stat(), self._container)
            return self._remember(pid, "job" if inside else "other")
        if pid not in self._writers:
            catch_up()
        if known := self._writers.get(pid):
            return known
        # A pid of 0 is outside our PID namespace, and so outside the container's.
        return self._remember(pid, "other") if mask & _WRITES or not pid else "unknown"

    def report(self, folder: MemberFolder, usage: FileUsage) -> None:
        self._report(usage)

    def _remember(self, pid: int, writer: Writer) -> Writer:
        with self._noting:
            self._writers[pid] = writer
            self._writers.move_to_end(pid)
            if len(self._writers) > _WRITERS_REMEMBERED:
                self._writers.popitem(last=False)
        return writer

    def _build(self, copies: Sequence[int]) -> int:
        Path(ROOT).mkdir(exist_ok=True)
        init.call("unshare", init.CLONE_NEWNS)
        init.call("mount", None, "/", None, init.MS_REC | init.MS_SLAVE, None)
        init.call("mount", "tmpfs", ROOT, "tmpfs", 0, "mode=755")
        for folder, made in zip(self.folders, copies, strict=True):
            for step in (*reversed(Path(folder).parents), Path(folder)):
                if not os.path.lexists(step):
                    step.mkdir()
                    if step.stat().st_dev == Path(ROOT).stat().st_dev:
                        step.chmod(0o755)  # Whatever our umask, the job's user must get through.
            detached_mounts.attach(made, folder)
        return os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)


class _PodMounts(Mounts):
    def __init__(self, view: PodView) -> None:
        super().__init__(below=ROOT)
        self._view = view

    def _identified(self, mount: Mount) -> Mount:
        if mount.kind not in _KNOWN_BY_DEVICE:
            return mount
        return replace(mount, volume=replace(mount.volume, id=f"{mount.kind} {mount.root}"))

    def on_host(self, path: str) -> str | None:
        return self._view.tracked_path_of(path)
