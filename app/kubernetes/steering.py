"""What changes in a pod as its gate is removed: where it may go, and which image it runs."""

import copy
import hashlib
from typing import Any

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.pods import Steering
from decamp.kubernetes import groups, pods
from decamp.kubernetes.pods import dig

ANYWHERE = Steering()
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")


def node_label(node: str) -> str:
    """A node's name may be too long for a label."""
    return node if len(node) <= 63 else hashlib.sha256(node.encode()).hexdigest()[:32]


def released(
    given: KubernetesObject, start: names.Start, steering: Steering = ANYWHERE, digest: str = ""
) -> dict[str, Any]:
    """A copy that has this `start`, and has lost our gate. Only a gated pod can be steered."""
    pod = copy.deepcopy(dict(given))
    spec, annotations = pod["spec"], pod["metadata"].setdefault("annotations", {})
    annotations[names.START] = start
    if not pods.is_gated(pod):
        return pod
    spec["schedulingGates"].remove({"name": names.GATE})
    container = pods.saved_container(pod)
    if digest and "@" not in container["image"] and container.get("imagePullPolicy") != "Never":
        container["image"] += f"@{digest}"
        annotations[names.PINNED] = digest
    if required := _requirements(steering):
        annotations[names.STEERED] = "true"
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        selector = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        if not (terms := selector.get("nodeSelectorTerms")):
            selector["nodeSelectorTerms"] = [{"matchExpressions": required}]
        # Terms are alternatives, so each is narrowed. An empty one matches nothing, and stays so.
        for term in filter(None, terms or ()):
            term.setdefault("matchExpressions", []).extend(required)
    return pod


def _requirements(steering: Steering) -> list[dict[str, Any]]:
    wanted = [(key, "In", values) for key, values in sorted(steering.labels.items())]
    wanted.append((names.NODE, "NotIn", tuple(map(node_label, steering.avoid))))
    return [
        {"key": key, "operator": operator, "values": sorted(values)}
        for key, operator, values in wanted
        if values
    ]


def digest_of(pod: KubernetesObject) -> str:
    """The digest by which another node could pull the image that a pod runs, if there is one."""
    repository, _, digest = pods.container_status(pod).get("imageID", "").partition("@")
    path, _, last = groups.own_image(pod).partition("@")[0].rpartition("/")
    named = f"{path}/{last.partition(':')[0]}".lstrip("/")
    # An image that was loaded onto its node has a digest under another name, or none.
    return digest if f"/{repository}".endswith(f"/{named.removeprefix('docker.io/')}") else ""


def unpinned(given: KubernetesObject) -> KubernetesObject:
    """The pod, or a copy with its own image again if the pinned one cannot be pulled."""
    if dig(pods.container_status(given), "state", "waiting", "reason") not in _PULL_FAILURES:
        return given
    pod = copy.deepcopy(dict(given))
    pods.saved_container(pod)["image"] = groups.own_image(pod)
    return pod
