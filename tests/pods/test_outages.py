"""With a part of decamp down or gone, no work is lost or repeated, and no pod is kept waiting."""

import contextlib
import json

import pytest

from decamp.events.kubernetes.names import FRESH
from support import workloads
from support.kubernetes import outages
from support.kubernetes.chart import decamp, install_chart, uninstall_chart
from support.kubernetes.namespace import eventually

VALUES = {"agent": {"nodeSelector": outages.AGENT_LABEL, "extraArgs": ["--store-timeout=10m"]}}

OLD, NEW = outages.WORKERS
STAGES = ("evicted", "saving", "saved", "restoring", "restored")
HOOK = "import os, time\nwhile os.path.exists('/tmp/hold'): time.sleep(0.2)"


class Jobs:
    """Programs that count. Each may run only on the node that it was last given."""

    def __init__(self, namespace):
        self.namespace, self.cluster = namespace, namespace.cluster
        self.first = {}

    def create(self, name, kind="Job", **container):
        spec = {"nodeSelector": {self._label(name): "true"}, "terminationGracePeriodSeconds": 900}
        pod = self.namespace.template("count.py", spec=spec, **container)
        pod["metadata"]["labels"]["app"] = name
        body = workloads.job(name, pod) if kind == "Job" else workloads.replicas(name, 1, pod)
        self.namespace.create(kind, body)

    def start(self, *names):
        self.allow(OLD, *names)
        for name in names:
            self.first[name] = self.await_step(name)
            self.namespace.await_reason(self.first[name].pod, "Protected")
        self.cluster.kubectl("label", "node", OLD, *(f"{self._label(it)}-" for it in names))

    def allow(self, node, *names):
        self.cluster.kubectl("label", "node", node, *(f"{self._label(it)}=true" for it in names))

    def evict(self, *names):
        for pod in (self.first[name].pod for name in names):
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
            path = f"/api/v1/namespaces/{self.namespace.name}/pods/{pod}/eviction"
            self.cluster.kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction))

    def await_replacement(self, name):
        """Wait until the first pod is gone, and name the one that waits in its place."""

        def waiting():
            pods = self.namespace.get("pods", selector=f"app={name}")
            alone = len(pods) == 1 and pods[0]["status"]["phase"] == "Pending"
            return alone and pods[0]["metadata"]["name"]

        return eventually(waiting, f"the next pod of {name}")

    def steps(self, name):
        return [step for step in self.namespace.steps() if step.pod.startswith(f"{name}-")]

    def await_step(self, name):
        """The first step that is not made in the first pod."""
        left = self.first[name].address if name in self.first else None

        def found():
            return next((step for step in self.steps(name) if step.address != left), None)

        return eventually(found, f"a step of {name}")

    def assert_rescued(self, *names):
        for name in names:
            first = self.first[name]
            assert self.await_step(name).run == first.run
            self.namespace.await_protected(first.run, after=[first])
            self.assert_running(name)
            assert {step.run for step in self.steps(name)} == {first.run}
            self.namespace.assert_unbroken(first.run)
        assert not [job for job in self.namespace.get("jobs") if "failed" in job["status"]]

    def assert_running(self, name):
        count = len(self.steps(name))
        eventually(lambda: len(self.steps(name)) > count, f"{name} to go on")

    def _label(self, name):
        return f"{self.namespace.name}.{name}"


@pytest.fixture(scope="module", autouse=True)
def agents(cluster, chart):
    outages.start(cluster, "agent")


@pytest.fixture
def jobs(namespace):
    return Jobs(namespace)


@contextlib.contextmanager
def held_at_each_stage(jobs):
    """Five Jobs are evicted, and each stays at the stage of the rescue that it is named after."""
    cluster, namespace = jobs.cluster, jobs.namespace
    hook = {"preStop": {"exec": {"command": ["python3", "-ISc", HOOK]}}}
    for name in STAGES:
        jobs.create(name, lifecycle=hook if name == "evicted" else None)
    jobs.start(*STAGES)
    listed = json.loads(decamp(cluster, "status", "--json"))["jobs"]
    uids = {job["name"].removeprefix(f"{namespace.name}/"): job["uid"] for job in listed}
    jobs.allow(NEW, "restored")
    jobs.evict("restored", "restoring", "saved")
    namespace.await_reason(jobs.await_replacement("saved"), "WaitingForCheckpoint")
    jobs.assert_rescued("restored")
    restoring = jobs.await_replacement("restoring")
    with (
        hook_held(namespace, jobs.first["evicted"].pod),
        outages.reading_held(cluster, uids["restoring"]) as is_reading,
        outages.dump_held(cluster, OLD, uids["saving"]) as is_dumping,
    ):
        jobs.allow(NEW, "restoring")
        jobs.evict("evicted", "saving")
        namespace.await_reason(jobs.first["saving"].pod, "Saving")
        namespace.await_reason(restoring, "Restoring")
        eventually(lambda: is_reading() and is_dumping(), "a restore and a save to be held")
        yield


@contextlib.contextmanager
def hook_held(namespace, pod):
    namespace.kubectl("exec", pod, "--", "touch", "/tmp/hold")
    try:
        yield
    finally:
        namespace.kubectl("exec", pod, "--", "rm", "/tmp/hold", check=False)


@pytest.mark.parametrize("part", ["agent", "engine", "controller"])
def test_a_part_is_killed_at_each_stage_of_a_rescue(cluster, namespace, jobs, part):
    jobs.create("deleted", "Deployment")
    jobs.start("deleted")
    decamp(cluster, "checkpoint", f"{namespace.name}/deleted")
    with contextlib.ExitStack() as outage:
        with held_at_each_stage(jobs):
            outage.enter_context(outages.killed(cluster, part))
        namespace.kubectl("delete", "pod", jobs.first["deleted"].pod, "--wait=false")
        jobs.allow(NEW, "saved", "new")
        jobs.create("new", command=["python3"])
        new = jobs.await_step("new")
        if part != "controller":
            told = namespace.await_reason(
                new.pod, "AgentSilent" if part == "agent" else "EngineUnavailable"
            )
            assert told["status"] == "False"
        jobs.await_replacement("saving")
        if part != "agent":
            jobs.await_replacement("evicted")
            jobs.await_replacement("deleted")
        jobs.assert_running("restored")

    if part == "controller":
        # These have no launcher, and on a node they would compute until they were replaced.
        for name in ("saving", "evicted"):
            eventually(lambda name=name: has_launcher(namespace, name), f"{name}'s third pod")
    jobs.allow(NEW, "saving", "evicted", "deleted")
    jobs.assert_rescued(*STAGES)
    assert jobs.await_step("deleted").run != jobs.first["deleted"].run
    namespace.await_reason(new.pod, "NoLauncher" if part == "controller" else "Protected")
    assert {step.address for step in jobs.steps("new")} == {new.address}
    namespace.assert_unbroken(new.run)


def has_launcher(namespace, name):
    pods = namespace.get("pods", selector=f"app={name}")
    return pods and all("initContainers" in pod["spec"] for pod in pods)


def test_without_nats_a_pod_is_saved_and_its_replacement_can_start_afresh(cluster, namespace, jobs):
    names = "patient", "hasty"
    for name in names:
        jobs.create(name)
    jobs.start(*names)
    with outages.killed(cluster, "nats"):
        jobs.allow(NEW, *names)
        jobs.evict(*names)
        for name in names:
            pod = jobs.await_replacement(name)
            assert f"{FRESH}=true" in namespace.await_reason(pod, "WaitingForEngine")["message"]
        namespace.kubectl("annotate", "pod", pod, f"{FRESH}=true")
        afresh = jobs.await_step("hasty")
        assert afresh.number == 0
        namespace.await_reason(pod, "EngineUnavailable")
    jobs.assert_rescued("patient")
    namespace.await_reason(pod, "Protected")
    assert {step.run for step in jobs.steps("hasty")} == {jobs.first["hasty"].run, afresh.run}
    namespace.assert_unbroken(afresh.run)


def test_new_agents_take_over_the_pods_that_run(cluster, namespace, jobs):
    names = "patient", "hasty"
    for name in names:
        jobs.create(name)
    jobs.start(*names)
    before = {pod["metadata"]["uid"] for pod in outages.pods_of(cluster, "agent")}
    install_chart(cluster, agent=VALUES["agent"] | {"podLabels": {"upgraded": "true"}})
    cluster.kubectl("rollout", "status", "daemonset/decamp-agent", "-n", "decamp", timeout=300)
    assert before.isdisjoint(pod["metadata"]["uid"] for pod in outages.pods_of(cluster, "agent"))
    for name in names:
        jobs.assert_running(name)
        assert {step.address for step in jobs.steps(name)} == {jobs.first[name].address}

    jobs.evict(*names)
    pod = jobs.await_replacement("hasty")
    assert f"{FRESH}=true" in namespace.await_reason(pod, "WaitingForCheckpoint")["message"]
    namespace.kubectl("annotate", "pod", pod, f"{FRESH}=true")
    namespace.await_reason(pod, "Starting")
    jobs.allow(NEW, *names)
    jobs.assert_rescued("patient")
    assert jobs.await_step("hasty").number == 0
    namespace.await_reason(pod, "Protected")


def test_an_uninstall_strands_no_pod(cluster, namespace, jobs):
    """It is the last here. A container with no `command` needs an agent to find its program."""
    jobs.create("running", "Deployment")
    jobs.create("waiting")
    jobs.create("restoring", command=["python3"])
    jobs.start("running", "waiting", "restoring")
    jobs.evict("waiting", "restoring")
    namespace.await_reason(jobs.await_replacement("waiting"), "WaitingForCheckpoint")
    jobs.await_replacement("restoring")
    with outages.reading_held(cluster, namespace.job("restoring")["uid"]) as is_reading:
        jobs.allow(NEW, "restoring")
        eventually(is_reading, "the restore to be held")
        uninstall_chart(cluster)
    jobs.allow(NEW, "waiting")
    first = jobs.first["running"]
    namespace.await_reason(first.pod, "Uninstalled")
    jobs.assert_running("running")
    namespace.assert_unbroken(first.run)

    namespace.kubectl("exec", first.pod, "--", "touch", "/tmp/stop", check=False)
    eventually(lambda: jobs.steps("running")[-1].run != first.run, "the container's restart")
    assert jobs.await_step("waiting").number == jobs.await_step("restoring").number == 0
    assert not [job for job in namespace.get("jobs") if "failed" in job["status"]]
