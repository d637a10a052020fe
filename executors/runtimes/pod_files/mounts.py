"""Finds a container's writable layer and volumes among its mounts.

A pod can swap the folders and links that lead to its mount points. So a path only suggests a mount,
and the mount table must then show that it is the pod's own.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from decamp.events.reports import FailureKind
from decamp.executors.files.mounts import holds_files, within
from decamp.executors.linux import detached_mounts, mount_table, processes, safe_open
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.mount_table import Entry
from decamp.executors.pods.container import PodContainer, Volume
from decamp.executors.protocol.failures import Failed

LAYER, SHM = "/", "/dev/shm"

_UPPER = re.compile(r"(?:^|,)upperdir=(.+?),workdir=")


def failed(message: str, kind: FailureKind = FailureKind.NODE) -> Failed:
    return Failed("pod_files_failed", message, kind)


@dataclass(frozen=True)
class Part:
    """The layer, an ephemeral volume or /dev/shm. Paths are relative to its top, which is `.`."""

    name: str
    """Its path in the pod's spec, which is the same in the next pod."""
    top: int
    """A private copy of its mount."""
    in_memory: bool
    points: frozenset[str]
    """What the container has mounted over."""
    sources: frozenset[str]
    """What is mounted elsewhere, as a subPath is, and so must not be removed."""
    upper: int | None = None
    """The overlay's upper folder, for the layer."""
    injected: frozenset[str] = frozenset()
    """The mount points that are no volumes, such as a GPU's libraries."""
    sidecars_since: float | None = None
    """What has changed after this time, and before the job ran, is a sidecar's."""
    read_only: bool = False
    """Whether the container can write to it through none of its mounts."""


class ContainerMounts:
    """A snapshot of a container's mounts. All that it opens is closed with `stack`."""

    def __init__(self, pod: PodContainer, stack: contextlib.ExitStack) -> None:
        self._pod, self._stack = pod, stack
        process = Path(f"/proc/{pod.pid}")
        self._root = Path(
            f"/proc/self/fd/{stack.enter_context(opened(process / 'root', os.O_PATH))}"
        )
        self.namespace = stack.enter_context(opened(process / "ns/mnt", os.O_RDONLY))
        self.table = {each.id: each for each in mount_table.read(process / "mountinfo")}
        same_users = (process / "ns/user").samefile("/proc/self/ns/user")
        launcher = processes.look(pod.pid)  # Last, so that all of the above was this process's.
        if not launcher or launcher.started != pod.started:
            raise failed("the pod's container has ended", FailureKind.TRANSIENT)
        if not same_users:
            message = "the pod's user ids would change with its node; remove `hostUsers: false`"
            raise failed(message, FailureKind.JOB)
        of_node = pod.node_root.parent / "mountinfo"
        self._of_node = mount_table.read(of_node if of_node.exists() else mount_table.OURS)

    def parts(self, *, writable: bool = False) -> Iterator[Part]:
        """Yield what ends with the pod. A subPath of a volume that is among them is left out."""
        mount, top = self._find(LAYER)
        if not _is_read_only(mount):
            yield self._part(LAYER, mount, top, upper=self._upper(mount))
        found = {str(it.path): self._ephemeral(it) for it in self._volumes("ephemeral")}
        if all(str(each.path) != SHM for each in self._pod.volumes):
            with contextlib.suppress(FileNotFoundError):
                if self._is_own_shm((shm := self._find(SHM))[0]):
                    found[SHM] = shm
        taken: list[Entry] = []
        for name, (mount, top) in sorted(found.items(), key=lambda it: (it[1][0].root, it[0])):
            if not any(_shows(each, mount) for each in taken):
                taken.append(mount)
                yield self._part(name, mount, top, writable=writable)

    def persistent(self) -> list[tuple[Entry, int]]:
        """Return the persistent folders that the container can write to, each with its top."""
        found = dict(self._find(str(each.path)) for each in self._volumes("persistent"))
        return [
            (mount, top)
            for mount, top in sorted(found.items(), key=lambda each: each[0].point)
            if mount.point != LAYER and holds_files(mount.point) and not _is_read_only(mount)
            if Path(f"/proc/self/fd/{top}").is_dir()
        ]

    def copy(self, top: int, *, writable: bool = False) -> int:
        made = detached_mounts.copy(top, self.namespace, writable=writable)
        self._stack.callback(os.close, made)
        return made

    def _volumes(self, kind: str) -> Iterator[Volume]:
        return (each for each in self._pod.volumes if each.kind == kind)

    def _find(self, path: str) -> tuple[Entry, int]:
        handle = self._stack.enter_context(safe_open.opened(path, root=self._root))
        mount = self.table.get(mount_table.id_of(handle.descriptor))
        if not mount or str(handle.real) != mount.point:
            raise FileNotFoundError(0, "no volume is mounted there any more", path)
        return mount, handle.descriptor

    def _ephemeral(self, volume: Volume) -> tuple[Entry, int]:
        mount, top = self._find(str(volume.path))
        own = f"/{self._pod.pod}/volumes/"
        if own in mount.root or any(own in it.point and _shows(it, mount) for it in self._of_node):
            return mount, top
        raise failed(
            f"what is mounted at {volume.path} is not the volume {volume.name} from the kubelet's "
            f"folder pods{own}; the pod must leave the path to that mount point alone",
            FailureKind.JOB,
        )

    def _is_own_shm(self, mount: Entry) -> bool:
        """Whether it is the pod's alone. With `hostIPC` it is the node's."""
        shared = any(it.device == mount.device and it.point == SHM for it in self._of_node)
        return mount.point == SHM and mount.kind == "tmpfs" and not shared

    def _upper(self, root: Entry) -> int:
        if root.kind != "overlay" or not (named := _UPPER.search(root.settings)):
            raise failed(
                f"the container's root is {root.kind}, where what it wrote cannot be found; use "
                "the overlayfs snapshotter, or set `readOnlyRootFilesystem: true`"
            )
        upper = safe_open.opened(named[1], os.O_DIRECTORY, root=self._pod.node_root)
        return self._stack.enter_context(upper).descriptor

    def _part(
        self, name: str, mount: Entry, top: int, upper: int | None = None, writable: bool = False
    ) -> Part:
        def relative(paths: Iterator[str]) -> frozenset[str]:
            inside = (each for each in paths if within(each, mount.root) and each != mount.root)
            return frozenset(os.path.relpath(each, mount.root) for each in inside)

        # By path in the file system, since a volume may be mounted twice.
        covered = {
            os.path.normpath(f"{above.root.rstrip('/')}/{os.path.relpath(it.point, above.point)}")
            for it in self.table.values()
            if (above := self.table.get(it.parent)) and above.device == mount.device
        }
        since = {SHM: self._pod.shm_sidecars_since}
        since |= {str(it.path): it.sidecars_since for it in self._pod.volumes}
        overlapping = (it for it in self.table.values() if _shows(it, mount) or _shows(mount, it))
        read_only = all(map(_is_read_only, overlapping))
        if self._pod.attempt and not read_only:  # The job has written here before the restart.
            since = {}
        everywhere = (*self.table.values(), *self._of_node)
        return Part(
            name=name,
            top=self.copy(top, writable=writable),
            in_memory=mount.kind == "tmpfs",
            points=relative(iter(covered)),
            sources=relative(each.root for each in everywhere if each.device == mount.device),
            upper=upper,
            injected=relative(iter(covered - {str(each.path) for each in self._pod.volumes})),
            sidecars_since=since.get(name),
            read_only=read_only,
        )


def _is_read_only(mount: Entry) -> bool:
    return "ro" in mount.options.split(",")


def _shows(outer: Entry, inner: Entry) -> bool:
    return outer.device == inner.device and within(inner.root, outer.root)
