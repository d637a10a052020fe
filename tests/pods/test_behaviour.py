"""A labelled pod behaves as any other pod does, on real kubelets."""

import json

from support import workloads
from support.kubernetes import images
from support.kubernetes.chart import drained
from support.kubernetes.cluster import SHARED
from support.kubernetes.namespace import eventually

FOLDERS = ("/scratch", "/dev/shm", "/home/job", "/data")
LIMITS = {"limits": {"memory": "128Mi"}}


def probe(path, **fields):
    usual = {"httpGet": {"path": path, "port": 8000}, "periodSeconds": 2, "timeoutSeconds": 60}
    return usual | fields


def mounts(*names, **fields):
    return [{"name": name, "mountPath": f"/{name}", **fields} for name in names]


def shell(name, script, volumes, **fields):
    command = ["sh", "-ec", script]
    return workloads.container(
        name, image=images.JOB, command=command, volumeMounts=mounts(*volumes), **fields
    )


def sidecar(name, script, volumes, **fields):
    idle = "trap 'exit 0' TERM; sleep 3600 & wait"
    return shell(name, f"{script}; {idle}", volumes, resources=LIMITS, **fields)


def create(namespace, kind, name, spec, version="v1"):
    namespace.create(kind, {"apiVersion": version, "metadata": {"name": name}, "spec": spec})


def run_in(namespace, pod, script, **options):
    return namespace.kubectl("exec", pod, "-c", "main", "--", "sh", "-ec", script, **options)


def tell_to_end(namespace, pod, how):
    run_in(namespace, pod, f"echo {how} > /tmp/next; mv /tmp/next /tmp/stop", check=False)


def main_of(namespace, pod):
    statuses = namespace.get("pod", pod)["status"]["containerStatuses"]
    return next(each for each in statuses if each["name"] == "main")


def await_end(namespace, pod):
    ended = eventually(lambda: main_of(namespace, pod)["state"].get("terminated"), f"{pod}'s end")
    return ended["exitCode"], ended["reason"]


def named(namespace, step):
    """The step with its pod's name. An index has another host name, as has `hostNetwork`."""

    def found():
        pods = namespace.get("pods")
        return [it["metadata"]["name"] for it in pods if it["status"].get("podIP") == step.address]

    return step._replace(pod=eventually(found, f"the pod at {step.address}")[0])


def await_next(namespace, step):
    step = named(namespace, namespace.await_step(step.run, after=[step]))
    namespace.await_reason(step.pod, "Restored")
    return step


def await_programs(namespace, count):
    """A step of each, by its owner's name and its index."""
    eventually(lambda: len({it.run for it in namespace.steps()}) == count, f"{count} programs")
    steps = (named(namespace, it) for it in {it.run: it for it in namespace.steps()}.values())
    return {it.pod.partition("-")[0] + it.said.strip("-"): it for it in steps}


def await_sigterm(namespace, step):
    eventually(lambda: namespace.steps(step.run)[-1].said == "SIGTERM", f"SIGTERM in {step.pod}")


def await_outcome(namespace, job):
    def outcome():
        conditions = namespace.get("job", job)["status"].get("conditions", ())
        return next((it["type"] for it in conditions if it["type"] in ("Complete", "Failed")), None)

    return eventually(outcome, f"the end of {job}")


def provide_claim(cluster, namespace):
    (folder := cluster.shared / namespace.name).mkdir()
    folder.chmod(0o777)
    modes, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Gi"}
    volume = {"capacity": size, "hostPath": {"path": f"{SHARED}/{namespace.name}"}}
    volume["claimRef"] = {"namespace": namespace.name, "name": "data"}
    create(namespace, "PersistentVolume", namespace.name, modes | volume)
    create(namespace, "PersistentVolumeClaim", "data", modes | {"resources": {"requests": size}})


def pod_with_everything(namespace):
    """Its label is its namespace's."""
    seed = "hostname > /scratch/seed; touch /scratch/task"
    renew = "hostname > /tokens/token; touch /scratch/of-$(hostname) /dev/shm/of-$(hostname)"
    renewed = {"exec": {"command": ["sh", "-c", "test -e /dev/shm/of-$(hostname)"]}}
    native = {"restartPolicy": "Always", "startupProbe": probe("", httpGet=None) | renewed}
    spec = {
        "initContainers": [
            shell("seed", seed, ["scratch"], resources=LIMITS),
            sidecar("native", renew, ["scratch", "tokens"], **native),
        ],
        "containers": [sidecar("plain", "true", ["scratch"])],
        "volumes": [
            {"name": "scratch", "emptyDir": {}},
            {"name": "tokens", "emptyDir": {"medium": "Memory"}},
            {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
        ],
    }
    pod = namespace.template(
        "ordinary.py",
        *FOLDERS,
        spec=spec,
        resources=LIMITS,
        volumeMounts=mounts("scratch", "data") + mounts("tokens", readOnly=True),
        startupProbe=probe("/starting", failureThreshold=60),
        readinessProbe=probe("/unready", failureThreshold=1),
        livenessProbe=probe("/dead", failureThreshold=1),
        lifecycle={"preStop": {"exec": {"command": ["sh", "-c", "hostname >> /scratch/hooks"]}}},
    )
    return pod | {"metadata": {"labels": {}}}


def test_one_drain_moves_a_namespaces_pods_and_they_behave_as_before(cluster, namespace):
    labels = "decamp/rescue=true", "pod-security.kubernetes.io/enforce-"
    cluster.kubectl("label", "namespace", namespace.name, *labels)
    provide_claim(cluster, namespace)
    # Its seven containers fill the quota, so no replacement fits until a pod has ended.
    create(namespace, "ResourceQuota", "all", {"hard": {"limits.memory": f"{7 * 128}Mi"}})
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"job-name": "index"}}}
    create(namespace, "PodDisruptionBudget", "index", budget, "policy/v1")

    def plain(labels, **spec):
        pod = namespace.template("ordinary.py", resources=LIMITS, spec=spec)
        return pod | {"metadata": {"labels": labels}}

    cluster.kubectl("cordon", "node-3")
    indexed = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    indexed |= {"backoffLimit": None, "backoffLimitPerIndex": 0}
    namespace.create("Job", workloads.job("full", pod_with_everything(namespace)))
    namespace.create("Job", workloads.job("index", plain({}), **indexed))
    namespace.create("Deployment", workloads.replicas("host", 1, plain({}, hostNetwork=True)))
    namespace.create("Deployment", workloads.replicas("out", 1, plain({"decamp/rescue": "false"})))
    before = await_programs(namespace, 5)
    out = before.pop("out")
    for step in before.values():
        namespace.await_reason(step.pod, "Protected")
    first = before["full"].pod
    eventually(lambda: main_of(namespace, first)["ready"], "readiness")
    run_in(namespace, first, "rm /scratch/task")

    cluster.kubectl("uncordon", "node-3")
    with drained(cluster, "node-2"):
        after = {key: await_next(namespace, step) for key, step in before.items()}
    await_sigterm(namespace, out)
    for step in before.values():
        namespace.assert_unbroken(step.run)
    # The budget lets the second index go only once the first runs again.
    earlier, later = sorted((after["index0"], after["index1"]), key=lambda it: it.time)
    assert namespace.steps(later.run)[later.number - 1].time > earlier.time
    for job in namespace.get("jobs"):
        assert "failed" not in job["status"]
    assert [after[f"index{it}"].pod[:8] for it in "01"] == ["index-0-", "index-1-"]

    tell_to_end(namespace, after["index0"].pod, 75)
    tell_to_end(namespace, after["index1"].pod, "grow")
    full = after["full"]
    said = run_in(namespace, full.pod, "cat /scratch/seed /scratch/hooks /tokens/token")
    assert said.split() == [first, first, full.pod]
    names = [f"of-{pod}" for pod in (first, full.pod)]
    said = run_in(namespace, full.pod, "ls /scratch; ls /dev/shm")
    assert sorted(said.split()) == sorted(["hooks", "seed", *2 * [*names, "steps"]])
    said = run_in(namespace, full.pod, f"for it in {' '.join(FOLDERS)}; do xargs <$it/steps; done")
    for steps in (line.split() for line in said.splitlines()):
        assert steps == list(map(str, range(max(len(steps), full.number))))
    log = cluster.logs(full.pod, "-c", "main", namespace=namespace.name)
    assert log.startswith(f"{full.run} {full.pod} {full.number} -\n")

    eventually(lambda: main_of(namespace, full.pod)["ready"], "readiness")
    run_in(namespace, full.pod, "touch /tmp/unready")
    eventually(lambda: not main_of(namespace, full.pod)["ready"], "the readiness probe to fail")
    run_in(namespace, full.pod, "touch /tmp/dead", check=False)
    await_sigterm(namespace, full)

    assert await_end(namespace, after["index0"].pod) == (75, "Error")
    assert await_end(namespace, after["index1"].pod) == (137, "OOMKilled")
    assert await_outcome(namespace, "index") == "Failed"
    assert namespace.get("job", "index")["status"]["failed"] == 2
    for name in ("index-0", "index-1"):
        eventually(lambda it=name: namespace.job(it)["state"] == "failed", f"{name} to fail")


def test_a_suspension_saves_and_a_delete_a_rollout_and_a_scale_down_do_not(namespace):
    hook = ["sh", "-c", "echo 0 > /tmp/next; mv /tmp/next /tmp/stop; sleep 600"]
    for name in ("suspended", "deleted"):
        namespace.create("Job", workloads.job(name, namespace.template("ordinary.py")))
    hooked = namespace.template("ordinary.py", lifecycle={"preStop": {"exec": {"command": hook}}})
    namespace.create("Job", workloads.job("hooked", hooked))
    web = namespace.template(
        "ordinary.py",
        startupProbe=probe("/starting", failureThreshold=60),
        readinessProbe=probe("/unready", timeoutSeconds=1, failureThreshold=2),
        livenessProbe=probe("/dead", timeoutSeconds=1, failureThreshold=1),
    )
    namespace.create("Deployment", workloads.replicas("web", 1, web))
    first = await_programs(namespace, 4)
    for step in first.values():
        namespace.await_reason(step.pod, "Protected")

    # A job that is stopped, as it is during a periodic save, is not ready but counts as alive.
    def is_ready_after(signal):
        """It is sent again each time, since a real save may undo it."""
        run_in(namespace, first["web"].pod, f"kill -{signal} $(pidof python3)")
        return main_of(namespace, first["web"].pod)["ready"]

    eventually(lambda: is_ready_after("CONT"), "readiness")
    eventually(lambda: not is_ready_after("STOP"), "the readiness probe to fail")
    eventually(lambda: is_ready_after("CONT"), "readiness")
    namespace.assert_unbroken(first["web"].run)

    def suspend(value):
        namespace.kubectl("patch", "job/suspended", "-p", json.dumps({"spec": {"suspend": value}}))

    suspend(True)
    namespace.kubectl("delete", "pod", first["deleted"].pod, first["hooked"].pod, "--wait=false")
    namespace.kubectl("rollout", "restart", "deployment/web")
    await_sigterm(namespace, first["deleted"])
    await_sigterm(namespace, first["web"])
    second = namespace.await_protected(after=first.values())
    assert second.number == 0
    namespace.kubectl("scale", "deployment/web", "--replicas=0")
    await_sigterm(namespace, second)
    # Each has exited with 0, but was not done.
    assert [await_outcome(namespace, job) for job in ("deleted", "hooked")] == ["Failed", "Failed"]

    eventually(lambda: not namespace.get("pods"), "every pod to go")
    suspend(False)
    resumed = await_next(namespace, first["suspended"])
    tell_to_end(namespace, resumed.pod, 0)
    assert await_outcome(namespace, "suspended") == "Complete"
    namespace.assert_unbroken(resumed.run)
    saves = (it for it in namespace.get("events") if it["reason"] in ("Saving", "Saved"))
    assert {it["involvedObject"]["name"] for it in saves} <= {first["suspended"].pod}
