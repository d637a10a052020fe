"""Jobs in pods' containers, through real shims and real CRIU."""

from pathlib import Path

import pytest

from decamp.events.commands import OfflineSave, OfflineSaves, Save
from decamp.events.model import Lease
from decamp.events.reports import Phase
from decamp.executors.images import leases
from decamp.executors.images.store import Access, open_store
from decamp.executors.linux import cgroup, processes
from decamp.executors.pods.launcher import INTERRUPTED
from decamp.executors.state.member_dir import offline_saves_file
from support.bench import until
from support.fake_driver import FakeDriver
from support.pod_container import TOKEN
from support.pod_shims import Shims

COUNTER = (
    "python3",
    "-Sc",
    (Path(__file__).parent / "pod_counter.py").read_text(),
    TOKEN,
)
USAGE = ("memory.current", "memory.usage_in_bytes")
SHELL = (
    "sh",
    "-c",
    "trap 'exit $STOPPED' TERM; n=0; until [ -s /scratch/exit ]; do echo $n; n=$((n+1)); "
    "sleep .03; done; exit $(cat /scratch/exit)",
)


@pytest.fixture
def shims(tmp_path, pods):
    with Shims(tmp_path) as made:
        yield made


def await_progress(pod):
    goal = len(pod.lines()) + 3
    until(lambda: len(pod.lines()) >= goal, pod.lines)


def assert_counted(*pods):
    await_progress(pods[-1])
    lines = [line for pod in pods for line in pod.lines() if not line.startswith("decamp:")]
    assert [line.split()[0] for line in lines] == list(map(str, range(len(lines))))


def start(pods, shims, command=SHELL, **settings):
    pod = pods.run(*command, **{"env": {"STOPPED": "0"}} | settings)
    member = shims.member(pod).start()
    await_progress(pod)
    return pod, member


def test_a_job_moves_from_pod_to_pod(pods, shims, tmp_path):
    first, member = start(pods, shims, COUNTER)
    member.save()
    await_progress(first)
    used = [first]
    first.rotate_token()  # The job's is then a deleted file.
    # A later launcher, which the saved keeper must not need.
    (later := tmp_path / "later").write_bytes(pods.launcher_program.read_bytes() + bytes(99))
    later.chmod(0o755)
    for _ in range(2):
        old, image = used[-1], member.save(final=True)
        assert (member.status.phase, old.pids()) == (Phase.SAVED, [])
        assert old.launcher.state().phase == "idle"
        old.stop()
        assert old.exit_code() == INTERRUPTED
        used.append(new := pods.run(*COUNTER, launcher_program=later))
        member = shims.member(new)
        assert member.prepare(image).phase is Phase.PREPARED, member.story()
        assert all(map(processes.is_stopped, new.pids()))
        assert (new.lines(), new.has_started()) == ([], False)
        assert member.activate().phase is Phase.RUNNING
        assert_counted(*used)
        assert new.has_started()
        assert new.lines()[-1].split()[1:] == [new.token, new.address, new.address, "True"]
    keeper, *others = new.pids()
    assert [processes.look(pid).parent for pid in others] == [keeper] * 2, "the daemon is kept"
    for pid in others:
        status = processes.status(pid)
        assert (status["Uid"].split()[0], status["Seccomp"]) == ("1000", "2")
        assert cgroup.of(pid) == cgroup.of(new.launcher.pid)
    charged = (it / name for it in cgroup.of(keeper) for name in USAGE)
    assert int(next(filter(Path.exists, charged)).read_text()) > 32 * 2**20
    for at in ("/scratch", "/dev/shm", "/tmp"):
        steps = new.exec("cat", f"{at}/steps").stdout.split()
        assert steps == list(map(str, range(max(len(steps), 9))))
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/scratch/link/socket')"
    assert new.exec("python3", "-Sc", connect).returncode == 0
    (new.scratch / "exit").write_text("7")
    assert (member.await_end().exit_code, new.exit_code()) == (7, 7)


def test_a_checkpoint_is_refused_to_another_image_or_user(pods, shims):
    image = start(pods, shims)[1].save(final=True)
    for code, settings in (("other_image", {"image_id": "x"}), ("other_credentials", {"user": 7})):
        pod = pods.run(*SHELL, **settings)
        assert shims.member(pod).prepare(image).failure.code == code
        assert (pod.launcher.state().phase, pod.pids()) == ("idle", [])


def test_criu_follows_no_link_on_a_path_that_the_job_holds(pods, shims, tmp_path):
    (shared := tmp_path / "shared/folder").mkdir(parents=True)
    (shared / "file").write_text("data")
    command = ("sh", "-c", f"exec 3<{shared}/file; {SHELL[-1]}")
    image = start(pods, shims, command, binds=[shared.parent])[1].save(final=True)
    shared.symlink_to(shared.rename(shared.with_name("moved")))
    pod = pods.run(*command, binds=[shared.parent])
    assert shims.member(pod).prepare(image).failure.code == "paths_redirected"
    assert pod.pids() == []
    assert pod.exec("cat", shared / "file").stdout == "data"


def test_what_could_not_be_saved_is_refused_by_name(pods, shims):
    pod = pods.run(*SHELL, tty=True)
    assert "remove `tty: true`" in shims.member(pod).prepare().failure.message
    pod.annotate("unprotected")
    await_progress(pod)


def test_a_process_from_exec_is_named_and_keeps_no_job_from_being_saved(pods, shims):
    pod, member = start(pods, shims)
    pod.exec("sh", "-c", "sleep 600 >/dev/null 2>&1 &")
    report = member.answer(member.send(Save, method="criu", final=True))
    assert "in the container but not under its command" in report.remark
    assert (report.phase, bool(report.image)) == (Phase.SAVED, True)
    until(lambda: not pod.pids())


def test_after_a_plain_delete_the_container_exits_with_the_jobs_code(pods, shims):
    pod, member = start(pods, shims, env={"STOPPED": "3"}, grace=600)
    pod.stop()
    until(lambda: pod.launcher.state().stop == "held")
    pod.launcher.pass_stop_on()
    assert (member.await_end().failure.code, pod.exit_code()) == ("container_ended", 3)
    assert member.await_end().plain_stop


def test_a_job_that_began_unprotected_is_taken_over_and_let_go_again(pods, shims):
    pod = pods.run(*SHELL, start="unprotected")
    await_progress(pod)
    pod.annotate("soon")
    until(lambda: pod.launcher.state().start == "soon")
    member = shims.member(pod).start()
    image = member.save()
    assert member.answer(member.send(Save, method="application", final=True)).failure.code == (
        "no_handshake"
    )
    pod.annotate("unprotected")
    assert member.await_end().failure.code == "unprotected"
    assert shims.member(pod).prepare(image).failure.code == "pod_used"
    assert_counted(pod)
    (pod.scratch / "exit").write_text("5")
    assert pod.exit_code() == 5


def test_a_killed_shim_is_replaced_without_harm_to_the_job(pods, shims):
    pod, member = start(pods, shims, COUNTER, user=0)
    save = member.send(Save, method="criu", final=False)
    until(lambda: processes.status(pod.pids()[0])["TracerPid"] != "0" or member.status.image)
    member.kill_shim()
    member.answer(save)
    assert_counted(pod)
    image = member.save(final=True)
    shims.member(new := pods.run(*COUNTER, user=0)).start(image)
    assert_counted(pod, new)


def test_the_next_shim_enforces_the_lease(pods, shims):
    def lease(member):
        return Lease(member=member, granted=1, node="a", incarnation="", seconds=2)

    pod = pods.run(*SHELL)
    member = shims.member(pod, lease=lease).start()
    member.kill_shim()
    away = shims.store.rename(shims.store.with_name("away"))
    until(lambda: processes.is_stopped(pod.pids()[0]), member.story)
    away.rename(shims.store)
    assert_counted(pod)
    leases.revoke(open_store(str(shims.store), Access()), "j1", member.status.store_lease.name)
    assert member.await_end().failure.code == "lease_revoked"
    assert (pod.launcher.state().phase, pod.pids()) == ("idle", [])


def test_with_no_agent_the_stop_signal_brings_the_armed_save(pods, shims):
    pod, member = start(pods, shims, grace=1.0)
    save = OfflineSave(member=member.id, checkpoint=99, method="criu", after=0)
    armed = OfflineSaves(node="a", incarnation="", expires=0, saves=(save,), handling=False)
    offline_saves_file(shims.state_dir).write_text(armed.model_dump_json())
    pod.stop()
    status = member.await_end()
    assert (status.phase, status.image.checkpoint) == (Phase.SAVED, 99)
    assert pod.exit_code() == INTERRUPTED


def test_with_no_agent_and_no_armed_save_an_exit_on_the_signal_is_no_success(pods, shims):
    pod, member = start(pods, shims, grace=1.0)
    pod.stop()
    assert member.await_end().failure.code == "exited_on_signal"
    assert not member.await_end().plain_stop
    assert pod.exit_code() == INTERRUPTED


@pytest.mark.parametrize("cancelled", [True, False])
def test_a_stop_ends_the_container_only_if_the_job_is_cancelled(pods, shims, cancelled):
    pod, member = start(pods, shims, env={"STOPPED": "3"})
    assert member.stop(grace=30, ends_job=cancelled).phase is Phase.STOPPED
    if not cancelled:
        assert (pod.launcher.state().phase, pod.launcher.state().exit_code) == ("idle", 3)
        pod.stop()
    assert pod.exit_code() == (3 if cancelled else INTERRUPTED)


def test_a_job_that_saves_itself_goes_on_in_the_next_pod(pods, shims):
    script = (
        "trap 'echo $n >$DECAMP_SAVE_DIR/n; : >$DECAMP_SAVED; sleep 600' USR1; n=0; "
        "[ -e $DECAMP_SAVE_DIR/n ] && read n <$DECAMP_SAVE_DIR/n; "
        "while echo $n; do n=$((n+1)); sleep .03; done"
    )
    old, member = start(pods, shims, ("sh", "-c", script))
    image = member.save("application", final=True)
    shims.member(new := pods.run("sh", "-c", script)).start(image)
    assert int(until(new.lines)[0]) - int(old.lines()[-1]) in (0, 1)


def test_a_job_moves_to_another_gpu_and_has_room_only_while_it_is_staged(pods, tmp_path):
    driver = FakeDriver(tmp_path / "driver")
    command, limit = ("python3", *driver.job(gpu_bytes=2**30)[1:]), 48 * 2**20

    def run(card):
        devices = {"/dev/nvidiactl": "/dev/zero", f"/dev/nvidia{1 - card}": "/dev/zero"}
        settings = {"binds": [driver.folder], "env": {"CUDA_VISIBLE_DEVICES": "0"}}
        pod = pods.run(*command, devices=devices, memory=limit, **settings)
        return pod, shims.member(pod, gpus=(driver.cards[card],))

    with Shims(tmp_path, driver.wrapper(), driver.env) as shims:
        old, member = run(0)
        member.start()
        await_progress(old)
        member.save()
        assert old.memory_limit() == limit
        save = member.send(Save, method="criu", final=False)
        until(lambda: processes.is_stopped(old.pids()[0]) or member.status.answered == save.serial)
        member.kill_shim()
        member.answer(save)
        assert_counted(old)
        assert old.memory_limit() == limit
        image = member.save(final=True)
        new, member = run(1)
        assert member.prepare(image).phase is Phase.PREPARED, member.story()
        assert new.memory_limit() - limit == pytest.approx(1.05 * 2**30, abs=4096)
        assert member.activate().phase is Phase.RUNNING, member.story()
        assert_counted(old, new)
        assert (old.lines()[-1].split()[1], new.lines()[-1].split()[1]) == ("0", "1")
        assert new.memory_limit() == limit
        member.stop()
        killed, member = run(0)
        member.prepare(image)
        member.kill_shim()
        assert member.await_end().failure.code == "shim_killed"
        assert [each.memory_limit() for each in (old, new, killed)] == [limit] * 3


def test_the_next_shim_finishes_a_final_commit_and_never_thaws_the_job(pods, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "from decamp.executors.shim import commit_intent as it\n"
        "write = it.write\n"
        "it.write = lambda *all: (write(*all), os.kill(os.getpid(), 9))"
    )
    with Shims(tmp_path, env={"PYTHONPATH": str(tmp_path)}) as shims:
        old, member = start(pods, shims)
        image = member.save(final=True)
        assert (member.status.phase, old.launcher.state().phase) == (Phase.SAVED, "idle")
        assert member.first_shim.wait() == -9
        shims.member(new := pods.run(*SHELL)).start(image)
        assert_counted(old, new)
