"""The handshake, and what a job finds when it starts."""

import os
import signal
import sys
import time

import pytest

from decamp.events.commands import Save
from decamp.events.model import Owner
from decamp.events.reports import FailureKind, Phase
from decamp.executors.linux import processes
from support.bench import until
from support.jobs import AWAIT_GO, COUNTER, python, saver
from support.programs import missing, program

NOBODY = Owner(uid=65534, gid=65534)


@pytest.fixture
def node(bench):
    return bench.start("a")


@pytest.fixture
def root():
    if os.geteuid():
        missing("this needs root")


def output_of(bench, node, *command, **fields):
    member = bench.member(node, bench.spec(*command, **fields)).start()
    member.await_phase(Phase.EXITED)
    return bench.lines()


@pytest.mark.parametrize("name", [None, "TERM"])
def test_a_job_carries_on_from_what_it_saved(bench, node, name):
    member = bench.member(node, bench.spec(*saver(name or "USR1"), signal=name)).start()
    for _ in range(2):
        member = member.move(node, "application")
        bench.assert_counted()
    (bench.folder / "finish").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 7


def test_the_marker_is_removed_after_a_save_that_is_not_final(bench, node):
    member = bench.member(node, bench.spec(*saver())).start()
    report = member.save("application")
    assert (report.phase, report.image.final) == (Phase.RUNNING, False)
    bench.assert_counted()


def test_a_save_under_way_is_upgraded_to_final(bench, node):
    member = bench.member(node, bench.spec(*saver(before=AWAIT_GO))).start()
    save = member.send(Save, method="application", final=False)
    until((bench.folder / "asked").exists)
    member.send(Save, serial=save.serial, method="application", final=True)
    until(lambda: member.folder.wants_final(save))
    member.send(Save, serial=save.serial, method="application", final=False)
    (bench.folder / "go").touch()
    report = member.answer(save)
    assert (report.phase, report.image.final) == (Phase.SAVED, True)


def test_an_upgrade_that_comes_too_late_changes_nothing(bench, node):
    member = bench.member(node, bench.spec(*saver())).start()
    saved = member.save("application")
    since = len(bench.reports)
    member.send(Save, serial=saved.answered, method="application", final=True)
    assert member.await_report(since=since) == saved
    bench.assert_counted()


def test_a_job_that_exits_right_after_its_marker_has_saved(bench, node):
    bench.member(node, bench.spec(*saver(after="exit 0"))).start().move(node, "application")
    bench.assert_counted()


def test_a_job_that_left_for_a_move_that_then_failed_has_not_succeeded(bench):
    # An exit may wait two seconds for a failing store, of the three that it usually has.
    node = bench.start("a", env=bench.patched("shim.child_driver", "it._TEARDOWN = 60"))
    member = bench.member(node, bench.spec(*saver(after="sleep 0.2; exit 0"))).start()
    (bench.store / "jobs").touch()
    report = member.save("application", final=True)
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "store_unavailable")


@pytest.mark.parametrize(("name", "code"), [("TERM", 0), ("USR1", 0), ("USR1", 3)])
def test_a_job_that_exits_instead_of_saving_was_interrupted(bench, node, name, code):
    spec = bench.spec(*saver(name, before=f"exit {code}"), signal=name)
    report = bench.member(node, spec).start().save("application")
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "exited_on_signal")
    assert f"exited with code {code} on SIG{name}" in report.failure.message


FINISHING = """
import os, time
from decamp.handshake import Handshake
Handshake()
while not os.path.exists(os.environ["DECAMP_ASKED"]):
    time.sleep(0.01)
time.sleep(0.2)
"""


def test_a_job_with_the_helper_that_finishes_while_it_is_asked_has_succeeded(bench, node):
    member = bench.member(node, bench.spec(sys.executable, "-c", FINISHING)).start()
    assert member.save("application").failure.code == "job_exited"
    assert member.await_phase(Phase.EXITED).exit_code == 0


@pytest.mark.parametrize("catches", [False, True])
def test_an_exit_says_whether_the_job_had_a_handler_for_sigterm(bench, node, catches):
    script = "trap 'exit 0' TERM; " * catches + AWAIT_GO
    member = bench.member(node, bench.spec("sh", "-c", script)).start()
    until((bench.folder / "asked").exists)
    time.sleep(1.5)  # Its shim looks once a second.
    (bench.folder / "go").touch()
    report = member.await_phase(Phase.EXITED)
    assert (report.exit_code, report.catches_sigterm) == (0, catches)


def test_a_job_that_never_answers_fails_the_save_and_runs_on(bench):
    node = bench.start("a", env=bench.patched("methods.application", "it.SAVE_TIMEOUT = 0.2"))
    member = bench.member(node, bench.spec(*saver(before=AWAIT_GO))).start()
    report = member.save("application", final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "handshake_timeout")
    (bench.folder / "go").touch()
    bench.assert_counted()


def test_a_marker_that_nobody_waits_for_does_not_hold_the_job(bench, node):
    member = bench.member(node, bench.spec(*saver(after="touch answered"))).start()
    bench.await_progress()
    os.kill(member.pids()[1], signal.SIGUSR1)
    until((bench.folder / "answered").exists)
    bench.assert_counted()


def test_a_job_that_is_slow_to_set_its_handler_is_waited_for(bench, node):
    member = bench.member(node, bench.spec("sh", "-c", f"sleep 0.5; {saver()[2]}")).start()
    assert member.save("application").image


def test_the_signal_goes_to_the_topmost_processes_that_handle_it(bench, node):
    worker = saver(before='[ -e "$DECAMP_ASKED" ] || exit 3')
    member = bench.member(node, bench.spec("sh", "-c", '"$@"; exit 4', "sh", *worker)).start()
    assert member.save("application").image
    assert not member.folder.asked.exists()
    bench.assert_counted()


def test_a_job_that_the_signal_would_kill_is_not_sent_it(bench, node):
    member = bench.member(node, bench.spec(*COUNTER)).start()
    report = member.save("application", final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "no_handler")
    assert "SIGUSR1" in report.failure.message
    bench.assert_counted()


def test_a_job_may_wait_for_its_signal_instead_of_catching_it(bench, node):
    job = """
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print("waiting")
signal.sigwait([signal.SIGUSR1])
open(os.environ["DECAMP_SAVED"], "w")
time.sleep(600)
"""
    member = bench.member(node, bench.spec(*python(job))).start()
    until(bench.lines)
    assert member.save("application").image


def test_a_save_folder_that_has_become_a_link_is_not_followed(bench, node):
    swap = f'rm -r "$DECAMP_SAVE_DIR"; ln -s {bench.folder} "$DECAMP_SAVE_DIR"'
    member = bench.member(node, bench.spec(*saver(before=swap))).start()
    report = member.save("application", final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "folder_unreadable")
    bench.assert_counted()


def test_a_job_gets_its_own_environment_and_none_of_the_executors(bench):
    node = bench.start("a", env={"NODE_SECRET": "hush"})
    env = {"ODD%%NAME": "a b", "CUDA_VISIBLE_DEVICES": "0"}
    found = dict(line.split("=", 1) for line in output_of(bench, node, "/usr/bin/env", env=env))
    assert len({found.pop(f"DECAMP_{name}") for name in ("SAVE_DIR", "SAVED", "ASKED")}) == 3
    assert found == {
        "ODD%%NAME": "a b",
        "CUDA_VISIBLE_DEVICES": "",
        "DECAMP_JOB": "job",
        "DECAMP_SIGNAL": "USR1",
        "DECAMP_RANK": "0",
        "DECAMP_MEMBERS": "1",
    }


def test_a_job_starts_with_three_descriptors_and_no_signal_blocked_or_ignored(bench):
    node = bench.start("a", wrapper=["nohup"])
    init, job = bench.member(node, bench.spec("sleep", 600)).start().pids()
    until(lambda: {fd.name for fd in processes.entries(job, "fd")} == set("012"))
    assert all(path.endswith("/dev/null") for path in processes.open_files(init))
    libcs_own = 0b11 << 31  # Signals 32 and 33, which it lets no program set.
    masks = [int(processes.status(job)[name], 16) & ~libcs_own for name in ("SigBlk", "SigIgn")]
    assert masks == [0, 0]


def test_the_store_the_state_and_credentials_are_hidden_even_from_root(bench, root):
    (bench.folder / "keys").mkdir()
    for name in ("keys/key", "token", "public"):
        (bench.folder / name).write_text(f"{name}\n")
    (bench.folder / "link").symlink_to(bench.folder / "token")
    node = bench.start("a", private=[bench.folder / name for name in ("keys", "link", "absent")])
    look = "find store state-a keys -mindepth 1; cat token public; cat /proc/1/comm /proc/2/comm"
    assert output_of(bench, node, "sh", "-c", look) == ["public", "decamp-init", "sh"]


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"command": ("no-such-program",)}, "bad_program", "no-such-program"),
        ({"command": ("sh", "a\0b")}, "bad_program", "null"),
        ({"cwd": "/no/such/folder"}, "bad_cwd", "/no/such/folder"),
        ({"log": "/no/such/log"}, "bad_log", "/no/such/log"),
    ],
)
def test_a_job_that_cannot_start_is_told_why(bench, node, fields, code, named):
    member = bench.member(node, bench.spec("true").model_copy(update=fields))
    member.prepare()
    report = member.activate()
    assert (report.phase, report.failure.kind) == (Phase.BROKEN, FailureKind.JOB)
    assert report.failure.code == code
    assert named in report.failure.message


def test_a_log_is_opened_with_its_owners_rights(bench, node, root):
    bench.log.touch(0o644)
    member = bench.member(node, bench.spec("echo", "forged", owner=NOBODY))
    member.prepare()
    assert "Permission denied" in member.activate().failure.message
    assert bench.lines() == []


def test_what_a_job_leaves_behind_ends_with_it(bench, node):
    member = bench.member(node, bench.spec("sh", "-c", f"setsid sleep 600 & {COUNTER[2]}")).start()
    bench.await_progress()
    pids = member.pids()
    (bench.folder / "finish").touch()
    report = member.await_phase(Phase.EXITED)
    assert (report.exit_code, report.answered) == (7, 2)
    assert not any(map(processes.alive, pids))


# The capability lets it reach an interpreter that was installed in root's home.
AS_NOBODY = "--reuid=65534 --regid=65534 --clear-groups --inh-caps=+dac_read_search"
AS_NOBODY += " --ambient-caps=+dac_read_search"


@pytest.mark.parametrize("limits", [AS_NOBODY, "--bounding-set=-sys_admin"], ids=["user", "root"])
def test_without_namespaces_jobs_still_move_by_saving_themselves(bench, root, limits):
    wrapper = [program("setpriv"), *limits.split()]
    node = bench.start("a", wrapper=wrapper)
    assert node.info.host.criu is None and node.info.no_criu
    spec = bench.spec(*saver(), owner=NOBODY, post_ready=("touch", "ready"))
    member = bench.member(node, spec).start()
    assert (bench.folder / "ready").stat().st_uid == NOBODY.uid
    assert member.save("criu").failure.code == "no_criu"
    member = member.move(node, "application")
    bench.assert_counted()
    pids = member.pids()
    assert processes.status(pids[1])["Uid"].split()[0] == "65534"
    os.kill(member.shim(), signal.SIGKILL)
    member.await_phase(Phase.BROKEN)
    assert not any(map(processes.alive, pids))


def test_a_job_that_exits_after_a_mere_checkpoint_has_not_succeeded(bench, node):
    member = bench.member(node, bench.spec(*saver(after="sleep 0.2; exit 0"))).start()
    report = member.save("application")
    assert (report.phase, report.failure.code) == (Phase.BROKEN, "job_exited") and report.image


def test_the_helper_does_not_vouch_for_an_exit_after_a_signal_that_asks_to_stop(bench, node):
    member = bench.member(node, bench.spec(sys.executable, "-c", FINISHING, signal="TERM")).start()
    assert member.save("application").failure.code == "exited_on_signal"


@pytest.mark.parametrize(
    ("before", "phase"), [("", Phase.BROKEN), ('touch "${DECAMP_SAVED%/*}/waits"', Phase.EXITED)]
)
def test_a_slow_exit_after_the_marker_is_a_success_only_for_a_job_that_says_it_waits(
    bench, before, phase
):
    node = bench.start("a", env=bench.patched("runtimes.signals", "it.PROMPTLY = 600"))
    member = bench.member(node, bench.spec(*saver(before=before, after=f"{AWAIT_GO}; exit 0")))
    assert member.start().save("application").phase is Phase.RUNNING
    (bench.folder / "go").touch()
    assert member.await_report(lambda report: report.phase.gone).phase is phase


def test_an_exit_on_a_signal_that_asks_to_stop_is_no_success_after_its_save_is_given_up(bench):
    node = bench.start("a", env=bench.patched("methods.application", "it.SAVE_TIMEOUT = 0.2"))
    slow = saver("TERM", before=f"{AWAIT_GO}; exit 0")
    member = bench.member(node, bench.spec(*slow, signal="TERM")).start()
    assert member.save("application").failure.code == "handshake_timeout"
    (bench.folder / "go").touch()
    assert member.await_phase(Phase.BROKEN).failure.code == "exited_on_signal"
