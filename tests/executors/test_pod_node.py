"""What the agent for pods makes of what it reads from Kubernetes and from the node."""

import signal
from datetime import UTC, datetime

import pytest

from decamp.events.credentials import Credentials
from decamp.events.kubernetes.disruption import BY_KUBELET, disruption_by_kubelet
from decamp.events.model import Gpu
from decamp.executors.agent.pods import cri, gpu_driver, node_object, pod_resources, pod_spec

SHUTDOWN = {"type": "Ready", "status": "False", "message": "node is shutting down"}
PRESSURE = {"type": "MemoryPressure", "status": "True"}
CALM = {"type": "MemoryPressure", "status": "False"}


def signalled(*, probed=False, started=True, deleted=False, **spec):
    container = {"name": "main"} | ({"livenessProbe": {}} if probed else {})
    statuses = [{"name": "main", "started": started}]
    return {
        "metadata": {"deletionTimestamp": "2030-01-01T00:01:00Z"} if deleted else {},
        "spec": {"containers": [container], **spec},
        "status": {"startTime": "2030-01-01T00:00:00Z", "containerStatuses": statuses},
    }


@pytest.mark.parametrize(
    ("pod", "condition", "reason"),
    [
        (signalled(probed=True), SHUTDOWN, "NodeShutdown"),
        (signalled(probed=True), PRESSURE, BY_KUBELET),
        (signalled(probed=True), CALM, None),
        (signalled(started=False), CALM, None),
        (signalled(), CALM, BY_KUBELET),
        (signalled(activeDeadlineSeconds=61), CALM, BY_KUBELET),
        (signalled(activeDeadlineSeconds=60), PRESSURE, None),
        (signalled(deleted=True), PRESSURE, None),
    ],
)
def test_the_kubelets_own_evictions_are_told_from_its_restarts(pod, condition, reason):
    node, now = {"status": {"conditions": [condition]}}, datetime(2030, 1, 1, 0, 1, tzinfo=UTC)
    assert disruption_by_kubelet(pod, "main", node, now) == reason


@pytest.mark.parametrize(
    ("ids", "uuids"),
    [
        (["GPU-b", "GPU-a"], ("GPU-a", "GPU-b")),
        (["GPU-a::0", "GPU-a::3"], ("GPU-a",)),
        (["nvidia0/vgpu2", "nvidia1"], ("GPU-a", "GPU-b")),
        (["MIG-1234::1"], ("GPU-b",)),
        (["GPU-c"], ("GPU-c",)),
    ],
)
def test_a_device_plugins_ids_name_the_nodes_gpus(ids, uuids):
    gpus = [
        Gpu(uuid="GPU-a", chip="H100", memory=1, minor=1),
        Gpu(uuid="GPU-b", chip="H100", memory=1, minor=0, mig=True),
    ]
    assert pod_resources.uuids(ids, gpus) == uuids


def test_a_stop_signal_has_several_spellings():
    names = ["SIGQUIT", "quit", "3", "SIGRTMIN+3", "", "99"]
    assert list(map(cri.signal_number, names)) == [3, 3, 3, signal.SIGRTMIN + 3, 15, 15]


def test_volumes_are_sorted_by_what_becomes_of_their_files():
    kinds = {"decamp": "emptyDir", "a": "emptyDir", "b": "secret", "c": "persistentVolumeClaim"}
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in kinds]
    spec = {
        "containers": [{"name": "sidecar"}, {"name": "main", "volumeMounts": mounts}],
        "volumes": [{"name": name, kind: {}} for name, kind in kinds.items()],
    }
    pod = {"metadata": {"annotations": {"decamp/container": "main"}}, "spec": spec}
    found = {each.name: each.kind for each in pod_spec.volumes(pod)}
    assert found == {"a": "ephemeral", "b": "projected", "c": "persistent"}


def test_the_node_gives_labels_capacity_and_instance():
    kept = {"eks.amazonaws.com/capacityType": "SPOT", "topology.kubernetes.io/zone": "b"}
    kept |= {f"z.test/{number}": "x" for number in range(62)}
    too_many = {"feature.node.kubernetes.io/avx": "true", f"{'a' * 250}/long": "x"}
    node = {
        "metadata": {"name": "gpu", "labels": kept | too_many},
        "spec": {"providerID": "aws:///us-east-2b/i-1"},
        "status": {"allocatable": {"cpu": "7910m", "memory": "4Ki"}},
    }
    wanted = {"capacity": "spot", "instance_id": "i-1", "cpus": 7.91, "memory": 4096}
    assert node_object.settings_of(node) == wanted | {"labels": kept}


@pytest.mark.parametrize(
    ("root", "folder"),
    [
        ("", "usr/lib64"),
        ("", "home/kubernetes/bin/nvidia/lib64"),
        ("run/nvidia/driver", "usr/lib64"),
    ],
)
def test_the_drivers_libraries_are_copied_when_they_come_and_when_they_change(
    tmp_path, root, folder
):
    node, copies = tmp_path / "node", tmp_path / "copies"
    (libraries := node / root / folder).mkdir(parents=True)
    assert not gpu_driver.copy(node, copies)
    (libraries / "libcuda.so.1").symlink_to(f"/{folder}/libcuda.so.580.1")
    for content, replaced in (("first", False), ("second", True)):
        (libraries / "libcuda.so.580.1").write_text(content)
        assert gpu_driver.copy(node, copies) == replaced
        assert {it.name: it.read_text() for it in copies.iterdir()} == {"libcuda.so.1": content}
    assert not gpu_driver.copy(node, copies)


def test_each_connection_to_nats_reads_the_password_anew(tmp_path):
    (file := tmp_path / "password").write_text("one")
    password = Credentials(user="node", password_file=file).options()["password"]
    file.write_text("two")
    assert password() == "two"
    file.unlink()
    assert password() == "two"
