"""What the agent finds out about a pod's container, and writes down for its shim."""

from pathlib import Path, PurePosixPath
from typing import Literal

from decamp.events.values import Model


class Volume(Model):
    name: str
    path: PurePosixPath
    """Where the container mounts it."""
    kind: Literal["ephemeral", "projected", "persistent"]
    """An `ephemeral` one goes with the pod, so its files travel in the image. The kubelet fills a
    `projected` one anew for each pod. A `persistent` one is mounted again by the next pod."""
    read_only: bool = False
    sidecars_since: float | None = None
    """If a sidecar can write to it: the time after which no init container has."""


class PodContainer(Model):
    v: Literal[1] = 1
    pod: str
    """The pod's UID."""
    name: str = ""
    """The pod's, in the namespace of its job's group."""
    attempt: int = 0
    pid: int
    """The launcher's, in the node's PID namespace."""
    started: int
    """The launcher's start, in clock ticks since the boot."""
    image_id: str
    """The digest of the image's configuration, which is the same on every node."""
    addresses: tuple[str, ...] = ()
    """The pod's own IP addresses."""
    volumes: tuple[Volume, ...] = ()
    """All but decamp's own two."""
    shm_sidecars_since: float | None = None
    """As for a volume, since all of a pod's containers have one /dev/shm."""
    grace: float = 30.0
    """The pod's termination grace period."""
    node_root: Path = Path("/proc/1/root")
    """Leads to the node's files, such as the overlay's folders that the mount table names."""
