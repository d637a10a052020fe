"""Labelled pods go on from the same instruction, on real kubelets, with a bucket as the store."""

import re
import subprocess
import urllib.request

import pytest

from support import workloads
from support.kubernetes import images
from support.kubernetes.chart import NAMESPACE, decamp, drained, install_chart
from support.kubernetes.namespace import eventually
from support.kubernetes.pods import output_of
from support.kubernetes.tools import CHECKOUT
from support.s3 import S3Server

CLUSTER = {"gpus": 1, "images": (images.JOB, images.TORCH, images.NATS, images.DECAMP)}

RULES = """
version: 1
rules:
  - {name: own-save, on: job.preempt, when: "'own-save' in job.labels", do: migrate,
     method: application}
"""

CARD = {"nvidia.com/gpu": 1}
OTHER = {"node-2": "node-3", "node-3": "node-2"}


@pytest.fixture(scope="module")
def chart(cluster, tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3"), cluster.address, cluster.launcher) as server:
        metadata = {"name": "bucket", "namespace": NAMESPACE}
        secret = {"kind": "Secret", "metadata": metadata, "stringData": server.variables}
        store = {"claim": "", "url": server.wait_until_up().url("pods"), "secret": "bucket"}
        install_chart(cluster, secret, store=store, rules={"text": RULES})
        yield


def finish(namespace, pod, job="train"):
    """Let the program end, and return its last line and the Job's status."""
    namespace.kubectl("exec", pod, "--", "touch", "/tmp/stop", check=False)
    said = output_of(namespace.cluster, pod, namespace.name)
    namespace.kubectl("wait", f"job/{job}", "--for=condition=Complete", "--timeout=100s")
    return said.splitlines()[-1], namespace.get("job", job)["status"]


def test_a_server_and_two_replicas_keep_their_state_through_a_drain(cluster, namespace):
    probe = {"httpGet": {"path": "/", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 30}
    server = namespace.template("serve.py", readinessProbe=probe)
    cluster.kubectl("cordon", "node-3")
    namespace.create("Deployment", workloads.replicas("serve", 1, server))
    namespace.create("StatefulSet", workloads.replicas("count", 2, namespace.template("count.py")))
    namespace.kubectl("expose", "deployment/serve", "--port=8000")
    eventually(lambda: len({step.run for step in namespace.steps()}) == 3, "three programs")
    before = {step.run: step for step in namespace.steps()}
    for run in before:
        namespace.await_protected(run)
    port = cluster.forward(namespace.get("service", "serve")["spec"]["clusterIP"], 8000)

    def ask(path):
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as answer:
                return answer.read().decode()
        except OSError:
            return None

    eventually(lambda: ask("/"), "the Service")
    assert [ask("/count"), ask("/count")] == ["1 True", "2 True"]

    cluster.kubectl("uncordon", "node-3")
    with drained(cluster, "node-2"):
        after = {run: namespace.await_protected(run, after=[step]) for run, step in before.items()}
    # It listens on the new pod's address, and the files that it holds open are the new pod's.
    assert eventually(lambda: ask("/"), "the Service") == "2 True"
    for run, step in after.items():
        namespace.assert_unbroken(run)
        assert namespace.node_of(step.pod) == "node-3"
        assert step.pod.startswith("serve-") or step.pod == before[run].pod
    assert {step.run for step in namespace.steps()} == set(before)


def test_a_terminal_is_refused_by_name_at_the_start(namespace):
    job = workloads.job(pod=namespace.template("count.py", tty=True, stdin=True))
    assert "`tty: true`" in namespace.create("Job", job)
    pod = namespace.await_step().pod
    assert namespace.await_reason(pod, "Terminal")["status"] == "False"
    assert namespace.events(pod) == ["Terminal"]


def test_a_reclaim_moves_a_pod_to_another_card_under_its_memory_limit(cluster, namespace):
    pod = namespace.template("gpu.py", resources={"limits": CARD | {"memory": "256Mi"}})
    namespace.create("Job", workloads.job(pod=pod))
    first = namespace.await_protected()
    node, taint = namespace.node_of(first.pod), "aws-node-termination-handler/spot-itn"
    cluster.kubectl("taint", "node", node, f"{taint}=:NoSchedule")
    try:
        second = namespace.await_protected(first.run, after=[first])
    finally:
        cluster.kubectl("taint", "node", node, f"{taint}-")
    cards = [cluster.driver.cards[int(step.said)] for step in (first, second)]
    assert cards == [*cluster.cards(node), *cluster.cards(OTHER[node])]
    _, status = finish(namespace, second.pod)
    namespace.assert_unbroken(first.run)
    assert "failed" not in status


def test_a_rule_has_two_ranks_of_trainer_save_themselves(cluster, namespace):
    script = (CHECKOUT / "examples/frameworks/with_trainer.py").read_text()
    namespace.create("ConfigMap", {"metadata": {"name": "script"}, "data": {"train.py": script}})
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
    pod = namespace.template(
        "-",
        image=images.TORCH,
        args=[*torchrun.split(), "/script/train.py", "--pause=0.2"],
        volumeMounts=[{"name": "script", "mountPath": "/script"}],
        spec={"volumes": [{"name": "script", "configMap": {"name": "script"}}]},
    )
    pod["metadata"]["labels"]["own-save"] = "true"
    namespace.create("Job", workloads.job(pod=pod))

    def steps(log):
        return [int(number) for number in re.findall(r"^step (\d+)$", log, re.MULTILINE)]

    def training(but=None):
        names = (each["metadata"]["name"] for each in namespace.get("pods"))
        logs = {it: cluster.logs(it, namespace=namespace.name) for it in names if it != but}
        return next(((name, steps(log)) for name, log in logs.items() if steps(log)), None)

    first, _ = eventually(training, "a step", 400)
    eventually(lambda: namespace.job("train")["adapter"], "the adapter")
    words = "kubectl", "logs", "--follow", first, f"--namespace={namespace.name}"
    log = cluster.spawn(*words, stdout=subprocess.PIPE, text=True)
    assert log.stdout.readline()
    with drained(cluster, namespace.node_of(first)):
        _, after = eventually(lambda: training(but=first), "a step in the next pod", 400)
    assert after[0] == steps(log.stdout.read())[-1] + 1
    assert "own-save" in decamp(cluster, "explain", f"{namespace.name}/train")
    assert "failed" not in namespace.get("job", "train")["status"]


def test_a_training_is_drained_preempted_and_loses_its_node_and_ends_the_same(cluster, namespace):
    """It is the last here, since its node stays lost."""
    # It computes on the CPU. The card is only what the more urgent pod needs of its node.
    pod = namespace.template("train.py", image=images.TORCH, resources={"limits": CARD})
    namespace.create("Job", workloads.job(pod=pod, backoffLimit=0))
    seen = [namespace.await_protected()]
    run = seen[0].run

    with drained(cluster, node := namespace.node_of(seen[-1].pod)):
        seen.append(namespace.await_protected(run, after=seen))
    assert {"Protected", "Saving"} <= set(namespace.events(seen[0].pod))
    assert "Interrupted" not in namespace.events(seen[0].pod)

    cluster.kubectl("create", "priorityclass", namespace.name, "--value=1000")
    needs = {"priorityClassName": namespace.name, "restartPolicy": "Never"}
    needs["nodeSelector"] = {"kubernetes.io/hostname": OTHER[node]}
    urgent = namespace.template("-", args=["-c", "pass"], resources={"limits": CARD}, spec=needs)
    namespace.create("Pod", urgent | {"metadata": {"name": "urgent"}})
    output_of(cluster, "urgent", namespace.name)
    seen.append(namespace.await_protected(run, after=seen))
    namespace.assert_unbroken(run)

    decamp(cluster, "checkpoint", f"{namespace.name}/train")
    saved = len(namespace.steps())
    eventually(lambda: len(namespace.steps()) > saved + 5, "work that the checkpoint lacks")
    cluster.kill_node(node := namespace.node_of(seen[-1].pod))
    cluster.kubectl("taint", "node", node, "node.kubernetes.io/out-of-service=:NoExecute")
    seen.append(namespace.await_protected(run, after=seen))
    assert seen[-2].number < seen[-1].number
    last_line, status = finish(namespace, seen[-1].pod)
    assert (status["succeeded"], "failed" in status) == (1, False)
    assert {step.run for step in namespace.steps()} == {run}
    assert "PreemptionByScheduler" in decamp(cluster, "explain", f"{namespace.name}/train")

    count = namespace.steps()[-1].number + 1
    alone = namespace.template(
        "train.py", count, image=images.TORCH, spec={"restartPolicy": "Never"}
    )
    namespace.create("Pod", alone | {"metadata": {"name": "alone"}})
    assert output_of(cluster, "alone", namespace.name).splitlines() == [last_line]
    assert last_line.startswith(f"finished {count} ")
