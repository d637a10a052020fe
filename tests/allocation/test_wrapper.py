"""`decamp exec` under plain signals and processes. The time limit has a stand-in scontrol."""

import contextlib
import getpass
import os
import signal
import time

from decamp.events.manifest import Manifest
from decamp.executors.linux import processes
from support.fake_driver import FakeDriver
from support.fleet import TIMEOUT, Fleet, wait_for
from support.jobs import python, saver
from support.programs import missing, need_criu, program
from support.secured import SecuredFleet, Servers, access
from support.wrappers import count, progresses, stand_in_for_scontrol, start

# The capability lets it reach an interpreter that was installed in root's home.
AS_NOBODY = (
    *("--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)
SAVES_ITSELF = ("--method", "application", "--store", "store")


def stored_numbers(terminal):
    numbers = set()
    for path in terminal.folder.glob("store/jobs/*/*/manifest-0.json"):
        with contextlib.suppress(FileNotFoundError):
            numbers.add(Manifest.decode(path.read_bytes()).number)
    return numbers


def test_an_unprivileged_pod_is_saved_on_sigterm_and_finishes_only_once(terminal):
    if os.geteuid() != 0:
        missing("to be a container's first process, and another user, takes root")
    os.chown(terminal.folder, 65534, 65534)
    container = (program("unshare"), "--pid", "--mount-proc", "--kill-child")
    terminal.launchers["pod"] = (*container, program("setpriv"), *AS_NOBODY)
    terminal.env["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    *shell, script = saver()
    arguments = ("--store", "store", "--every", "0.3s", "--", *shell, script.replace("t 7", "t 0"))

    pod = start(terminal, "pod", *arguments)
    terminal.wait_for_output("pod", " committed")
    assert "checkpoint 1 committed" in terminal.output("pod")
    wait_for(lambda: 1 not in stored_numbers(terminal), "it to be pruned")
    os.kill(processes.family(pod.pid)[1], signal.SIGTERM)
    assert pod.wait(TIMEOUT) == 75

    pod = start(terminal, "pod", *arguments)
    (terminal.folder / "finish").touch()
    assert pod.wait(TIMEOUT) == 0
    assert count(terminal, "pod") == list(range(len(count(terminal, "pod"))))
    assert terminal.output("pod").count("starts from the beginning") == 1
    assert not list(terminal.folder.glob("store/jobs/*/*/*"))

    assert terminal.spawn("pod", "exec", *arguments).wait(TIMEOUT) == 0
    assert terminal.output("pod").endswith("only a new submission runs it again\n")
    assert terminal.spawn("pod", "exec", "--submission", "2", *arguments).wait(TIMEOUT) == 0
    assert "starts from the beginning: its last run has finished" in terminal.output("pod")


def test_one_copy_runs_and_ends_with_its_killed_wrapper_and_only_sound_images_resume(terminal):
    flags, job = ("--name", "job", *SAVES_ITSELF), ("--", *saver())
    first = start(terminal, "first", *flags, "--every", "0.3s", *job)
    refused = terminal.decamp("exec", *flags, "--grace", "0.1s", *job, code=1)
    assert "another `decamp exec` is running job" in refused.err and not refused.out

    wait_for(lambda: terminal.output("first").count("committed") > 1, "two checkpoints")
    family = processes.family(first.pid)
    shims = [pid for pid in family if b"executors.shim" in processes.read(pid, "cmdline")]
    assert {processes.read(pid, "cgroup") for pid in shims} == {processes.read(first.pid, "cgroup")}
    terminal.kill("first")
    terminal.launchers["second"] = ("env", "--default-signal=INT")  # A shell's `&` ignores it.
    start(terminal, "second", *flags, *job)
    wait_for(lambda: not any(map(processes.alive, family)), "all of the first to end")
    assert count(terminal, "second")[0] > 0
    assert terminal.kill("second", signal.SIGINT) == 143

    newest = max(terminal.folder.glob("store/jobs/*/[1-9]*/manifest-0.json"), key=os.path.getmtime)
    number = Manifest.decode(newest.read_bytes()).number
    newest.write_text("{}")
    start(terminal, "third", *flags, *job)
    terminal.wait_for_output("third", f"checkpoint {number} is damaged")
    assert 0 < count(terminal, "third")[0] <= count(terminal, "second")[-1]
    assert terminal.kill("third", signal.SIGTERM) == 75

    (terminal.folder / "finish").touch()
    slip = terminal.decamp("exec", *flags, *job, "more", code=1)
    assert "job has checkpoints of another command" in slip.err
    for change, why in [
        (("--declare", "model=2", *job), "it declared nothing, and now declares model=2"),
        (("--declare", "model=2", "--fresh", *job), "--fresh says so"),
        (("--declare", "model=2", *job, "more"), "its command or its folder has changed"),
    ]:
        ran = terminal.decamp("exec", *flags, *change, code=7)
        assert f"job starts from the beginning: {why}" in ran.err
        assert "from checkpoint" not in ran.err
    assert not list(terminal.folder.glob("decamp-exec-*"))


KEEPS_A_FILE_OPEN = """
import itertools, time
metrics = open("work/metrics", "w")
for step in itertools.count():
    print(step, file=metrics, flush=True)
    print(step)
    time.sleep(0.01)
"""


def test_a_directory_goes_back_with_its_job_and_the_wrappers_output_in_it_does_not(terminal):
    need_criu()
    (terminal.folder / "work").mkdir()
    job = python(KEEPS_A_FILE_OPEN)
    arguments = ("--name", "job", "--store", "store", "--directory", "work", "--", *job)
    start(terminal, "work/slurm", "--every", "1s", *arguments)
    terminal.wait_for_output("work/slurm", " committed")
    progresses(terminal, "work/slurm")
    terminal.kill("work/slurm")

    terminal.spawn("work/slurm", "exec", *arguments)
    terminal.wait_for_output("work/slurm", "from checkpoint")
    progresses(terminal, "work/slurm")
    assert terminal.kill("work/slurm", signal.SIGTERM) == 75
    steps = (terminal.folder / "work/metrics").read_text().split()
    assert steps == list(map(str, range(len(steps))))
    assert len(count(terminal, "work/slurm")) > len(steps)
    assert "has been moved to" in terminal.output("work/slurm")
    assert [path.name for path in terminal.folder.glob(".work.decamp/replaced-*/*")] == ["metrics"]


def test_it_saves_ahead_of_the_time_limit_and_is_requeued_only_if_that_gains_something(terminal):
    shown = stand_in_for_scontrol(terminal, "EndTime=Unknown")
    in_array = {"SLURM_JOB_ID": "1", "SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "9"}
    flags = ("--grace", "1s", *SAVES_ITSELF, "--")
    terminal.spawn("deaf", "exec", *flags, *saver(signal="USR2"), env={"SLURM_JOB_ID": "2"})
    saving = start(terminal, "saving", "--every=1s", *flags, *saver(), env=in_array)
    terminal.wait_for_output("saving", " committed")  # That is no reason to skip the last save.
    progresses(terminal, "deaf")

    shown.write_text(f"EndTime={int(time.time()) + 1}")
    assert saving.wait(TIMEOUT) == 75
    assert "slurm-1 is saved and stopped" in terminal.output("saving")
    terminal.wait_for_output("deaf", "the time limit is near")
    progresses(terminal, "deaf")
    (terminal.folder / "finish").touch()
    assert terminal.processes["deaf"].wait(TIMEOUT) == 7
    assert [each.name for each in terminal.folder.glob("requeued-*")] == ["requeued-1_9"]

    shown.write_text(f"SubmitTime={int(time.time()) + 1}")
    reused = terminal.decamp("exec", *flags, *saver(), env=in_array, code=1)
    assert "an earlier job with the same Slurm id" in reused.err


def test_a_job_that_exits_with_0_on_the_schedulers_sigterm_has_not_finished(terminal):
    stand_in_for_scontrol(terminal, "")
    # It is asked to save only once the wrapper has its SIGTERM, and exits instead.
    arguments = (*SAVES_ITSELF, "--", *saver(before="exit 0"))
    start(terminal, "job", *arguments, env={"SLURM_JOB_ID": "1"})
    assert terminal.kill("job", signal.SIGTERM) == 75
    assert (terminal.folder / "requeued-1").exists()
    assert terminal.output("job").endswith("is back in the queue\n")
    assert not list(terminal.folder.glob("store/allocations/*/finished-*"))


def test_the_job_gets_the_allocations_gpus_and_environment_and_no_store_does(terminal):
    driver = FakeDriver(terminal.folder / "driver", cards=4)
    job = ("--", "sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES $TOKEN" >/dev/stderr; exit 3')
    for visible, seen in [("3,1", f"{driver.cards[3]},{driver.cards[1]}"), ("MIG-7", "MIG-7")]:
        env = driver.env | {"CUDA_VISIBLE_DEVICES": visible, "TOKEN": f"secret-{visible}"}
        ran = terminal.decamp("exec", "--name", "job", *SAVES_ITSELF, *job, env=env, code=3)
        assert ran.out == f"{seen} secret-{visible}\n"
    kept = [each for each in terminal.folder.glob("store/**/*") if each.is_file()]
    assert kept and not any(b"secret-" in each.read_bytes() for each in kept)


def test_a_job_gets_integers_for_the_allocations_gpus_and_a_mig_instance_stays_open(terminal):
    need_criu()
    driver = FakeDriver(terminal.folder / "driver", cards=4)
    script = "for each in /dev/nvidia?; do true 2>/dev/null <$each && n=$n${each#*a}; done"
    job = ("--", "sh", "-c", f'n=; {script}; echo "$n $CUDA_VISIBLE_DEVICES"')
    for name, visible, seen in [("whole", "1,3", "02 0,1"), ("part", "MIG-7", "0123 MIG-7")]:
        terminal.launchers[name] = driver.wrapper()
        env = driver.env | {"CUDA_VISIBLE_DEVICES": visible}
        terminal.spawn(name, "exec", "--name", name, *job, env=env)
        assert terminal.processes[name].wait() == 0
        assert seen in terminal.output(name).splitlines()


def test_mistakes_are_named(terminal):
    assert "give --name" in terminal.decamp("exec", "true", code=2).err
    in_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert "give --store" in terminal.decamp("exec", "true", env=in_pod, code=2).err
    absent = terminal.decamp("exec", "--name", "job", *SAVES_ITSELF, "no-such-program", code=1)
    assert "cannot run 'no-such-program'" in absent.err


def test_with_an_engine_a_move_stops_it_and_an_outage_does_not_prevent_its_save(tmp_path):
    servers = Servers(tmp_path / "secrets")
    access("add", servers.folder, "allocation", "ana", "--owner", getpass.getuser())
    arguments = ("--name", "job", "--submission", "1", *SAVES_ITSELF, "--", *saver())
    with SecuredFleet(tmp_path, servers) as fleet:
        fleet.start_engine(env=fleet.role("engine"), wait=False)
        env = fleet.role("ana") | {"TMPDIR": str(tmp_path)}
        wrapper = start(fleet, "job", *arguments, env=env)
        fleet.wait_for_job("job", state="running")
        fleet.decamp("move", "job")
        assert wrapper.wait(TIMEOUT) == 75

        start(fleet, "job", *arguments, env=env)
        fleet.wait_for_job("job", state="running")
        fleet.decamp("checkpoint", "job")  # By its end, the offline save has surely arrived.
        (server,) = servers.processes
        server.send_signal(signal.SIGSTOP)
        assert fleet.kill("job", signal.SIGTERM) == 75
        server.send_signal(signal.SIGCONT)

        wrapper = start(fleet, "job", *arguments, env=env)
        fleet.decamp("cancel", "job")
        assert wrapper.wait(TIMEOUT) == 143
        assert "has ended (cancelled)" in fleet.decamp("exec", *arguments, env=env, code=143).err
        assert count(fleet, "job") == list(range(len(count(fleet, "job"))))


def test_the_name_of_a_failed_job_that_was_cancelled_is_free_again(tmp_path):
    with Fleet(tmp_path) as fleet:
        fleet.start_engine()
        options = ("exec", "--name", "job", "--store", fleet.store, "--method", "application")
        env = {"TMPDIR": str(tmp_path)}
        fleet.decamp(*options, "--submission", "1", "--", "sh", "-c", "exit 3", env=env, code=3)
        fleet.decamp("cancel", "job")
        fleet.decamp(*options, "--submission", "2", "--", "true", env=env)
