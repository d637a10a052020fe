"""The Helm chart, before a real API server. tests/pods runs it on real kubelets."""

import base64
import json
import subprocess
import tempfile

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from decamp.cli import cli
from decamp.errors import DecampError
from support.fleet import wait_for
from support.kubernetes.chart import CHART
from support.servers import Cluster
from support.unpacked import unpacked

LEAST = {"image": {"repository": "images.test/decamp"}, "store": {"claim": "store"}}
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/decamp"
SECRETS = "/api/v1/namespaces/decamp/secrets"


def helm(*words, **values):
    command = [unpacked("kubernetes") / "bin/helm", *words, CHART, "--namespace=decamp", "-f-"]
    with tempfile.TemporaryDirectory() as home:  # So that it finds no other cluster.
        given = {"input": json.dumps(LEAST | values), "env": {"HOME": home}}
        return subprocess.run(command, capture_output=True, text=True, **given)


def render(*flags, **values):
    done = helm("template", *flags, **values)
    assert not done.returncode, done.stderr
    return [each for each in YAML(typ="safe").load_all(done.stdout) if each]


def pods_of(objects):
    """Each workload's pod, by the part's name."""
    pods = {}
    for each in objects:
        if template := each.get("spec", {}).get("template"):
            pod = pods[each["metadata"]["name"].removeprefix("decamp-")] = template
            pod["metadata"]["name"] = "trial"
            for claim in each["spec"].get("volumeClaimTemplates", ()):
                volume = {"persistentVolumeClaim": {"claimName": "trial"}}
                pod["spec"]["volumes"].append(claim["metadata"] | volume)
    return pods


def place_of(it):
    api = "/api/v1" if it["apiVersion"] == "v1" else f"/apis/{it['apiVersion']}"
    namespace = it["metadata"].get("namespace")
    return f"{api}{f'/namespaces/{namespace}' if namespace else ''}/{it['kind'].lower()}s"


def add_namespace(cluster, name, labels):
    cluster.do("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})


def token_of(cluster, account):
    path = f"/api/v1/namespaces/decamp/serviceaccounts/{account}/token"
    return cluster.do("POST", path, {"spec": {}})["status"]["token"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        add_namespace(cluster, "decamp", {"decamp/rescue": "true"})
        for each in render(nats={"replicas": 3}):
            cluster.do("POST", f"{place_of(each)}?fieldValidation=Strict", each)
        yield cluster


def test_it_lints_and_renders_the_same_text_each_time_with_no_secret():
    assert not helm("lint", "--strict").returncode
    assert render() == (objects := render())
    assert "Secret" not in {each["kind"] for each in objects}


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"store": {}}, "set store.url to a bucket"),
        ({"store": {"url": "s3://b", "claim": "c"}}, "not both"),
        ({"store": {"url": "/on/one/node"}}, "/store/url"),
        ({"image": {}}, "set image.repository"),
        ({"engine": {"replica": 2}}, "'replica' not allowed"),
        ({"nats": {"replicas": 2}}, "/nats/replicas"),
    ],
)
def test_a_missing_or_mistyped_value_is_refused_by_name(values, words):
    done = helm("template", **values)
    assert done.returncode and words in done.stderr


def test_values_stay_text():
    text = 'on: {{ fail "expanded" }}\n---\n"$(NODE_NAME)" <&> # é'
    objects = render(
        store={"url": "s3://a b: c", "env": {"AWS_REGION": text}, "secret": "123"},
        rules={"text": text},
        agent={"extraArgs": [text], "serviceAccountAnnotations": {"role": text}},
    )
    named = {(each["kind"], each["metadata"]["name"]): each for each in objects}
    assert named["ConfigMap", "decamp-rules"]["data"] == {"rules.yaml": text}
    assert named["ServiceAccount", "decamp-agent"]["metadata"]["annotations"] == {"role": text}
    (agent,) = pods_of(objects)["agent"]["spec"]["containers"]
    assert agent["args"][-1] == agent["env"][-1]["value"] == text.replace("$", "$$")
    assert "--store=s3://a b: c" in agent["args"]
    assert agent["envFrom"] == [{"secretRef": {"name": "123"}}]


def test_a_budget_needs_several_replicas_and_somewhere_for_them_to_go(cluster):
    def budgets(*flags):
        objects = render(*flags, engine={"replicas": 1})
        return [e["metadata"]["name"] for e in objects if e["kind"] == "PodDisruptionBudget"]

    asking = "--dry-run=server", "--take-ownership", f"--kubeconfig={cluster.kubeconfig('admin')}"
    cluster.do("POST", "/api/v1/nodes", {"metadata": {"name": "a"}})
    assert budgets(*asking) == []
    cluster.do("POST", "/api/v1/nodes", {"metadata": {"name": "b"}})
    assert budgets(*asking) == budgets() == ["decamp-controller"]


def test_each_flag_exists():
    for part, pod in pods_of(render()).items():
        words, command = pod["spec"]["containers"][0].get("args", []), cli
        while words and hasattr(command, "get_command"):
            command = command.get_command(None, words.pop(0))
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, part


def test_only_the_agent_needs_privileges(cluster):
    add_namespace(cluster, "strict", {"pod-security.kubernetes.io/enforce": "restricted"})
    refused = []
    for part, pod in pods_of(render()).items():
        status, text = cluster.ask("POST", "/api/v1/namespaces/strict/pods?dryRun=All", pod)
        assert status == 201 or "violates PodSecurity" in text, text
        refused += [part] * (status != 201)
    assert refused == ["agent"]


def test_the_agent_may_only_read_and_no_lasting_account_reads_a_secret(cluster):
    def rights(account):
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        review = {"spec": {"namespace": "decamp"}}
        rules = cluster.do("POST", path, review, token_of(cluster, account))["status"]
        return {
            (verb, resource)
            for rule in rules["resourceRules"]
            for verb in rule["verbs"]
            for resource in rule["resources"]
            if not resource.startswith("selfsubject")
        }

    # The authoriser learns of a binding a moment after it is made.
    agents = wait_for(lambda: rights("decamp-agent"), "the agent's rights")
    assert {verb for verb, _ in agents} == {"get", "list", "watch"}
    for part in ("agent", "source", "controller"):
        assert "secrets" not in {resource for _, resource in rights(f"decamp-{part}")}


def test_the_hook_makes_what_the_pods_mount_and_never_changes_it(cluster, monkeypatch):
    def init(replicas=3):
        words = f"pods init --namespace=decamp --nats-replicas={replicas}".split()
        done = CliRunner().invoke(cli, [*words, f"--kubeconfig={config}"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return {e["metadata"]["name"]: e["data"] for e in cluster.do("GET", SECRETS)["items"]}

    monkeypatch.setenv("no_proxy", "*")
    config = cluster.kubeconfig("init", token := token_of(cluster, "decamp-init"))
    for path in (WEBHOOKS, f"{SECRETS}/decamp-roster"):
        wait_for(lambda path=path: cluster.ask("GET", path, token=token)[0] != 403, "its rights")
    made, mounted = init(), {}
    for part, pod in pods_of(render()).items():
        volumes = pod["spec"].get("volumes", [])
        volumes += [s for each in volumes for s in each.get("projected", {}).get("sources", ())]
        secrets = [each["secret"] for each in volumes if "secret" in each]
        mounted[part] = {each.get("secretName") or each["name"] for each in secrets}
    assert set().union(*mounted.values()) == made.keys() - {"decamp-roster"}
    assert mounted["agent"] == {"decamp-agent", "decamp-image-key"}
    assert b"node:" not in base64.b64decode(made["decamp-agent"]["decamp.yaml"])
    assert {f"decamp-nats-{number}.conf" for number in range(3)} < made["decamp-nats"].keys()
    trusted = {each["clientConfig"]["caBundle"] for each in cluster.do("GET", WEBHOOKS)["webhooks"]}
    assert trusted == {made["decamp-webhook"]["ca.crt"]}

    cluster.do("DELETE", f"{SECRETS}/decamp-agent")
    cluster.do("PATCH", f"{SECRETS}/decamp-nats", {"data": {"decamp-nats-0.conf": ""}})
    assert init() == made
    with pytest.raises(DecampError, match=r"set nats\.replicas=3"):
        init(1)

    # New passwords leave the checkpoints readable.
    cluster.do("DELETE", f"{SECRETS}/decamp-roster")
    kept = {name for name, data in init().items() if data == made[name]}
    assert kept == {"decamp-image-key", "decamp-http-token", "decamp-webhook"}


def test_the_webhook_is_asked_only_about_what_opted_in_and_is_never_in_the_way(cluster):
    def is_admitted(namespace, label=None, job=False):
        pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}}
        if label:
            pod["metadata"] = {"labels": {"decamp/rescue": label}}
        body = {"spec": {"template": pod}} if job else pod
        body.setdefault("metadata", {})["name"] = "trial"
        api, kind = ("apis/batch/v1", "jobs") if job else ("api/v1", "pods")
        status, text = cluster.ask("POST", f"/{api}/namespaces/{namespace}/{kind}?dryRun=All", body)
        assert status == 201 or 'service \\"decamp-webhook\\" not found' in text, text
        return status == 201

    # With no Service to call and the policy Fail, a refusal shows that the webhook was wanted.
    cluster.do("DELETE", "/api/v1/namespaces/decamp/services/decamp-webhook")
    add_namespace(cluster, "opted", {"decamp/rescue": "true"})
    assert is_admitted("default", "true") and is_admitted("opted", job=True)
    entries = [each | {"failurePolicy": "Fail"} for each in cluster.do("GET", WEBHOOKS)["webhooks"]]
    cluster.do("PATCH", WEBHOOKS, {"webhooks": entries})
    wait_for(lambda: not is_admitted("default", "true"), "the new policy")
    for job in (False, True):
        assert not is_admitted("default", "true", job) and not is_admitted("opted", None, job)
        for namespace, label in [("default", None), ("decamp", "true"), ("kube-system", "true")]:
            assert is_admitted(namespace, label, job)
    assert is_admitted("opted", "false")
