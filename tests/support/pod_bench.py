"""The core's bench, with the controller's snapshots and the agents' heartbeats sent by hand."""

import itertools

from decamp.events.api import SyncPods
from decamp.events.commands import Prepare
from decamp.events.model import JobSpec, Owner
from decamp.events.pods import PODS, Pod, PodGroup, WaitingPod
from decamp.events.reports import MemberHeartbeat, MemberReport, Usage
from support.core import GB, Bench, rules

TYPE = "node.kubernetes.io/instance-type"


class _Sizes(dict):
    def __missing__(self, uid):
        return GB


class PodBench(Bench):
    """One group of pods, and the nodes `a` and `b` unless others are named."""

    def __init__(self, text=None, nodes=("a", "b"), gpus=0, **fields):
        super().__init__(text or rules())
        self.sizes, self.pods, self.waiting = _Sizes(), {}, {}
        group = PodGroup(
            id="g", namespace="ml", owner_kind="Job", owner="train", owner_uid="o", container="main"
        )
        root = Owner(uid=0, gid=0)
        self.spec = JobSpec(name="train", command=(), owner=root, pod=group, gpus=gpus)
        self._numbers = itertools.count(1)
        for name in nodes:
            self.agent(name, gpus, **fields)

    def agent(self, name, gpus=0, *, features=(), **fields):
        fields.setdefault("labels", {TYPE: "small"})
        self.node(name, gpus, features={PODS, *features}, **fields)

    def sync(self, awaited=None):
        pods = tuple(self.pods.values())
        return self.request(SyncPods, spec=self.spec, pods=pods, awaited=awaited)

    def set(self, uid, **fields):
        self.pods[uid] = self.pods[uid].model_copy(update=fields)

    def change(self, uid, awaited=None, **fields):
        self.set(uid, **fields)
        self.sync(awaited)

    def drop(self, uid, awaited=None):
        del self.pods[uid]
        self.waiting.pop(uid, None)
        self.sync(awaited)

    def make(self, state="gated", **fields):
        uid = f"p{next(self._numbers)}"
        self.pods[uid] = Pod(uid=uid, name=f"train-{uid}", state=state, **fields)
        return uid

    def create(self, **fields):
        uid = self.make(**fields)
        self.sync()
        return uid

    def land(self, uid, node, **fields):
        self.change(uid, state="live", node=node)
        self.ready(uid, **fields)
        return uid

    def ready(self, uid, **fields):
        pod = self.pods[uid]
        self.waiting[uid] = WaitingPod(uid=uid, attempt=pod.attempt, **fields)
        self.heartbeat(pod.node)

    def heartbeat(self, node):
        live = [each for each in self.prepares() if each.node == node and self.is_live(each)]
        taken = {each.pod.uid for each in live}
        here = [it for uid, it in self.waiting.items() if self.pods[uid].node == node]
        self.beat(
            node,
            pods=[each for each in here if each.uid not in taken],
            members=[MemberHeartbeat(member=it.member, usage=Usage(host_bytes=GB)) for it in live],
        )

    def running(self, node="a", **fields):
        """Start a new pod's job, and let it work for a while."""
        uid = self.land(self.create(), node, **fields)
        self.wait(100)
        return uid

    def prepares(self, uid=None):
        once = {each.member: each for each in self.commands(Prepare) if each.pod}
        return [each for each in once.values() if uid in (None, each.pod.uid)]

    def is_live(self, prepare):
        status = self.statuses.get(prepare.member)
        return status is not None and not status.phase.gone

    def ends(self, uid, phase, **fields):
        """The pod's member is gone, unasked."""
        last = self.prepares(uid)[-1]
        self.statuses[last.member] = self.statuses[last.member].but(phase=phase)
        sender = {"node": last.node, "incarnation": last.incarnation}
        self.give(MemberReport(member=last.member, phase=phase, **sender, **fields))

    def preempt(self, uid):
        job, node = self.prepares(uid)[-1].member.job, self.pods[uid].node
        return self.notify("job.preempt", 60, job=job, node=node, labels={"reason": "Evicted"})

    def evict(self, uid):
        self.change(uid, state="disrupted", reason="Evicted")
        self.preempt(uid)
        self.change(uid, ended=True)
        self.drop(uid)

    def of(self, uid):
        return next((each for each in self.query("pods").pods if each.pod == uid), None)

    def states(self):
        return [job.state for job in self.core.fleet.jobs.values() if not job.removed]
