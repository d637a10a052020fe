"""Pods' jobs: which job a pod belongs to, where its next pod may go, and how it ends."""

import itertools

import pytest

from decamp.events.api import Submit, SyncPods
from decamp.events.commands import Drill, OfflineSaves, Prepare, Save, Stop
from decamp.events.logs import LogQuery
from decamp.events.model import Lease, Owner
from decamp.events.pods import Steering
from decamp.events.reports import Failure, FailureKind, MemberDetails, Phase
from decamp.events.sources.kubernetes import Object, decode_object
from decamp.policy.core import Bound, Core, Noticed
from decamp.policy.engine.serving.log_routes import route
from support.core import rules
from support.pod_bench import TYPE, PodBench

CAPACITY = "karpenter.sh/capacity-type"


@pytest.fixture
def bench():
    return PodBench()


def saved(bench):
    pod = bench.running()
    bench.ask("checkpoint", "train")
    return pod


def test_a_new_pod_gets_a_job_that_runs_on_the_kubelets_gpus():
    bench = PodBench(nodes=())
    bench.agent("a", 4, cpus=1)
    bench.spec = bench.spec.model_copy(update={"gpus": 1, "cpus": 8})
    pod = bench.create()
    assert (bench.of(pod).action, bench.of(pod).restores) == ("schedule", False)
    bench.change(pod, state="live", node="a")
    assert bench.prepares() == []
    bench.ready(pod, gpus=("GPU-a-2",))
    [prepare] = bench.prepares()
    assert (prepare.gpus, prepare.pod.uid, prepare.image) == (("GPU-a-2",), pod, None)
    assert bench.of(pod).protected
    assert bench.job("train").pod == "ml/train-p1"
    bench.land(bench.create(), "a", gpus=("GPU-a-2",))  # The kubelet may share a GPU.
    assert bench.where("train-2") == ("running", "a")


def test_the_same_snapshot_again_changes_no_job(bench):
    bench.running()
    out = bench.give(SyncPods(ticket="again", spec=bench.spec, pods=tuple(bench.pods.values())))
    assert [table for table, _ in out.records] == ["seen"]


def test_an_evicted_pods_job_goes_on_in_the_next(bench):
    old = bench.running()
    bench.change(old, state="disrupted", reason="Evicted")
    new = bench.create()
    assert bench.commands(Save) == []  # Its preStop has yet to run.
    status = bench.of(new)
    assert (status.job, status.action, status.restores) == ("train", "schedule", True)
    assert status.steering == Steering(labels={TYPE: ("small",)})
    assert "decamp/fresh" in status.message
    bench.land(new, "a")
    assert bench.prepares(new) == []
    bench.preempt(old)
    assert bench.prepares(new)[0].image.final
    assert (bench.of(old).code, bench.of(new).code) == ("Saved", "Restored")
    assert bench.states() == ["running"]


@pytest.mark.parametrize("code", [0, 75])
@pytest.mark.parametrize("last_word", [True, False])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_eviction_is_never_an_ending(bench, order, last_word, code):
    old = saved(bench)
    steps = (
        lambda: (
            bench.is_live(bench.prepares()[0]) and bench.ends(old, Phase.EXITED, exit_code=code)
        ),
        lambda: bench.change(old, state="disrupted") if last_word else bench.drop(old),
        lambda: bench.wait(600) or bench.restart(),
    )
    for step in order:
        steps[step]()
    new = bench.land(bench.create(), "b")
    assert bench.prepares(new)[0].image is not None
    assert bench.states() == ["running"]
    assert bench.story("train", "ended") == []


@pytest.mark.parametrize("end", [(Phase.EXITED, 0), (Phase.EXITED, 143), (Phase.BROKEN, None)])
@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_a_plain_delete_is_a_cancel(bench, order, end):
    old = saved(bench)
    steps = (
        lambda: bench.ends(old, end[0], exit_code=end[1]),
        lambda: bench.change(old, state="deleted"),
    )
    for step in order:
        steps[step]()
        bench.wait(60)
    assert (bench.job("train").state, bench.commands(Stop)) == ("cancelled", [])
    assert bench.job("train").reason == "its pod was deleted"
    assert bench.prepares(bench.land(bench.create(), "a"))[0].image is None


@pytest.mark.parametrize("order", list(itertools.permutations(range(2))))
def test_a_plain_delete_that_the_controller_missed_is_a_cancel(bench, order):
    old = saved(bench)
    new = bench.make()
    steps = (lambda: bench.ends(old, Phase.BROKEN, plain_stop=True), lambda: bench.drop(old))
    for step in order:
        steps[step]()
        bench.wait(60)
    assert bench.states() == ["cancelled", "pending"]
    assert bench.prepares(bench.land(new, "a"))[0].image is None


def test_the_agents_word_outweighs_a_snapshot_that_says_deleted(bench):
    old = bench.running()
    bench.preempt(old)
    bench.change(old, state="deleted")
    assert bench.prepares(bench.land(bench.create(), "b"))[0].image is not None


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "failed")])
@pytest.mark.parametrize("report_first", [True, False])
def test_a_job_that_exits_by_itself_is_followed_by_a_new_one(bench, code, state, report_first):
    old = saved(bench)
    if report_first:
        bench.ends(old, Phase.EXITED, exit_code=code)
    bench.change(old, ended=True, awaited=0)
    new = bench.create()
    if not report_first:
        bench.ends(old, Phase.EXITED, exit_code=code)
    bench.land(new, "a")
    assert bench.states() == [state, "running"]
    assert bench.prepares(new)[0].image is None


@pytest.mark.parametrize("recovers", [True, False])
def test_a_restarted_container_starts_afresh_unless_a_rule_recovers(recovers):
    bench = PodBench(rules("name: again, on: job.failed, do: recover") if recovers else None)
    pod = saved(bench)
    bench.ends(pod, Phase.EXITED, exit_code=1)
    bench.change(pod, attempt=1)
    bench.ready(pod)
    second = bench.prepares(pod)[1]
    assert (second.pod.attempt, second.image is not None) == (1, recovers)
    assert bench.states() == (["running"] if recovers else ["failed", "running"])


@pytest.mark.parametrize("pause", [0, 300])
@pytest.mark.parametrize("cause", ["probe", "reboot", "reclaim", "shim"])
def test_a_container_that_kubernetes_has_restarted_does_not_go_back(cause, pause):
    bench = PodBench(rules("name: r, on: spot.reclaim, do: ignore"))
    pod = saved(bench)
    if cause == "reclaim":
        bench.notify("spot.reclaim", 600, node="a")
    code = "shim_killed" if cause == "shim" else "container_ended"
    bench.ends(pod, Phase.BROKEN, failure=Failure(code=code, message="it has ended"))
    bench.wait(pause)
    if cause == "reboot":
        bench.agent("a", boot_id="second")
    bench.change(pod, attempt=1)
    bench.ready(pod)
    if cause == "probe":
        assert bench.states() == ["failed", "running"]
        assert bench.prepares(pod)[1].image is None
    else:
        assert bench.states() in (["running"], ["waiting"])
        assert all(each.image for each in bench.prepares()[1:])


def test_a_pod_that_outlives_its_job_gets_no_second_one(bench):
    pod = bench.running()
    bench.ends(pod, Phase.EXITED, exit_code=0)
    bench.wait(20)
    bench.sync()
    bench.wait(9 * 86400)
    bench.sync()
    bench.heartbeat("a")
    assert (bench.states(), len(bench.prepares())) == (["succeeded"], 1)
    assert bench.of(pod).action == "schedule"


@pytest.mark.parametrize("state", ["deleted", "disrupted"])
def test_a_waiting_pod_that_goes_only_gives_its_claim_back(bench, state):
    bench.evict(bench.running())
    second = bench.create()
    bench.change(second, state=state)
    assert bench.of(None).restores
    assert bench.prepares(bench.land(bench.create(), "b"))[0].image is not None


def test_jobs_that_the_owner_makes_no_pod_for_end_with_the_least_work_first(bench):
    first, second = bench.running(), bench.running()
    bench.evict(second)
    bench.evict(first)
    bench.sync(awaited=1)
    assert bench.states() == ["waiting", "cancelled"]


def test_a_pod_that_is_to_start_afresh_gives_up_the_job(bench):
    bench.evict(bench.running())
    pod = bench.create()
    bench.change(pod, fresh=True)
    assert not bench.of(pod).restores
    assert bench.prepares(bench.land(pod, "a"))[0].image is None
    assert bench.states() == ["cancelled", "running"]


@pytest.mark.parametrize(("age", "replaced"), [(10, True), (1000, False)])
def test_a_pod_without_a_launcher_makes_way_only_for_more_work(bench, age, replaced):
    bench.evict(bench.running())
    status = bench.of(bench.create(state="unmanaged", node="b", age=age))
    assert (status and status.action) == ("replace" if replaced else None)


def test_a_job_outlasts_many_pods_without_a_launcher(bench):
    bench.evict(bench.running())
    for _ in range(3):
        bench.drop(bench.create(state="unmanaged", node="b"))
    bench.change(pod := bench.make(state="unmanaged", node="b"), awaited=0)
    assert (bench.of(pod), bench.states()) == (None, ["waiting"])
    bench.change(pod, awaited=0, age=11)
    assert (bench.of(pod).action, bench.states()) == ("replace", ["waiting"])


def test_no_job_ends_while_a_pod_of_its_group_has_yet_to_be_replaced(bench):
    idle, evicted = bench.running("a"), bench.running("b")
    bench.ask("move", "train")
    bench.evict(evicted)
    bench.change(bench.make(), awaited=0)
    assert bench.of(idle).action == "replace"
    assert "cancelled" not in bench.states()


def test_a_pod_that_its_job_has_left_can_be_deleted(bench):
    idle = bench.running()
    bench.ask("move", "train")
    bench.change(idle, state="deleted")
    assert bench.prepares(bench.land(bench.create(), "b"))[0].image.final


def test_status_warns_of_a_save_that_outlasts_the_grace_period(bench):
    bench.running()
    assert bench.query("status").jobs[0].save_fits
    bench.uses("train", host_bytes=10**12)
    [job] = bench.query("status").jobs
    assert not job.save_fits and "grace period of 30s" in job.warnings[-1]


def test_a_pod_that_is_told_to_run_unprotected_is_left_alone(bench):
    pod = bench.running()
    bench.change(pod, state="unmanaged")
    bench.ends(pod, Phase.BROKEN)
    assert (bench.states(), bench.of(pod).action) == (["cancelled"], "schedule")
    assert bench.commands(Stop) == []


def test_a_pod_that_has_started_is_taken_over_only_if_nothing_is_lost(bench):
    bench.evict(bench.running(started=True))
    assert bench.prepares()[0].pod.started
    assert bench.of(bench.land(bench.create(), "b", started=True)).action == "replace"


def test_a_start_that_fails_does_not_cost_a_pod_that_runs_by_itself(bench):
    away = Failure(code="store_unavailable", message="no store", kind=FailureKind.TRANSIENT)
    bench.fail = lambda command: away if isinstance(command, Prepare) else None
    pod = bench.running(started=True)
    assert (bench.of(pod).action, bench.of(pod).protected) == ("schedule", False)
    bench.fail = lambda command: None
    bench.wait(400)
    assert bench.of(pod).protected


def test_pods_and_other_jobs_keep_to_their_own_nodes(bench):
    assert "only the jobs of pods" in bench.outcomes[bench.run("other")].message
    bench.node("plain")
    bench.run("train")
    assert bench.of(bench.running()).job == "train-2"
    assert (
        "not an agent for pods" in bench.outcomes[bench.ask("move", "train-2", to="plain")].message
    )
    assert not bench.outcomes[bench.request(Submit, spec=bench.spec)].ok
    bench.give(Bound(SyncPods(ticket="bound", spec=bench.spec, pods=()), Owner(uid=0, gid=0)))
    assert (bench.outcomes["bound"].ok, bench.states()) == (False, ["running", "running"])


def test_steering_gives_kinds_that_fit_and_names_of_those_that_do_not():
    bench = PodBench(gpus=1)
    bench.agent("big", 1, labels={TYPE: "big"})
    bench.agent("other", 1, chip="A100", labels={TYPE: "other"})
    bench.agent("newer", 1, driver="590.1")
    old = bench.running(gpus=("GPU-a-0",))
    bench.ask_node("cordon", "a")
    bench.evict(old)
    pod = bench.create()
    assert bench.of(pod).steering == Steering(labels={TYPE: ("big", "small")}, avoid=("a", "newer"))
    bench.land(pod, "newer", gpus=("GPU-newer-0",))
    assert (bench.of(pod).action, bench.prepares(pod)) == ("replace", [])
    assert "driver 590.1" in bench.of(pod).message


def test_steering_follows_the_rule():
    rule = "name: r, on: job.preempt, do: migrate, restore: {require: target.capacity != 'spot'}"
    bench = PodBench(rules(rule), capacity="spot", labels={CAPACITY: "spot"})
    bench.agent("c", labels={CAPACITY: "on-demand"})
    bench.change(bench.running(), state="disrupted")
    assert bench.of(bench.create()).steering == Steering(labels={CAPACITY: ("on-demand",)})


def test_steering_names_a_label_only_if_the_rule_reads_it():
    zone = "topology.kubernetes.io/zone"
    restore = f"{{require: \"target.labels['{zone}'] == node.labels['{zone}']\"}}"
    rule = f"name: r, on: job.preempt, do: migrate, restore: {restore}"
    bench = PodBench(rules(rule), labels={zone: "east", "pool": "x"})
    bench.agent("c", labels={zone: "west", "pool": "x"})
    bench.change(bench.running(), state="disrupted")
    assert bench.of(bench.create()).steering == Steering(labels={zone: ("east",)})


def test_a_pod_that_is_kept_from_the_only_node_is_replaced_when_that_reopens():
    bench = PodBench(nodes=["a"])
    old = bench.running()
    bench.ask_node("cordon", "a")
    bench.evict(old)
    bench.change(pod := bench.create(), state="live")
    bench.wait(3600)
    assert (bench.of(pod).action, bench.of(pod).steering.avoid) == ("schedule", ("a",))
    bench.ask_node("uncordon", "a")
    bench.wait(60)
    assert bench.of(pod).action == "replace"
    assert bench.of(bench.create()).steering.avoid == ()


def test_new_pods_are_not_kept_from_all_nodes_because_the_agents_are_down():
    bench = PodBench(heartbeat=1)
    bench.wait(10)
    assert bench.of(bench.create()).steering == Steering()
    bench.heartbeat("a")
    assert bench.of(bench.create()).steering == Steering(avoid=("b",))


def test_a_failed_restore_steers_away_and_then_falls_back(bench):
    bench.evict(saved(bench))
    bad = Failure(code="restore_failed", message="no")
    bench.fail = lambda it: bad if isinstance(it, Prepare) and it.image.final else None
    for node, avoided in (("b", ()), ("a", ("b",)), ("b", ()), ("a", ("b",))):
        pod = bench.create()
        bench.wait(20)
        assert bench.of(pod).steering.avoid == avoided
        assert bench.of(bench.land(pod, node)).action == "replace"
    pod = bench.create()
    bench.wait(30)
    assert bench.of(pod).steering.avoid == ()
    assert bench.prepares(bench.land(pod, "a"))[0].image.number == 1


def test_a_pod_with_another_image_costs_the_job_neither_its_checkpoint_nor_its_protection(bench):
    bench.evict(bench.running())
    other = Failure(code="other_image", message="no", kind=FailureKind.CHANGED)
    bench.fail = lambda it: other if isinstance(it, Prepare) and it.node == "b" else None
    assert bench.of(bench.land(bench.create(), "b")).action == "replace"
    pod = bench.land(bench.create(), "a")
    assert (bench.of(pod).code, bench.of(pod).protected) == ("Restored", True)


def test_a_pod_that_goes_during_a_restore_costs_no_checkpoint():
    bench = PodBench(nodes=["a"])
    bench.evict(saved(bench))
    bench.fail = lambda it: Failure(code="gone", message="no") if isinstance(it, Prepare) else None
    bench.drop(bench.land(bench.create(), "a"))
    bench.fail = lambda it: None
    pod = bench.land(bench.create(), "a")
    bench.wait(5)
    assert bench.prepares(pod)[0].image.number == 2


def test_a_job_gets_the_pod_that_came_before_its_eviction_was_known(bench):
    old = bench.running()
    bench.change(old, state="deleted")
    new = bench.create()
    bench.preempt(old)
    assert bench.prepares(bench.land(new, "b"))[0].image is not None
    assert bench.states() == ["running"]


def test_pods_that_keep_being_of_no_use_are_held_back(bench):
    bench.evict(bench.running())
    for _ in range(3):
        bench.land(bench.create(), "a", started=True)
    pod = bench.create()
    assert (bench.of(pod).action, bench.of(pod).code) == ("hold", "BackingOff")
    bench.wait(11)
    assert bench.of(pod).action == "schedule"


def test_a_pod_on_a_node_without_an_agent_is_replaced_in_the_end(bench):
    bench.evict(bench.running())
    bench.change(pod := bench.create(), state="live", node="bare")
    bench.wait(200)
    assert bench.of(pod).action == "replace"
    assert bench.of(bench.create()).steering.avoid == ("bare",)


def test_a_pod_that_runs_on_a_node_without_an_agent_is_told_so(bench):
    pod = bench.create()
    bench.change(pod, state="live", node="c")
    assert bench.of(pod).code == "Starting"
    bench.change(pod, age=1)
    assert (bench.of(pod).code, bench.of(pod).protected) == ("AgentSilent", False)
    assert "no agent of decamp is in touch on c" in bench.of(pod).message


def test_a_vanished_nodes_pod_is_removed_once_its_lease_is_over():
    bench = PodBench(features=[Lease.FEATURE])
    old = saved(bench)
    bench.change(old, state="disrupted", reason="DeletionByTaintManager")
    new = bench.land(bench.create(), "b")
    bench.notify("node.silent", node="a")
    assert (bench.of(old).action, bench.prepares(new)) == ("schedule", [])
    bench.notify("node.lost", node="a")
    assert (bench.of(old).action, bench.where("train")) == ("remove", ("running", "b"))


def test_suspend_holds_the_next_pod_until_resume(bench):
    old = bench.running()
    bench.ask("suspend", "train")
    assert bench.of(old).action == "replace"
    bench.change(old, state="disrupted")
    new = bench.create()
    assert bench.of(new).action == "hold"
    ticket = bench.ask("resume", "train", to="b")
    assert (bench.of(new).action, bench.of(new).steering.avoid) == ("schedule", ("a",))
    bench.land(new, "b")
    assert bench.outcomes[ticket].ok


def test_a_move_needs_a_node_that_fits_and_steers_to_the_one_named():
    bench = PodBench(nodes=["a"])
    old = bench.running()
    assert not bench.outcomes[bench.ask("move", "train")].ok
    bench.notify("node.maintenance", node="a")
    assert (bench.commands(Save), bench.of(old).action) == ([], "schedule")
    bench.notify("notice.cancel", node="a")
    bench.agent("b")
    bench.agent("c")
    ticket = bench.ask("move", "train", to="c")
    assert bench.of(old).action == "replace"
    new = bench.create()
    assert bench.of(new).steering.avoid == ("a", "b")
    bench.land(new, "c")
    assert bench.outcomes[ticket].ok


def test_a_while_rule_moves_a_pod_to_the_node_that_it_chose():
    bench = PodBench(rules("name: r, while: \"node.name == 'a'\", for: 20m, do: migrate"))
    old = bench.running()
    bench.wait(1110)
    assert bench.of(old).action == "replace"
    assert bench.of(bench.create()).steering.avoid == ("a",)


def test_cancel_leaves_the_pod_to_end_and_restart_replaces_it():
    bench = PodBench(rules("name: r, on: custom.again, do: restart"))
    old = saved(bench)
    bench.notify("custom.again", job="train")
    assert bench.of(old).action == "replace"
    new = bench.create()
    assert not bench.of(new).restores
    assert bench.prepares(bench.land(new, "a"))[0].image is None
    bench.ask("cancel", "train")
    bench.heartbeat("a")
    assert (bench.states(), bench.of(new).action) == (["cancelled"], "schedule")


def test_a_cordon_moves_no_pod_but_a_drain_does(bench):
    pod = bench.running()
    bench.notify("node.drain", node="a", id="cordon", labels={"evictions": "follow"})
    assert bench.commands(Save) == []
    bench.notify("node.drain", node="a", id="script")
    assert bench.of(pod).action == "replace"


def test_the_offline_save_is_armed_for_what_the_rules_would_save():
    bench = PodBench(rules("name: r, on: spot.reclaim, do: ignore"))
    bench.running()
    [save] = [it for it in bench.commands(OfflineSaves) if it.node == "a"][-1].saves
    assert save.kinds == ("job.preempt",)


def test_a_pod_is_saved_early_and_never_drilled():
    bench = PodBench("version: 1\nrules: []\n")
    bench.running()
    assert bench.checkpoints("train")
    assert bench.commands(Drill) == []
    assert not bench.outcomes[bench.ask("drill", "train", to="b")].ok


def test_an_unsavable_pod_is_told_the_cause(bench):
    pod = bench.running()
    bench.uses("train", refusals=[Failure(code="io_uring", message="it uses io_uring; stop that")])
    assert not bench.of(pod).protected
    assert "it uses io_uring; stop that" in bench.of(pod).message


@pytest.mark.parametrize("snapshot_first", [True, False])
def test_a_lost_journal_neither_doubles_nor_cancels_a_pods_job(bench, snapshot_first):
    pod = saved(bench)
    [prepare] = bench.prepares()
    bench.core, bench.journal = Core(bench.rules), {}
    bench.agent("a")
    if snapshot_first:
        bench.sync(awaited=0)
    sender = {"node": "a", "incarnation": prepare.incarnation, "member": prepare.member}
    found = {"spec": prepare.spec, "gpus": (), "pod": prepare.pod}
    bench.give(MemberDetails(phase=Phase.RUNNING, serial=9, **sender, **found))
    bench.sync(awaited=0)
    assert (bench.states(), bench.job("train").uid) == (["running"], prepare.member.job)
    assert (bench.of(pod).protected, bench.job("train").pod) == (True, "ml/train-p1")


def test_the_sources_cordon_is_one_that_evictions_follow(bench):
    bench.running()
    node = Object(kind="Node", metadata={"name": "a"}, spec={"unschedulable": True})
    [notice] = decode_object(node, None)
    bench.give(Noticed(notice, "cordon"))
    assert (bench.commands(Save), bench.node_state("a")) == ([], "draining")
    bench.ask_node("drain", "a")
    assert len(bench.commands(Save)) == 1


def test_a_pods_log_is_for_kubectl_to_read(bench):
    bench.running()
    query = LogQuery(ticket="t", job=bench.job("train").uid, user=Owner(uid=0, gid=0))
    answer, _ = route(bench.core.fleet, "admin", query)
    assert "kubectl logs --namespace ml train-p1 --container main" in answer.error
