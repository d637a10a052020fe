"""Users count a job's checkpoints 1, 2, 3, and a number never names two of them."""

import pytest

from decamp.events.api import Pin, Rescan
from decamp.events.commands import ListImages, OfflineSaves, Prepare, Prune, Save
from decamp.events.reports import Failure, FailureKind, MemberDetails, Phase, Register
from support.core import Bench, is_save, rules

FULL = Failure(code="store_unavailable", message="full", kind=FailureKind.TRANSIENT)
DAMAGED = Failure(code="image_damaged", message="no seal", kind=FailureKind.IMAGE)


@pytest.fixture
def bench():
    bench = Bench(rules(rest="retention: {keep_last: 3}\n"))
    bench.node("a", watches=True)
    bench.node("b")
    bench.run("train", node="a")
    return bench


def save(bench, times=1, verb="checkpoint"):
    return [bench.outcomes[bench.ask(verb, "train")].message for _ in range(times)][-1]


def listed(bench):
    return dict(zip(bench.checkpoints("train"), bench.serials("train"), strict=True))


def forget(bench):
    bench.journal = {}
    bench.restart()
    for info in bench.infos.values():
        bench.give(Register(info=info, at=bench.now))


def adopt(bench, **fields):
    known = {"node", "incarnation", "member", "spec", "gpus"}
    usual = {"phase": Phase.RUNNING, "serial": bench.commands(Save)[-1].serial}
    prepare = bench.commands(Prepare)[-1]
    bench.give(MemberDetails(**prepare.model_dump(include=known), **usual | fields))


def rescan(bench):
    forget(bench)
    bench.request(Rescan)
    assert bench.outcomes[bench.ask("resume", "train")].ok


def save_offline(bench):
    (order,) = [each for each in bench.commands(OfflineSaves) if each.saves][-1].saves
    changes = {"serial": order.checkpoint, "number": 0, "final": True}
    image = bench.write(bench.commands(Save)[-1].model_copy(update=changes))
    bench.report("train", Phase.SAVED, image=image, answered=image.checkpoint)


def test_they_count_through_failures_moves_pruning_and_restarts(bench):
    assert "checkpoint 1 committed" in save(bench)
    bench.fail = lambda command: FULL if is_save(command) else None
    assert "could not be saved" in save(bench)
    bench.fail = lambda command: None
    assert "from checkpoint 2" in bench.outcomes[bench.ask("move", "train", force=True)].message
    bench.restart()
    assert "checkpoint 7 committed" in save(bench, 5)
    assert bench.checkpoints("train") == [2, 5, 6, 7]
    assert bench.serials("train") == sorted(serial for _, serial in bench.stored)


def test_requests_take_the_number_and_never_the_serial(bench):
    save(bench, 2)
    assert "at checkpoint 3" in save(bench, verb="suspend")
    serials = listed(bench)
    assert not bench.outcomes[bench.request(Pin, job="train", checkpoint=serials[3])].ok
    assert not bench.outcomes[bench.ask("resume", "train", checkpoint=serials[3])].ok
    pinned = bench.outcomes[bench.request(Pin, job="train", checkpoint=1)]
    assert "checkpoint 1 is pinned" in pinned.message
    assert "from checkpoint 2" in bench.outcomes[bench.ask("resume", "train", checkpoint=2)].message
    assert bench.commands(Prepare)[-1].image.checkpoint == serials[2]
    assert "checkpoint 4 committed" in save(bench)


def test_an_offline_save_is_next_although_its_serial_is_older(bench):
    save(bench, 2)
    save_offline(bench)
    assert list(serials := listed(bench)) == [1, 2, 3] and serials[3] < serials[1]
    assert not any(each.passed_over for each in bench.query("checkpoints").checkpoints)
    assert "checkpoint 4 committed" in save(bench)


@pytest.mark.parametrize("found_by", ["adoption", "rescan"])
def test_numbers_outlive_the_journal(bench, found_by):
    save(bench, 5)
    before = listed(bench)
    if found_by == "rescan":
        rescan(bench)
    else:
        forget(bench)
        adopt(bench)
    assert listed(bench) == before and list(before) == [3, 4, 5]
    assert "checkpoint 6 committed" in save(bench)


def test_a_save_that_was_under_way_when_the_journal_was_lost_keeps_its_place(bench):
    save(bench, 2)
    bench.slow = is_save
    bench.ask("checkpoint", "train")
    bench.write(bench.unanswered[-1])
    forget(bench)
    adopt(bench, phase=Phase.SAVING, saving="criu")
    bench.finish()
    assert bench.checkpoints("train") == [1, 2, 3]


def test_a_save_made_before_the_store_is_read_takes_no_number_that_may_be_there(bench):
    save(bench, 2)
    before = listed(bench)
    forget(bench)
    bench.slow = lambda command: isinstance(command, ListImages)
    adopt(bench)
    save(bench)
    before |= listed(bench)
    bench.answer(bench.unanswered[-1])
    assert listed(bench) == before and len(before) == 3
    assert f"checkpoint {max(before) + 1} committed" in save(bench)


def test_a_save_that_was_never_committed_does_not_take_its_successors_number(bench):
    bench.fail = lambda command: bench.write(command) and FULL if is_save(command) else None
    bench.slow = lambda command: isinstance(command, Prune)
    save(bench)
    bench.fail = lambda command: None
    save(bench)
    before = listed(bench)
    rescan(bench)
    assert listed(bench)[1] == before[1] and len(listed(bench)) == 2


def test_a_recovered_offline_save_takes_no_number_that_was_pruned(bench):
    save(bench, 5)
    save_offline(bench)
    before = listed(bench)
    rescan(bench)
    *kept, (number, serial) = listed(bench).items()
    assert kept == list(before.items())[:-1] and serial == before[6] and number > 6


def test_the_number_of_a_manifest_that_cannot_be_read_is_not_used_again(bench):
    save(bench, 3)
    uid, serial = bench.job("train").uid, listed(bench)[3]
    del bench.stored[uid, serial]
    bench.damage = lambda command: {serial: DAMAGED} if isinstance(command, ListImages) else {}
    rescan(bench)
    save(bench)
    assert bench.checkpoints("train")[:2] == [1, 2] and bench.checkpoints("train")[2] > 3


def test_what_an_older_shim_saves_goes_by_its_serial_also_after_a_rescan(bench):
    write = bench.write
    bench.write = lambda command: write(command.model_copy(update={"number": None}))
    save(bench, 2)
    bench.write, before = write, listed(bench)
    assert list(before) == list(before.values())
    rescan(bench)
    assert listed(bench) == before
    assert f"checkpoint {max(before) + 1} committed" in save(bench)
