"""A move that can wait never ends a job for a checkpoint that does not restore."""

import pytest

from decamp.events.api import Pause
from decamp.events.commands import Drill, Prepare, Save
from decamp.events.notices import Notice
from decamp.events.reports import Failure, FailureKind
from support.core import Bench, is_save, rules

NO_RESTORE = Failure(code="restore_failed", message="CRIU cannot open a socket")
NO_MEMORY = Failure(code="host_memory", message="a drill needs 2 GiB", kind=FailureKind.TRANSIENT)


def changed(name):
    return Failure(code="files_changed", message=f"{name} differs", kind=FailureKind.CHANGED)


def fleet(nodes="abc", text=None, **job):
    bench = Bench(text or rules())
    for name in nodes:
        bench.node(name, gpus=1)
    bench.run("train", node="a", gpus=1, **job)
    return bench


def is_drill(command):
    return isinstance(command, Drill)


def fail_drills(bench, **by_node):
    bench.damage = lambda command: (
        {command.images[0].checkpoint: by_node[command.node]}
        if is_drill(command) and command.node in by_node
        else {}
    )


def steps(bench):
    kinds = {Drill: "drill", Prepare: "prepare", Save: "save"}
    sent = [each for each in bench.sent if type(each) in kinds]
    names = [
        f"{'final' if is_save(each) and each.final else kinds[type(each)]} {each.node}"
        for each in sent
    ]
    return names[bench.core.fleet.jobs[sent[0].member.job].spec.members :]


UNFORCED = [
    lambda bench: bench.ask("move", "train"),
    lambda bench: bench.ask_node("drain", "a"),
    lambda bench: bench.notify("node.drain", node="a"),
    lambda bench: bench.notify("node.maintenance", 1800, node="a"),
    lambda bench: bench.notify("driver.upgrade", node="a", driver="590"),
]


@pytest.mark.parametrize("act", UNFORCED)
def test_the_target_drills_a_plain_checkpoint_before_the_final_save(act):
    bench = fleet()
    assert bench.outcomes[act(bench)].ok
    assert steps(bench) == ["save a", "drill b", "final a", "prepare b"]
    plain, final = bench.commands(Save)
    assert final.base.checkpoint == plain.serial


@pytest.mark.parametrize("act", UNFORCED)
def test_if_no_target_will_do_the_job_runs_on_and_the_outcome_names_the_cause(act):
    bench = fleet()
    fail_drills(bench, b=NO_RESTORE, c=NO_RESTORE)
    outcome = bench.outcomes[act(bench)]
    assert not outcome.ok and NO_RESTORE.message in outcome.model_dump_json()
    assert steps(bench) == ["save a", "drill b", "drill c"]
    assert bench.where("train") == ("running", "a")
    assert [node.gpus_free for node in bench.query().nodes] == [0, 1, 1]


@pytest.mark.parametrize(
    "act",
    [
        lambda bench: bench.notify("spot.reclaim", 1800, node="a"),
        lambda bench: bench.notify("node.maintenance", 300, node="a"),
        lambda bench: bench.ask("move", "train", force=True),
    ],
)
def test_a_move_that_cannot_wait_is_not_checked(act):
    bench = fleet()
    act(bench)
    assert steps(bench) == ["final a", "prepare b"]


def test_a_job_that_saves_itself_is_not_asked_twice():
    bench = fleet(method="application")
    bench.ask("move", "train")
    assert steps(bench) == ["final a", "prepare b"]


def test_another_target_is_tried_unless_one_was_named():
    bench = fleet()
    fail_drills(bench, b=NO_RESTORE)
    assert not bench.outcomes[bench.ask("move", "train", to="b")].ok
    assert bench.outcomes[bench.ask("move", "train")].ok
    assert bench.where("train") == ("running", "c")


def test_a_file_that_the_job_itself_goes_on_writing_does_not_stop_a_move():
    bench = fleet()
    fail_drills(bench, a=changed("out.h5"), b=changed("out.h5"))
    assert bench.outcomes[bench.ask("move", "train")].ok
    assert steps(bench) == ["save a", "drill b", "drill a", "final a", "prepare b"]


@pytest.mark.parametrize("at_home", [{}, {"a": changed("out.h5")}])
def test_a_file_that_only_the_target_lacks_does(at_home):
    bench = fleet("ab")
    fail_drills(bench, b=changed("libc.so"), **at_home)
    outcome = bench.outcomes[bench.ask("move", "train")]
    assert not outcome.ok and "libc.so" in outcome.message and "out.h5" not in outcome.message
    assert bench.job("train").proof == "unproven"


def test_a_refused_drain_keeps_its_periodic_checkpoints_and_goes_on_once_the_cause_is_gone():
    bench = fleet("ab", rules("name: often, every: 100s, do: checkpoint"))
    fail_drills(bench, b=NO_RESTORE)
    bench.ask_node("drain", "a")
    bench.wait(250)
    assert len(bench.commands(Save)) == 3 and NO_RESTORE.message in bench.job("train").reason
    fail_drills(bench)
    bench.wait(60)
    assert bench.where("train") == ("running", "b")


@pytest.mark.parametrize("answered", [True, False])
def test_a_drill_that_cannot_be_made_does_not_block_a_drain(answered):
    bench = fleet()
    bench.cannot = lambda command: NO_MEMORY if is_drill(command) else None
    bench.slow = lambda command: is_drill(command) and not answered
    ticket = bench.ask_node("drain", "a")
    bench.wait(15 if answered else 130)
    assert bench.outcomes[ticket].ok and bench.where("train") == ("running", "b")


def test_nor_does_it_clear_a_target_where_a_drill_has_failed():
    bench = fleet("ab")
    fail_drills(bench, b=NO_RESTORE)
    bench.ask_node("drain", "a")
    fail_drills(bench)
    bench.cannot = lambda command: NO_MEMORY if is_drill(command) else None
    bench.wait(7200)
    assert bench.where("train") == ("running", "a") and "final a" not in steps(bench)


@pytest.mark.parametrize("slow", [is_save, is_drill])
def test_a_reclaim_overtakes_a_check_at_once(slow):
    bench = fleet()
    bench.slow = slow
    ticket = bench.ask("move", "train")
    bench.slow = lambda command: False
    bench.notify("spot.reclaim", 120, node="a")
    assert bench.outcomes[ticket].ok and bench.where("train") == ("running", "b")


def test_a_deadline_that_comes_near_overtakes_a_refusal():
    bench = fleet("ab")
    fail_drills(bench, b=NO_RESTORE)
    bench.notify("node.maintenance", 1800, node="a")
    bench.wait(1100)
    assert "final a" not in steps(bench)
    bench.wait(100)
    assert "final a" in steps(bench)


@pytest.mark.parametrize(
    "call_off",
    [
        lambda bench: bench.notify("notice.cancel", node="a"),
        lambda bench: bench.request(Pause, paused=True),
        lambda bench: bench.ask("cancel", "train"),
    ],
)
def test_the_target_is_reserved_for_the_check_and_freed_if_the_move_is_called_off(call_off):
    bench = fleet("ab")
    bench.slow = is_drill
    bench.notify("node.drain", node="a")
    bench.run("other", gpus=1)
    assert bench.job("other").state == "pending"
    call_off(bench)
    bench.answer(bench.unanswered[0])
    assert bench.where("other") == ("running", "b") and "final a" not in steps(bench)


def test_a_drain_with_no_target_is_checked_on_the_jobs_own_node():
    bench = fleet("a")
    fail_drills(bench, a=NO_RESTORE)
    assert not bench.outcomes[bench.ask_node("drain", "a")].ok
    assert bench.where("train") == ("running", "a")
    fail_drills(bench)
    bench.ask_node("drain", "a")
    assert bench.job("train").state == "waiting"


def test_a_move_by_hand_whose_target_closes_meanwhile_leaves_the_job_running():
    bench = fleet("ab")
    bench.slow = is_drill
    ticket = bench.ask("move", "train")
    bench.ask_node("cordon", "b")
    assert "cordoned" in bench.outcomes[ticket].message and "final a" not in steps(bench)


def test_a_large_gang_is_checked_once_for_each_member():
    bench = fleet(["a", *(f"n{number}" for number in range(39))], members=20, reconnects=True)
    assert bench.outcomes[bench.ask("move", "train")].ok
    assert 1 <= len(bench.commands(Drill)) <= 20


def test_a_check_survives_the_engine():
    bench = fleet()
    bench.slow = is_drill
    ticket = bench.ask("move", "train")
    bench.slow = lambda command: False
    bench.restart()
    assert bench.outcomes[ticket].ok and len(bench.commands(Save)) == 2


def test_a_move_that_is_being_checked_counts_against_the_budget():
    bench = fleet(text=rules(rest="budgets: {moves_at_once: 1}"))
    bench.run("other", node="a")
    bench.slow = is_drill
    bench.notify("node.drain", node="a")
    assert len(bench.commands(Save)) == 1 and "budget" in bench.job("other").reason


def test_only_the_member_of_a_gang_that_moves_is_drilled():
    bench = fleet("abcd", members=2, reconnects=True)
    fail_drills(bench, c=NO_RESTORE)
    assert bench.outcomes[bench.ask_node("drain", "b")].ok
    drills = [(each.node, [image.rank for image in each.images]) for each in bench.commands(Drill)]
    assert drills == [("c", [1]), ("d", [1])] and bench.job("train").nodes == ("a", "d")


def test_a_suspend_is_checked_only_after_a_drill_has_failed():
    bench = fleet("a")
    bench.ask("suspend", "train")
    bench.ask("resume", "train")
    assert steps(bench) == ["final a", "prepare a"]
    fail_drills(bench, a=NO_RESTORE)
    bench.ask("checkpoint", "train")
    bench.ask("drill", "train")
    outcome = bench.outcomes[bench.ask("suspend", "train")]
    assert not outcome.ok and "decamp suspend --force" in outcome.message
    assert bench.outcomes[bench.ask("suspend", "train", force=True)].ok


def test_a_plan_names_the_target_of_a_checked_move():
    bench = fleet()
    plan = bench.query("plan", notice=Notice(kind="node.drain", node="a"))
    assert plan.decisions[-1].message == "would go to b" and steps(bench) == []


def test_a_move_whose_job_does_not_answer_is_checked_once_and_made_by_criu():
    bench = Bench(rules("name: own, on: node.drain, do: migrate, method: application"))
    bench.node("a")
    bench.node("b")
    bench.run("train", node="a")
    deaf = Failure(code="no_handler", message="it has no handler", kind=FailureKind.TRANSIENT)
    bench.fail = lambda it: deaf if isinstance(it, Save) and it.method == "application" else None
    assert bench.outcomes[bench.notify("node.drain", node="a")].ok
    assert [each.method for each in bench.commands(Save)] == ["application", "criu", "criu"]
    assert bench.where("train") == ("running", "b")
