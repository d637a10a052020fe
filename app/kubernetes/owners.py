"""What a pod's owner says: whether the pod is its own, and whether it will make another."""

from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.pods import PodGroup
from decamp.kubernetes import pods
from decamp.kubernetes.api import Cluster
from decamp.kubernetes.pods import dig

_FINISHED = ("Complete", "Failed", "FailureTarget", "SuccessCriteriaMet")


async def fetch(cluster: Cluster, group: PodGroup) -> KubernetesObject | None:
    owner = await cluster.get(group.owner_kind, group.owner, group.namespace)
    return owner if owner and pods.uid(owner) == group.owner_uid else None


def owns(owner: KubernetesObject | None, pod: KubernetesObject) -> bool:
    """Whether the real owner agrees with a reference, which anyone who makes a pod can write."""
    selector, reference = dig(owner, "spec", "selector"), pods.controller_of(pod)
    if reference.get("kind") == "StatefulSet" and not _has_members_name(pod, reference["name"]):
        return False
    return bool(
        owner
        and selector
        and reference.get("uid") == pods.uid(owner)
        and pod["metadata"]["namespace"] == owner["metadata"]["namespace"]
        and pods.matches(selector, dig(pod, "metadata", "labels") or {})
    )


def awaited(
    group: PodGroup, owner: KubernetesObject | None, active: int, superseded: bool = False
) -> int | None:
    """How many more pods the owner will make for a group that has `active` ones.

    `superseded` says that a pod of another group now has the group's index.
    """
    if owner is None or pods.is_deleting(owner):
        return 0
    spec = owner["spec"]
    if group.owner_kind == "ReplicaSet":
        return max(int(spec.get("replicas", 1)) - active, 0)
    if group.owner_kind == "StatefulSet":
        first = dig(spec, "ordinals", "start") or 0
        wanted = _within(group.index, first, first + spec.get("replicas", 1) - 1)
        return int(wanted and not superseded and not active)
    if any(pods.condition(owner, each).get("status") == "True" for each in _FINISHED):
        return 0
    if spec.get("suspend") or not group.index:
        # The Job's counts and our view of its pods are of different moments, and too low a number
        # would end a job that a later pod could have taken.
        return None
    done = ",".join(
        dig(owner, "status", key) or "" for key in ("completedIndexes", "failedIndexes")
    )
    spans = [each.split("-") for each in done.split(",") if each]
    if any(_within(group.index, int(span[0]), int(span[-1])) for span in spans):
        return 0
    return int(_within(group.index, 0, spec.get("completions", 0) - 1) and not active)


def _has_members_name(pod: KubernetesObject, stateful_set: str) -> bool:
    return bool(pod["metadata"]["name"] == f"{stateful_set}-{pods.index(pod)}")


def _within(index: str, first: int, last: int) -> bool:
    return index.isdecimal() and first <= int(index) <= last
