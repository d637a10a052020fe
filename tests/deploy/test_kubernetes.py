"""The manifests, before a real API server. The executor's pod is run in test_guide.py."""

import json
import re

import anyio
import pytest
from ruamel.yaml import YAML

from decamp.cli import cli
from decamp.events.sources.kubernetes_watcher import ClusterWatcher
from support.fleet import wait_for
from support.manual import ROOT
from support.servers import Cluster

FOLDER = ROOT / "deploy/kubernetes"
FILES = YAML(typ="safe").load(FOLDER / "kustomization.yaml")["resources"]
OBJECTS = [each for name in FILES for each in YAML(typ="safe").load_all(FOLDER / name)]
WORKLOADS = {it["metadata"]["name"]: it for it in OBJECTS if "template" in it.get("spec", {})}


def place_of(it):
    api = "/api/v1" if it["apiVersion"] == "v1" else f"/apis/{it['apiVersion']}"
    namespace = it["metadata"].get("namespace")
    return f"{api}{f'/namespaces/{namespace}' if namespace else ''}/{it['kind'].lower()}s"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        for each in OBJECTS:
            cluster.do("POST", f"{place_of(each)}?fieldValidation=Strict", each)
        yield cluster


def token_of(cluster, account):
    path = f"/api/v1/namespaces/decamp/serviceaccounts/{account}/token"
    return cluster.do("POST", path, {"spec": {}})["status"]["token"]


def test_each_pod_is_admitted_and_only_the_executor_needs_privileges(cluster):
    def admits(namespace, workload):
        pod = json.loads(json.dumps(workload["spec"]["template"]))
        pod["metadata"]["name"] = "trial"
        for claim in workload["spec"].get("volumeClaimTemplates", ()):
            volume = {"persistentVolumeClaim": {"claimName": "trial"}}
            pod["spec"]["volumes"].append(claim["metadata"] | volume)
        status, text = cluster.ask("POST", f"/api/v1/namespaces/{namespace}/pods?dryRun=All", pod)
        assert status == 201 or "violates PodSecurity" in text, text
        return status == 201

    assert all(admits(it["metadata"]["namespace"], it) for it in WORKLOADS.values())
    assert [name for name, it in WORKLOADS.items() if not admits("decamp", it)] == ["executor"]


def test_the_sources_account_may_do_what_the_watcher_does_and_no_more(cluster, monkeypatch):
    def rights(account):
        review = {"spec": {"namespace": "default"}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        rules = cluster.do("POST", path, review, token_of(cluster, account))["status"]
        return {
            (verb, resource)
            for rule in rules["resourceRules"]
            for verb in rule["verbs"]
            for resource in rule["resources"]
        }

    cluster.do("POST", "/api/v1/namespaces/decamp/serviceaccounts", {"metadata": {"name": "bare"}})
    # The authoriser learns of a binding a moment after it is made.
    assert wait_for(lambda: rights("source") - rights("bare"), "the source's rights") == {
        (verb, resource)
        for verb in ("list", "watch")
        for resource in ("nodes", "pods", "workloads")
    }
    monkeypatch.setenv("no_proxy", "*")
    watcher = ClusterWatcher(cluster.kubeconfig("source", token_of(cluster, "source")))
    assert anyio.run(watcher.check).endswith("lists Nodes, Pods")
    for name in ("engine", "executor"):
        assert WORKLOADS[name]["spec"]["template"]["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize("name", ["engine", "source"])
def test_each_flag_exists(name):
    command, *words = WORKLOADS[name]["spec"]["template"]["spec"]["containers"][0]["args"]
    flags = {flag for parameter in cli.get_command(None, command).params for flag in parameter.opts}
    assert set(re.findall(r"--[\w-]+", " ".join(words))) <= flags
