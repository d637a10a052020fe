"""The agent for pods, with real launchers and shims, and with the test playing the engine."""

import pytest

from decamp.events.commands import OfflineSave, OfflineSaves, Probe
from decamp.events.model import JobSpec, Owner
from decamp.events.notices import read_notice
from decamp.events.pods import PODS, PodGroup, WaitingPod
from decamp.events.reports import MemberDetails, Phase
from decamp.executors.pods.launcher import INTERRUPTED
from support.bench import until
from support.pod_agent import Surroundings, start_agent
from support.pod_container import USER

GROUP = PodGroup(
    id="g1",
    namespace="default",
    owner_kind="ReplicaSet",
    owner="o",
    owner_uid="u",
    container="main",
)
SPEC = JobSpec(name="job", command=(), owner=Owner(uid=0, gid=0), pod=GROUP)
EVICTED = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
JOB = "trap 'echo handled; exit 0' TERM; echo ready; while :; do sleep 1 & wait; done"


@pytest.fixture
def outside(bench):
    (made := Surroundings(bench.folder)).write()
    return made


@pytest.fixture
def agent(pods, bench, outside):
    return start_agent(bench)


def listed(bench):
    return bench.heartbeats[-1].pods if bench.heartbeats else None


def run_job(bench, agent, outside, pods, grace=600.0):
    pod = pods.run("-c", JOB, entrypoint=True, grace=grace)
    outside.add(pod, entrypoint=["/bin/sh"])
    until(lambda: listed(bench) == (WaitingPod(uid=pod.uid),))
    member = bench.member(agent, SPEC)
    assert member.prepare(pod=WaitingPod(uid=pod.uid)).failure is None
    assert member.activate().phase is Phase.RUNNING
    until(lambda: "ready" in pod.lines())
    return pod, member


def arm(agent, member, kind):
    save = OfflineSave(member=member.id, checkpoint=99, method="criu", kinds=(kind,))
    agent.send(OfflineSaves, saves=(save,), handling=False)
    until((agent.state_dir / "standing.json").exists)


def test_a_pod_runs_as_its_own_user_and_a_plain_delete_reaches_its_job(bench, agent, outside, pods):
    pod, member = run_job(bench, agent, outside, pods)
    assert PODS in agent.info.features
    until(lambda: any(each.usage.host_bytes for each in bench.heartbeats[-1].members))
    assert listed(bench) == ()
    assert bench.heartbeats[-1].members[0].usage.refusals == ()
    member.send(Probe, details=True)
    [details] = until(lambda: agent.said(MemberDetails))
    assert (details.spec.owner.uid, details.spec.cwd, details.pod.uid) == (USER, "/home", pod.uid)

    elsewhere = SPEC.model_copy(update={"pod": GROUP.model_copy(update={"namespace": "other"})})
    for code, spec, wanted in (
        ("pod_busy", SPEC, WaitingPod(uid=pod.uid)),
        ("pod_restarted", SPEC, WaitingPod(uid=pod.uid, attempt=1)),
        ("pod_gone", SPEC, WaitingPod(uid="another")),
        ("pod_mismatch", elsewhere, WaitingPod(uid=pod.uid)),
        ("pods_only", bench.spec("true"), None),
    ):
        assert bench.member(agent, spec, job="j2").prepare(pod=wanted).failure.code == code

    arm(agent, member, "job.preempt")
    outside.delete(pod)
    assert pod.exit_code() == 0
    assert pod.lines()[-1] == "handled"


def test_a_signal_that_came_with_the_agent_and_the_api_down_saves_the_job(
    bench, agent, outside, pods
):
    pod, member = run_job(bench, agent, outside, pods)
    arm(agent, member, "job.preempt")
    agent.kill()
    outside.answers = False
    outside.delete(pod)
    agent.spawn()
    assert member.await_report(lambda each: each.phase.gone).image.final
    assert pod.exit_code() == INTERRUPTED
    assert "handled" not in pod.lines()


def test_an_eviction_that_the_rules_ignore_is_passed_on_and_is_no_success(
    bench, agent, outside, pods
):
    notices = []

    async def note(message):
        notices.append(read_notice(message.data))

    bench._portal.call(
        lambda: bench._bus.client.subscribe(bench._bus.subjects.under("notice"), cb=note)
    )
    pod, member = run_job(bench, agent, outside, pods)
    arm(agent, member, "spot.reclaim")
    outside.delete(pod, EVICTED)
    ended = member.await_report(lambda each: each.phase.gone)
    assert (ended.phase, ended.failure.code) == (Phase.BROKEN, "exited_on_signal")
    assert pod.exit_code() == INTERRUPTED
    assert pod.lines()[-1] == "handled"
    notice = until(lambda: notices)[0]
    assert (notice.kind, notice.node, notice.job) == ("job.preempt", "a", member.id.job)
    assert notice.labels == {"reason": "EvictionByEvictionAPI"}


def test_odd_pods_do_not_stop_the_agent(bench, agent, outside, pods):
    outside.answers = False
    outside.add(misnamed := pods.run("sleep", "600"))
    outside.pods[misnamed.uid]["spec"]["containers"] = [{"name": "other"}]
    outside.answers = True
    (folder := bench.folder / "volume/work").mkdir(parents=True)
    outside.add(pod := pods.run("sleep", "600", binds=[folder.parent], cwd=str(folder)))
    folder.rename(folder.with_name("\udcff"))
    until(lambda: listed(bench) == (WaitingPod(uid=pod.uid),))
    answer = bench.member(agent, SPEC).prepare(pod=WaitingPod(uid=pod.uid))
    assert answer.failure.code == "pod_unsupported"
