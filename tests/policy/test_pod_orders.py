"""Pods come and go at random, and the engine hears of it late and in any order."""

import random
from collections import Counter, deque

import pytest

from decamp.events.api import SyncPods
from decamp.events.commands import Activate, MemberCommand, Prepare, Save
from decamp.events.reports import Phase
from decamp.executors.protocol import dispatch
from decamp.executors.protocol.member import MemberStatus
from support.pod_bench import PodBench

REPLICAS = 3


class Cluster(PodBench):
    """A ReplicaSet, its controller and its agents. Each sender's messages stay in order."""

    def __init__(self, seed):
        self.answering = False
        super().__init__(nodes=("a", "b", "c"))
        self.random = random.Random(seed)
        self.slow = lambda command: isinstance(command, MemberCommand)
        self.queues = {name: deque() for name in ("snapshots", "reports", "notices")}
        self.fates, self.used, self.newest = {}, set(), {}

    def give(self, *inputs):
        if self.answering:
            return self.queues["reports"].extend(inputs)
        return super().give(*inputs)

    def sync(self, awaited=None):
        awaited = max(REPLICAS - len(self.active()), 0)
        pods, ticket = tuple(self.pods.values()), next(self._tickets)
        snapshot = SyncPods(ticket=ticket, spec=self.spec, pods=pods, awaited=awaited)
        self.queues["snapshots"].append(snapshot)

    def active(self):
        return [pod for pod in self.pods.values() if pod.state in ("gated", "live")]

    def pick(self, wanted):
        return self.random.choice([*filter(wanted, self.pods.values())] or [None])

    def member_in(self, pod):
        return next((each for each in self.prepares(pod.uid) if self.is_live(each)), None)

    def is_computing(self, pod):
        member = self.member_in(pod)
        return member is not None and self.statuses[member.member].phase is Phase.RUNNING

    def tell(self, prepare):
        status = self.statuses[prepare.member]
        report = dispatch.report(self.infos[prepare.node], prepare.member, status)
        self.queues["reports"].append(report)

    def kill(self, pod, phase, code=None):
        if prepare := self.member_in(pod):
            status = self.statuses[prepare.member]
            self.statuses[prepare.member] = status.but(phase=phase, exit_code=code)
            self.tell(prepare)

    # What happens by itself, until all is quiet.

    def deliver(self):
        if queue := self.random.choice(list(self.queues.values())):
            self.give(queue.popleft())

    def execute(self):
        if not self.unanswered:
            return
        command = self.unanswered.pop(0)
        status = self.statuses.get(command.member)
        if status and (status.phase.gone or status.answered >= command.serial):
            self.tell(command)
            return
        if isinstance(command, Prepare):
            pod = self.pods.get(command.pod.uid)
            if pod is None or pod.ended or pod.attempt != command.pod.attempt:
                self.statuses[command.member] = MemberStatus(phase=Phase.BROKEN)
                self.tell(command)
                return
        if isinstance(command, Activate):
            self.check_start(command)
        if isinstance(command, Save):
            self.newest[command.member.job] = command.serial
        self.answering = True
        self.answer(command)
        self.answering = False

    def check_start(self, activate):
        job, prepares = activate.member.job, self.prepares()
        [prepare] = [each for each in prepares if each.member == activate.member]
        others = [it for it in prepares if it.member.job == job and it is not prepare]
        assert all(self.statuses[it.member].phase is not Phase.RUNNING for it in others)
        assert job not in self.fates, "a job that was deleted or had exited runs again"
        assert (prepare.pod.uid, prepare.pod.attempt) not in self.used
        self.used.add((prepare.pod.uid, prepare.pod.attempt))
        assert (prepare.image and prepare.image.job) in (job, None)
        assert (prepare.image and prepare.image.checkpoint) == self.newest.get(job)

    def replenish(self):
        if len(self.active()) < REPLICAS:
            self.create()

    def control(self):
        for status in self.query("pods").pods:
            pod = self.pods.get(status.pod)
            if pod in self.active() and status.action == "replace":
                self.change(pod.uid, state="disrupted", reason="ByDecamp")
            elif pod and pod.state == "gated" and status.action == "schedule":
                nodes = [name for name in self.infos if name not in status.steering.avoid]
                self.change(pod.uid, state="live", node=self.random.choice(nodes))

    def launch(self):
        if pod := self.pick(lambda pod: pod.state == "live"):
            self.ready(pod.uid)

    def terminate(self):
        if pod := self.pick(lambda pod: pod not in self.active()):
            self.kill(pod, *self.random.choice([(Phase.EXITED, 0), (Phase.EXITED, 75)]))
            self.change(pod.uid, ended=True)
            self.drop(pod.uid)

    def pass_time(self):
        self.wait(self.random.choice([0.01, 0.1]))

    # What is done to it.

    def evict_one(self):
        if not (pod := self.pick(lambda pod: pod in self.active())):
            return
        if self.is_computing(pod) and self.random.random() < 0.7:
            job, labels = self.member_in(pod).member.job, {"reason": "Evicted"}
            notice = self.noticed("job.preempt", 60, job=job, node=pod.node, labels=labels)
            self.queues["notices"].append(notice)
        self.change(pod.uid, state="disrupted", reason="Evicted")

    def evict_unseen(self):
        if pod := self.pick(lambda pod: pod in self.active()):
            self.kill(pod, Phase.EXITED, self.random.choice([0, 75]))
            self.drop(pod.uid)

    def delete(self):
        if pod := self.pick(lambda pod: pod.state == "live" and self.is_computing(pod)):
            self.fates[self.member_in(pod).member.job] = "cancelled"
            self.change(pod.uid, state="deleted")

    def crash(self):
        if pod := self.pick(lambda pod: pod.state == "live" and self.is_computing(pod)):
            code = self.random.choice([0, 1])
            self.fates[self.member_in(pod).member.job] = "failed" if code else "succeeded"
            self.kill(pod, Phase.EXITED, code)
            self.waiting.pop(pod.uid)
            self.change(pod.uid, attempt=pod.attempt + 1)

    def save(self):
        if jobs := [job for job in self.core.fleet.jobs if job not in self.fates]:
            self.ask("checkpoint", self.random.choice(jobs))

    def play(self, steps, *, calm):
        usual = {self.deliver: 30, self.execute: 12, self.replenish: 4, self.control: 4}
        usual |= {self.launch: 6, self.terminate: 1.5, self.pass_time: 2}
        mishaps = {self.evict_one: 1, self.evict_unseen: 0.4, self.delete: 0.5, self.crash: 0.5}
        weights = usual if calm else usual | mishaps | {self.save: 1, self.restart: 0.3}
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            step()

    def is_quiet(self):
        busy = self.unanswered or any(self.queues.values()) or len(self.pods) != REPLICAS
        return not busy and all(
            it.state == "live" and self.is_computing(it) for it in self.pods.values()
        )


@pytest.mark.parametrize("seed", range(30))
def test_no_order_of_events_loses_or_doubles_a_job(seed):
    cluster = Cluster(seed)
    cluster.play(500, calm=False)
    for _ in range(40):
        cluster.play(50, calm=True)
        cluster.wait(0 if any(cluster.queues.values()) else 10)
        if cluster.is_quiet():
            break
    assert cluster.is_quiet()
    jobs = cluster.core.fleet.jobs
    worked = {each.member.job for each in cluster.commands(Activate)} & cluster.newest.keys()
    for uid in worked | cluster.fates.keys():
        assert jobs[uid].state == cluster.fates.get(uid, "running"), jobs[uid].reason
    assert Counter(cluster.states())["running"] == REPLICAS
