"""Nothing that a job has saved is given up unasked, and a command that lost work says so."""

import pytest

from decamp.events.commands import Activate, Prepare, Save, Stop
from decamp.events.model import Server
from decamp.events.reports import Failure, FailureKind, Phase
from support.core import GB, Bench, is_save, rules

NO_STORE = Failure(code="store_unavailable", message="no store", kind=FailureKind.TRANSIENT)
DAMAGED = Failure(code="image_damaged", message="a chunk is altered", kind=FailureKind.IMAGE)
CHANGED = Failure(code="files_changed", message="libm.so has changed", kind=FailureKind.CHANGED)
DAY = 86400


def training(*lines, saves=0, nodes="ab", **job):
    bench = Bench(rules(*lines))
    for name in nodes:
        bench.node(name, gpus=1)
    bench.run("train", node="a", gpus=1, **job)
    for _ in range(saves):
        bench.wait(60)
        bench.ask("checkpoint", "train")
    bench.wait(60)
    return bench


def restores_fail(bench, failure, when=lambda image: True):
    bench.fail = lambda it: (
        failure if isinstance(it, Prepare) and it.image and when(it.image) else None
    )


def restored(bench):
    image = bench.commands(Prepare, "train")[-1].image
    return bench.job("train").state, image and image.checkpoint


def test_a_changed_library_is_waited_for_and_a_cold_start_keeps_the_checkpoints():
    bench = training(saves=1)
    bench.ask("suspend", "train", force=True)
    old = bench.checkpoints("train")
    restores_fail(bench, CHANGED)
    outcome = bench.outcomes[bench.ask("resume", "train")]
    assert not outcome.ok and "libm.so" in outcome.message and "--cold" in outcome.message
    bench.wait(3 * 3600)
    assert bench.job("train").state == "waiting"

    outcome = bench.outcomes[bench.ask("resume", "train", cold=True)]
    assert outcome.ok and "2m of work was lost" in outcome.message
    for _ in range(5):
        bench.wait(3 * DAY)
        bench.ask("checkpoint", "train")
    kept = bench.query("checkpoints", job="train").checkpoints
    assert [each.number for each in kept if each.passed_over] == old
    assert len(kept) == len(bench.stored) == len(old) + 3


def test_restart_after_restart_keeps_only_the_checkpoints_that_hold_most():
    bench = training("name: anew, on: custom.anew, do: restart", saves=3)
    furthest = bench.checkpoints("train")
    for _ in range(5):
        assert bench.outcomes[bench.notify("custom.anew", job="train", id=str(bench.now))].ok
        bench.wait(10)
        bench.ask("checkpoint", "train")
    assert bench.checkpoints("train")[:-1] == furthest


def test_a_checkpoint_chosen_by_hand_is_restored_and_recovered_from_until_the_next_save():
    bench = training(saves=2)
    first, _ = bench.checkpoints("train")
    assert "suspend it" in bench.outcomes[bench.ask("resume", "train", checkpoint=first)].message
    bench.ask("suspend", "train", force=True)
    for words, fields in ("no checkpoint 99", {}), ("only one", {"cold": True}):
        assert (
            words in bench.outcomes[bench.ask("resume", "train", checkpoint=99, **fields)].message
        )
    outcome = bench.outcomes[bench.ask("resume", "train", checkpoint=first)]
    assert outcome.ok and "2m of work was lost" in outcome.message
    assert bench.outcomes[bench.notify("node.lost", node=bench.job("train").node)].ok
    assert restored(bench) == ("running", bench.serials("train")[0])

    final, serial = bench.checkpoints("train")[-1], bench.serials("train")[-1]
    bench.ask("suspend", "train", force=True)
    assert bench.outcomes[bench.ask("resume", "train", checkpoint=final)].ok
    assert restored(bench) == ("running", serial)


def test_no_other_checkpoint_stands_in_for_one_that_was_chosen():
    bench = training(saves=2)
    bench.ask("suspend", "train", force=True)
    _, second, _ = bench.checkpoints("train")
    restores_fail(bench, DAMAGED, lambda image: image.number == second)
    outcome = bench.outcomes[bench.ask("resume", "train", checkpoint=second)]
    assert not outcome.ok and f"checkpoint {second} cannot be used" in outcome.message
    assert "is damaged" in bench.outcomes[bench.ask("resume", "train", checkpoint=second)].message
    assert bench.outcomes[bench.ask("resume", "train")].ok


@pytest.mark.parametrize("away", range(900, 1800, 171))
def test_a_store_that_is_away_for_long_costs_no_checkpoint(away):
    bench = training(saves=2, nodes="abcde")
    back = bench.now + away
    restores_fail(bench, NO_STORE, lambda image: bench.now < back)
    assert not bench.outcomes.get(bench.notify("spot.reclaim", node="a"))
    bench.wait(away + 600)
    assert restored(bench) == ("running", bench.commands(Save)[-1].serial)


@pytest.mark.parametrize("saves", [0, 1])
def test_a_final_save_that_was_not_answered_is_looked_for_until_the_store_is_back(saves):
    bench = training(saves=saves)
    bench.slow = is_save
    ticket = bench.notify("spot.reclaim", node="a")
    final = bench.write(bench.unanswered[0])
    bench.cannot = lambda command: NO_STORE
    bench.notify("node.lost", node="a")
    bench.wait(3600)
    assert not bench.outcomes[ticket].ok and "--checkpoint" in bench.job("train").reason
    bench.cannot = lambda command: None
    bench.wait(600)
    assert restored(bench) == ("running", final.checkpoint)


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize(
    ("rule", "saves", "ok"),
    [
        ("do: recover", 0, False),
        ("do: recover", 1, True),
        ("do: restart", 0, True),
        ("do: recover, restore: {otherwise: cold_start}", 0, True),
    ],
)
def test_a_start_from_zero_is_a_failure_unless_it_was_asked_for(rule, saves, ok, room):
    bench = training(f"name: r, on: node.lost, {rule}", saves=saves, nodes="ab" if room else "a")
    ticket = bench.notify("node.lost", node="a")
    bench.wait(5)
    assert bench.outcomes[ticket].ok == ok
    assert ("1m of work was lost" in bench.outcomes[ticket].jobs[0].message) == room


def test_going_back_because_an_image_does_not_open_is_a_failure():
    bench = training(saves=1)
    restores_fail(bench, DAMAGED, lambda image: image.final)
    outcome = bench.outcomes[bench.notify("spot.reclaim", node="a")]
    assert restored(bench) == ("running", bench.serials("train")[0])
    assert not outcome.ok and "is damaged; 1m of work was lost" in outcome.jobs[0].message


def test_a_failed_job_that_is_cancelled_stays_failed_and_is_then_forgotten():
    bench = training(saves=1)
    bench.report("train", Phase.EXITED, exit_code=3)
    bench.wait(30 * DAY)
    assert bench.outcomes[bench.ask("cancel", "train")].ok
    job = bench.job("train")
    assert (job.state, job.exit_code, job.reason) == ("failed", 3, "exited with code 3")
    assert not bench.outcomes[bench.ask("resume", "train")].ok
    bench.wait(6 * DAY)
    assert bench.checkpoints("train")
    bench.wait(2 * DAY)
    assert (bench.stored, bench.query().jobs) == ({}, ())


def test_a_preempted_job_returns_when_the_job_that_took_its_place_ends():
    bench = training(nodes="a")
    bench.notify("job.preempt", job="train")
    bench.wait(60)
    assert bench.job("train").state == "waiting"
    bench.run("urgent", gpus=1)
    bench.report("urgent", Phase.EXITED, exit_code=0)
    assert bench.where("train") == ("running", "a")


@pytest.mark.parametrize("busy_for", [0, DAY])
def test_a_preempted_job_returns_after_an_hour_once_no_outsider_uses_the_gpu(busy_for):
    bench = training(nodes="a")
    bench.notify("job.preempt", job="train")
    bench.beat("a", gpu_free={"GPU-a-0": (60 if busy_for else 79) * GB})
    bench.wait(3599 + busy_for)
    assert bench.job("train").state == "waiting"
    bench.beat("a", gpu_free={"GPU-a-0": 79 * GB})
    bench.wait(1)
    assert bench.where("train") == ("running", "a")


def test_a_server_that_is_not_ready_yet_is_started_elsewhere_at_a_reclaim():
    bench = Bench(rules())
    bench.node("a")
    bench.node("b")
    bench.slow = lambda command: isinstance(command, Activate) and command.node == "a"
    start = bench.run("web", node="a", server=Server(ready="http://127.0.0.1:8000/"))
    bench.wait(30)
    reclaim = bench.notify("spot.reclaim", node="a")
    assert bench.where("web") == ("running", "b")
    assert [each.node for each in bench.commands(Stop)] == ["a"]
    assert bench.outcomes[start].ok and bench.outcomes[reclaim].ok


def on_a_slow_link(*sizes):
    bench = Bench(rules())
    for number, size in enumerate(sizes):
        bench.node(f"n{number}", store_bandwidth=GB / 10)
        bench.run(f"j{number}", node=f"n{number}", size=size)
    bench.slow = is_save
    return bench


def test_a_save_that_looks_far_too_slow_is_tried_on_an_idle_link_and_holds_up_no_other():
    bench = on_a_slow_link(100 * GB, GB)
    bench.notify("spot.reclaim", node="n0", deadline=30)
    bench.notify("spot.reclaim", node="n1", deadline=30)
    assert [each.node for each in bench.commands(Save)] == ["n0", "n1"]


def test_the_estimate_learns_from_saves_that_stored_little():
    bench = on_a_slow_link(9 * GB)
    write = bench.write
    for stored, seconds in (9 * GB, 90), (GB // 10, 3), (GB // 10, 2):
        bench.write = lambda save, stored=stored: write(save).model_copy(update={"stored": stored})
        bench.ask("checkpoint", "j0")
        assert bench.story("j0", "save")[-1].figures["estimate"] >= 90
        bench.finish(seconds)
    bench.notify("spot.reclaim", node="n0", deadline=30)
    assert bench.story("j0", "save")[-1].figures["estimate"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("kind", "due", "catches", "state"),
    [
        ("spot.reclaim", 120, True, "running"),
        ("spot.reclaim", None, True, "running"),
        ("node.maintenance", 30, True, "running"),
        ("spot.reclaim", 120, False, "succeeded"),
        ("node.maintenance", 1500, True, "succeeded"),
        ("node.drain", 30, True, "succeeded"),
    ],
)
def test_an_exit_with_0_that_a_shutdown_may_have_caused_is_no_success(kind, due, catches, state):
    bench = training(saves=1)
    bench.slow = is_save
    bench.notify(kind, due, node="a")
    bench.report("train", Phase.EXITED, exit_code=0, catches_sigterm=catches)
    assert bench.job("train").state == state
    assert state == "succeeded" or restored(bench)[1] == bench.serials("train")[0]


@pytest.mark.parametrize(
    ("xids", "node", "epoch", "saves"),
    [
        ((13, 37, 38, 44, 66, 93, 106, 121, 137, 141, 152, 157, 161), "a", 1, 1),
        ((63,), "a", 1, 2),
        ((8, 39, 94), "a", 4, 1),
        ((109,), None, 1, 1),
    ],
)
def test_xids_are_ignored_restart_the_job_or_close_its_gpu(xids, node, epoch, saves):
    bench = training(saves=1, nodes="a")
    for xid in xids:
        bench.notify("gpu.fault", node="a", gpu="0", xid=xid)
        bench.wait(60)
    job = bench.job("train")
    assert (job.node, job.epoch, len(bench.commands(Save))) == (node, epoch, saves)


@pytest.mark.parametrize("exits_first", [False, True])
def test_a_job_that_keeps_causing_an_xid_is_not_restarted_for_ever(exits_first):
    bench = training(saves=1, nodes="a")
    for round in range(4):
        if exits_first:
            bench.report("train", Phase.EXITED, exit_code=1)
        bench.notify("gpu.fault", node="a", gpu="0", xid=32, id=str(round))
        bench.wait(30)
    bench.wait(3600)
    assert bench.job("train").epoch == 4


def test_the_newest_checkpoint_stays_even_if_it_is_passed_over_and_holds_least():
    bench = training("name: anew, on: custom.anew, do: restart", saves=3)
    bench.notify("custom.anew", job="train", id="1")
    bench.ask("checkpoint", "train")
    kept = bench.checkpoints("train")
    bench.notify("custom.anew", job="train", id="2")
    assert bench.checkpoints("train") == kept


def test_a_checkpoint_that_was_passed_over_is_not_fallen_back_on_once_there_is_another():
    bench = training(saves=1, nodes="a")
    bench.node("b", gpus=1, chip="H200")
    bench.ask("suspend", "train", force=True)
    bench.ask_node("cordon", "a")
    bench.ask("resume", "train", cold=True)
    bench.ask_node("uncordon", "a")
    bench.wait(DAY)
    bench.notify("spot.reclaim", node="b")
    bench.wait(DAY)
    assert bench.where("train") == ("waiting", None)


def test_a_passing_failure_of_one_image_alone_does_not_bar_the_older_ones():
    bench = training(saves=1)
    busy = Failure(code="port_busy", message="its port is taken", kind=FailureKind.TRANSIENT)
    restores_fail(bench, busy, lambda image: image.final)
    bench.notify("spot.reclaim", node="a")
    bench.wait(1800)
    assert restored(bench) == ("running", bench.serials("train")[0])


def test_a_checkpoint_chosen_by_hand_waits_only_a_minute_for_a_save_in_doubt():
    bench = training(saves=1)
    bench.slow, bench.cannot = is_save, lambda command: NO_STORE
    bench.notify("spot.reclaim", node="a")
    bench.notify("node.lost", node="a")
    ticket = bench.ask("resume", "train", checkpoint=bench.checkpoints("train")[0])
    bench.wait(60)
    assert bench.outcomes[ticket].ok


def test_a_job_that_exits_after_each_of_its_own_saves_is_restored_every_time():
    bench = training(method="application")
    left = Failure(code="job_exited", message="it exited after saving", kind=FailureKind.TRANSIENT)
    bench.slow = is_save
    for _ in range(6):
        ticket = bench.ask("checkpoint", "train")
        save = bench.unanswered[-1]
        fields = {"answered": save.serial, "image": bench.write(save), "failure": left}
        bench.report("train", Phase.BROKEN, **fields)
        assert bench.outcomes[ticket].ok and restored(bench) == ("running", save.serial)
        bench.wait(60)


def test_a_server_that_is_not_ready_yet_may_go_on_loading_while_a_deadline_is_far():
    bench = Bench(rules())
    bench.node("a")
    bench.slow = lambda command: isinstance(command, Activate)
    bench.run("web", server=Server(ready="http://127.0.0.1:8000/", patience=3600))
    bench.notify("node.maintenance", 1500, node="a")
    bench.wait(1199)
    assert not bench.commands(Stop)
    bench.wait(1)
    assert bench.commands(Stop)


def test_an_exit_in_a_shutdown_is_no_success_however_late_the_engine_reads_of_it():
    bench = training(saves=1)
    bench.slow = is_save
    bench.notify("spot.reclaim", 30, node="a")
    ended = bench.now + 30
    bench.wait(3000)
    bench.report("train", Phase.EXITED, exit_code=0, catches_sigterm=True, ended=ended)
    assert bench.where("train") == ("running", "b")


def test_a_reclaim_still_holds_for_a_new_leader_whose_clock_is_behind():
    bench = training(saves=1)
    bench.slow = is_save
    bench.notify("spot.reclaim", 30, node="a")
    bench.now -= 5
    bench.restart()
    bench.report("train", Phase.EXITED, exit_code=0, catches_sigterm=True)
    assert bench.where("train") == ("running", "b")


def test_a_drain_that_starts_a_job_from_zero_unasked_is_a_failure():
    bench = training("name: r, on: node.drain, do: recover")
    outcome = bench.outcomes[bench.ask_node("drain", "a")]
    assert bench.where("train") == ("running", "b")
    assert not outcome.ok and "1m of work was lost" in outcome.jobs[0].message
