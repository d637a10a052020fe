"""Asks the kubelet which GPUs it gave to a container."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from decamp.events.model import Gpu
from decamp.executors.agent.pods import rpc

VENDOR = "nvidia.com/"
SOCKET = "pod-resources/kubelet.sock"
MESSAGES = rpc.declare(
    {
        "Request": {},
        "Response": {"pods": (1, "repeated Pod")},
        "Pod": {
            "name": (1, "string"),
            "namespace": (2, "string"),
            "containers": (3, "repeated Container"),
        },
        "Container": {"name": (1, "string"), "devices": (2, "repeated Devices")},
        "Devices": {"resource": (1, "string"), "ids": (2, "repeated string")},
    }
)

_SHARE = re.compile(r"(::|/vgpu)\d+$")
"""What NVIDIA's plugin, or GKE's, adds to the id of a GPU that several pods share."""
_BY_DEVICE_FILE = re.compile(r"nvidia(\d+)(/gi\d+)?")
"""GKE's plugin names a GPU so, and a MIG instance by the GPU that it is part of."""


def device_ids(
    root: Path, kubelet_dir: PurePath, namespace: str, pod: str, container: str
) -> list[str]:
    """It blocks. The `Get` call would do, but older kubelets have it switched off."""
    method, request = "/v1.PodResourcesLister/List", MESSAGES["Request"]()
    answer = rpc.call(root, kubelet_dir / SOCKET, method, request, MESSAGES["Response"])
    return [
        device
        for each in answer.pods
        if (each.namespace, each.name) == (namespace, pod)
        for one in each.containers
        if one.name == container
        for devices in one.devices
        if devices.resource.startswith(VENDOR)
        for device in devices.ids
    ]


def uuids(ids: Iterable[str], gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """Name the GPUs behind a plugin's ids, in the driver's order, as the container sees them.

    An id that fits no GPU is kept, so that the pod is never taken to have none.
    """
    found = dict.fromkeys(_uuid(_SHARE.sub("", each), gpus) for each in ids)
    order = {gpu.uuid: index for index, gpu in enumerate(gpus)}
    return tuple(sorted(found, key=lambda uuid: order.get(uuid, len(order))))


def _uuid(device: str, gpus: Sequence[Gpu]) -> str:
    if file := _BY_DEVICE_FILE.fullmatch(device):
        matching = (gpu for gpu in gpus if gpu.minor == int(file[1]))
    elif device.startswith("MIG-"):  # No instance can be saved, so any divided GPU stands for it.
        matching = (gpu for gpu in gpus if gpu.mig)
    else:
        matching = (gpu for gpu in gpus if gpu.uuid == device)
    return next((gpu.uuid for gpu in matching), device)
