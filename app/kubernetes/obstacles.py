"""Why a pod cannot be protected. Each message names the cause and the fix."""

import re
from typing import NamedTuple

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.kubernetes import pods
from decamp.kubernetes.pods import dig

_SANDBOXES = re.compile(r"runsc|gvisor|kata|firecracker|wasm|^spin|runhcs")


class Obstacle(NamedTuple):
    reason: str
    message: str


NO_OWNER = Obstacle(
    "NoOwner",
    "no Job, Deployment or StatefulSet owns it, so no pod would follow it; run it under one",
)
WRONG_OWNER = Obstacle(
    "WrongOwner",
    "the owner that it names does not exist or does not select it; let the owner make the pod",
)
NO_LAUNCHER = Obstacle(
    "NoLauncher",
    "it was made before it was labelled, or while decamp's webhook did not answer; "
    "the pod that follows it will be protected",
)
NO_AGENT = Obstacle(
    "NoAgent",
    "no agent of decamp told its launcher the image's entry point; "
    "see that the agent runs on every node, or give the container a `command`",
)
TOLD_UNPROTECTED = Obstacle(
    "Released",
    f"it has {names.START}=unprotected; the pod that follows it will be protected",
)
UNINSTALLED = Obstacle("Uninstalled", "decamp was uninstalled; install it and replace the pod")


def in_template(template: KubernetesObject, runtime_handler: str) -> Obstacle | None:
    """For a pod that has not been scheduled, or for an owner's template."""
    if template["spec"].get("nodeName"):
        return Obstacle(
            "NodeName", "`nodeName` ties it to one node; use a nodeSelector or a node affinity"
        )
    return in_pod(template, runtime_handler)


def in_pod(pod: KubernetesObject, runtime_handler: str) -> Obstacle | None:
    spec, container = pod["spec"], pods.saved_container(pod)
    name, named = container["name"], pods.annotation(pod, names.CONTAINER)
    systems = dig(spec, "os", "name"), dig(spec, "nodeSelector", "kubernetes.io/os")
    checks = {
        "NoSuchContainer": (
            named not in (None, name),
            f"{names.CONTAINER} names {(named or '')[:63]!r}, which is not one of its containers; "
            "correct or remove it",
        ),
        "Terminal": (
            container.get("tty"),
            f"container {name} has `tty: true`, and a terminal cannot be saved; remove that",
        ),
        "SharedProcesses": (
            spec.get("shareProcessNamespace"),
            "`shareProcessNamespace` lets other containers take its process ids; remove that",
        ),
        "HostPID": (
            spec.get("hostPID"),
            "with `hostPID` its process ids may be taken on the next node; remove that",
        ),
        "UserNamespace": (
            spec.get("hostUsers") is False,
            "with `hostUsers: false` each pod has other user ids; remove that",
        ),
        "Sandboxed": (
            _SANDBOXES.search(runtime_handler),
            f"RuntimeClass {spec.get('runtimeClassName')} hides its processes from the node; "
            "use one that runs them with runc or crun",
        ),
        "Windows": ("windows" in systems, "only Linux containers can be saved; run it on Linux"),
        "NameTaken": (
            not pods.has_launcher(pod) and _uses_our_names(spec, container),
            f"it has a container or a volume named {names.VOLUME} or {names.INFO_VOLUME}, "
            f"or a mount at {names.HOME}; rename that",
        ),
    }
    return next((Obstacle(why, words) for why, (met, words) in checks.items() if met), None)


def _uses_our_names(spec: KubernetesObject, container: KubernetesObject) -> bool:
    volumes = {each.get("name") for each in spec.get("volumes") or ()}
    containers = {each["name"] for each in (*spec["containers"], *spec.get("initContainers", ()))}
    mounts = {each.get("mountPath") for each in container.get("volumeMounts") or ()}
    return bool(
        volumes & {names.VOLUME, names.INFO_VOLUME}
        or names.VOLUME in containers
        or mounts & {str(names.HOME), str(names.INFO)}
    )
