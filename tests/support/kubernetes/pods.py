"""Pods that meet the `restricted` standard, and a way to run one to its end."""

import time


def restricted(name, image, *arguments, node=None, **container):
    """A pod whose one container gives these arguments to the image's entry point."""
    security = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    main = {"name": "main", "image": image, "args": list(arguments), "securityContext": security}
    spec = {"containers": [main | container], "restartPolicy": "Never"}
    if node:
        spec["nodeSelector"] = {"kubernetes.io/hostname": node}
    metadata = {"name": name, "labels": {"app": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def output_of(cluster, name, namespace="default", timeout=90):
    """Wait for a pod to end, and return its log. It must succeed."""
    give_up = time.monotonic() + timeout
    while (phase := cluster.get("pod", name, namespace)["status"]["phase"]) != "Succeeded":
        assert phase != "Failed", cluster.logs(name, namespace=namespace)
        assert time.monotonic() < give_up, f"{name} is still {phase}"
        time.sleep(0.5)
    return cluster.logs(name, namespace=namespace)
