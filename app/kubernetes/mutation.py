"""What the webhook changes in a pod and in a Job. Each function returns a changed copy."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.kubernetes import pods
from decamp.kubernetes.pods import dig

LAUNCHER_WAIT = 15
"""Within these seconds a launcher with no checkpoint to wait for has started its command."""
_NEVER = 2**31 - 1
_NOBODY = 65532
_MOST_RULES = 20
_SAFE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


@dataclass(frozen=True)
class Injection:
    image: str
    pull_policy: str = "IfNotPresent"
    grace: int = 120


def mutate_pod(given: KubernetesObject, injection: Injection) -> dict[str, Any]:
    pod = copy.deepcopy(dict(given))
    if pods.has_launcher(pod):
        return pod
    spec, container = pod["spec"], pods.saved_container(pod)
    pod["metadata"].setdefault("labels", {})[names.MANAGED] = "true"
    annotations = pod["metadata"].setdefault("annotations", {})
    annotations |= {names.CONTAINER: container["name"], names.START: "soon"}
    # The cluster autoscaler would otherwise keep a node for the sake of our emptyDir.
    annotations[_SAFE_VOLUMES] = f"{annotations.get(_SAFE_VOLUMES, '')},{names.VOLUME}".lstrip(",")

    start = {"path": "start", "fieldRef": {"fieldPath": f"metadata.annotations['{names.START}']"}}
    info = [start]
    if pods.controller_of(pod).get("kind") == "Job":
        # With `podReplacementPolicy: Failed`, a deleted pod that exits with 0 would complete its
        # Job. The launcher prevents that if this file exists.
        info.append({"path": "job", "fieldRef": {"fieldPath": "metadata.name"}})
    spec.setdefault("volumes", []).extend(
        [
            {"name": names.VOLUME, "emptyDir": {}},
            {"name": names.INFO_VOLUME, "downwardAPI": {"items": info}},
        ]
    )
    container.setdefault("volumeMounts", []).extend(
        {"name": name, "mountPath": str(path), "readOnly": True}
        for name, path in ((names.VOLUME, names.HOME), (names.INFO_VOLUME, names.INFO))
    )
    # First, because what follows a sidecar is charged on top of that sidecar.
    spec.setdefault("initContainers", []).insert(0, _installer(spec, container, injection))
    command = container.get("command")
    container["command"] = [*pods.RUN_COMMAND, *command] if command else [*pods.RUN_ENTRYPOINT]
    if not command:
        folder = names.IMAGE_FOLDER
        mount = {"name": names.VOLUME, "mountPath": str(folder), "subPath": folder.name}
        container["volumeMounts"].append(mount)
    _adapt_probes(container, annotations)
    grace = spec.get("terminationGracePeriodSeconds", 30)
    spec["terminationGracePeriodSeconds"] = max(grace, injection.grace)
    if probe := container.get("livenessProbe"):
        _allow_for_saves(probe, spec["terminationGracePeriodSeconds"])
    if not pods.is_gated(pod):
        spec.setdefault("schedulingGates", []).append({"name": names.GATE})
    return pod


def _installer(
    spec: KubernetesObject, container: KubernetesObject, injection: Injection
) -> dict[str, Any]:
    """An init container that asks for the saved container's own processor, memory and disk.

    A pod is charged the larger of the two, so its quota, its QoS class and what a LimitRange makes
    of it stay as they were.
    """
    resources = {
        side: {key: asked[key] for key in ("cpu", "memory", "ephemeral-storage") if key in asked}
        for side in ("requests", "limits")
        if (asked := dig(container, "resources", side))
    }
    users = (dig(each, "securityContext", "runAsUser") for each in (container, spec))
    return {
        "name": names.VOLUME,
        "image": injection.image,
        "imagePullPolicy": injection.pull_policy,
        "command": [pods.INSTALLER, "install", str(names.HOME)],
        "resources": resources,
        "volumeMounts": [{"name": names.VOLUME, "mountPath": str(names.HOME)}],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": next(filter(None, users), _NOBODY),
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _adapt_probes(container: dict[str, Any], annotations: dict[str, str]) -> None:
    """Make the startup probe wait without limit. The kubelet runs no other until it passes."""
    if probe := container.get("startupProbe"):
        # The controller enforces this instead, from the moment that the job runs.
        tries = probe.get("periodSeconds", 10) * probe.get("failureThreshold", 3)
        annotations[names.STARTUP_LIMIT] = str(probe.get("initialDelaySeconds", 0) + tries)
        if "exec" in probe:  # Unlike a connection, a command may succeed with no job there.
            probe["exec"]["command"] = [*pods.STARTED, "--", *probe["exec"].get("command", ())]
    else:
        probe = {"exec": {"command": [*pods.STARTED]}, "periodSeconds": 2, "timeoutSeconds": 10}
        container["startupProbe"] = probe
        if dig(container, "livenessProbe", "initialDelaySeconds"):
            container["livenessProbe"]["initialDelaySeconds"] += LAUNCHER_WAIT
    probe["failureThreshold"] = _NEVER


def _allow_for_saves(probe: dict[str, Any], seconds: int) -> None:
    """Keep a liveness probe from ending a job that a save has stopped for this long."""
    tries = probe.get("failureThreshold") or 3
    if "exec" in probe:  # A command may fail at once, as one that looks at a heartbeat does.
        tries += math.ceil(seconds / (probe.get("periodSeconds") or 10))
        probe["failureThreshold"] = min(tries, _NEVER)
    else:  # A request only waits, so one that is refused or fails counts as soon as it did.
        timeout = (probe.get("timeoutSeconds") or 1) + math.ceil(seconds / tries)
        probe["timeoutSeconds"] = min(timeout, _NEVER)


def disruption_rule(job: KubernetesObject) -> KubernetesObject | None:
    """The first rule of a Job's failure policy that is about disruptions."""
    for rule in dig(job, "spec", "podFailurePolicy", "rules") or ():
        if any(each.get("type") == "DisruptionTarget" for each in rule.get("onPodConditions", ())):
            return dict(rule)
    return None


def mutate_job(given: KubernetesObject) -> dict[str, Any]:
    job = copy.deepcopy(dict(given))
    spec = job["spec"]
    if pods.label(job, names.RESCUE) == "true":
        labels = spec["template"].setdefault("metadata", {}).setdefault("labels", {})
        labels.setdefault(names.RESCUE, "true")
    # Without this, a pod counts as failed as soon as it is deleted.
    spec["podReplacementPolicy"] = "Failed"
    if spec["template"]["spec"].get("restartPolicy") == "Never" and not disruption_rule(job):
        rules = spec.setdefault("podFailurePolicy", {}).setdefault("rules", [])
        if len(rules) < _MOST_RULES:
            # First, or a rule about exit codes would take the launcher's 75 for the job's.
            conditions = [{"type": "DisruptionTarget", "status": "True"}]
            rules.insert(0, {"action": "Ignore", "onPodConditions": conditions})
    return job


def counts_rescues(owner: KubernetesObject) -> bool:
    """Whether this is a Job that has missed `mutate_job`."""
    return bool(dig(owner, "spec", "podReplacementPolicy") == "TerminatingOrFailed")
