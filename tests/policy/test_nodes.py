import pytest

from decamp.events.commands import Activate, Reregister, Save, Stop
from decamp.events.reports import Heartbeat, MemberHeartbeat, Phase
from decamp.policy.core import Listening
from support.core import Bench, is_save, rules

RECOVER = "name: impatient, on: node.silent, for: 90s, do: recover"


def fleet(*lines):
    bench = Bench(rules(*lines))
    bench.node("a", heartbeat=5)
    bench.node("b")
    bench.run("train", node="a")
    return bench


def test_silence_and_a_passed_deadline_alone_lose_no_node_and_start_no_copy():
    bench = fleet("name: stay, on: spot.reclaim, do: ignore")
    bench.wait(3000)
    assert (bench.node_state("a"), bench.where("train")) == ("silent", ("running", "a"))
    bench.notify("spot.reclaim", 1, node="a")
    for _ in range(60):
        bench.beat("a")
        bench.wait(5)
    assert (bench.node_state("a"), bench.where("train")) == ("draining", ("running", "a"))


def test_silence_after_a_reclaim_brings_the_job_back():
    bench = fleet()
    bench.ask("checkpoint", "train")
    bench.slow = lambda command: command.node == "a"
    ticket = bench.notify("spot.reclaim", 30, node="a")
    bench.wait(130)
    assert bench.job("train").node == "a" and not bench.outcomes[ticket].ok
    bench.wait(30)
    assert bench.where("train") == ("running", "b")


def test_a_reclaim_without_a_deadline_is_carried_out_after_the_nodes_notice():
    bench = Bench(rules())
    bench.node("a", heartbeat=5, notice=600)
    bench.node("b")
    bench.run("train", node="a")
    bench.slow = lambda command: command.node == "a"
    bench.notify("spot.reclaim", node="a")
    bench.wait(590)
    assert bench.job("train").node == "a"
    bench.wait(40)
    assert bench.where("train") == ("running", "b")


def test_a_rule_may_recover_from_silence_and_the_old_copy_is_stopped_on_its_return():
    bench = fleet(RECOVER)
    bench.ask("checkpoint", "train")
    bench.slow = lambda command: command.node == "a"
    bench.wait(20 + 89)
    assert bench.job("train").node == "a"
    bench.wait(2)
    assert bench.where("train") == ("running", "b")
    old = bench.commands(Activate)[0].member
    (stop,) = bench.beat("a", members=[MemberHeartbeat(member=old)]).commands
    assert isinstance(stop, Stop) and stop.member == old


def test_a_node_that_speaks_again_in_time_keeps_its_job():
    bench = fleet(RECOVER)
    bench.wait(100)
    bench.beat("a")
    bench.wait(100)
    assert bench.job("train").epoch == 1


@pytest.mark.parametrize("wake", [Bench.restart, lambda bench: bench.give(Listening())])
def test_an_engine_that_was_away_listens_before_it_judges(wake):
    bench = fleet(RECOVER)
    bench.wait(25)
    bench.now += 600
    wake(bench)
    assert bench.job("train").epoch == 1
    bench.wait(21)
    assert bench.job("train").epoch == 2


def test_a_final_manifest_frees_the_job_from_a_silent_node():
    bench = fleet()
    bench.slow = lambda command: command.node == "a"
    bench.notify("node.drain", 300, node="a")
    bench.wait(60)
    assert bench.where("train") == ("checkpointing", "a")
    bench.write(bench.unanswered[0])
    bench.wait(30)
    assert bench.where("train") == ("running", "b")
    assert bench.story("train", "running")[-1].figures["lost"] == 0


@pytest.mark.parametrize("finished", [True, False])
def test_after_a_loss_in_mid_save_the_store_says_which_checkpoint_counts(finished):
    bench = fleet()
    bench.ask("checkpoint", "train")
    bench.wait(10)
    bench.slow = is_save
    ticket = bench.notify("spot.reclaim", node="a")
    if finished:
        bench.write(bench.unanswered[0])
    bench.notify("node.lost", node="a")
    assert bench.where("train") == ("running", "b")
    assert bench.story("train", "running")[-1].figures["lost"] == (0 if finished else 10)
    assert bench.outcomes[ticket].ok == finished


def test_a_lost_job_without_a_checkpoint_starts_cold_and_says_so():
    bench = fleet()
    assert bench.outcomes[bench.ask_node("fence", "a")].ok
    assert (bench.node_state("a"), bench.where("train")) == ("lost", ("running", "b"))
    assert "it has no checkpoint" in bench.story("train", "cold_start")[0].message


def test_a_node_that_was_only_declared_lost_gets_a_moment_to_stop_its_copy():
    bench = fleet()
    bench.slow = lambda command: command.node == "a"
    bench.notify("node.lost", node="a")
    assert len(bench.commands(Activate)) == 1
    assert isinstance(bench.unanswered[0], Stop)
    bench.wait(2)
    assert bench.where("train") == ("running", "b")


def test_a_new_boot_id_loses_the_jobs_and_a_late_registration_from_the_old_boot_does_not():
    bench = fleet()
    bench.ask("checkpoint", "train")
    bench.node("a", boot_id="second")
    assert bench.job("train").epoch == 2
    bench.ask("move", "train", to="a")
    bench.node("a", boot_id="boot")
    assert (bench.where("train"), bench.job("train").epoch) == (("running", "a"), 3)


@pytest.mark.parametrize("boot_id", ["boot", "another machine"])
def test_a_second_executor_cannot_take_the_name_of_a_busy_node(boot_id):
    bench = fleet()
    bench.node("a", boot_id=boot_id, state_id="other")
    assert bench.job("train").epoch == 1
    assert "second executor" in bench.query().nodes[0].reason


def test_an_unknown_executor_is_asked_to_introduce_itself():
    out = Bench().give(Heartbeat(node="new", incarnation="x/y", at=0))
    assert out.commands == [Reregister(node="new")]


def test_a_command_outlives_a_node_whose_clock_runs_ahead():
    bench = fleet()
    bench.give(Heartbeat(node="a", incarnation="boot/a", at=bench.now + 3600))
    bench.ask("checkpoint", "train")
    assert bench.commands(Save)[0].expires > bench.now + 3600


def test_drain_succeeds_only_when_no_job_is_left():
    bench = fleet("name: stay, on: node.drain, when: job.priority < 10, do: ignore")
    bench.run("scratch", node="a", priority=1)
    outcome = bench.outcomes[bench.ask_node("drain", "a")]
    assert not outcome.ok
    assert [each.job for each in outcome.jobs if each.left_behind] == ["scratch"]
    bench.ask("cancel", "scratch")
    assert bench.outcomes[bench.ask_node("drain", "a")].ok
    bench.ask_node("uncordon", "a")
    assert bench.node_state("a") == "ready"


def test_a_fault_of_one_gpu_moves_only_its_job_and_keeps_others_off_it():
    bench = Bench(rules())
    bench.node("a", gpus=3)
    for name in ("first", "second"):
        bench.run(name, gpus=1)
        bench.ask("checkpoint", name)
    bench.notify("gpu.fault", node="a", xid=79, gpu="0")
    assert [bench.job(name).epoch for name in ("first", "second")] == [2, 1]
    assert len(bench.commands(Save)) == 2
    bench.run("third", gpus=1)
    assert bench.job("third").state == "pending"
    bench.notify("node.ready", node="a")
    assert bench.job("third").state == "running"


def test_an_applications_own_xid_closes_no_node():
    bench = fleet()
    assert bench.outcomes[bench.notify("gpu.fault", node="a", xid=13)].ok
    assert (bench.node_state("a"), bench.job("train").epoch) == ("ready", 1)


def test_lost_nodes_are_forgotten_in_the_end():
    bench = fleet()
    bench.ask_node("fence", "a")
    bench.wait(7200)
    assert [node.name for node in bench.query().nodes] == ["b"]


@pytest.mark.parametrize(
    ("delay", "fault", "state"),
    [
        (60, {"xid": 79}, "running"),
        (60, {"xid": 79, "gpu": "1"}, "failed"),
        (60, {"xid": 13}, "failed"),
        (600, {"xid": 79}, "failed"),
    ],
)
def test_a_fault_reported_after_the_crash_that_it_caused_brings_the_job_back(delay, fault, state):
    bench = Bench(rules())
    bench.node("a", gpus=2)
    bench.node("b", gpus=2)
    bench.run("train", node="a", gpus=1)
    bench.ask("checkpoint", "train")
    bench.report("train", Phase.EXITED, exit_code=1)
    bench.wait(delay)
    assert bench.outcomes[bench.notify("gpu.fault", node="a", **fault)].ok
    assert bench.job("train").state == state
