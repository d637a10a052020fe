"""The Kubernetes watcher, against a real kube-apiserver and etcd."""

import time

import anyio
import pytest

from decamp.events.sources.health import SourceError
from decamp.events.sources.kubernetes_watcher import ClusterWatcher
from support.clouds import from_now
from support.fleet import wait_for
from support.servers import Cluster

NODES = "/api/v1/nodes"
PODS = "/api/v1/namespaces/default/pods"
WORKLOADS = "/apis/kueue.x-k8s.io/v1beta1/namespaces/default/workloads"
KARPENTER = {"spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]}}
UNTAINTED = {"spec": {"taints": None}}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    add_node(shared_cluster, "i-1")
    yield shared_cluster
    shared_cluster.do("DELETE", NODES)


def add_node(cluster, instance):
    spec = {"providerID": f"aws:///us-east-2b/{instance}"}
    cluster.do("POST", NODES, {"metadata": {"name": "gpu"}, "spec": spec})


def watcher(cluster, user="admin"):
    return ClusterWatcher(cluster.kubeconfig(user))


def test_a_taint_is_a_drain_each_time_and_an_heir_to_the_name_inherits_none(cluster, listener):
    listener.start(watcher(cluster))
    cluster.do("PATCH", f"{NODES}/gpu", KARPENTER)
    [first] = listener.expect("node.drain")
    assert (first.node, first.instance) == ("gpu", "i-1")
    cluster.do("PATCH", f"{NODES}/gpu", {"metadata": {"labels": {"unrelated": "change"}}})
    cluster.do("PATCH", f"{NODES}/gpu", UNTAINTED)
    assert listener.expect("notice.cancel")[0].id == first.id
    cluster.do("PATCH", f"{NODES}/gpu", KARPENTER)
    [second] = listener.expect("node.drain")
    assert second.id != first.id

    listener.stop()
    cluster.do("DELETE", f"{NODES}/gpu")
    add_node(cluster, "i-2")
    listener.start(watcher(cluster))
    [withdrawn] = listener.expect("notice.cancel")
    assert (withdrawn.id, withdrawn.instance) == (second.id, "i-1")


def test_a_reclaim_is_not_withdrawn_when_it_takes_the_node(cluster, listener):
    listener.start(watcher(cluster))
    taints = [{"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}]
    cluster.do("PATCH", f"{NODES}/gpu", {"spec": {"taints": taints}})
    listener.expect("spot.reclaim")
    cluster.do("DELETE", f"{NODES}/gpu")
    add_node(cluster, "i-2")
    cluster.do("PATCH", f"{NODES}/gpu", KARPENTER)
    listener.expect("node.drain")


def test_a_driver_upgrade_with_its_cordon_is_one_event(cluster, listener):
    def reach(state, cordoned):
        labels = {"nvidia.com/gpu-driver-upgrade-state": state}
        patch = {"metadata": {"labels": labels}, "spec": {"unschedulable": cordoned}}
        cluster.do("PATCH", f"{NODES}/gpu", patch)

    listener.start(watcher(cluster))
    reach("upgrade-required", False)
    reach("cordon-required", False)
    listener.expect("driver.upgrade")
    for state in ("wait-for-jobs", "pod-deletion", "pod-restart", "validation", "uncordon"):
        reach(f"{state}-required", True)
    reach("upgrade-done", False)
    listener.expect("notice.cancel")
    reach("upgrade-done", True)
    listener.expect("node.drain")


def test_an_eviction_preempts_the_pods_job_by_the_end_of_its_grace(cluster, listener):
    spec = {"nodeName": "gpu", "terminationGracePeriodSeconds": 300}
    spec["containers"] = [{"name": "main", "image": "none"}]
    listener.start(watcher(cluster))
    for name, labels in (("stranger", {}), ("train-0", {"decamp/job": "train"})):
        cluster.do("POST", PODS, {"metadata": {"name": name, "labels": labels}, "spec": spec})
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        cluster.do("POST", f"{PODS}/{name}/eviction", eviction)
    notice = wait_for(lambda: [each for each in listener.stored() if each.deadline])[0]
    assert (notice.kind, notice.job, notice.node) == ("job.preempt", "train", "gpu")
    assert 240 < notice.deadline.timestamp() - time.time() <= 300
    assert {each.id for each in listener.stored()} == {notice.id}
    cluster.do("DELETE", f"{PODS}?gracePeriodSeconds=0")


def test_kueues_eviction_is_heard_once_it_is_installed(cluster, listener):
    assert anyio.run(watcher(cluster).check).endswith("lists Nodes, Pods")
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [{"name": "v1beta1", "served": True, "storage": True, "schema": anything}],
    }
    body = {"metadata": {"name": "workloads.kueue.x-k8s.io"}, "spec": definition}
    cluster.do("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
    wait_for(lambda: cluster.ask("GET", WORKLOADS)[0] == 200)
    listener.start(watcher(cluster))
    evicted = {"type": "Evicted", "status": "True", "lastTransitionTime": from_now(0)}
    for name, labels in (("stranger", {}), ("ours", {"decamp/job": "train"})):
        workload = {
            "apiVersion": "kueue.x-k8s.io/v1beta1",
            "kind": "Workload",
            "metadata": {"name": name},
            "spec": {"podSets": [{"template": {"metadata": {"labels": labels}}}]},
            "status": {"conditions": [evicted]},
        }
        cluster.do("POST", WORKLOADS, workload)
    assert listener.expect("job.preempt")[0].job == "train"
    cluster.do("DELETE", WORKLOADS)


def test_an_account_without_rights_is_told_so(cluster):
    with pytest.raises(SourceError, match=r"403.*cannot list"):
        anyio.run(watcher(cluster, "nobody").check)


@pytest.mark.parametrize("content", ["token: [hunter2", "token: hunter2"])
def test_a_malformed_kubeconfig_is_named_but_not_quoted(content, tmp_path):
    (tmp_path / "config").write_text(content)
    with pytest.raises(SourceError, match="malformed") as refusal:
        anyio.run(ClusterWatcher(tmp_path / "config").check)
    assert "hunter2" not in str(refusal.value)


class Behind(ClusterWatcher):
    """Its first watch of nodes starts from a version older than a restarted server has."""

    lists = 0

    async def _list(self, publisher, client, kind, resource):
        version = await super()._list(publisher, client, kind, resource)
        self.lists += kind.name == "Node"
        return "1" if self.lists == 1 and kind.name == "Node" else version


def test_the_watch_survives_a_restart_of_the_server_and_a_410_in_the_stream(
    cluster, listener, tmp_path
):
    listener.start(watcher(cluster))
    cluster.do("PATCH", f"{NODES}/gpu", KARPENTER)
    listener.expect("node.drain")
    cluster.kill("kube-apiserver")
    wait_for(lambda: "no answer from the API server" in listener.trouble)
    cluster.start_server()
    wait_for(lambda: not listener.trouble)
    listener.expect()
    cluster.do("PATCH", f"{NODES}/gpu", UNTAINTED)
    listener.expect("notice.cancel")
    # Until the watcher has noted that the withdrawal is stored, its successor would send it again.
    wait_for(lambda: "notice.cancel" not in (tmp_path / "sources/kubernetes.json").read_text())

    listener.start(behind := Behind(cluster.kubeconfig("admin")))
    wait_for(lambda: behind.lists == 2)
    cluster.do("PATCH", f"{NODES}/gpu", KARPENTER)
    listener.expect("node.drain")
