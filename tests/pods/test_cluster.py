"""The cluster that the other tests here run on."""

import socket
from pathlib import Path

from support.kubernetes import images
from support.kubernetes.pods import output_of, restricted

CLUSTER = {"nodes": 2, "gpus": 1}

_TUNABLES = (
    *("kernel/keys/root_maxbytes", "kernel/keys/root_maxkeys", "kernel/panic"),
    *("kernel/panic_on_oops", "vm/overcommit_memory", "vm/panic_on_oom"),
)
_CLIENT = """
import ctypes, os, socket, time
while True:
    try:
        print(socket.create_connection(("nats", 4222), 2).recv(4).decode())
        break
    except OSError:
        time.sleep(0.3)
print(open("/proc/sys/kernel/random/boot_id").read())
print(os.environ["NVIDIA_VISIBLE_DEVICES"], ctypes.CDLL("libcuda.so.1").fakeAllocate(1))
"""


def _tunables():
    return {name: Path("/proc/sys", name).read_text() for name in _TUNABLES}


_BEFORE = _tunables()


def test_pods_run_and_reach_services_and_the_machine_is_left_alone(cluster):
    cluster.kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
    cluster.kubectl("create", "service", "clusterip", "nats", "--tcp=4222")
    server = restricted("nats", images.NATS, node="node-1")
    server["spec"]["securityContext"] = {"runAsUser": 1000}
    card = {"limits": {"nvidia.com/gpu": 1}}
    client = restricted("client", images.JOB, "-c", _CLIENT, node="node-2", resources=card)
    cluster.apply([server, client, restricted("version", images.DECAMP, "--version")])

    boot_ids = [
        cluster.on(node, "cat", "/proc/sys/kernel/random/boot_id") for node in cluster.nodes
    ]
    expected = ["INFO", boot_ids[1].strip(), *cluster.cards("node-2"), "0"]
    assert output_of(cluster, "client").split() == expected
    assert boot_ids[0] != boot_ids[1]
    assert output_of(cluster, "version").startswith("decamp")
    with socket.create_connection(("127.0.0.1", cluster.forward("nats", 4222)), 10) as connection:
        assert connection.recv(4) == b"INFO"

    for place in ("control", *cluster.nodes):
        routes = cluster.on(place, "ip", "-4", "route").splitlines()
        assert all(route.startswith("10.") for route in routes)
    assert _tunables() == _BEFORE
