"""Asks the node's container runtime, by the Container Runtime Interface. It all blocks."""

import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from decamp.executors.agent.pods import node_files, rpc
from decamp.executors.protocol.failures import ExecutorError

# Where a distribution brings its own containerd, the usual socket may be Docker's, so it is last.
SOCKETS = (
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/crio/crio.sock",
    "/run/containerd/containerd.sock",
)

_RUNNING = 1
MESSAGES = rpc.declare(
    {
        "Pair": {"key": (1, "string"), "value": (2, "string")},
        "State": {"state": (1, "uint32")},
        "Filter": {"state": (2, "State")},
        "ListContainersRequest": {"filter": (1, "Filter")},
        "ListContainersResponse": {"containers": (1, "repeated Container")},
        "Metadata": {"name": (1, "string"), "attempt": (2, "uint32")},
        "Container": {
            "id": (1, "string"),
            "pod_sandbox_id": (2, "string"),
            "metadata": (3, "Metadata"),
            "image_ref": (5, "string"),
            "created_at": (7, "int64"),
            "labels": (8, "repeated Pair"),
        },
        "ContainerStatusRequest": {"id": (1, "string"), "verbose": (2, "bool")},
        "ContainerStatusResponse": {"info": (2, "repeated Pair")},
        "PodSandboxStatusRequest": {"id": (1, "string")},
        "PodSandboxStatusResponse": {"status": (1, "Sandbox")},
        "Sandbox": {"network": (5, "Network")},
        "Network": {"ip": (1, "string"), "additional_ips": (2, "repeated Address")},
        "Address": {"ip": (1, "string")},
        "Image": {"id": (1, "string")},
        "ImageStatusRequest": {"image": (1, "Image"), "verbose": (2, "bool")},
        "ImageStatusResponse": {"image": (1, "Image"), "info": (2, "repeated Pair")},
    }
)


@dataclass(frozen=True)
class Container:
    id: str
    sandbox: str
    pod: str
    """The pod's UID, from a label that the kubelet sets and no pod's author can."""
    name: str
    attempt: int
    image: str
    created: float


@dataclass(frozen=True)
class ImageConfig:
    id: str
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    stop_signal: int


class Runtime:
    def __init__(self, root: Path, socket: PurePath | None = None) -> None:
        known = [socket] if socket else list(map(PurePath, SOCKETS))
        if not (found := [each for each in known if node_files.exists(root, each)]):
            raise ExecutorError(
                f"the node has no container runtime at {', '.join(map(str, known))}; "
                "give the agent's pod hostPID, or name the socket with --runtime-socket"
            )
        self._root, self._socket = root, found[0]

    def running(self) -> list[Container]:
        answer = self._call(
            "RuntimeService", "ListContainers", filter={"state": {"state": _RUNNING}}
        )
        return [
            Container(
                id=each.id,
                sandbox=each.pod_sandbox_id,
                pod=_lookup(each.labels, "io.kubernetes.pod.uid"),
                name=each.metadata.name,
                attempt=each.metadata.attempt,
                image=each.image_ref,
                created=each.created_at / 1e9,
            )
            for each in answer.containers
        ]

    def pid(self, container: Container) -> int:
        """Return the pid of its first process, or 0 if it has ended."""
        answer = self._call("RuntimeService", "ContainerStatus", id=container.id, verbose=True)
        return int(_info(answer).get("pid", 0))

    def addresses(self, container: Container) -> tuple[str, ...]:
        """A pod on the node's network has none of its own."""
        network = self._call(
            "RuntimeService", "PodSandboxStatus", id=container.sandbox
        ).status.network
        return tuple(each.ip for each in (network, *network.additional_ips) if each.ip)

    def image(self, container: Container) -> ImageConfig:
        image = {"id": container.image}
        answer = self._call("ImageService", "ImageStatus", image=image, verbose=True)
        if not answer.image.id:
            raise OSError(f"the runtime no longer has the image {container.image}")
        config = _info(answer).get("imageSpec", {}).get("config", {})
        return ImageConfig(
            id=f"sha256:{answer.image.id.removeprefix('sha256:')}",  # CRI-O leaves that out.
            entrypoint=tuple(config.get("Entrypoint") or ()),
            cmd=tuple(config.get("Cmd") or ()),
            stop_signal=signal_number(config.get("StopSignal") or ""),
        )

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        request, answer = MESSAGES[f"{method}Request"](**fields), MESSAGES[f"{method}Response"]
        name = f"/runtime.v1.{service}/{method}"
        return rpc.call(self._root, self._socket, name, request, answer)


def signal_number(name: str) -> int:
    """Read a STOPSIGNAL, such as `SIGQUIT`, `quit`, `3` or `SIGRTMIN+3`."""
    if not (parts := re.fullmatch(r"(?:SIG)?(\w+)([+-]\d+)?", name.upper())):
        return signal.SIGTERM
    named = signal.Signals.__members__.get(f"SIG{parts[1]}", signal.SIGTERM)
    number = (int(parts[1]) if parts[1].isdecimal() else named) + int(parts[2] or 0)
    return number if 0 < number < signal.NSIG else signal.SIGTERM


def _lookup(pairs: Any, key: str) -> str:
    return next((each.value for each in pairs if each.key == key), "")


def _info(answer: Any) -> dict[str, Any]:
    """The interface leaves this open, but containerd and CRI-O agree on what we read."""
    return dict(json.loads(_lookup(answer.info, "info") or "{}"))
