"""The executor's settings that come from its Kubernetes Node."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

import anyio
from lightkube.utils.quantity import parse_quantity

from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.kubernetes.names import NODE_LABELS
from decamp.events.sources.kubernetes import Object
from decamp.events.values import MAX_LABELS
from decamp.executors.agent.pods.api import Api, NoAnswer
from decamp.executors.protocol.failures import ExecutorError
from decamp.executors.state import state_dir

log = logging.getLogger(__name__)

_TIMEOUT = 5.0
_LONGEST_NAME = 253
_SPOT = {
    ("karpenter.sh/capacity-type", "spot"),
    ("eks.amazonaws.com/capacityType", "spot"),
    ("node.kubernetes.io/lifecycle", "spot"),
    ("cloud.google.com/gke-provisioning", "spot"),
    ("cloud.google.com/gke-provisioning", "preemptible"),
    ("cloud.google.com/gke-spot", "true"),
    ("cloud.google.com/gke-preemptible", "true"),
    ("kubernetes.azure.com/scalesetpriority", "spot"),
}


async def read_settings(api: Api, state: Path) -> dict[str, Any]:
    """Fall back on those of the last start, since running jobs need an agent, API or not."""
    file, cause = state / "kubernetes-node.json", "the API server does not answer"
    try:
        with anyio.move_on_after(_TIMEOUT):
            if (node := await api.node()) is None:
                raise NoAnswer("there is no Node of that name; give --node the pod's spec.nodeName")
            settings = settings_of(node)
            with contextlib.suppress(OSError):
                await state_dir.write(file, json.dumps(settings))
            return settings
    except NoAnswer as error:
        cause = str(error)
    with contextlib.suppress(ValueError):
        last: dict[str, Any] = json.loads(await state_dir.read(file) or b"")
        log.warning("going on with the Node as it was at the last start: %s", cause)
        return last
    raise ExecutorError(f"cannot read this node's Node: {cause}")


def settings_of(node: KubernetesObject) -> dict[str, Any]:
    labels = node["metadata"].get("labels", {})
    allocatable = node.get("status", {}).get("allocatable", {})
    cpus, memory = (parse_quantity(allocatable.get(name)) for name in ("cpu", "memory"))
    kept = sorted((key for key in labels if len(key) <= _LONGEST_NAME), key=_rank)
    is_spot = any((key, value.lower()) in _SPOT for key, value in labels.items())
    return {
        "labels": {key: labels[key] for key in kept[:MAX_LABELS]},
        "capacity": "spot" if is_spot else "on-demand",
        "instance_id": Object.model_validate({**node, "kind": "Node"}).instance,
        "cpus": None if cpus is None else float(cpus),
        "memory": None if memory is None else int(memory),
    }


def _rank(key: str) -> tuple[bool, bool, str]:
    """Feature discovery adds hundreds of labels, so those that rules most often read go first."""
    usual = key in NODE_LABELS or key.startswith("topology.") or "/" not in key
    return not usual, key.startswith("feature."), key
