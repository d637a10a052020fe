"""Which pods may stand in for one another, and how the engine is told of them."""

import hashlib
import itertools
import json

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject, disruption
from decamp.events.model import JobSpec, Owner
from decamp.events.pods import Pod, PodGroup
from decamp.events.values import MAX_LABELS
from decamp.kubernetes import pods
from decamp.kubernetes.pods import dig

_ROOT = Owner(uid=0, gid=0)
_LONGEST_NAME = 230
"""Leaves room for the index, and for the number that tells replicas apart."""
_OF_ONE_POD = ("controller-uid", "pod-template-hash", "controller-revision-hash", names.MANAGED)


def own_image(pod: KubernetesObject) -> str:
    """The saved container's image, as it was named before any pinning."""
    pinned = pods.annotation(pod, names.PINNED)
    return str(pods.saved_container(pod).get("image", "")).removesuffix(f"@{pinned}")


def group_of(pod: KubernetesObject) -> PodGroup | None:
    """The same with the launcher as without. None if the pod names no suitable owner."""
    if not (owner := pods.owner_reference(pod)):
        return None
    spec, container = pod["spec"], pods.saved_container(pod)
    identity = (
        pod["metadata"]["namespace"],
        (owner["kind"], owner["name"], owner["uid"]),
        pods.index(pod),
        pods.label(pod, "controller-revision-hash") or pods.label(pod, "pod-template-hash"),
        spec.get("serviceAccountName") or "default",
        [each.get("securityContext") or {} for each in (spec, container)],
        [bool(spec.get(key)) for key in ("hostNetwork", "hostIPC", "hostPID")],
        container["name"],
        own_image(pod),
        pods.own_command(container),
        container.get("args") or [],
    )
    return PodGroup(
        id=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32],
        namespace=pod["metadata"]["namespace"],
        owner_kind=owner["kind"],
        owner=owner["name"],
        owner_uid=owner["uid"],
        index=pods.index(pod),
        container=container["name"],
    )


def job_spec(
    group: PodGroup, owner: KubernetesObject | None, pod: KubernetesObject | None
) -> JobSpec:
    parent = pods.controller_of(owner or {})
    shown = parent["name"] if parent.get("kind") == "Deployment" else group.owner
    name = f"{group.namespace}/{shown}"[:_LONGEST_NAME] + (group.index and f"-{group.index[:10]}")
    if pod is None:
        return JobSpec(name=name, command=(), owner=_ROOT, pod=group)
    # A user's own labels have no prefix more often than not, and are the last to be left out.
    labels = sorted(
        (dig(pod, "metadata", "labels") or {}).items(), key=lambda it: ("/" in it[0], it[0])
    )
    kept = (it for it in labels if len(it[0]) <= 253 and not it[0].endswith(_OF_ONE_POD))
    return JobSpec(
        name=name,
        command=(),
        owner=_ROOT,
        pod=group,
        labels=dict(itertools.islice(kept, MAX_LABELS)),
        priority=pod["spec"].get("priority", 0),
        gpus=min(pods.gpus(pods.saved_container(pod)), 1024),
        adapters=pods.annotation(pod, names.ADAPTERS) != "false",
        grace=max(pod["spec"].get("terminationGracePeriodSeconds", 30), 0),
    )


def describe(
    pod: KubernetesObject, owner: KubernetesObject | None, now: float, *, exists: bool = True
) -> Pod:
    ended = pods.has_ended(pod) or not exists
    deleted = pods.is_deleting(pod) or not exists
    # The condition alone is no disruption, since the eviction that set it may yet be given up.
    # And a pod that has ended by itself was not taken away by a later suspension.
    reason = disruption(pod, owner if deleted else None) if ended or deleted else None
    since = pods.running_since(pod)
    return Pod(
        uid=pods.uid(pod),
        name=pod["metadata"]["name"],
        node=pod["spec"].get("nodeName"),
        state=(
            "disrupted" if reason
            else "deleted" if deleted
            else "unmanaged" if not pods.is_managed(pod)
            else "gated" if pods.is_gated(pod)
            else "live"
        ),
        ended=ended,
        attempt=pods.container_status(pod).get("restartCount", 0),
        fresh=pods.wants_fresh(pod),
        age=max(now - since, 0) if since else 0,
        reason=reason or "",
    )  # fmt: skip
