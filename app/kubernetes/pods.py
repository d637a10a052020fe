"""Reads pods as the API server gives them."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject

INSTALLER = "decamp-launcher"
LAUNCHER = str(names.LAUNCHER)
RUN_COMMAND = [LAUNCHER, "run", "--"]
RUN_ENTRYPOINT = [LAUNCHER, "run", "--entrypoint", "--"]
STARTED = [LAUNCHER, "started"]
OWNERS = {"Job": "batch/v1", "ReplicaSet": "apps/v1", "StatefulSet": "apps/v1"}
_GPU = "nvidia.com/gpu"
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
"""Every real owner's name and UID is like this. The API server lets a reference hold any text."""


def dig(value: Any, *keys: str) -> Any:
    """The value at a path of keys, or None."""
    for key in keys:
        value = value.get(key) if value else None
    return value


def label(it: KubernetesObject, name: str) -> str | None:
    value: str | None = dig(it, "metadata", "labels", name)
    return value


def annotation(it: KubernetesObject, name: str) -> str | None:
    value: str | None = dig(it, "metadata", "annotations", name)
    return value


def uid(it: KubernetesObject) -> str:
    return str(it["metadata"]["uid"])


def full_name(it: KubernetesObject) -> str:
    return f"{it['metadata']['namespace']}/{it['metadata']['name']}"


def instant(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def created(it: KubernetesObject) -> float:
    return instant(it["metadata"]["creationTimestamp"])


def condition(it: KubernetesObject, kind: str) -> KubernetesObject:
    return next(
        (each for each in dig(it, "status", "conditions") or () if each["type"] == kind), {}
    )


def controller_of(it: KubernetesObject) -> KubernetesObject:
    references = dig(it, "metadata", "ownerReferences") or ()
    return next((each for each in references if each.get("controller")), {})


def owner_reference(pod: KubernetesObject) -> KubernetesObject | None:
    """The pod's owner, if it is of a kind that replaces its pods."""
    reference = controller_of(pod)
    known = reference and OWNERS.get(reference["kind"]) == reference["apiVersion"]
    possible = known and all(_NAME.fullmatch(reference.get(key, "")) for key in ("name", "uid"))
    return reference if possible else None


def index(pod: KubernetesObject) -> str:
    if controller_of(pod).get("kind") == "StatefulSet":
        return str(pod["metadata"].get("name", "").rpartition("-")[2])
    return annotation(pod, "batch.kubernetes.io/job-completion-index") or ""


def gpus(container: KubernetesObject) -> int:
    count = str(dig(container, "resources", "limits", _GPU) or 0)
    return int(count) if count.isdecimal() else 0


def saved_container(pod: KubernetesObject) -> dict[str, Any]:
    containers: list[dict[str, Any]] = pod["spec"]["containers"]
    for key in (names.CONTAINER, "kubectl.kubernetes.io/default-container"):
        for container in containers:
            if container["name"] == annotation(pod, key):
                return container
    return next(filter(gpus, containers), containers[0])


def container_status(pod: KubernetesObject) -> KubernetesObject:
    name, statuses = saved_container(pod)["name"], dig(pod, "status", "containerStatuses") or ()
    return next((each for each in statuses if each["name"] == name), {})


def running_since(pod: KubernetesObject) -> float | None:
    started = dig(container_status(pod), "state", "running", "startedAt")
    return instant(started) if started else None


def _launcher_words(command: list[str]) -> slice:
    """Where the launcher is in a command. A later webhook may have put its own wrapper first."""
    if LAUNCHER in command:
        at = command.index(LAUNCHER)
        for words in (RUN_COMMAND, RUN_ENTRYPOINT):
            if command[at : at + len(words)] == words:
                return slice(at, at + len(words))
    return slice(0, 0)


def own_command(container: KubernetesObject) -> list[str]:
    command = list(container.get("command") or ())
    del command[_launcher_words(command)]
    return command


def needs_entrypoint(pod: KubernetesObject) -> bool:
    container = saved_container(pod)
    words = [*(container.get("command") or ()), *(container.get("args") or ())]
    return words[_launcher_words(words)] == RUN_ENTRYPOINT


def has_launcher(pod: KubernetesObject) -> bool:
    """Judged by the spec, since anyone may copy or remove a label."""
    containers = pod["spec"].get("initContainers") or ()
    return any(dig(each, "command") and each["command"][0] == INSTALLER for each in containers)


def is_managed(pod: KubernetesObject) -> bool:
    return has_launcher(pod) and annotation(pod, names.START) != "unprotected"


def is_gated(pod: KubernetesObject) -> bool:
    return {"name": names.GATE} in (pod["spec"].get("schedulingGates") or ())


def is_deleting(it: KubernetesObject) -> bool:
    return bool(it["metadata"].get("deletionTimestamp"))


def has_ended(pod: KubernetesObject) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def is_active(pod: KubernetesObject) -> bool:
    return not (is_deleting(pod) or has_ended(pod))


def wants_fresh(pod: KubernetesObject) -> bool:
    return annotation(pod, names.FRESH) not in (None, "false")


def matches(selector: KubernetesObject, labels: Mapping[str, str]) -> bool:
    def holds(term: KubernetesObject) -> bool:
        listed = labels.get(term["key"]) in (term.get("values") or ())
        present = term["key"] in labels
        outcomes = {"In": listed, "NotIn": not listed, "Exists": present}
        return outcomes.get(term["operator"], not present)

    equal = (selector.get("matchLabels") or {}).items() <= labels.items()
    return equal and all(map(holds, selector.get("matchExpressions") or ()))
