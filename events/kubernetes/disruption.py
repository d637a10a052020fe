"""Tells a pod that is being taken away, and is to be saved, from one that is no longer wanted."""

from collections.abc import Mapping
from typing import Any

KubernetesObject = Mapping[str, Any]


def disruption(pod: KubernetesObject, owner: KubernetesObject | None) -> str | None:
    """Return why a pod that is ending was taken away, or None after a plain delete or a rollout."""
    for condition in pod.get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("DisruptionTarget", "True"):
            return str(condition.get("reason") or condition["type"])
    # Kueue preempts a Job by suspending it, and its pods are then deleted with no condition.
    if owner and owner.get("spec", {}).get("suspend"):
        return "JobSuspended"
    return None
