"""Keeps a rescued pod out of its Job's count, and so out of the Job's back-off.

A Job backs off even after a failure that its policy ignores, but it never looks at a pod that has
lost its tracking finalizer. Kubernetes does not promise that. Without it a rescue is only slower.
"""

from decamp.events.kubernetes.disruption import KubernetesObject, disruption
from decamp.kubernetes import pods
from decamp.kubernetes.mutation import disruption_rule
from decamp.kubernetes.pods import dig

TRACKING = "batch.kubernetes.io/job-tracking"
REPLACED = "ReplacedByDecamp"
"""The reason of the `DisruptionTarget` on a pod that decamp deletes."""
_RESCUED = 75
_BY_SIGNAL = (0, 137, 143)


def may_go_uncounted(pod: KubernetesObject, job: KubernetesObject | None, stopped: bool) -> bool:
    """`stopped` says that the engine has the pod's work, and that it runs there no more."""
    reason = disruption(pod, None)
    if not (job and reason and TRACKING in pod["metadata"].get("finalizers", ())):
        return False
    if pods.is_active(pod) or dig(pod, "status", "phase") == "Succeeded":
        return False
    if (disruption_rule(job) or {"action": "Ignore"})["action"] != "Ignore":
        return False
    # The next pod of an index inherits this count from the last one that is tracked.
    if pods.annotation(pod, "batch.kubernetes.io/job-index-failure-count") not in (None, "0"):
        return False
    codes = {
        each["name"]: code
        for each in dig(pod, "status", "containerStatuses") or ()
        if (code := dig(each, "state", "terminated", "exitCode")) is not None
    }
    own = codes.pop(pods.saved_container(pod)["name"], None)
    if any(code not in _BY_SIGNAL for code in codes.values()):
        return False
    if own is not None:
        return bool(own == _RESCUED)
    # With no launcher, an exit with 0 on its stop signal would complete the Job.
    waits = dig(job, "spec", "podReplacementPolicy") == "Failed"
    return stopped or reason == REPLACED or (waits and not pods.has_launcher(pod))
