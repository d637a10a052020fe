"""One member of a gang: it keeps still after its save, until it is released or stopped."""

import os
import signal

import pytest

from decamp.events.commands import Probe, Release, Renew, Save, Stop
from decamp.events.reports import Phase
from support.bench import until
from support.jobs import AWAIT_GO, saver
from support.programs import need_criu
from support.uptime import Uptime

LONG = 600


@pytest.fixture
def node(bench):
    return bench.start("a")


def outcome(report):
    return report.phase, report.failure and report.failure.code


def manifest_of(member, serial):
    return member.bench.store / f"jobs/j1/{serial}/manifest-0.json"


@pytest.mark.parametrize("method", ["criu", "application"])
def test_a_member_is_held_until_it_is_released_or_its_hold_runs_out(bench, node, method):
    if method == "criu":
        need_criu()
    member = bench.member(node, bench.spec(*saver())).start()
    held = member.save(method, hold=LONG)
    assert (held.phase, held.image.final) == (Phase.HELD, False)
    lines = bench.lines()
    node.restart()
    since = len(bench.reports)
    member.send(Probe)
    assert member.await_report(since=since) == held
    assert bench.lines() == lines
    assert outcome(member.release()) == (Phase.RUNNING, None)
    bench.assert_counted()

    assert member.save(method, hold=0.01).image
    bench.assert_counted()
    assert outcome(member.release()) == (Phase.RUNNING, "hold_expired")

    final = member.save(method, final=True, hold=0.01)
    assert (final.phase, final.image.final) == (Phase.HELD, True)
    assert outcome(member.activate()) == (Phase.HELD, "out_of_turn")  # The hold is long past.
    until(member.is_frozen)
    assert member.stop().phase is Phase.STOPPED
    bench.member(node, member.spec).start(final.image)
    bench.assert_counted()


def test_a_killed_shim_leaves_a_final_image_only_if_its_member_never_went_on(bench, node):
    def killed(final, released):
        member = bench.member(node, bench.spec(*saver())).start()
        held = member.save("application", final=final, hold=LONG)
        manifest_of(member, held.answered).unlink()
        if released:
            assert outcome(member.release()) == (Phase.RUNNING, None)
        os.kill(member.shim(), signal.SIGKILL)
        member.await_report(lambda report: report.phase.gone)
        assert not member.pids()
        return *outcome(member.release()), manifest_of(member, held.answered).exists()

    assert killed(final=True, released=False) == (Phase.SAVED, None, True)
    assert killed(final=True, released=True) == (Phase.BROKEN, "shim_killed", False)
    assert killed(final=False, released=False) == (Phase.BROKEN, "shim_killed", False)


def test_a_release_calls_off_a_save_that_waits_for_the_job_or_the_store(bench, node):
    need_criu()
    member = bench.member(node, bench.spec(*saver(before=AWAIT_GO))).start()
    member.send(Save, method="application", final=True, hold=LONG)
    until((bench.folder / "asked").exists)
    assert outcome(member.release()) == (Phase.RUNNING, "hold_expired")
    (bench.folder / "go").touch()
    bench.assert_counted()

    manifest_of(member, serial := next(bench.serials)).mkdir(parents=True)
    member.send(Save, serial=serial, method="criu", final=True, hold=LONG)
    until(lambda: "stays frozen" in member.folder.log.read_text())
    assert outcome(member.release()) == (Phase.RUNNING, "hold_expired")
    assert not member.folder.commit_intent.exists()
    bench.assert_counted()


def test_a_member_that_exits_after_its_final_save_has_not_succeeded(bench, node):
    for kind, expected in ((Stop, (Phase.STOPPED, None)), (Release, (Phase.BROKEN, "job_exited"))):
        member = bench.member(node, bench.spec(*saver(after="exit 0"))).start()
        assert member.save("application", final=True, hold=LONG).phase is Phase.HELD
        assert outcome(member.answer(member.send(kind))) == expected


def test_a_lease_neither_thaws_a_held_member_nor_lets_a_released_one_run_without_it(bench):
    need_criu()
    uptime = Uptime(bench.folder)
    node = bench.start("a", env=bench.patched("shim.lease", uptime.patch))
    member = bench.member(node, bench.spec(*saver(before=AWAIT_GO), lease=LONG))
    lapse = uptime.outlast_every_lease

    def renew():
        now = uptime.on(node)
        node.send(Renew, members=(member.id,), uptime=now)
        until(lambda: member.folder.renewed.read_text() == repr(now))

    member.prepare()
    member.folder.renewed.write_text("0")
    renew()
    member.activate()
    order = member.send(Save, method="application", final=False, hold=LONG)
    until((bench.folder / "asked").exists)
    lapse()  # No renewal is honoured in mid-save, so the wait for its marker must end.
    assert outcome(member.answer(order)) == (Phase.RUNNING, "lease_lapsed")
    renew()
    (bench.folder / "go").touch()
    bench.assert_counted()

    assert member.save(hold=LONG).phase is Phase.HELD
    lapse()
    until(lambda: member.folder.log.read_text().count("has run out") == 2)
    renew()
    member.activate()  # It is answered after the renewal has been seen.
    assert member.is_frozen()
    lapse()
    assert outcome(member.release()) == (Phase.RUNNING, None)
    until(member.is_frozen)
    renew()
    bench.assert_counted()


def test_a_restored_member_finds_its_new_peers_in_a_file(bench, node):
    need_criu()
    tell = 'echo $DECAMP_RANK/$DECAMP_MEMBERS $DECAMP_PEERS $(cat "$DECAMP_PEERS_FILE")'
    spec = bench.spec("sh", "-c", f"while {tell}; do sleep 0.01; done", members=2)
    first = bench.member(node, spec, rank=1, peers=("a", "b")).start()
    until(lambda: "1/2 a,b a b" in bench.lines())
    image = first.save(final=True).image
    bench.member(node, spec, rank=1, peers=("c", "d")).start(image)
    until(lambda: "1/2 a,b c d" in bench.lines())
