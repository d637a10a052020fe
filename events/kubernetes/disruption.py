"""Tells a pod that is being taken away, and is to be saved, from one that is no longer wanted."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

KubernetesObject = Mapping[str, Any]

BY_KUBELET = "TerminationByKubelet"
_PRESSURES = ("MemoryPressure", "DiskPressure", "PIDPressure")


def disruption(pod: KubernetesObject, owner: KubernetesObject | None) -> str | None:
    """Return why a pod that is ending was taken away, or None after a plain delete or a rollout."""
    for condition in pod.get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("DisruptionTarget", "True"):
            return str(condition.get("reason") or condition["type"])
    # Kueue preempts a Job by suspending it, and its pods are then deleted with no condition.
    if owner and owner.get("spec", {}).get("suspend"):
        return "JobSuspended"
    return None


def disruption_by_kubelet(
    pod: KubernetesObject, container: str, node: KubernetesObject, now: datetime
) -> str | None:
    """Return why the kubelet has signalled a running container, if it is taking the pod away.

    The kubelet keeps its `DisruptionTarget` from the API until all containers have ended. At the
    signal, such a pod therefore looks just like one that has failed a probe.
    """
    spec, status = pod["spec"], pod.get("status", {})
    if "deletionTimestamp" in pod["metadata"] or _is_overdue(pod, now):
        return None
    conditions = node.get("status", {}).get("conditions", ())
    if any("node is shutting down" in each.get("message", "") for each in conditions):
        return "NodeShutdown"
    if any(each["type"] in _PRESSURES and each["status"] == "True" for each in conditions):
        return BY_KUBELET
    # That leaves a probe, or making room for a critical pod. A job that hangs must not be kept.
    statuses = status.get("containerStatuses", ())
    started = any(each["name"] == container and each.get("started") for each in statuses)
    probed = any(
        each["name"] == container and "livenessProbe" in each for each in spec["containers"]
    )
    return BY_KUBELET if started and not probed else None


def _is_overdue(pod: KubernetesObject, now: datetime) -> bool:
    seconds, start = (
        pod["spec"].get("activeDeadlineSeconds"),
        pod.get("status", {}).get("startTime"),
    )
    return bool(seconds and start and now >= datetime.fromisoformat(start) + timedelta(0, seconds))
