"""The early save, its drill, and what `status` says of a job's prospects."""

import pytest

from decamp.events.api import Pin
from decamp.events.commands import Drill, Prepare, Save
from decamp.events.reports import Failure, FailureKind, Phase
from support.core import GB, Bench, is_save, rules

HOURLY = "name: hourly, every: 1h, do: checkpoint"
NO_RESTORE = Failure(code="restore_failed", message="CRIU cannot open a socket")
NO_MEMORY = Failure(code="host_memory", message="a drill needs 2 GiB", kind=FailureKind.TRANSIENT)
CHANGED = Failure(
    code="files_changed", message="/data/x differs; put it back", kind=FailureKind.CHANGED
)
NCCL = Failure(code="nccl", message="python (pid 7) is one of two ranks; use --method application")


def fleet(nodes="ab", text=None, **job):
    bench = Bench(text or rules(HOURLY))
    for name in nodes:
        bench.node(name, gpus=1)
    bench.run("train", node="a", **job)
    return bench


def drilled_on(bench):
    return [drill.node for drill in bench.commands(Drill)]


def fail_drills(bench, failure, nodes="abc"):
    bench.damage = lambda command: (
        {command.images[0].checkpoint: failure}
        if isinstance(command, Drill) and command.node in nodes
        else {}
    )


def test_a_new_job_is_saved_once_and_drilled_on_another_node_whose_gpu_is_busy():
    bench = fleet()
    bench.run("other", node="b", gpus=1)
    bench.wait(19)
    assert (bench.commands(Save), bench.job("train").proof) == ([], "unproven")
    bench.wait(2)
    job = bench.job("train")
    assert job.proof == "proven" and "restored on b" in job.proof_reason
    bench.restart()
    bench.wait(3000)
    assert len(bench.commands(Save, "train")) == 1 and bench.job("train").proof == "proven"
    assert [each.node for each in bench.commands(Drill) if each.job == job.uid] == ["b"]


@pytest.mark.parametrize("cuda_at", [50, None])
def test_a_gpu_job_is_first_saved_when_it_holds_gpu_memory_or_after_three_minutes(cuda_at):
    bench = fleet(gpus=1)
    bench.wait(cuda_at or 179)
    assert bench.commands(Save) == []
    if cuda_at:
        bench.uses("train", gpu_bytes=GB)
    bench.wait(10)
    assert len(bench.commands(Save)) == 1


@pytest.mark.parametrize("text", [rules(), rules(HOURLY, rest="proof: false")])
def test_the_rules_can_turn_the_early_save_off(text):
    bench = fleet(text=text)
    bench.wait(3000)
    assert bench.commands(Save) == [] and "no checkpoint yet" in bench.job("train").proof_reason


def test_a_checkpoint_that_a_job_has_already_serves():
    bench = fleet()
    bench.ask("checkpoint", "train")
    bench.wait(100)
    assert (len(bench.commands(Save)), bench.job("train").proof) == (1, "proven")


def test_a_job_in_an_allocation_and_a_warm_replica_get_no_early_save():
    bench = fleet()
    bench.ask("checkpoint", "train")
    bench.request(Pin, job="train")
    bench.run("replica", warm_from="train")
    bench.node("slurm", allocation="batch")
    bench.run("batch", node="slurm")
    bench.wait(3000)
    assert bench.commands(Save, "replica") == bench.commands(Save, "batch") == []
    assert (bench.job("replica").proof, bench.job("batch").proof) == ("proven", "unproven")


def test_a_lone_node_drills_its_own_job_and_a_newcomer_drills_it_again():
    bench = fleet("a")
    bench.wait(600)
    assert (drilled_on(bench), bench.job("train").proof) == (["a"], "proven")
    bench.node("b")
    bench.wait(600)
    assert drilled_on(bench) == ["a", "b"]


def test_a_gang_is_drilled_whole_and_a_job_that_saves_itself_is_told_the_limit():
    bench = fleet("abc", members=2, reconnects=True)
    bench.run("own", method="application")
    bench.wait(30)
    (drill,) = (each for each in bench.commands(Drill) if each.job == bench.job("train").uid)
    assert (drill.node, len(drill.images), bench.job("train").proof) == ("c", 2, "proven")
    assert "only the job itself can load" in bench.job("own").proof_reason


def test_jobs_that_start_together_take_turns_at_the_store():
    bench = Bench(rules(HOURLY))
    for number in range(24):
        bench.node(f"n{number}")
        bench.run(f"job{number}", size=32 * GB, node=f"n{number}")
    bench.slow = is_save
    bench.wait(20 + 31)
    assert len(bench.commands(Save)) == 16


def test_neither_the_early_save_nor_its_drill_delays_a_rescue():
    bench = fleet()
    bench.slow = lambda command: isinstance(command, Drill)
    bench.wait(21)
    assert bench.outcomes[bench.notify("spot.reclaim", 120, node="a")].ok
    assert bench.where("train") == ("running", "b") and bench.job("train").proof == "proven"


@pytest.mark.parametrize("answered", [True, False])
def test_a_drill_that_could_not_be_made_proves_nothing_and_is_tried_again(answered):
    bench = fleet()
    bench.cannot = lambda command: NO_MEMORY if isinstance(command, Drill) else None
    bench.slow = lambda command: isinstance(command, Drill) and not answered
    bench.wait(200)
    job = bench.job("train")
    assert (job.proof, job.warnings) == ("unproven", ()) and job.last_checkpoint
    assert ("a drill needs 2 GiB" if answered else "b has not answered") in job.proof_reason
    bench.cannot = bench.slow = lambda command: None
    bench.wait(600)
    assert bench.job("train").proof == "proven" and set(drilled_on(bench)) == {"b"}


@pytest.mark.parametrize(("failure", "proof"), [(NO_RESTORE, "unsavable"), (CHANGED, "unproven")])
def test_a_checkpoint_that_did_not_restore_is_not_shown_as_good(failure, proof):
    bench = fleet()
    fail_drills(bench, failure, "b")
    bench.wait(1000)
    job, (checkpoint,) = bench.job("train"), bench.query("checkpoints").checkpoints
    assert (job.proof, job.last_checkpoint, job.work_at_risk) == (proof, None, 1000)
    assert failure.message in job.warnings[0] and failure.message in checkpoint.restore_failure
    assert set(drilled_on(bench)) == {"b"} and len(drilled_on(bench)) < 10
    fail_drills(bench, failure, "")
    bench.wait(1000)
    assert (bench.job("train").proof, bench.job("train").warnings) == ("proven", ())
    assert bench.query("checkpoints").checkpoints[0].restore_failure is None


def test_one_bad_node_does_not_condemn_a_job():
    bench = fleet("abc")
    fail_drills(bench, NO_RESTORE, "b")
    bench.wait(100)
    assert bench.job("train").proof == "proven" and drilled_on(bench)[-1] == "c"


def test_a_damaged_first_checkpoint_is_replaced():
    bench = fleet()
    fail_drills(bench, Failure(code="image_damaged", message="bad hash", kind=FailureKind.IMAGE))
    bench.wait(21)
    fail_drills(bench, None, "")
    bench.wait(60)
    assert (len(bench.commands(Save)), bench.job("train").proof) == (2, "proven")


@pytest.mark.parametrize(
    ("blame", "job", "proof"),
    [
        (FailureKind.NODE, {}, "unsavable"),
        (FailureKind.TRANSIENT, {}, "unproven"),
        (FailureKind.NODE, {"signal": "USR1"}, "proven"),
    ],
)
def test_a_failed_save_makes_a_job_unsavable_until_one_succeeds(blame, job, proof):
    bench = fleet(**job)
    failure = Failure(code="dump_failed", message="tmux is attached; detach it", kind=blame)
    bench.fail = lambda command: failure if is_save(command) and command.method == "criu" else None
    bench.wait(100)
    bench.restart()
    assert bench.job("train").proof == proof
    assert proof == "proven" or "detach it" in bench.job("train").proof_reason
    bench.fail = lambda command: None
    bench.wait(600)
    assert bench.job("train").proof == "proven"


def test_a_job_that_its_heartbeat_refuses_is_left_untouched_and_recovers_with_the_cause():
    bench = Bench()
    for name in "ab":
        bench.node(name, capacity="spot")
    bench.run("train", node="a")
    bench.uses("train", refusals=[NCCL])
    job = bench.job("train")
    assert (job.proof, job.proof_reason, job.save_fits) == ("unsavable", NCCL.message, False)
    bench.wait(7200)
    outcome = bench.outcomes[bench.notify("spot.reclaim", 120, node="a")]
    assert not outcome.ok and NCCL.message in outcome.jobs[0].message
    bench.wait(60)
    assert bench.commands(Save) == [] and bench.where("train") == ("running", "a")
    bench.uses("train")
    assert bench.where("train") == ("running", "b") and bench.job("train").proof == "proven"


@pytest.mark.parametrize(
    ("job", "method"), [({"signal": "USR1"}, "application"), ({"pre_stop": ["close"]}, "criu")]
)
def test_a_refusal_is_only_a_warning_where_a_save_may_still_succeed(job, method):
    bench = fleet(**job)
    bench.uses("train", refusals=[NCCL])
    bench.wait(30)
    assert [save.method for save in bench.commands(Save)] == [method]
    assert bench.job("train").proof == "proven" and NCCL.message in bench.job("train").warnings[0]


def test_a_heartbeats_warnings_are_shown_and_its_files_count():
    bench = fleet()
    bench.uses("train", warnings=["/scratch/big is too large to travel"], file_bytes=9 * GB)
    job = bench.job("train")
    assert job.warnings == ("/scratch/big is too large to travel",)
    assert (job.file_bytes, job.save_estimate) == (9 * GB, 10)


def needs_a_file(nodes="ab", text=None):
    bench = fleet(nodes, text or rules())
    bench.ask("checkpoint", "train")
    bench.ask("suspend", "train")
    bench.fail = lambda command: (
        CHANGED if isinstance(command, Prepare) and command.image and command.image.final else None
    )
    return bench


def test_a_changed_file_makes_the_job_wait_for_its_newest_checkpoint_until_it_is_mended():
    bench = needs_a_file()
    outcome = bench.outcomes[bench.ask("resume", "train")]
    assert not outcome.ok and CHANGED.message in outcome.message
    bench.wait(7200)
    bench.restart()
    assert bench.job("train").state == "waiting" and CHANGED.message in bench.job("train").reason
    assert all(each.image.final for each in bench.commands(Prepare)[1:])
    bench.fail = lambda command: None
    bench.wait(120)
    assert bench.story("train", "running")[-1].figures["lost"] == 0


def test_slow_restores_that_lack_a_file_still_come_to_an_answer():
    bench = needs_a_file()
    bench.slow = lambda command: isinstance(command, Prepare)
    ticket = bench.ask("resume", "train")
    bench.finish(60)
    bench.finish(60)
    assert bench.job("train").state == "waiting" and not bench.outcomes[ticket].ok


def test_resume_cold_gives_up_a_checkpoint_that_lacks_a_file():
    bench = needs_a_file()
    bench.ask("resume", "train")
    assert bench.outcomes[bench.ask("resume", "train", cold=True)].ok
    assert "falling back on" in bench.story("train", "placed")[-1].message


@pytest.mark.parametrize("crash_first", [True, False])
def test_after_a_contained_error_the_job_returns_to_the_same_gpu(crash_first):
    bench = fleet("a", gpus=1)
    bench.ask("checkpoint", "train")
    if crash_first:
        bench.report("train", Phase.EXITED, exit_code=1)
    bench.notify("gpu.fault", node="a", xid=94, gpu="0")
    job = bench.job("train")
    assert (job.state, job.node, job.epoch, bench.node_state("a")) == ("running", "a", 2, "ready")
