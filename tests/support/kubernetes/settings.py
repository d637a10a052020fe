"""The configuration files of the control plane and of a node."""

import json
import shutil
import uuid

from support.kubernetes import credentials, images
from support.kubernetes.credentials import CONTROL

PACKAGES = "/opt/kubernetes/packages"
DRIVER_FOLDER = "/dev/fake-driver"
"""Where nodes and containers have the fake driver's state. Under /dev, no layer is changed."""

_COREFILE = f"""
cluster.local in-addr.arpa {{
    bind {CONTROL}
    errors
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig keys/admin.conf test
        pods insecure
        ttl 1
    }}
}}
"""

_CONTAINERD = f"""
version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{images.PAUSE}"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true  # To lower it takes CAP_SYS_RESOURCE.
cni.bin_dirs = ["{PACKAGES}/conda/lib/cni"]
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/kubernetes/container.json"
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {
        "x509": {"clientCAFile": "/etc/kubernetes/ca.crt"},
        "webhook": {"enabled": False},
    },
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [CONTROL],
    "clusterDomain": "cluster.local",
    "protectKernelDefaults": True,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "hairpinMode": "none",  # The network plugin sees to it.
    "failSwapOn": False,
    "failCgroupV1": False,
    "nodeLeaseDurationSeconds": 12,  # It is renewed four times as often.
    "syncFrequency": "10s",  # How soon a pod sees a changed ConfigMap.
    # How full this machine's disk is must not matter, and images cannot be pulled again.
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
}


def write_control(folder):
    keys = folder / "keys"
    keys.mkdir()
    credentials.make_authority(keys)
    credentials.kubeconfig(keys, "admin", "admin", "system:masters")
    (folder / "Corefile").write_text(_COREFILE)
    (folder / "resolv.conf").write_text(
        f"nameserver {CONTROL}\nsearch default.svc.cluster.local svc.cluster.local cluster.local\n"
        "options ndots:5\n"
    )
    (folder / "kube-proxy.json").write_text(json.dumps(_proxy("keys/admin.conf")))


def write_node(etc, keys, name, number, default_spec, has_gpus):
    """`default_spec` is containerd's own specification of a container."""
    own = etc / "kubernetes"
    for folder in (own, etc / "cni/net.d"):
        folder.mkdir(parents=True)
    for each in ("ca.crt", "ca.key"):
        shutil.copy(keys / each, own)
    credentials.kubeconfig(own, "node", f"system:node:{name}", "system:nodes")
    credentials.kubeconfig(own, "proxy", "system:kube-proxy", "system:authenticated")
    (own / "ca.key").unlink()
    files = {
        "machine-id": f"{uuid.uuid4().hex}\n",
        "hostname": f"{name}\n",
        "hosts": f"127.0.0.1 localhost\n10.200.0.{10 + number} {name}\n",
        # As on a real node, the cluster's names are known only to pods that ask for them.
        "resolv.conf": "nameserver 127.0.0.1\n",
        "cni/net.d/00-pods.conflist": _network(number),
        "kubernetes/containerd.toml": _CONTAINERD,
        "kubernetes/container.json": _container(default_spec, has_gpus),
        "kubernetes/kubelet.json": _KUBELET,
        "kubernetes/kube-proxy.json": _proxy("/etc/kubernetes/proxy.conf"),
    }
    for path, content in files.items():
        (etc / path).write_text(content if isinstance(content, str) else json.dumps(content))


def _proxy(kubeconfig):
    return {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": kubeconfig},
        "mode": "nftables",
        "nftables": {"minSyncPeriod": "100ms"},
        "oomScoreAdj": 0,
        # Zero leaves a setting alone. Some of these belong to the whole machine.
        "conntrack": {
            "maxPerCore": 0,
            "min": 0,
            "tcpEstablishedTimeout": "0s",
            "tcpCloseWaitTimeout": "0s",
        },
    }


def _network(number):
    addresses = {"type": "host-local", "subnet": f"10.244.{number}.0/24", "dataDir": "/run/cni"}
    bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True, "ipam": addresses}
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}


def _container(spec, has_gpus):
    del spec["process"]["rlimits"]  # Pods inherit containerd's own.
    # Each container has a new /proc, in which runc refuses this mount. A hook runs in its root.
    bind = ["busybox", "mount", "-o", "bind", "/run/boot_id", "proc/sys/kernel/random/boot_id"]
    spec["hooks"] = {"createContainer": [{"path": f"{PACKAGES}/bin/busybox", "args": bind}]}
    if has_gpus:  # A real driver's state is in the kernel, which every container reaches.
        place = {"source": DRIVER_FOLDER, "destination": DRIVER_FOLDER}
        spec["mounts"].append(place | {"type": "bind", "options": ["bind"]})
    return spec
