"""The webhook and the controller, with a real control plane and a real engine.

There are no nodes: a test plays the scheduler and the kubelet, and `Agents` answers the engine.
"""

import asyncio
import base64
import contextlib
import threading
import time

from decamp.access.certificates import Authority
from decamp.events.bus import Address
from decamp.events.commands import COMMANDS, Activate, Prepare, Save, Stop, StoreCommand
from decamp.events.connection import connect
from decamp.events.model import Host, Image, NodeInfo, Origin
from decamp.events.pods import PODS, WaitingPod
from decamp.events.reports import Heartbeat, MemberHeartbeat, MemberReport, Register, StoreReport
from decamp.executors.protocol.member import phase_after
from support.fleet import wait_for
from support.servers import free_address

DIGEST = "sha256:" + "a" * 64
HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_RIGHTS = (
    ("", "pods", "get list watch patch delete"),
    ("", "pods/status nodes", "patch"),
    ("", "events", "create"),
    ("", "namespaces", "list watch"),
    ("", "configmaps", "get patch create"),
    ("batch", "jobs", "get"),
    ("apps", "replicasets statefulsets", "get"),
    ("node.k8s.io", "runtimeclasses", "get"),
    ("coordination.k8s.io", "leases", "get update create"),
    ("admissionregistration.k8s.io", "mutatingwebhookconfigurations", "delete"),
)
_HOST = Host(criu="4.2.1", store="0123456789abcdef")


class Agents(threading.Thread):
    """They report as real ones do, and run nothing."""

    def __init__(self, url, *nodes):
        super().__init__(daemon=True)
        self._url, self._ending = url, False
        self.waiting = {node: {} for node in nodes}
        self.silent = set()
        self._members = {node: set() for node in nodes}

    def run(self):
        asyncio.run(self._serve())

    def stop(self):
        self._ending = True
        self.join()

    async def _serve(self):
        async with connect(Address(self._url), "agents") as self._bus:
            subjects = self._bus.subjects
            await self._bus.client.subscribe(subjects.under("command"), cb=self._obey)
            for node in self.waiting:
                info = NodeInfo(
                    name=node,
                    boot_id=node,
                    state_id=node,
                    host=_HOST,
                    allow_root=True,
                    features=frozenset({PODS}),
                    labels={"kubernetes.io/arch": "amd64"},
                )
                await self._bus.send(
                    subjects.of("report", node), Register(info=info, at=time.time())
                )
            while not self._ending:
                for node, members in self._members.items():
                    beat = Heartbeat(
                        **_sender(node),
                        at=time.time(),
                        members=tuple(MemberHeartbeat(member=each) for each in members),
                        pods=tuple(WaitingPod(uid=uid) for uid in list(self.waiting[node])),
                    )
                    if node not in self.silent:
                        await self._bus.send(subjects.of("heartbeat", node), beat)
                await asyncio.sleep(0.3)

    async def _obey(self, message):
        with contextlib.suppress(ValueError):
            command = COMMANDS.validate_json(message.data)
            if report := self._answer(command):
                await self._bus.send(self._bus.subjects.of("report", command.node), report)

    def _answer(self, command):
        image = None
        match command:
            case StoreCommand():
                return StoreReport(**_sender(command.node), job=command.job, serial=command.serial)
            case Prepare():
                self.waiting[command.node].pop(command.pod.uid, None)
                self._members[command.node].add(command.member)
            case Save():
                image = Image(
                    job=command.member.job,
                    checkpoint=command.serial,
                    method="criu",
                    digest="0" * 64,
                    size=1,
                    stored=1,
                    final=command.final,
                    origin=Origin(host=_HOST, epoch=command.member.epoch),
                )
                if command.final:
                    self._members[command.node].discard(command.member)
            case Stop():
                self._members[command.node].discard(command.member)
            case Activate():
                pass
            case _:
                return None
        return MemberReport(
            **_sender(command.node),
            member=command.member,
            phase=phase_after(command, image),
            answered=command.serial,
            image=image,
        )


def _sender(node):
    return {"node": node, "incarnation": f"{node}/{node}"}


class Installation:
    def __init__(self, cluster, fleet, agents):
        self.cluster, self.fleet, self.agents = cluster, fleet, agents
        self.address = free_address()
        self.flags = ("--namespace", "default", "--kubeconfig", cluster.kubeconfig("nobody"))
        self._grant()
        self.renew_certificate()
        self.start_controller()
        cluster.spawn(
            "kube-controller-manager",
            f"--kubeconfig={cluster.kubeconfig('admin')}",
            "--controllers=job,deployment,replicaset,statefulset",
            "--leader-elect=false",
            "--secure-port=0",
        )
        for node in agents.waiting:
            cluster.do("POST", "/api/v1/nodes", {"metadata": {"name": node}})
        fleet.wait_for_output("controller", "the engine answers")

    def start_controller(self, name="controller", address=None):
        tls = ("--tls-cert", "tls.crt", "--tls-key", "tls.key")
        own = ("--image", "decamp:1", "--listen", address or self.address, *tls)
        self.fleet.spawn(name, "pods", "controller", *self.flags, *own)

    def renew_certificate(self):
        """Issue one by a new authority, and have the API server trust only that."""
        authority = Authority()
        for name, text in zip(("tls.crt", "tls.key"), authority.issue("127.0.0.1"), strict=True):
            (self.fleet.folder / name).write_text(text)
        bundle = base64.b64encode(authority.certificate.encode()).decode()
        kinds = ["pods", "jobs", "deployments", "statefulsets"]
        rule = {"operations": ["CREATE"], "apiGroups": ["*"], "apiVersions": ["v1"]}
        hooks = [
            {
                "name": f"{path}.decamp.test",
                "clientConfig": {"url": f"https://{self.address}/{path}", "caBundle": bundle},
                "rules": [rule | {"resources": kinds}],
                "namespaceSelector": {"matchLabels": labels},
                "failurePolicy": "Ignore",
                "reinvocationPolicy": "IfNeeded",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }
            for path, labels in (("mutate", {}), ("mutate-namespace", {"decamp/rescue": "true"}))
        ]
        self.cluster.ask("DELETE", f"{HOOKS}/decamp")
        self.cluster.do("POST", HOOKS, {"metadata": {"name": "decamp"}, "webhooks": hooks})
        return authority.certificate

    def _grant(self):
        rules = [
            {"apiGroups": [group], "resources": kinds.split(), "verbs": verbs.split()}
            for group, kinds, verbs in _RIGHTS
        ]
        named = {"metadata": {"name": "decamp"}}
        self.cluster.do("POST", f"{_RBAC}/clusterroles", named | {"rules": rules})
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "decamp"},
            "subjects": [{"kind": "User", "name": "nobody"}],
        }
        self.cluster.do("POST", f"{_RBAC}/clusterrolebindings", named | binding)


class Namespace:
    """One that enforces the `restricted` standard."""

    def __init__(self, installation, name, labels=None):
        self.name, self._agents, self._do = name, installation.agents, installation.cluster.do
        labels = {"pod-security.kubernetes.io/enforce": "restricted"} | (labels or {})
        self._do("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})

    def do(self, method, path, body=None):
        kind = path.partition("/")[0].partition("?")[0]
        group = {"jobs": "apis/batch"}.get(kind, "apis/apps")
        group = "api" if kind in ("pods", "events", "limitranges") else group
        return self._do(method, f"/{group}/v1/namespaces/{self.name}/{path}", body)

    def pods(self):
        return self.do("GET", "pods")["items"]

    def get(self, pod):
        return self.do("GET", f"pods/{name_of(pod)}")

    def wait_for_pod(self, reason, *other_than):
        """The pod whose condition has this reason."""
        old = {each["metadata"]["uid"] for each in other_than}

        def find():
            new = (each for each in self.pods() if each["metadata"]["uid"] not in old)
            return next((it for it in new if condition(it).get("reason") == reason), None)

        return wait_for(find, lambda: f"{reason}; there are {self.pods()}", timeout=40)

    def events(self, pod):
        found = self.do("GET", f"events?fieldSelector=involvedObject.uid={pod['metadata']['uid']}")
        return sorted(
            it["reason"] for it in found["items"] if it["source"]["component"] == "decamp"
        )

    def bind(self, pod, node):
        binding = {"metadata": {"name": name_of(pod)}, "target": {"name": node}}
        self.do("POST", f"pods/{name_of(pod)}/binding", binding)

    def run(self, pod, node, started=True):
        """Schedule and start a pod, and return it once it is protected."""
        self.bind(pod, node)
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.set_state(pod, "Running", {"running": {"startedAt": now}}, started)
        self._agents.waiting[node][pod["metadata"]["uid"]] = None
        wait_for(lambda: condition(self.get(pod)).get("status") == "True", lambda: self.get(pod))
        return self.get(pod)

    def set_state(self, pod, phase, state, started=False):
        status = {"name": "main", "state": state, "started": started}
        status["imageID"] = f"example.test/train@{DIGEST}"
        body = {"status": {"phase": phase, "containerStatuses": [status]}}
        self.do("PATCH", f"pods/{name_of(pod)}/status", body)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction"}
        self.do("POST", f"pods/{name_of(pod)}/eviction", eviction | {"metadata": _named(pod)})

    def finish(self, pod, code):
        """End a pod that is being deleted."""
        self.set_state(pod, "Failed", {"terminated": {"exitCode": code}})
        self.do("DELETE", f"pods/{name_of(pod)}?gracePeriodSeconds=0")


def name_of(it):
    return it["metadata"]["name"]


def _named(it):
    return {"name": name_of(it)}


def condition(pod, kind="decamp/Protected"):
    return next((it for it in pod["status"].get("conditions", ()) if it["type"] == kind), {})
