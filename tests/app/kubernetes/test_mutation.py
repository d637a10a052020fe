"""What the webhook makes of pods and Jobs."""

import pytest

from decamp.kubernetes import pods
from decamp.kubernetes.mutation import Injection
from decamp.kubernetes.patches import json_patch
from decamp.kubernetes.webhook import admit
from support.workloads import RESCUE, container, job, owned_pod, template

INJECTION = Injection("decamp:1")
GPU = {"limits": {"nvidia.com/gpu": "1", "memory": "1Gi"}, "requests": {"cpu": "2"}}
IGNORE = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}


def admitted(it, kind="Pod", **facts):
    changed, obstacle = admit(kind, it, INJECTION, **facts)
    assert obstacle is None
    return changed


def test_the_patch_only_adds_to_what_others_wrote_and_a_second_one_is_empty():
    pod = owned_pod(
        schedulingGates=[{"name": "kueue.x-k8s.io/admission"}],
        initContainers=[container("sidecar", restartPolicy="Always")],
        terminationGracePeriodSeconds=600,
        fromTheFuture={"a": 1},
    )
    changed = admitted(pod)
    assert {each["op"] for each in json_patch(pod, changed)} == {"add"}
    spec = changed["spec"]
    assert [each["name"] for each in spec["initContainers"]] == ["decamp", "sidecar"]
    assert spec["schedulingGates"] == [
        *pod["spec"]["schedulingGates"],
        {"name": "decamp/placement"},
    ]
    assert spec["containers"][0]["command"] == ["/.decamp/launcher", "run", "--", "train"]
    assert admitted(changed) == changed


def test_a_container_with_no_command_keeps_its_arguments_for_the_images_entry_point():
    changed = admitted(owned_pod(containers=[container(command=None, args=["-v"])]))
    [main] = changed["spec"]["containers"]
    assert (main["command"][1:], main["args"]) == (["run", "--entrypoint", "--"], ["-v"])
    assert pods.needs_entrypoint(changed)


@pytest.mark.parametrize(
    ("annotations", "saved"),
    [
        ({}, "gpu"),
        ({"kubectl.kubernetes.io/default-container": "last"}, "last"),
        ({"kubectl.kubernetes.io/default-container": "last", "decamp/container": "first"}, "first"),
    ],
)
def test_which_container_is_saved(annotations, saved):
    three = [container("first"), container("gpu", resources=GPU), container("last")]
    pod = owned_pod(containers=three)
    pod["metadata"]["annotations"] = annotations
    changed = admitted(pod)
    assert [it["name"] for it in changed["spec"]["containers"] if it not in three] == [saved]
    assert changed["metadata"]["annotations"]["decamp/container"] == saved


def test_the_init_container_asks_for_no_gpu_and_is_not_root_in_a_pod_that_is():
    pod = owned_pod(containers=[container(resources=GPU)], securityContext={"runAsUser": 0})
    [installer] = admitted(pod)["spec"]["initContainers"]
    assert installer["resources"] == {"limits": {"memory": "1Gi"}, "requests": {"cpu": "2"}}
    assert installer["securityContext"]["runAsUser"] > 0


def test_a_users_startup_probe_decides_but_only_once_the_job_runs():
    probe = {"exec": {"command": ["true"]}, "periodSeconds": 5, "failureThreshold": 4}
    changed = admitted(owned_pod(containers=[container(startupProbe=probe)]))
    probe = changed["spec"]["containers"][0]["startupProbe"]
    assert probe["exec"]["command"] == ["/.decamp/launcher", "started", "--", "true"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 365 * 86400
    assert changed["metadata"]["annotations"]["decamp/startup-limit"] == "20"


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({"httpGet": {"port": 80}}, {"timeoutSeconds": 1 + 100}),
        ({"grpc": {"port": 80}, "failureThreshold": 1}, {"timeoutSeconds": 1 + 300}),
        ({"exec": {"command": ["true"]}, "periodSeconds": 5}, {"failureThreshold": 3 + 60}),
    ],
)
def test_a_liveness_probe_allows_for_a_save_as_long_as_the_grace_period(given, changes):
    main = container(livenessProbe=given, readinessProbe=dict(given))
    changed = admitted(owned_pod(containers=[main], terminationGracePeriodSeconds=300))
    [main] = changed["spec"]["containers"]
    assert (main["livenessProbe"], main["readinessProbe"]) == (given | changes, given)


@pytest.mark.parametrize(("kind", "told"), [("Job", True), ("ReplicaSet", False)])
def test_a_launcher_is_told_whether_its_pod_is_a_jobs(kind, told):
    files = admitted(owned_pod(kind))["spec"]["volumes"][-1]["downwardAPI"]["items"]
    assert ("job" in [each["path"] for each in files]) == told


@pytest.mark.parametrize(
    ("pod", "reason"),
    [
        (owned_pod(containers=[container(tty=True)]), "Terminal"),
        (owned_pod(shareProcessNamespace=True), "SharedProcesses"),
        (owned_pod(hostPID=True), "HostPID"),
        (owned_pod(hostUsers=False), "UserNamespace"),
        (owned_pod(os={"name": "windows"}), "Windows"),
        (owned_pod(nodeName="a"), "NodeName"),
        (owned_pod(volumes=[{"name": "decamp"}]), "NameTaken"),
        (owned_pod(kind="DaemonSet"), "NoOwner"),
        (template(), "NoOwner"),
    ],
)
def test_what_cannot_be_protected_is_left_as_it_is(pod, reason):
    changed, obstacle = admit("Pod", pod, INJECTION)
    assert (changed, obstacle.reason) == (pod, reason)


def test_a_runtime_class_is_judged_by_its_handler():
    pod = owned_pod(runtimeClassName="special")
    assert admit("Pod", pod, INJECTION, runtime_handler="runsc")[1].reason == "Sandboxed"
    assert pods.has_launcher(admitted(pod, runtime_handler="nvidia"))


@pytest.mark.parametrize(
    ("labels", "in_namespace", "changes"),
    [({}, False, False), ({}, True, True), ({"decamp/rescue": "false"}, True, False)],
)
def test_a_namespace_opts_in_and_a_pod_opts_out(labels, in_namespace, changes):
    changed = admitted(owned_pod(labels=labels), in_namespace=in_namespace)
    assert pods.has_launcher(changed) == changes


def test_a_jobs_own_label_reaches_its_pods():
    labelled = job(pod=template({}))
    labelled["metadata"]["labels"] = RESCUE
    assert admitted(labelled, "Job")["spec"]["template"]["metadata"]["labels"] == RESCUE


def test_a_job_ignores_disruptions_unless_it_says_otherwise_or_may_not():
    by_code = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}
    changed = admitted(job(podFailurePolicy={"rules": [by_code]}), "Job")
    assert changed["spec"]["podFailurePolicy"]["rules"] == [IGNORE, by_code]
    assert admitted(changed, "Job") == changed

    own = {"rules": [IGNORE | {"action": "Count"}]}
    assert admitted(job(podFailurePolicy=own), "Job")["spec"]["podFailurePolicy"] == own
    restarting = admitted(job(pod=template(restartPolicy="OnFailure")), "Job")["spec"]
    assert "podFailurePolicy" not in restarting
    assert restarting["podReplacementPolicy"] == "Failed"
