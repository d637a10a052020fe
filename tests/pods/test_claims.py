"""Who may go on from a checkpoint, and what a pod gains by being restored, on real kubelets."""

import dataclasses
import secrets

from support import workloads
from support.kubernetes import images
from support.kubernetes.chart import NAMESPACE, decamp, drained
from support.kubernetes.layers import layer
from support.kubernetes.namespace import Namespace, eventually

NODES = ("node-2", "node-3")
MOVED_TAG, OTHER_IMAGE = "images.test/job:moved", "images.test/job:other"
MARKERS = "/var/lib/markers"
CREDENTIALS = "^(Uid|Gid|Groups|Cap[A-Za-z]+|NoNewPrivs|Seccomp):"


def first_step(namespace, name):
    """Wait for it, in a pod whose name begins like this."""

    def first():
        return next((step for step in namespace.steps() if step.pod.startswith(name)), None)

    return eventually(first, f"a step in {name}")


def test_the_agent_cannot_change_pods(cluster, chart):
    def may(verb, *what):
        account = f"--as=system:serviceaccount:{NAMESPACE}:decamp-agent"
        return cluster.kubectl("auth", "can-i", verb, *what, "-A", account, check=False).strip()

    assert may("get", "pods") == "yes"
    assert {may(verb, "pods") for verb in ("patch", "update", "create", "delete")} == {"no"}
    assert may("patch", "pods", "--subresource=status") == "no"


def test_only_the_rightful_pod_claims_a_checkpoint(cluster, namespace):
    job = images.build(images.JOB)
    layers = [*job.layers, layer({"/etc/other": b"other"})]
    cluster.load(dataclasses.replace(job, name=OTHER_IMAGE, layers=layers))
    for node, image in zip(NODES, (images.JOB, OTHER_IMAGE), strict=True):
        cluster.on(node, "ctr", "--namespace=k8s.io", "image", "tag", "--force", image, MOVED_TAG)
    namespace.kubectl("create", "serviceaccount", "other")

    def replica_set(space, name, **spec):
        pod = space.template("count.py", image=MOVED_TAG, spec=spec)
        return workloads.replicas(name, 1, pod) | {"apiVersion": "apps/v1"}

    # While this class does not exist, the owner can make no pod.
    cluster.kubectl("create", "priorityclass", namespace.name)
    cluster.kubectl("cordon", "node-3")
    namespace.create(
        "ReplicaSet", replica_set(namespace, "count", priorityClassName=namespace.name)
    )
    first = namespace.await_protected()
    real = namespace.get("pod", first.pod)["metadata"]
    cluster.kubectl("delete", "priorityclass", namespace.name)
    cluster.kubectl("uncordon", "node-3")

    def forged(space, name, **spec):
        """A pod that has the real one's owner and labels."""
        pod = replica_set(space, "count", **spec)["spec"]["template"]
        pod["metadata"] |= {"name": name, "ownerReferences": real["ownerReferences"]}
        return pod

    with drained(cluster, "node-2"), Namespace(cluster, f"{namespace.name}-b") as neighbour:
        eventually(lambda: not namespace.get("pods"), "the saved pod to go")
        namespace.kubectl("scale", "replicaset/count", "--replicas=4")  # Or it deletes the others.
        with_other_image = forged(namespace, "image")
        with_other_image["spec"]["containers"][0]["image"] = OTHER_IMAGE
        namespace.create("Pod", with_other_image)
        namespace.create("Pod", forged(namespace, "account", serviceAccountName="other"))
        namespace.create("Pod", forged(namespace, "context", securityContext={"fsGroup": 7}))
        namespace.create("ReplicaSet", replica_set(namespace, "owner"))
        # The garbage collector deletes the first of these, sooner or later.
        neighbour.create("Pod", forged(neighbour, "forged"))
        neighbour.create("ReplicaSet", replica_set(neighbour, "count"))
        others = [first_step(namespace, name) for name in ("image", "account", "context", "owner")]
        for step in (*others, first_step(neighbour, "count")):
            assert (step.number, step.run == first.run) == (0, False)
        namespace.kubectl("delete", "replicaset/owner", "pod/image", "pod/account", "pod/context")
        namespace.kubectl("scale", "replicaset/count", "--replicas=1")

        # The owner's own pod has only a node on which its tag names other contents.
        cluster.kubectl("create", "priorityclass", namespace.name)
        namespace.kubectl("annotate", "replicaset/count", "try=again")
        story = "explain", f"{namespace.name}/count"
        eventually(lambda: "[other_image]" in decamp(cluster, *story), "the refusal")
    second = namespace.await_protected(first.run, after=[first])
    assert (namespace.node_of(second.pod), second.pod[:6]) == ("node-2", "count-")
    namespace.assert_unbroken(first.run)
    assert {it.run for it in namespace.steps() if it.pod.startswith("count-")} == {first.run}


def test_a_restored_job_gains_nothing_and_a_restart_does_not_go_back(cluster, namespace):
    secret = secrets.token_hex()
    for node in NODES:
        # They are open to all, so that only the links are in the way.
        plant = f"mkdir -p {MARKERS}; cd {MARKERS}; echo {secret} >file; chmod 777 . file"
        cluster.on(node, "sh", "-ec", plant)

    def markers():
        look = f"cd {MARKERS}; stat -c '%n %a %u %g %y %z' . *; cat *"
        return [cluster.on(node, "sh", "-c", look) for node in NODES]

    def run(pod, script):
        return namespace.kubectl("exec", pod, "--container=main", "--", "sh", "-ec", script)

    def credentials(pod):
        return run(pod, f"grep -Eh '{CREDENTIALS}' /proc/$(pidof python3)/status")

    baseline = "pod-security.kubernetes.io/enforce=baseline"
    cluster.kubectl("label", "namespace", namespace.name, baseline, "--overwrite")
    scratch = [{"name": "scratch", "mountPath": "/scratch"}]
    # In the next pod, these links lie where the checkpoint has a folder and a file.
    links = f"ln -s {MARKERS} /scratch/folder; ln -s {MARKERS}/file /scratch/file"
    init = workloads.container("init", image=images.JOB, command=["sh", "-ec", links])
    spec = {
        "initContainers": [init | {"volumeMounts": scratch}],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "securityContext": {"supplementalGroups": [7], "fsGroup": 8},
    }
    probe = {"httpGet": {"port": 8000}, "periodSeconds": 1, "timeoutSeconds": 60}
    as_root = {"securityContext": {"runAsUser": 0}, "livenessProbe": probe}
    as_root["startupProbe"] = probe | {"failureThreshold": 300}
    cluster.kubectl("cordon", "node-3")
    for name, fields in (("user", {}), ("root", as_root)):
        pod = namespace.template("probed.py", spec=spec, volumeMounts=scratch, **fields)
        namespace.create("Deployment", workloads.replicas(name, 1, pod))
    before = [first_step(namespace, name) for name in ("user", "root")]
    cluster.kubectl("uncordon", "node-3")

    places = "/tmp /scratch /dev/shm /.decamp/handshake/save"
    targets = f"{MARKERS} {MARKERS}/file /proc/1/root{MARKERS}/file {'../' * 20}{MARKERS[1:]}"
    each_link = f"for at in {places}; do n=0; for to in {targets}; do n=$((n+1)); %s; done; done"
    for step in before:
        namespace.await_protected(step.run)
        own_files = "cd /scratch; rm folder file; mkdir folder; echo job | tee file folder/file"
        run(step.pod, f"{own_files}; {each_link % 'ln -s $to $at/link$n'}")
    had, untouched = [credentials(step.pod) for step in before], markers()
    assert "Seccomp:\t2" in had[0] and "Groups:\t7 8 1000" in had[0] and "Uid:\t0" in had[1]

    with drained(cluster, "node-2"):
        after = [namespace.await_protected(step.run, after=[step]) for step in before]
    assert [credentials(step.pod) for step in after] == had
    assert markers() == untouched
    for step in after:
        namespace.assert_unbroken(step.run)
        still_links = each_link % "test $(readlink $at/link$n) = $to; test ! -e $at/link$n"
        said = run(step.pod, f"{still_links}; cat /scratch/file /scratch/folder/file")
        assert said == "job\njob\n"

    # One exits with an error, and the kubelet stops the other for failing its probe.
    for step, file in zip(after, ("/tmp/stop", "/tmp/hung"), strict=True):
        namespace.kubectl("exec", step.pod, "--container=main", "--", "touch", file, check=False)

    def restarts():
        runs = {step.run for step in before}
        for each in runs:
            namespace.assert_unbroken(each)
        firsts = {it.pod for it in namespace.steps() if it.run not in runs and it.number == 0}
        return len(firsts) == len(after) and firsts

    assert eventually(restarts, "both to start from the beginning") == {it.pod for it in after}
