import pytest

from decamp.events.commands import Activate, Prepare, Probe, Save, Stop
from decamp.events.model import Owner
from decamp.events.reports import Failure, FailureKind, MemberHeartbeat, Phase, Usage
from decamp.policy.core import Unreadable
from support.core import GB, Bench, is_save, rules

STORE_GONE = Failure(
    code="store_unavailable", message="the store is gone", kind=FailureKind.TRANSIENT
)


@pytest.fixture
def bench():
    bench = Bench(rules())
    for name in "abc":
        bench.node(name, gpus=1)
    bench.run("train", node="a", gpus=1)
    return bench


def test_a_reclaim_moves_the_job_and_the_history_names_the_rule(bench):
    ticket = bench.notify("spot.reclaim", 120, node="a")
    assert bench.where("train") == ("running", "b")
    assert bench.outcomes[ticket].ok
    assert bench.node_state("a") == "draining"
    events = [each.event for each in bench.story("train")]
    assert events[3:] == ["notice", "ruled", "save", "saved", "placed", "running"]
    assert bench.story("train", "ruled")[0].rule == "default-spot-reclaim"


@pytest.mark.parametrize("ids", [("x", "x"), ("x", "y"), (None, None)])
def test_copies_of_a_reclaim_cause_one_move_and_the_earliest_deadline_holds(bench, ids):
    bench.slow = is_save
    first = bench.notify("spot.reclaim", 120, node="a", id=ids[0])
    second = bench.notify("spot.reclaim", 30, node="a", id=ids[1])
    assert bench.query().nodes[0].notices[0].deadline.timestamp() == bench.now + 30
    assert not {first, second} & bench.outcomes.keys()
    bench.finish()
    third = bench.notify("spot.reclaim", 120, node="a", id=ids[1])
    assert len(bench.commands(Save)) == 1
    assert all(bench.outcomes[each].ok for each in (first, second, third))


def test_a_copy_that_comes_during_the_restore_waits_for_it(bench):
    bench.slow = lambda command: isinstance(command, Prepare)
    bench.notify("job.preempt", job="train")
    ticket = bench.notify("job.preempt", job="train")
    assert ticket not in bench.outcomes
    bench.finish()
    assert bench.outcomes[ticket].ok
    assert bench.job("train").epoch == 2


def test_a_late_copy_does_not_drain_a_node_that_is_ready_again(bench):
    bench.notify("spot.reclaim", 120, node="a", id="x")
    bench.notify("node.ready", node="a")
    bench.notify("spot.reclaim", 120, node="a", id="x")
    assert bench.node_state("a") == "ready"
    bench.notify("spot.reclaim", 120, node="a", id="y")
    assert bench.node_state("a") == "draining"


def test_the_same_id_is_a_new_event_after_a_boot(bench):
    bench.notify("spot.reclaim", node="a", id="i-1/terminate")
    bench.node("a", gpus=1, boot_id="second")
    assert bench.node_state("a") == "ready"
    bench.notify("spot.reclaim", node="a", id="i-1/terminate")
    assert bench.node_state("a") == "draining"


def test_a_notice_may_name_its_node_by_instance_id(bench):
    bench.node("a", gpus=1, instance_id="i-0abc")
    bench.notify("spot.reclaim", node="i-0abc")
    assert bench.where("train") == ("running", "b")


def test_notices_that_make_no_sense_get_an_outcome_with_the_cause(bench):
    ticket = bench.notify("spot.reclaim", node="aa")
    assert "did you mean 'a'" in bench.outcomes[ticket].message
    bench.give(Unreadable("notice", "not JSON", "bad", "script"))
    assert bench.outcomes["bad"].message == "malformed notice from script: not JSON"
    assert not bench.outcomes[ticket].ok and not bench.outcomes["bad"].ok


def test_the_target_is_reserved_while_the_save_runs(bench):
    bench.ask_node("cordon", "c")
    bench.slow = is_save
    bench.notify("spot.reclaim", node="a")
    bench.run("thief", gpus=1, priority=99)
    assert bench.refusals("thief") == {"a": "under_notice", "b": "gpus_busy", "c": "cordoned"}
    bench.finish()
    assert bench.where("train") == ("running", "b")


def test_executors_on_one_machine_share_its_gpu_and_a_job_may_keep_it():
    bench = Bench(rules())
    bench.node("a", cards=["GPU-0"])
    bench.node("b", cards=["GPU-0"])
    bench.run("train", node="a", gpus=1)
    bench.run("second", gpus=1, priority=99)
    bench.notify("spot.reclaim", node="a")
    assert bench.where("train") == ("running", "b")
    assert bench.where("second") == ("pending", None)


def test_a_target_that_comes_under_notice_before_activation_is_abandoned(bench):
    bench.slow = lambda command: isinstance(command, Prepare) and command.node == "b"
    bench.notify("spot.reclaim", node="a")
    bench.notify("spot.reclaim", node="b")
    bench.finish()
    assert bench.where("train") == ("running", "c")
    assert [each.node for each in bench.commands(Activate)] == ["a", "c"]
    assert [each.node for each in bench.commands(Stop)] == ["b"]


def test_a_reclaim_upgrades_the_checkpoint_in_progress(bench):
    bench.slow = is_save
    by_hand = bench.ask("checkpoint", "train")
    bench.notify("spot.reclaim", node="a")
    plain, upgraded = bench.commands(Save)
    assert (plain.serial, plain.final, upgraded.final) == (upgraded.serial, False, True)
    bench.finish()
    assert bench.where("train") == ("running", "b")
    assert bench.outcomes[by_hand].ok


def test_an_upgrade_that_comes_too_late_is_followed_by_a_final_save(bench):
    bench.slow = is_save
    bench.ask("checkpoint", "train")
    bench.notify("spot.reclaim", node="a")
    bench.slow = lambda command: False
    bench.answer(bench.unanswered[0])
    assert bench.where("train") == ("running", "b")
    assert len(bench.checkpoints("train")) == 2


def test_a_failed_save_is_reported_releases_the_target_and_is_tried_again(bench):
    bench.fail = lambda command: (is_save(command) and STORE_GONE) or None
    outcome = bench.outcomes[bench.notify("spot.reclaim", 120, node="a")]
    assert not outcome.ok and outcome.jobs[0].left_behind
    assert "the store is gone" in outcome.jobs[0].message
    assert bench.where("train") == ("running", "a")
    assert [node.gpus_free for node in bench.query().nodes] == [0, 1, 1]
    bench.fail = lambda command: None
    bench.wait(10)
    assert bench.where("train") == ("running", "b")


def test_a_job_that_can_save_itself_does_when_criu_refuses(bench):
    refusal = Failure(code="io_uring", message="the job uses io_uring")
    bench.fail = lambda command: (is_save(command) and command.method == "criu" and refusal) or None
    bench.run("server", node="b", signal="USR2")
    assert bench.outcomes[bench.notify("spot.reclaim", node="b")].ok
    assert [each.method for each in bench.commands(Save)] == ["criu", "application"]
    assert "io_uring" in bench.story("server", "save")[-1].message


@pytest.mark.parametrize("stage", [Save, Prepare, Activate])
def test_a_restarted_core_sends_again_what_it_owes(bench, stage):
    bench.slow = lambda command: isinstance(command, stage)
    ticket = bench.notify("spot.reclaim", node="a")
    bench.slow = lambda command: False
    assert bench.restart().commands == bench.unanswered
    assert bench.where("train") == ("running", "b")
    assert bench.outcomes[ticket].ok


def test_answers_that_are_repeated_or_late_change_nothing(bench):
    bench.notify("spot.reclaim", node="a")
    before = dict(bench.journal)
    for command in reversed(list(bench.sent)):
        bench.answer(command)
    assert bench.journal == before


def test_a_lost_report_of_an_exit_is_asked_for(bench):
    (probe,) = bench.beat("a").commands
    assert isinstance(probe, Probe)
    assert (
        bench.beat(
            "a", members=[MemberHeartbeat(member=probe.member, usage=Usage(host_bytes=GB))]
        ).commands
        == []
    )


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (7, "failed")])
def test_the_exit_status_is_kept_and_the_name_and_gpu_are_free_again(bench, code, state):
    bench.notify("spot.reclaim", node="a")
    bench.report("train", Phase.EXITED, exit_code=code)
    assert (bench.job("train").state, bench.job("train").exit_code) == (state, code)
    assert bench.outcomes[bench.run("train", node="b", gpus=1)].ok


def test_a_job_that_the_driver_killed_comes_back_but_not_for_ever(bench):
    bench.ask("checkpoint", "train")
    killed = Failure(code="driver_killed", message="the driver killed it")
    for _ in range(3):
        bench.report("train", Phase.BROKEN, failure=killed)
        bench.wait(10)
        assert bench.job("train").state == "running"
    bench.report("train", Phase.BROKEN, failure=killed)
    assert (bench.job("train").state, bench.job("train").reason) == ("failed", killed.message)
    assert bench.outcomes[bench.ask("resume", "train")].ok


def test_suspend_resume_move_and_cancel_by_hand(bench):
    for verb, fields, expected in [
        ("suspend", {}, ("suspended", None)),
        ("resume", {"to": "c"}, ("running", "c")),
        ("move", {"to": "b"}, ("running", "b")),
        ("move", {}, ("running", "a")),
        ("cancel", {}, ("cancelled", "a")),
    ]:
        assert bench.outcomes[bench.ask(verb, "train", **fields)].ok
        assert bench.where("train") == expected
    assert "already ended" in bench.outcomes[bench.ask("resume", "train")].message


def test_a_move_by_hand_with_nowhere_to_go_leaves_the_job_alone(bench):
    bench.node("cpu")
    outcome = bench.outcomes[bench.ask("move", "train", to="cpu")]
    assert not outcome.ok and "it has no GPUs" in outcome.message
    assert bench.commands(Save) == []


def test_a_move_by_hand_that_ends_up_elsewhere_says_so(bench):
    broken = Failure(code="restore_failed", message="CRIU failed")
    bench.fail = lambda command: broken if command.node == "b" else None
    assert not bench.outcomes[bench.ask("move", "train", to="b")].ok
    assert bench.where("train") == ("running", "c")


@pytest.mark.parametrize("stage", [Save, Prepare, Activate])
def test_cancel_works_at_every_stage_of_a_move(bench, stage):
    bench.slow = lambda command: isinstance(command, stage)
    notice = bench.notify("spot.reclaim", node="a")
    assert bench.outcomes[bench.ask("cancel", "train")].ok
    bench.finish()
    assert bench.job("train").state == "cancelled"
    assert notice in bench.outcomes
    assert [node.gpus_free for node in bench.query().nodes] == [1, 1, 1]


def test_submissions_that_cannot_work_are_refused_at_once(bench):
    for fields, words in [
        ({"name": "train"}, "choose another name"),
        ({"name": "x", "node": "z"}, "no node named"),
        ({"name": "x", "owner": Owner(uid=0, gid=0)}, "--allow-root"),
    ]:
        outcome = bench.outcomes[bench.run(**fields)]
        assert not outcome.ok and words in outcome.message


def test_a_program_that_does_not_exist_fails_the_job_on_the_first_node(bench):
    missing = Failure(code="no_program", message="no such program", kind=FailureKind.JOB)
    bench.fail = lambda command: missing if isinstance(command, Activate) else None
    assert "no such program" in bench.outcomes[bench.run("typo")].message
    assert (bench.job("typo").state, bench.job("typo").epoch) == ("failed", 1)


def test_a_request_whose_sender_has_given_up_is_not_obeyed(bench):
    assert not bench.outcomes[bench.ask("cancel", "train", expires=bench.now - 1)].ok
    assert bench.job("train").state == "running"


def test_a_checkpoint_by_one_method_is_not_answered_by_a_save_with_another(bench):
    bench.run("own", signal="USR1")
    bench.slow = is_save
    bench.ask("checkpoint", "own")
    refused = bench.ask("checkpoint", "own", method="application")
    joined = bench.ask("checkpoint", "own", method="criu")
    bench.finish()
    bench.finish()
    assert (bench.outcomes[refused].ok, bench.outcomes[joined].ok) == (False, True)


def test_a_checkpoint_is_not_answered_by_a_save_that_began_before_it_was_asked_for(bench):
    bench.slow = is_save
    first, second, third = (bench.ask("checkpoint", "train") for _ in range(3))
    bench.finish()
    assert bench.outcomes[first].ok and not bench.outcomes.keys() & {second, third}
    bench.finish()
    assert bench.outcomes[second].ok and bench.outcomes[third].ok
    assert len(bench.checkpoints("train")) == 2 and not bench.unanswered


@pytest.mark.parametrize("cold", [False, True])
def test_a_resume_on_a_closed_node_is_refused(bench, cold):
    bench.ask("suspend", "train")
    bench.ask_node("cordon", "b")
    ticket = bench.ask("resume", "train", to="b", cold=cold)
    assert bench.outcomes[ticket].message == "train cannot resume on b: it is cordoned"
    assert bench.where("train") == ("suspended", None)
