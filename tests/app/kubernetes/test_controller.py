"""The controller and `uninstall`. The tests share one installation, which the last one ends."""

import itertools
import json
import ssl
import time

import pytest

from support.fleet import Fleet, wait_for
from support.pod_control import DIGEST, HOOKS, Agents, Installation, Namespace, condition, name_of
from support.servers import Cluster, free_address, request
from support.workloads import RESCUE, container, job, owned_pod, replicas, template

NUMBERS = itertools.count()
GATE = {"name": "decamp/placement"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pods")
    with Cluster(folder / "cluster") as cluster, Fleet(folder / "fleet", no_proxy="*") as fleet:
        agents = Agents(fleet.start().nats.url, "a", "b")
        agents.start()
        try:
            yield Installation(cluster, fleet, agents)
        finally:
            agents.stop()


@pytest.fixture
def space(installed):
    space = Namespace(installed, f"n{next(NUMBERS)}")
    wait_for(lambda: is_mutated(space), "the webhook")
    return space


def is_mutated(space):
    return "podFailurePolicy" in space.do("POST", "jobs?dryRun=All", job("probe"))["spec"]


def start_of(pod):
    return pod["metadata"]["annotations"]["decamp/start"]


def is_deleting(space, pod):
    left = [it for it in space.pods() if it["metadata"]["uid"] == pod["metadata"]["uid"]]
    return all("deletionTimestamp" in it["metadata"] for it in left)


def test_a_moved_jobs_next_pod_is_steered_and_pinned_and_no_failure_is_counted(installed, space):
    fixed = {"cpu": "1", "memory": "1Gi"}
    limits = {"limits": [{"type": "Container", "min": fixed, "max": fixed}]}
    space.do("POST", "limitranges", {"metadata": {"name": "fixed"}, "spec": limits})
    resources = {"requests": fixed, "limits": fixed}
    space.do("POST", "jobs", job(pod=template(containers=[container(resources=resources)])))
    first = space.run(space.wait_for_pod("Starting"), "a")
    assert (first["status"]["qosClass"], start_of(first)) == ("Guaranteed", "soon")

    installed.fleet.spawn("move", "move", f"{space.name}/train", "--to", "b", "--force")
    wait_for(lambda: "finalizers" not in space.get(first)["metadata"], lambda: space.get(first))
    assert condition(space.get(first), "DisruptionTarget")["status"] == "True"
    wait_for(lambda: "Checkpointed" in space.events(first), lambda: space.events(first))
    space.finish(first, 75)

    second = space.wait_for_pod("WaitingForCheckpoint", first)
    assert "decamp/fresh" in condition(second)["message"]
    assert start_of(second) == "restore" and "schedulingGates" not in second["spec"]
    assert second["spec"]["containers"][0]["image"] == f"example.test/train:1@{DIGEST}"
    [required] = second["spec"]["affinity"]["nodeAffinity"].values()
    avoids = {"key": "decamp/node", "operator": "NotIn", "values": ["a"]}
    assert avoids in required["nodeSelectorTerms"][0]["matchExpressions"]
    node = installed.cluster.do("GET", "/api/v1/nodes/a")
    assert node["metadata"]["labels"] == {"decamp/node": "a"}

    second = space.run(second, "b")
    assert (condition(second)["reason"], start_of(second)) == ("Restored", "soon")
    assert space.events(second).count("Restored") == 1

    space.evict(second)
    wait_for(lambda: "taken away" in str(installed.fleet.story(f"{space.name}/train")))
    assert "finalizers" in space.get(second)["metadata"], "it may still succeed"
    installed.fleet.decamp("notify", "job.preempt", "--node", "b", "--job", f"{space.name}/train")
    wait_for(lambda: "finalizers" not in space.get(second)["metadata"], lambda: space.get(second))
    space.finish(second, 75)
    space.wait_for_pod("WaitingForCheckpoint", first, second)
    assert not space.do("GET", "jobs/train")["status"].get("failed")


def test_an_evicted_replica_is_waited_for_and_a_deleted_one_is_not(installed, space):
    space.do("POST", "deployments", replicas())
    first = space.run(space.wait_for_pod("Starting"), "a")
    space.do("DELETE", f"pods/{name_of(first)}")
    second = space.run(space.wait_for_pod("Starting", first), "a")
    assert installed.fleet.job(f"{space.name}/serve")

    space.evict(second)
    third = space.wait_for_pod("WaitingForCheckpoint", first, second)
    assert start_of(third) == "restore"

    space.do(
        "PATCH", f"pods/{name_of(third)}", {"metadata": {"annotations": {"decamp/fresh": "true"}}}
    )
    wait_for(lambda: start_of(space.get(third)) == "soon", lambda: space.get(third))


def test_a_suspended_jobs_work_is_kept_until_the_job_is_deleted(installed, space):
    fleet, name = installed.fleet, f"{space.name}/train"
    space.do("POST", "jobs", job())
    pod = space.run(space.wait_for_pod("Starting"), "a")
    space.do("PATCH", "jobs/train", {"spec": {"suspend": True}})
    wait_for(lambda: condition(space.get(pod), "DisruptionTarget").get("reason") == "JobSuspended")
    fleet.decamp("notify", "job.preempt", "--node", "a", "--job", name)
    space.wait_for_pod("Saved")
    space.finish(pod, 75)
    fleet.wait_for_job(name, waits_for="pod")

    space.do("DELETE", "jobs/train?propagationPolicy=Background")
    fleet.wait_for_job(name, state="cancelled")


def test_a_pod_that_cannot_be_protected_runs_and_is_told_why(installed, space):
    space.do("POST", "jobs", job(pod=template(containers=[container(tty=True)])))
    pod = space.wait_for_pod("Terminal")
    assert "initContainers" not in pod["spec"] and space.events(pod) == ["Terminal"]

    owner = space.do("POST", "replicasets", replicas(count=0))
    forged = owned_pod("ReplicaSet", "serve", "another-uid", labels=RESCUE | {"app": "serve"})
    forged["metadata"]["namespace"] = space.name
    assert GATE in space.do("POST", "pods", forged)["spec"]["schedulingGates"]
    forged = space.wait_for_pod("WrongOwner")
    assert start_of(forged) == "unprotected" and "schedulingGates" not in forged["spec"]
    assert not installed.fleet.job(f"{space.name}/{name_of(owner)}")


def test_a_namespace_opts_in_with_the_pods_that_it_has_already(installed, space):
    space.do("POST", "statefulsets", replicas(pod=template({})))
    [old] = wait_for(space.pods)
    opted = {"metadata": {"labels": RESCUE}}
    installed.cluster.do("PATCH", f"/api/v1/namespaces/{space.name}", opted)
    space.wait_for_pod("NoLauncher")
    space.do("DELETE", "pods/serve-0")
    space.wait_for_pod("Starting", old)
    assert installed.fleet.job(f"{space.name}/serve-0")


def test_a_pod_that_never_starts_is_ended(installed, space):
    def stall(pod):
        space.bind(pod, "a")
        space.set_state(pod, "Running", {"running": {"startedAt": "2020-01-01T00:00:00Z"}})
        old = {"type": "decamp/Protected", "status": "False", "reason": "Starting"}
        old["lastTransitionTime"] = "2020-01-01T00:00:00Z"
        space.do("PATCH", f"pods/{name_of(pod)}/status", {"status": {"conditions": [old]}})
        wait_for(lambda: is_deleting(space, pod), lambda: space.get(pod))

    probe = {"tcpSocket": {"port": 80}}
    space.do("POST", "jobs", job(pod=template(containers=[container(startupProbe=probe)])))
    stall(unhealthy := space.wait_for_pod("Starting"))
    assert "StartupFailed" in space.events(unhealthy)
    assert not condition(space.get(unhealthy), "DisruptionTarget")

    space.do("POST", "replicasets", replicas(pod=template(containers=[container(command=None)])))
    stall(agentless := space.wait_for_pod("Starting", unhealthy))
    assert "initContainers" not in space.wait_for_pod("NoAgent", agentless)["spec"]


@pytest.mark.parametrize("cause", ["dead node", "restarted kubelet"])
def test_a_startup_probe_that_only_seems_not_to_pass_costs_no_job(installed, space, cause):
    slow = container(command=None, startupProbe={"tcpSocket": {"port": 80}})
    space.do("POST", "jobs", job(pod=template(containers=[slow])))
    pod = space.run(space.wait_for_pod("Starting"), "b", started=cause != "dead node")
    long_ago = "2020-01-01T00:00:00Z"
    try:
        if cause == "dead node":
            installed.agents.silent.add("b")
            wait_for(lambda: condition(space.get(pod))["reason"] == "AgentSilent", "silence", 120)
        else:
            wait_for(lambda: "decamp/started-in" in space.get(pod)["metadata"]["annotations"])
        space.set_state(pod, "Running", {"running": {"startedAt": long_ago}})
        old = condition(space.get(pod)) | {"message": "old", "lastTransitionTime": long_ago}
        for _ in range(2):  # The second pass shows that the first is over.
            space.do("PATCH", f"pods/{name_of(pod)}/status", {"status": {"conditions": [old]}})
            wait_for(lambda: condition(space.get(pod))["message"] != "old", "a pass")
        assert not is_deleting(space, pod)
    finally:
        installed.agents.silent.clear()
    installed.fleet.wait_for_node("b", state="ready")


def test_only_one_pod_goes_without_the_launcher_for_want_of_an_agent(installed, space):
    space.do("POST", "replicasets", replicas(pod=template(containers=[container(command=None)])))
    first = space.run(space.wait_for_pod("Starting"), "a")
    key = f"{first['metadata']['ownerReferences'][0]['uid']}."
    maps = "/api/v1/namespaces/default/configmaps"
    exempt = {"metadata": {"name": "decamp-unprotected"}, "data": {key: str(int(time.time()))}}
    installed.cluster.ask("DELETE", f"{maps}/decamp-unprotected")
    installed.cluster.do("POST", maps, exempt)
    space.evict(first)
    assert space.wait_for_pod("WaitingForCheckpoint", first)["spec"]["initContainers"]


def test_a_pod_that_missed_the_webhook_makes_way_for_a_job_with_work(installed, space):
    space.do("POST", "replicasets", replicas())
    first = space.run(space.wait_for_pod("Starting"), "a")
    installed.cluster.do("DELETE", f"{HOOKS}/decamp")
    try:
        wait_for(lambda: not is_mutated(space), "the webhook to go")
        space.evict(first)
        wait_for(lambda: space.do("GET", "events?fieldSelector=reason=Replacing")["items"])
    finally:
        installed.renew_certificate()


def test_a_new_certificate_is_taken_up_and_nothing_is_rejected(installed):
    trusting = ssl.create_default_context(cadata=installed.renew_certificate())
    url = f"https://{installed.address}/readyz"
    wait_for(lambda: request(url, tls=trusting)[0] == 200, "the new certificate")

    def review(kind, it):
        asked = {"uid": "1", "operation": "CREATE", "kind": {"kind": kind}, "object": it}
        _, text = request(f"https://{installed.address}/mutate", {"request": asked}, tls=trusting)
        return json.loads(text)["response"]

    assert review("Pod", {"spec": {"containers": []}}) == {"uid": "1", "allowed": True}
    answer = review("Deployment", replicas(pod=template(hostPID=True)))
    assert answer["allowed"] and "`hostPID`" in answer["warnings"][0] and "patch" not in answer


def test_with_no_engine_the_next_leader_holds_only_a_replacement(installed, space):
    fleet = installed.fleet
    installed.start_controller("standby", free_address())
    space.do("POST", "replicasets", replicas())
    first = space.run(space.wait_for_pod("Starting"), "a")
    groups = "/api/v1/namespaces/default/configmaps/decamp-groups"
    wait_for(lambda: first["metadata"]["uid"] in installed.cluster.ask("GET", groups)[1])
    fleet.kill("engine")
    fleet.kill("controller")
    fleet.wait_for_output("standby", "is now the controller")
    installed.start_controller()
    wait_for(lambda: is_mutated(space), "the webhook")

    space.evict(first)
    space.do("POST", "jobs", job())
    replacement = space.wait_for_pod("WaitingForEngine")
    assert GATE in replacement["spec"]["schedulingGates"]
    assert "schedulingGates" not in space.wait_for_pod("EngineUnavailable")["spec"]

    fleet.restart("engine")
    assert name_of(space.wait_for_pod("WaitingForCheckpoint")) == name_of(replacement)
    assert space.events(first).count("Protected") == 1


def test_uninstalling_strands_no_pod(installed, space):
    space.do("POST", "jobs", job())
    running = space.run(space.wait_for_pod("Starting"), "a")
    space.do("POST", "jobs", job("late", template(containers=[container(command=None)])))
    late = space.wait_for_pod("Starting")

    installed.fleet.decamp("pods", "uninstall", *installed.flags, "--webhook", "decamp")
    running = space.get(running)
    assert start_of(running) == "unprotected" and not is_deleting(space, running)
    assert is_deleting(space, late)
    wait_for(lambda: [it for it in space.pods() if "initContainers" not in it["spec"]], space.pods)
    assert not space.do("GET", "jobs/late")["status"].get("failed")
    everywhere = installed.cluster.do("GET", "/api/v1/pods")["items"]
    assert not [it for it in everywhere if GATE in it["spec"].get("schedulingGates", ())]
