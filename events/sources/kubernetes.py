"""What Kubernetes objects mean: marks on nodes, disrupted pods, and workloads that Kueue evicts."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from pydantic import AliasPath, Field

from decamp.events.kubernetes.names import EVICTIONS
from decamp.events.notices import Notice
from decamp.events.sources import azure
from decamp.events.sources.decoding import (
    Context,
    MaybeTime,
    Payload,
    Undecodable,
    each_of,
    parse_json,
    prose,
    stamp,
    time_if_any,
    withdrawal,
)

JOB_LABEL = "decamp/job"
"""Marks a pod or a workload as a job's, and names the job unless it is empty."""

_GKE_TAINT = "cloud.google.com/impending-node-termination"
_GKE_SPOT = ("cloud.google.com/gke-spot", "cloud.google.com/gke-preemptible")
_TAINTS = {
    "karpenter.sh/disrupted": "node.drain",
    "karpenter.sh/disruption": "node.drain",
    "ToBeDeletedByClusterAutoscaler": "node.drain",
    "aws-node-termination-handler/spot-itn": "spot.reclaim",
    "aws-node-termination-handler/rebalance-recommendation": "spot.rebalance",
    "aws-node-termination-handler/scheduled-maintenance": "node.maintenance",
    "aws-node-termination-handler/asg-lifecycle-termination": "node.drain",
    _GKE_TAINT: "node.maintenance",
    "node.kubernetes.io/out-of-service": "node.lost",
} | {f"aks-node-termination-handler/{event}": kind for event, kind in azure.KINDS.items() if kind}
_CORDON = "node.kubernetes.io/unschedulable"
_UPGRADE = "nvidia.com/gpu-driver-upgrade-state"
_UPGRADING = (
    "cordon-required",
    "wait-for-jobs-required",
    "pod-deletion-required",
    "drain-required",
    "node-maintenance-required",
    "post-maintenance-required",
    "pod-restart-required",
    "validation-required",
    "upgrade-failed",
)
_AKS_CONDITION = re.compile(r"(VMEvent|Preempt(ion)?|Reboot|Redeploy|Terminate)Scheduled")
_AKS_EVENT = re.compile("|".join(azure.KINDS))
_AKS_TIME = re.compile(r"\d{1,2} \w{3} \d{4} [\d:]{8} GMT|\d{4}-\d\d-\d\dT[\d:.]+Z")


class _Taint(Payload):
    key: str = ""
    value: str = ""
    added: MaybeTime = Field(None, alias="timeAdded")


class _Condition(Payload):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    since: MaybeTime = Field(None, alias="lastTransitionTime")


class _Owner(Payload):
    name: str


class _Metadata(Payload):
    name: str
    uid: str = ""
    labels: dict[str, str] = Field(default_factory=dict)
    owners: list[_Owner] = Field(default_factory=list, alias="ownerReferences")
    deleted: MaybeTime = Field(None, alias="deletionTimestamp")


class _PodSet(Payload):
    labels: dict[str, str] | None = Field(
        None, validation_alias=AliasPath("template", "metadata", "labels")
    )


class _Spec(Payload):
    provider_id: str = Field("", alias="providerID")
    unschedulable: bool = False
    taints: list[_Taint] = Field(default_factory=list)
    node: str = Field("", alias="nodeName")
    pod_sets: list[_PodSet] = Field(default_factory=list, alias="podSets")


class _Status(Payload):
    phase: str = ""
    conditions: list[_Condition] = Field(default_factory=list)


class Object(Payload):
    """A node, a pod or a workload, with the fields that matter in any of them."""

    kind: str
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()

    @property
    def identity(self) -> str:
        return f"{self.kind}/{self.metadata.uid or self.metadata.name}"

    @property
    def job_label(self) -> str | None:
        labelled = (self.metadata.labels, *(each.labels or {} for each in self.spec.pod_sets))
        return next((labels[JOB_LABEL] for labels in labelled if JOB_LABEL in labels), None)

    @property
    def instance(self) -> str | None:
        """A node's provider id, as the machine's own metadata service would give it."""
        *_, group, _, last = ["", "", *self.spec.provider_id.split("/")]
        in_scale_set = "/virtualmachinescalesets/" in self.spec.provider_id.lower()
        return f"{group}_{last}" if in_scale_set else last or None

    @property
    def finished(self) -> bool:
        ended = self.status.phase in ("Succeeded", "Failed")
        return ended or any(each.type == "Finished" for each in self.conditions())

    def conditions(self) -> Iterator[_Condition]:
        return (each for each in self.status.conditions if each.status == "True")


def decode(payload: bytes, context: Context) -> Iterator[Notice]:
    """A watch event, an object, or a list of objects."""
    match parse_json(payload):
        case {"type": "BOOKMARK" | "ERROR"}:
            return
        case {"type": "DELETED", "object": {"kind": "Node"} as item}:
            ended = (each for each in _decode_item(item, context) if not is_carried_out(each))
            yield from map(withdrawal, ended)
        case {"type": str(), "object": item}:
            yield from _decode_item(item, context)
        case {"kind": str(kind), "items": list(items)}:
            yield from each_of(items, lambda it: _decode_item(it, context, kind[: -len("List")]))
        case item:
            yield from _decode_item(item, context)


def decode_object(it: Object, context: Context) -> Iterator[Notice]:
    if it.kind == "Node":
        yield from _node(it, context)
    elif not it.finished:
        yield from _eviction(it, context)


def is_carried_out(notice: Notice) -> bool:
    """Whether deleting the object fulfils the notice, which must then stay for jobs to recover."""
    return notice.kind in ("spot.reclaim", "job.preempt")


def _decode_item(item: Any, context: Context, kind: str = "") -> Iterator[Notice]:
    if not (isinstance(item, dict) and (kind := item.get("kind") or kind)):
        raise Undecodable("not a watch event, nor an object with a 'kind'")
    if kind in ("Node", "Pod", "Workload"):
        yield from decode_object(Object.model_validate(item | {"kind": kind}), context)


def _node(node: Object, context: Context) -> list[Notice]:
    def notice(kind: str, mark: str, reason: str, deadline: datetime | None = None) -> Notice:
        return Notice(
            kind=kind,
            node=node.metadata.name,
            instance=node.instance,
            deadline=deadline,
            id=f"{node.identity}/{mark}",
            reason=prose(reason),
            labels={EVICTIONS: "follow"} if kind == "node.drain" else {},
        )

    labels, notices = node.metadata.labels, []
    spot = any(labels.get(label) == "true" for label in _GKE_SPOT)
    for taint in node.spec.taints:
        if kind := "spot.reclaim" if spot and taint.key == _GKE_TAINT else _TAINTS.get(taint.key):
            mark = f"{taint.key}={taint.value}{stamp(taint.added)}"
            notices.append(notice(kind, mark, f"the node has the taint {taint.key}"))
    for condition, kind, deadline in _aks_events(node, context):
        mark = f"{condition.type}/{kind}{stamp(condition.since)}"
        notices.append(notice(kind, mark, f"{condition.type}: {condition.message}", deadline))
    if (upgrade := labels.get(_UPGRADE)) in _UPGRADING:
        notices.append(notice("driver.upgrade", _UPGRADE, f"the GPU Operator is at {upgrade}"))

    # Each of those comes with a cordon, which then needs no notice of its own.
    cordoned = node.spec.unschedulable or any(each.key == _CORDON for each in node.spec.taints)
    explained = upgrade == "uncordon-required" or any(map(_empties_now, notices))
    if cordoned and not explained:
        notices.append(notice("node.drain", "cordon", "Kubernetes has cordoned the node"))
    return notices


def _empties_now(notice: Notice) -> bool:
    """Whether the notice empties the node now. One due in days must not hide today's cordon."""
    return notice.kind == "spot.reclaim" or not (notice.kind == "spot.rebalance" or notice.deadline)


def _aks_events(
    node: Object, context: Context
) -> Iterator[tuple[_Condition, str, datetime | None]]:
    for condition in node.conditions():
        event = _AKS_EVENT.search(f"{condition.type} {condition.message}".lower())
        if _AKS_CONDITION.fullmatch(condition.type) and event and (kind := azure.KINDS[event[0]]):
            found = _AKS_TIME.search(condition.message)
            deadline = time_if_any(found and found[0])
            if not (deadline and context.is_over(deadline, None)):
                yield condition, kind, deadline


def _eviction(it: Object, context: Context) -> Iterator[Notice]:
    is_pod = it.kind == "Pod"
    signs = ("DisruptionTarget", "TerminationTarget") if is_pod else ("Evicted",)
    sign = next((each for each in it.conditions() if each.type in signs), None)
    deadline = it.metadata.deleted if is_pod else None
    if sign is None or context.is_past(deadline or sign.since or context.at):
        return
    named = it.metadata if is_pod else next(iter(it.metadata.owners), it.metadata)
    yield Notice(
        kind="job.preempt",
        job=it.job_label or named.name,
        node=it.spec.node or None,
        deadline=deadline,
        # A pod is disrupted only once, but a workload is admitted again.
        id=f"{it.identity}/evicted{stamp(None if is_pod else sign.since)}",
        reason=prose(f"{it.kind} {it.metadata.name}", sign.reason, sign.message),
        labels={"reason": prose(sign.reason)},
    )
