"""Installs the Helm chart in a test cluster, with real helm.

with Cluster(images=[images.JOB, images.NATS, images.DECAMP], shared=True) as cluster:
    install_chart(cluster, engine={"replicas": 2})
    decamp(cluster, "status")
"""

import contextlib
import json
import subprocess

from support.kubernetes import images
from support.kubernetes.cluster import SHARED
from support.kubernetes.tools import CHECKOUT

CHART = CHECKOUT / "deploy/helm/decamp"
NAMESPACE = "decamp"
HOME = "node-1"
"""It has all of decamp's pods but the agents, and no test takes it away."""

# Requests become CPU weights, and a node has only as many CPUs to hand out as this machine.
_LITTLE = {"resources": {"requests": {"cpu": "100m", "memory": "32Mi"}}}
_SMALL = {
    "image": dict(zip(("repository", "tag"), images.DECAMP.split(":"), strict=True)),
    "store": {"claim": "store"},
    "nodeSelector": {"kubernetes.io/hostname": HOME},
    "nats": _LITTLE | {"image": images.NATS},
    "engine": _LITTLE | {"replicas": 1},
    "controller": _LITTLE | {"replicas": 1, "webhookTimeoutSeconds": 30},
    "source": _LITTLE,
    "agent": {"resources": {"requests": {"cpu": "300m", "memory": "32Mi"}}},
}
_CLAIMS = ("store", "state-decamp-source-0", *(f"data-decamp-nats-{n}" for n in range(3)))


def install_chart(cluster, *objects, **values):
    """Install or upgrade it, with one replica of each part, and wait until every pod is ready.

    The objects are made first, and keywords are the chart's values. Every volume is a folder in
    `cluster.shared`, named after its claim, so a pod finds it on any node. By default the
    checkpoints are in `store/decamp`.
    """
    assert cluster.shared, "the chart's volumes need Cluster(shared=True)"
    _provide_volumes(cluster)
    for each in objects:
        cluster.apply({"apiVersion": "v1"} | each)
    small = cluster.folder / "small-values.json"
    small.write_text(json.dumps(_SMALL))
    return cluster.helm(
        *("upgrade", "--install", "decamp", CHART, "--namespace", NAMESPACE),
        *("--values", small, "--values=-", "--wait", "--timeout=280s"),
        input=json.dumps(values),
        timeout=600,
    )


def uninstall_chart(cluster):
    words = "uninstall", "decamp", "--namespace", NAMESPACE, "--wait", "--timeout=200s"
    return cluster.helm(*words, timeout=400)


def decamp(cluster, *arguments, **options):
    """The output of a command that is run as the chart's notes say."""
    words = "exec", "--namespace", NAMESPACE, "deploy/decamp-controller", "--", "decamp"
    return cluster.kubectl(*words, *arguments, **options)


@contextlib.contextmanager
def drained(cluster, node):
    """The node's pods are evicted meanwhile, and have gone at the end."""
    words = "kubectl", "drain", node, "--ignore-daemonsets", "--delete-emptydir-data"
    drain = cluster.spawn(*words, "--timeout=200s", stdout=subprocess.DEVNULL)
    try:
        yield
        assert drain.wait() == 0
    finally:
        drain.kill()
        cluster.kubectl("uncordon", node)


def _provide_volumes(cluster):
    """The cluster has no provisioner."""
    if cluster.get("namespace", NAMESPACE):
        return
    modes = {"accessModes": ["ReadWriteOnce", "ReadWriteMany"]}
    objects = [_object("Namespace", NAMESPACE)]
    for claim in _CLAIMS:
        (folder := cluster.shared / claim).mkdir()
        folder.chmod(0o777)  # The kubelet applies no fsGroup to a hostPath.
        spec = {
            "capacity": {"storage": "100Gi"},
            "hostPath": {"path": f"{SHARED}/{claim}"},
            "claimRef": {"namespace": NAMESPACE, "name": claim},
        }
        objects.append(_object("PersistentVolume", claim, spec=modes | spec))
    wanted = modes | {"resources": {"requests": {"storage": "1Gi"}}}
    objects.append(_object("PersistentVolumeClaim", "store", NAMESPACE, spec=wanted))
    cluster.apply(objects)


def _object(kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields}
