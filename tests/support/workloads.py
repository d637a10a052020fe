"""Kubernetes objects as a user writes them. They meet the `restricted` standard."""

import copy

RESCUE = {"decamp/rescue": "true"}
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


def container(name="main", **fields):
    usual = {"image": "example.test/train:1", "command": ["train"], "securityContext": _RESTRICTED}
    return {key: it for key, it in copy.deepcopy({"name": name} | usual | fields).items() if it}


def template(labels=RESCUE, **spec):
    return {"metadata": {"labels": dict(labels)}, "spec": {"containers": [container()]} | spec}


def job(name="train", pod=None, **spec):
    pod = pod or template()
    pod["spec"].setdefault("restartPolicy", "Never")
    return {"metadata": {"name": name}, "spec": {"backoffLimit": 0, "template": pod} | spec}


def replicas(name="serve", count=1, pod=None):
    """A Deployment, a ReplicaSet or a StatefulSet."""
    pod = pod or template()
    pod["metadata"]["labels"]["app"] = name
    spec = {"replicas": count, "selector": {"matchLabels": {"app": name}}, "template": pod}
    return {"metadata": {"name": name}, "spec": spec}


def owned_pod(kind="Job", owner="train", uid="u1", name="train-0", **spec):
    version = "batch/v1" if kind == "Job" else "apps/v1"
    reference = {"apiVersion": version, "kind": kind, "name": owner, "uid": uid, "controller": True}
    pod = template(**spec)
    pod["metadata"] |= {"name": name, "namespace": "ml", "ownerReferences": [reference]}
    return pod
