"""The journal is lost, or loses its end."""

import pytest

from decamp.events.api import Rescan
from decamp.events.commands import Activate, ListImages, Prepare, Probe, Renew, Save, Stop
from decamp.events.reports import MemberDetails, MemberHeartbeat, Phase, Register
from support.core import Bench, rules


@pytest.fixture
def bench():
    bench = Bench(rules())
    bench.node("a", gpus=1)
    bench.node("b", gpus=1)
    bench.run("train", node="a", gpus=1)
    bench.ask("checkpoint", "train")
    return bench


def forget(bench, journal=()):
    bench.journal = dict(journal)
    bench.restart()
    for info in bench.infos.values():
        bench.give(Register(info=info, at=bench.now))


def claim(bench, prepare, phase=Phase.RUNNING, **fields):
    bench.give(
        MemberDetails(
            **prepare.model_dump(include={"node", "incarnation", "member", "spec", "gpus"}),
            phase=phase,
            **{"serial": prepare.serial + 5} | fields,
        )
    )


def test_a_running_job_is_adopted_with_its_checkpoints_and_not_started_again(bench):
    (prepare,), kept = bench.commands(Prepare), bench.checkpoints("train")
    forget(bench)
    (probe,) = bench.beat("a", members=[MemberHeartbeat(member=prepare.member)]).commands
    assert isinstance(probe, Probe) and probe.details
    for _ in range(2):
        claim(bench, prepare)
    assert bench.where("train") == ("running", "a") and bench.checkpoints("train") == kept
    assert len(bench.commands(Activate)) == len(bench.story("train", "adopted")) == 1
    assert bench.outcomes[bench.notify("spot.reclaim", node="a")].ok
    assert bench.checkpoints("train")[:1] == kept


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_of_two_copies_the_later_run_is_kept(bench, order):
    bench.ask("move", "train")
    prepares = bench.commands(Prepare)
    forget(bench)
    for which in order:
        claim(bench, prepares[which])
    bench.beat("a", members=[MemberHeartbeat(member=prepares[0].member)])
    assert bench.where("train") == ("running", "b")
    assert {each.node for each in bench.commands(Stop)} == {"a"}


def test_a_copy_that_never_ran_is_stopped(bench):
    (prepare,) = bench.commands(Prepare)
    forget(bench)
    claim(bench, prepare, Phase.PREPARED)
    assert bench.query().jobs == () and len(bench.commands(Stop)) == 1


def test_a_rescan_brings_jobs_back_suspended_but_not_those_that_had_ended(bench):
    bench.run("over", node="b")
    bench.ask("checkpoint", "over")
    bench.ask("cancel", "over")
    bench.ask("suspend", "train")
    forget(bench)
    outcome = bench.outcomes[bench.request(Rescan)]
    assert outcome.ok and len(outcome.jobs) == 2
    assert [(job.name, job.state) for job in bench.query().jobs] == [("train", "suspended")]
    assert "may have finished" in bench.job("train").reason
    assert bench.outcomes[bench.ask("resume", "train")].ok
    assert bench.commands(Prepare)[-1].image.final


def test_a_job_found_in_the_store_is_adopted_if_its_node_turns_up(bench):
    (prepare,) = bench.commands(Prepare)
    forget(bench)
    bench.request(Rescan)
    claim(bench, prepare)
    assert bench.where("train") == ("running", "a") and bench.commands(Stop) == []


def test_a_journal_that_lost_a_whole_move_starts_no_second_copy(bench):
    before = dict(bench.journal)
    source = bench.commands(Activate)[0]
    bench.ask("move", "train")
    target = bench.commands(Prepare)[-1]
    forget(bench, before)
    bench.sent.append(source)
    bench.report("train", Phase.SAVED, image=target.image, answered=target.image.checkpoint)
    assert bench.job("train").state == "waiting"
    claim(bench, target)
    assert bench.where("train") == ("running", "b") and len(bench.commands(Prepare)) == 2


def test_an_adopted_job_is_not_started_again_until_the_store_has_been_read(bench):
    (prepare,) = bench.commands(Prepare)
    forget(bench)
    bench.slow = lambda command: isinstance(command, ListImages)
    claim(bench, prepare)
    bench.ask_node("fence", "a")
    bench.wait(10)
    assert len(bench.commands(Prepare)) == 1
    bench.answer(bench.unanswered[-1])
    assert bench.where("train") == ("running", "b") and bench.commands(Prepare)[-1].image


def test_a_save_in_hand_and_a_offline_save_keep_their_numbers_through_an_adoption(bench):
    (prepare,), (save,) = bench.commands(Prepare), bench.commands(Save)
    alone = bench.write(save.model_copy(update={"serial": 7, "final": True}))
    forget(bench)
    bench.slow = lambda command: isinstance(command, Save)
    bench.write(save.model_copy(update={"serial": 9}))
    claim(bench, prepare, Phase.SAVING, serial=9, saving="criu", offline_checkpoint=7)
    assert bench.serials("train") == [save.serial] and (alone.job, 9) in bench.stored
    bench.ask_node("fence", "a")
    assert bench.commands(Prepare)[-1].image == alone


def test_a_found_job_keeps_what_an_unheard_copy_saves_and_resumes_from_that(bench):
    (save,) = bench.commands(Save)
    for _ in range(5):
        bench.ask("checkpoint", "train")
    forget(bench)
    bench.request(Rescan)
    final = bench.write(save.model_copy(update={"serial": 99, "final": True}))
    bench.wait(30 * 24 * 3600)
    bench.ask("resume", "train")
    assert bench.commands(Prepare)[-1].image == final


def test_recalled_checkpoints_are_ordered_by_run_and_not_by_number_or_clock(bench):
    (save,) = bench.commands(Save)
    bench.stored.clear()
    history = [(1, 20, False), (1, 5, True), (2, 40, False), (2, 30, True)]
    for epoch, number, final in history:
        member = save.member.model_copy(update={"epoch": epoch})
        bench.cards[member], bench.versions[member] = (), {}
        bench.write(save.model_copy(update={"member": member, "serial": number, "final": final}))
    forget(bench)
    bench.request(Rescan)
    assert bench.serials("train") == [20, 5, 40, 30]


def test_an_adopted_lease_is_not_renewed_while_an_unheard_copy_may_hold_one(bench):
    bench.run("single", node="b", lease=60)
    prepare = bench.commands(Prepare)[-1]
    forget(bench)
    claim(bench, prepare)
    for seconds, renewed in ((60, False), (5, True)):
        bench.wait(seconds)
        bench.beat("b", members=[MemberHeartbeat(member=prepare.member)])
        assert any(isinstance(each, Renew) for each in bench.sent) is renewed


def test_a_found_job_whose_name_is_taken_is_resumed_by_its_uid(bench):
    uid = bench.job("train").uid
    forget(bench)
    bench.run("train")
    bench.request(Rescan)
    assert bench.outcomes[bench.ask("resume", uid)].ok


def test_a_copy_that_has_passed_the_serial_of_its_stop_is_told_again(bench):
    (prepare,) = bench.commands(Prepare)
    bench.slow = lambda command: command.node == "a"
    bench.ask_node("fence", "a")
    claim(bench, prepare, serial=500)
    assert bench.commands(Stop)[-1].serial > 500 and bench.where("train")[1] == "b"


def test_a_stop_that_has_the_serial_of_a_forgotten_command_is_sent_anew(bench):
    (prepare,) = bench.commands(Prepare)
    bench.slow = lambda command: isinstance(command, Stop)
    bench.ask("cancel", "train")
    (stop,) = bench.unanswered
    bench.report("train", Phase.RUNNING, answered=stop.serial)
    assert bench.commands(Probe)[-1].details
    claim(bench, prepare, serial=stop.serial)
    assert bench.unanswered[-1].serial > stop.serial
    bench.finish()
    assert bench.job("train").state == "cancelled"


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "failed")])
def test_a_job_that_has_exited_is_not_run_again_though_the_journal_lost_its_start(code, state):
    bench = Bench(rules())
    bench.node("a", gpus=1)
    bench.slow = lambda command: isinstance(command, Prepare)
    bench.run("train", gpus=1)
    preparing = dict(bench.journal)
    bench.finish()
    (activate,) = bench.commands(Activate)
    forget(bench, preparing)
    bench.report("train", Phase.EXITED, exit_code=code, answered=activate.serial)
    assert bench.job("train").state == state
    assert {each.member for each in bench.commands(Prepare)} == {activate.member}
