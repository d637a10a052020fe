import pytest

from decamp.events.api import Need, Pin
from decamp.events.commands import Prepare, Save
from decamp.events.model import Gpu
from decamp.events.notices import Notice
from decamp.events.reports import Failure, FailureKind
from support.core import GB, Bench, is_save, rules

FAILED = Failure(code="restore_failed", message="CRIU failed")
DAMAGED = Failure(code="image_damaged", message="a chunk is altered", kind=FailureKind.IMAGE)
CHANGED = Failure(code="files_changed", message="libc has changed", kind=FailureKind.CHANGED)
BLINK = Failure(code="store_unavailable", message="no store", kind=FailureKind.TRANSIENT)


def on_a(restore="{}", rest="", gpus=4, **job):
    bench = Bench(rules(f"name: go, on: spot.reclaim, do: migrate, restore: {restore}", rest=rest))
    bench.node("a", gpus=gpus, labels={"zone": "1"})
    bench.run("train", gpus=gpus, **job)
    return bench


def failing(failure, when):
    def fail(command):
        restoring = isinstance(command, Prepare) and command.image
        return failure if restoring and when(command) else None

    return fail


def test_each_refused_node_is_named_with_its_reason():
    bench = on_a()
    bench.node("eight", gpus=8)
    bench.node("older", gpus=4, driver="570.1")
    bench.node("other", gpus=4, chip="A100")
    bench.node("arm", gpus=4, host={"arch": "aarch64"})
    bench.node("far", gpus=4, host={"store": "elsewhere"})
    bench.node("small", gpus=1)
    bench.node("doomed", gpus=4)
    bench.notify("spot.rebalance", node="doomed")
    ticket = bench.notify("spot.reclaim", node="a")
    assert bench.where("train") == ("waiting", None) and bench.outcomes[ticket].ok
    assert bench.refusals("train") == {
        "a": "under_notice",
        "eight": "gpu_count",
        "older": "driver_version",
        "other": "gpu_type",
        "arm": "cpu_arch",
        "far": "other_store",
        "small": "too_few_gpus",
        "doomed": "under_notice",
    }


@pytest.mark.parametrize("saw_every_gpu", [False, True])
def test_a_move_is_planned_by_the_gpus_that_the_job_can_see(saw_every_gpu):
    bench = Bench()
    for name, count in (("seven", 7), ("eight", 8)):
        gpus = [Gpu(uuid=f"{name}{n}", chip="H100", memory=GB, minor=n) for n in range(count)]
        bench.node(name, gpus=count, host={"gpus": gpus})
    bench.run("train", gpus=1, node="seven")
    if saw_every_gpu:  # The bench writes images as the first release did.
        bench.ask("checkpoint", "train")
    bench.ask("move", "train", force=True)
    assert any(save.final for save in bench.commands(Save)) != saw_every_gpu


def test_a_large_fleet_sums_its_refusals_and_still_finds_the_one_node_that_fits():
    bench = on_a(gpus=1)
    for number in range(60):
        bench.node(f"n{number}", gpus=1, chip="A100")
    bench.notify("spot.reclaim", node="a")
    assert bench.refusals("train") == {"60 nodes": "gpu_type", "1 node": "unavailable"}
    bench.node("fit", gpus=1)
    assert bench.where("train") == ("running", "fit")


def test_a_waiting_job_says_what_it_needs_and_resumes_after_its_old_node_is_gone():
    bench = on_a("""{require: "target.labels['zone'] == node.labels['zone']"}""")
    bench.notify("spot.reclaim", node="a")
    bench.notify("node.lost", node="a")
    bench.wait(86400)
    bench.restart()
    assert bench.query().nodes == ()
    assert bench.query().needs == (
        Need(
            jobs=("train",),
            count=1,
            gpus=4,
            node_gpus=4,
            chip="H100",
            driver="580.95",
            arch="x86_64",
            store="s",
            require="target.labels['zone'] == node.labels['zone']",
        ),
    )
    bench.node("b", gpus=4, labels={"zone": "2"})
    assert bench.refusals("train") == {"b": "require"}
    bench.node("c", gpus=4, labels={"zone": "1"})
    assert bench.where("train") == ("running", "c")


def test_prefer_chooses_among_those_that_fit():
    bench = on_a("""{prefer: [{when: "target.capacity == 'on-demand'", weight: 10}]}""")
    bench.node("b", gpus=4, capacity="spot")
    bench.node("c", gpus=4)
    bench.notify("spot.reclaim", node="a")
    assert bench.job("train").node == "c"


def test_a_gpu_that_others_have_filled_is_passed_over_until_it_empties():
    bench = on_a(gpus=1)
    bench.node("b", gpus=1)
    bench.slow = is_save
    bench.notify("spot.reclaim", node="a")
    image = bench.write(bench.unanswered[0])
    bench.write = lambda save: image.model_copy(
        update={"origin": image.origin.model_copy(update={"gpu_bytes": 60 * GB})}
    )
    bench.ask_node("cordon", "b")
    bench.finish()
    bench.beat("b", gpu_free={"GPU-b-0": 10 * GB})
    bench.ask_node("uncordon", "b")
    assert bench.job("train").state == "waiting"
    bench.beat("b", gpu_free={"GPU-b-0": 79 * GB})
    assert bench.where("train") == ("running", "b")


def test_new_room_goes_to_the_highest_priority_first():
    bench = Bench(rules())
    bench.run("low", gpus=1, priority=1)
    bench.run("high", gpus=1, priority=9)
    bench.node("a", gpus=1)
    assert [bench.job(name).state for name in ("low", "high")] == ["pending", "running"]


def test_the_ladder_goes_by_other_nodes_and_older_checkpoints_to_a_cold_start():
    bench = on_a("{otherwise: cold_start}", signal="USR1")
    bench.node("b", gpus=4)
    bench.node("c", gpus=4)
    bench.ask("checkpoint", "train", method="application")
    bench.ask("checkpoint", "train")
    own, older = bench.serials("train")
    bench.fail = failing(FAILED, lambda command: True)
    bench.notify("spot.reclaim", node="a")
    newest = bench.commands(Save)[-1].serial
    tried = [(each.image and each.image.checkpoint, each.node) for each in bench.commands(Prepare)]
    rungs = [(number, node) for number in (newest, older, own) for node in "bc"]
    assert tried[1:] == [*rungs, (None, "b")]
    assert "cold_start" in bench.story("train", "cold_start")[0].message


def test_a_damaged_checkpoint_is_tried_once_and_the_fallback_is_told():
    bench = on_a()
    bench.node("b", gpus=4)
    bench.ask("checkpoint", "train")
    bench.wait(60)
    bench.fail = failing(DAMAGED, lambda command: command.image.final)
    bench.notify("spot.reclaim", node="a")
    assert len(bench.commands(Prepare)) == 3
    assert "falling back on checkpoint" in bench.story("train", "placed")[-1].message
    assert "1m of work was lost" in bench.story("train", "running")[-1].message


@pytest.mark.parametrize(
    ("restore", "failure", "state"),
    [
        ("{}", DAMAGED, "waiting"),
        ("{}", FAILED, "waiting"),
        ("{otherwise: fail}", FAILED, "failed"),
        ("{}", CHANGED, "waiting"),
        ("{otherwise: cold_start}", CHANGED, "running"),
    ],
)
def test_what_happens_when_no_checkpoint_restores(restore, failure, state):
    bench = on_a(restore)
    bench.node("b", gpus=4)
    bench.fail = failing(failure, lambda command: True)
    ticket = bench.notify("spot.reclaim", node="a")
    assert bench.job("train").state == state
    assert bool(bench.story("train", "cold_start")) == (state == "running")
    if state != "running":
        assert not bench.outcomes[ticket].ok
        assert bench.outcomes[bench.ask("resume", "train", cold=True)].ok


def test_a_store_that_blinks_costs_no_checkpoint():
    bench = on_a("{otherwise: cold_start}")
    bench.node("b", gpus=4)
    bench.ask("checkpoint", "train")
    back = bench.now + 5
    bench.fail = failing(BLINK, lambda command: bench.now < back)
    bench.notify("spot.reclaim", node="a")
    bench.wait(10)
    assert bench.where("train") == ("running", "b")
    assert all(each.image.final for each in bench.commands(Prepare)[1:])


@pytest.mark.parametrize(("otherwise", "state"), [("cold_start", "running"), ("fail", "failed")])
def test_otherwise_applies_once_the_wait_is_over(otherwise, state):
    bench = on_a(f"{{wait: 1h, otherwise: {otherwise}}}")
    bench.node("b", gpus=4, chip="A100")
    bench.notify("spot.reclaim", node="a")
    bench.wait(3599)
    assert bench.job("train").state == "waiting"
    bench.wait(1)
    assert bench.job("train").state == state


def test_retention_keeps_the_last_few_the_pinned_and_the_one_that_restored():
    bench = on_a(rest="retention: {keep_last: 2, max_age: 1d}", gpus=0)
    bench.node("b")
    bench.ask("checkpoint", "train")
    bench.request(Pin, job="train")
    bench.ask("move", "train", force=True)
    pinned, restored = bench.serials("train")
    for _ in range(4):
        bench.ask("checkpoint", "train")
    *_, second, newest = (each.serial for each in bench.commands(Save))
    assert bench.serials("train") == [pinned, restored, second, newest]
    bench.wait(2 * 86400)
    assert bench.serials("train") == [pinned, restored, newest]
    assert [number for _, number in bench.stored] == [pinned, restored, newest]


def test_a_half_written_image_is_swept_and_a_finished_job_is_forgotten():
    bench = on_a()
    bench.ask("checkpoint", "train")
    bench.fail = lambda command: (is_save(command) and bench.write(command) and FAILED) or None
    bench.ask("checkpoint", "train")
    assert [number for _, number in bench.stored] == bench.serials("train")
    bench.ask("cancel", "train")
    bench.wait(8 * 86400)
    assert (bench.stored, bench.query().jobs) == ({}, ())


def test_a_driver_rollout_carries_over_who_can_cross_and_does_not_chase_the_rest():
    bench = Bench(rules())
    for name in "abc":
        bench.node(name, gpus=2)
    bench.run("bound", node="a", gpus=1)
    bench.run("free", node="a", gpus=1, signal="USR1")
    bench.ask("checkpoint", "bound")
    stranded = bench.query("rollout", driver="590.1").stranded
    assert [(each.job, each.checkpoint is None) for each in stranded] == [
        ("bound", True),
        ("bound", False),
    ]
    assert bench.query("plan", notice=Notice(kind="driver.upgrade", node="a")).stranded == ()

    assert bench.outcomes[bench.notify("driver.upgrade", node="a")].ok
    assert [bench.job(name).node for name in ("bound", "free")] == ["b", "b"]
    bench.node("a", gpus=2, driver="590.1")
    assert bench.node_state("a") == "ready"
    bench.ask_node("cordon", "c")
    outcome = bench.outcomes[bench.notify("driver.upgrade", node="b")]
    assert [bench.job(name).node for name in ("bound", "free")] == ["b", "a"]
    assert not outcome.ok and "upgrade this node last" in bench.job("bound").reason
    assert [each.method for each in bench.commands(Save, "free")] == ["application"] * 2


def test_a_job_is_not_stopped_for_an_upgrade_that_would_strand_it():
    bench = on_a()
    bench.node("b", gpus=4, driver="590.1")
    assert not bench.outcomes[bench.notify("driver.upgrade", node="a")].ok
    assert bench.where("train") == ("running", "a")
    bench.node("c", gpus=4)
    bench.wait(60)
    assert bench.where("train") == ("running", "c")


def test_a_passing_failure_does_not_hold_a_job_to_a_node_that_is_no_longer_to_be_had():
    bench = Bench(rules())
    bench.node("a", 1)
    bench.node("b", 1, chip="A100")
    bench.run("train", gpus=1, node="a", signal="USR1")
    bench.ask("checkpoint", "train", method="application")
    bench.ask("suspend", "train")
    blink = Failure(code="store_unavailable", message="no answer", kind=FailureKind.TRANSIENT)
    bench.fail = lambda command: blink if command.node == "a" else None
    bench.ask("resume", "train")
    bench.ask_node("cordon", "a")
    bench.wait(899)
    assert bench.where("train") == ("waiting", None)
    bench.wait(2)
    assert bench.where("train") == ("running", "b")
