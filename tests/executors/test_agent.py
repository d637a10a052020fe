"""Commands that come twice, late or out of order, and an executor or shim that is killed."""

import json
import os
import signal
import time

import pytest

from decamp.events.commands import Activate, Find, Prepare, Probe, Reregister, Save, Stop
from decamp.events.model import Owner
from decamp.events.reports import Phase, Register, StoreReport
from decamp.executors.linux import processes
from support.bench import until
from support.jobs import AWAIT_GO, COUNTER, saver
from support.programs import need_criu


@pytest.fixture
def node(bench):
    return bench.start("a")


@pytest.fixture
def running(bench, node):
    member = bench.member(node, bench.spec(*saver())).start()
    bench.await_progress()
    return member


def reply(member, kind, **fields):
    since = len(member.bench.reports)
    member.send(kind, **fields)
    return member.await_report(since=since)


def refusal_to_start(node):
    node.spawn()
    assert node.process.wait(60)
    return node.output.read_text().splitlines()[-1]


def test_an_executor_says_registration_before_it_beats_and_again_when_asked(bench, node, running):
    assert isinstance(bench.reports[0], Register)
    assert until(lambda: bench.heartbeats)[0].incarnation == node.info.incarnation
    since = len(bench.reports)
    bench.publish("a", b"not a command")
    bench.publish("a", Reregister(node="a"))
    assert running.await_report(since=since).phase is Phase.RUNNING
    assert until(lambda: node.said(Register, since))[0].info == node.info


def test_reports_wait_for_a_bus_that_is_down(bench, nats_server, node, running):
    nats_server.kill()
    (bench.folder / "finish").touch()
    until(lambda: running.folder.read_record().phase.gone)
    nats_server.start()
    until(lambda: [each for each in bench.stored() if getattr(each, "exit_code", None) == 7])
    until(lambda: sum(isinstance(each, Register) for each in bench.stored()) > 1)


def test_repeated_and_stale_commands_get_the_present_state_and_add_no_effect(bench, running):
    now = running.save("application")
    assert reply(running, Save, serial=now.answered, method="application", final=False) == now
    assert reply(running, Activate, serial=2) == now
    assert reply(running, Prepare, serial=1, spec=running.spec) == now
    assert reply(running, Probe) == now
    assert len(list(bench.store.rglob("manifest-*"))) == 1
    bench.assert_counted()


def test_an_unknown_member_is_reported_as_stopped(bench, node):
    stranger = bench.member(node, bench.spec(*COUNTER))
    for kind in (Probe, Activate):
        report = reply(stranger, kind)
        assert (report.phase, report.answered) == (Phase.STOPPED, 0)


def test_a_stop_that_overtakes_its_prepare_holds_across_a_restart(bench, node):
    member = bench.member(node, bench.spec(*COUNTER))
    assert reply(member, Stop, serial=3).answered == 3
    node.restart()
    for kind, fields in ((Prepare, {"serial": 1, "spec": member.spec}), (Activate, {"serial": 2})):
        report = reply(member, kind, **fields)
        assert (report.phase, report.answered) == (Phase.STOPPED, 3)
    assert not bench.log.exists()


def test_an_expired_command_is_not_begun_until_a_fresh_copy_comes(bench, node):
    member = bench.member(node, bench.spec(*COUNTER))
    member.send(Prepare, serial=1, spec=member.spec, expires=time.time() - 90)
    assert reply(member, Probe).answered == 0
    assert "clock" in node.output.read_text()
    assert member.answer(member.send(Prepare, serial=1, spec=member.spec)).phase is Phase.PREPARED


def test_a_command_for_another_incarnation_is_not_obeyed(node, running):
    running.send(Stop, incarnation="another/one")
    assert reply(running, Probe).phase is Phase.RUNNING


def test_root_jobs_are_refused_unless_allowed(bench):
    node = bench.start("a", allow_root=False)
    report = bench.member(node, bench.spec(*COUNTER, owner=Owner(uid=0, gid=0))).prepare()
    assert report.phase is Phase.BROKEN
    assert report.failure.code in ("root_not_allowed", "other_owner")


def test_commands_for_a_member_that_is_gone_are_still_answered(bench, running):
    running.save("application")
    (bench.folder / "finish").touch()
    running.await_phase(Phase.EXITED)
    late = running.save("application", final=True)
    assert (late.phase, late.exit_code, late.image) == (Phase.EXITED, 7, None)
    assert late.failure.code == "gone"
    assert (running.stop().phase, running.stop().exit_code) == (Phase.EXITED, 7)


def test_a_stop_does_not_wait_for_a_save(bench, node):
    member = bench.member(node, bench.spec(*saver(before=AWAIT_GO))).start()
    member.send(Save, method="application", final=True)
    until((bench.folder / "asked").exists)
    pids = [member.shim(), *member.pids()]
    assert member.stop().phase is Phase.STOPPED
    until(lambda: not any(map(processes.alive, pids)))


def test_store_tasks_are_run_and_answered(bench, node, running):
    image = running.save("application").image
    node.send(Find, job="j1", serial=9, store=node.info.host.store, checkpoint=image.checkpoint)
    assert until(lambda: node.said(StoreReport))[0].found == (image,)


def test_a_job_outlives_its_executor_and_its_exit_is_reported_later(bench, node, running):
    incarnation = node.info.incarnation
    node.kill()
    bench.assert_counted()
    (bench.folder / "finish").touch()
    until(lambda: not running.pids())
    node.restart()
    assert node.info.incarnation == incarnation
    assert running.await_phase(Phase.EXITED).exit_code == 7


def test_a_move_completes_whenever_its_executor_is_killed(bench):
    need_criu()
    node = bench.start("a")
    member = bench.member(node, bench.spec(*COUNTER)).start()

    def despite_a_kill(command, delay):
        time.sleep(delay)  # Spreads the kills over the command's stages.
        node.restart()
        bench.publish("a", command)
        return member.answer(command)

    for delay in (0.001, 0.01, 0.05):
        saved = despite_a_kill(member.send(Save, method="criu", final=True), delay)
        assert saved.phase is Phase.SAVED
        member = bench.member(node, member.spec)
        despite_a_kill(member.send(Prepare, spec=member.spec, image=saved.image), delay)
        assert despite_a_kill(member.send(Activate), delay).phase is Phase.RUNNING
        bench.assert_counted()


def test_a_save_is_finished_while_its_executor_is_dead(bench, node):
    member = bench.member(node, bench.spec(*saver(before=AWAIT_GO))).start()
    save = member.send(Save, method="application", final=True)
    until((bench.folder / "asked").exists)
    node.kill()
    (bench.folder / "go").touch()
    until(lambda: member.folder.read_record().phase is Phase.SAVED)
    node.restart()
    assert member.answer(save).image.final


@pytest.mark.parametrize("executor_too", [False, True])
def test_a_member_whose_shim_is_killed_is_ended_before_it_is_reported(node, running, executor_too):
    pids = running.pids()
    if executor_too:
        node.kill()
    os.kill(running.shim(), signal.SIGKILL)
    if executor_too:
        node.restart()
    assert running.await_phase(Phase.BROKEN).failure.code == "shim_killed"
    assert not any(map(processes.alive, pids))


@pytest.mark.parametrize("shim_killed", [False, True])
def test_a_source_never_resumes_once_it_has_tried_a_final_manifest(bench, running, shim_killed):
    in_the_way = bench.store / "jobs/j1/3/manifest-0.json"
    in_the_way.mkdir(parents=True)
    save = running.send(Save, method="application", final=True)
    until(lambda: running.folder.log.read_text().count("stays frozen") > 1)
    assert running.is_frozen()
    if shim_killed:
        os.kill(running.shim(), signal.SIGKILL)
        until(lambda: not running.pids())
    assert reply(running, Probe).phase is Phase.SAVING
    in_the_way.rmdir()
    saved = running.answer(save)
    assert saved.phase is Phase.SAVED
    bench.member(running.node, running.spec).start(saved.image)
    bench.assert_counted()


def test_stop_members_leaves_no_process_and_no_cgroup(bench, node, running):
    orphan = bench.member(node, bench.spec("sleep", 600), job="j2").start()
    pids = [running.shim(), *running.pids(), *orphan.pids()]
    node.kill()
    os.kill(orphan.shim(), signal.SIGKILL)
    node.stop_members()
    until(lambda: not any(map(processes.alive, pids)))
    assert not any(path.exists() for path in running.folder.read_record().cgroups)


def test_a_gone_member_keeps_no_secret_and_is_forgotten_after_a_day(bench, node):
    member = bench.member(node, bench.spec("/bin/true", env={"KEY": "hush"})).start()
    member.await_phase(Phase.EXITED)
    until(lambda: not member.folder.data.exists() and not member.folder.read_commands())
    until(lambda: not member.folder.spec.exists())
    files = [path for path in node.state_dir.rglob("*") if path.is_file()]
    assert not any(b"hush" in path.read_bytes() for path in files)
    os.utime(member.folder.record, (0, time.time() - 25 * 3600))
    node.restart()
    until(lambda: not member.folder.path.exists())


def test_a_state_folder_serves_one_executor_one_node_and_no_newer_version(bench, node):
    first = node.process
    try:
        assert "another executor is using" in refusal_to_start(node)
    finally:
        first.kill()
        first.wait()
    identity = node.state_dir / "identity.json"
    was = json.loads(identity.read_text())
    identity.write_text(json.dumps(was | {"node": "b"}))
    assert "the state of node 'b'" in refusal_to_start(node)
    identity.write_text(json.dumps(was | {"v": 2}))
    assert "version 2" in refusal_to_start(node)
