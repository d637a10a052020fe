"""A user's namespace in a cluster that has the chart, and what its jobs say as they run.

A deleted pod's log goes with it. So the jobs also send each step to a witness outside the nodes,
which can tell whether a step was lost, repeated, or made in two pods at once.
"""

import itertools
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

from decamp.events.kubernetes.names import CONDITION
from support import workloads
from support.kubernetes import chart, images

PROGRAMS = Path(__file__).with_name("programs")
TIMEOUT = 120

_PORTS = itertools.count(7000)
_WITNESS = """
import socket, sys, time
heard = socket.socket(type=socket.SOCK_DGRAM)
heard.bind((sys.argv[1], int(sys.argv[2])))
while True:
    text, (address, _) = heard.recvfrom(1024)
    print(address, text.decode(), time.time(), flush=True)
"""


class Step(NamedTuple):
    run: str
    """Chosen at random when the program starts, so it differs after a start from the beginning."""
    pod: str
    address: str
    """Of the pod. It tells apart two that have one name, as a StatefulSet's do."""
    number: int
    said: str
    time: float


def eventually(condition, what, timeout=TIMEOUT):
    """It asks seldom, because a kubectl takes processor time from what is waited for."""
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.3)
    return result


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self._heard = cluster.folder / f"{name}.steps"
        self._address = cluster.address, next(_PORTS)

    def __enter__(self):
        with self._heard.open("w") as output:
            words = sys.executable, "-ISc", _WITNESS, *self._address
            self._witness = self.cluster.spawn(*words, stdout=output)
        restricted = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.name, "labels": restricted}
        self.cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.kubectl("create", "configmap", "programs", f"--from-file={PROGRAMS}")
        return self

    def __exit__(self, *_):
        self._witness.kill()
        self.kubectl("delete", "jobs,deployments,statefulsets,pods", "--all", "--wait=false")
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false")

    def kubectl(self, verb, *arguments, **options):
        return self.cluster.kubectl(verb, f"--namespace={self.name}", *arguments, **options)

    def template(self, program, *arguments, image=images.JOB, spec=None, **container):
        """Its container has no command, so the program is run by the image's entry point."""
        variables = {"WITNESS": "{}:{}".format(*self._address), "PYTHONDONTWRITEBYTECODE": "1"}
        mounts = [{"name": "programs", "mountPath": "/programs"}]
        usual = {
            "image": image,
            "command": None,
            "args": [f"/programs/{program}", *map(str, arguments)],
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": mounts + container.pop("volumeMounts", []),
        }
        spec = dict(spec or {})
        elsewhere = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [chart.HOME]}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [elsewhere]}]}
        pod = {
            "containers": [workloads.container(**usual | container), *spec.pop("containers", ())],
            "volumes": [{"name": "programs", "configMap": {"name": "programs"}}],
            "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        }
        pod["volumes"] += spec.pop("volumes", ())
        return workloads.template(**pod | spec)

    def create(self, kind, body):
        """Return the API server's warnings."""
        version = {"Job": "batch/v1", "Deployment": "apps/v1", "StatefulSet": "apps/v1"}
        text = json.dumps({"apiVersion": version.get(kind, "v1"), "kind": kind} | body)
        command = 'kubectl create --namespace="$0" --filename=- 2>&1 >/dev/null'
        return self.cluster.on("control", "sh", "-c", command, self.name, input=text)

    def get(self, kind, name=None, selector=""):
        return self.cluster.get(kind, name, self.name, selector)

    def node_of(self, pod):
        return self.get("pod", pod)["spec"]["nodeName"]

    def condition(self, pod):
        conditions = (self.get("pod", pod) or {"status": {}})["status"].get("conditions", ())
        return next((each for each in conditions if each["type"] == CONDITION), {})

    def await_reason(self, pod, *reasons):
        def has_one():
            return (found := self.condition(pod)).get("reason") in reasons and found

        return eventually(has_one, f"{pod} to be {' or '.join(reasons)}")

    def events(self, pod):
        """The reasons of decamp's Events about a pod."""
        ours = (each for each in self.get("events") if each["source"].get("component") == "decamp")
        return [each["reason"] for each in ours if each["involvedObject"]["name"] == pod]

    def job(self, name):
        """What `decamp status` says of a job."""
        said = chart.decamp(self.cluster, "status", f"{self.name}/{name}", "--json")
        return json.loads(said)["jobs"][0]

    def steps(self, run=None):
        lines = self._heard.read_text().split("\n")[:-1]
        steps = (Step(r, p, a, int(n), s, float(t)) for a, r, p, n, s, t in map(str.split, lines))
        return [step for step in steps if run in (None, step.run)]

    def await_step(self, run=None, *, after=(), timeout=TIMEOUT):
        """The first step that is made in another pod than those of these steps."""
        left = {step.address for step in after}

        def first():
            later = (step for step in self.steps(run) if step.address not in left)
            step = next(later, None)
            # A job that was saved just before it told of a step still gives the last pod's name.
            if step and step.pod in {each.pod for each in after}:
                second = next((each for each in later if each.address == step.address), None)
                return second and step._replace(pod=second.pod)
            return step

        return eventually(first, f"a step in a pod other than {left or 'none'}", timeout)

    def await_protected(self, run=None, *, after=()):
        step = self.await_step(run, after=after)
        self.await_reason(step.pod, "Protected", "Restored")
        return step

    def assert_unbroken(self, run):
        """No step is lost or repeated, and no pod makes one after the next pod has."""
        numbers = [step.number for step in self.steps(run)]
        assert numbers == list(range(len(numbers)))
