"""A job that decamp cannot save is no worse off under `decamp exec` than without it."""

import os
import signal
import time

import pytest

from decamp.executors.linux import processes
from support.fleet import TIMEOUT, wait_for
from support.jobs import python, saver
from support.programs import missing, program
from support.wrappers import count, progresses, stand_in_for_scontrol, start

JOB = ("--name", "job", "--store", "store")
WITHOUT_CAPABILITIES = ("--bounding-set=-all", "--inh-caps=-all", "--no-new-privs")

_SAVES_ON_SIGTERM = """
import os, pathlib, signal, time
say = lambda words: os.write(1, f"{{words}}\\n".encode())  # In one piece, between decamp's lines.
state, asked = pathlib.Path("step"), []
signal.signal(signal.SIGTERM, lambda *_: asked.append(say("heard SIGTERM")))
{more}
step = int(state.read_text()) if state.exists() else 0
while not asked:
    say(step)
    step += 1
    time.sleep(0.02)
say("saving")
while pathlib.Path("slow").exists():
    time.sleep(0.02)
state.write_text(str(step))
"""


def saves_on_sigterm(more=""):
    return python(_SAVES_ON_SIGTERM.format(more=more))


@pytest.fixture
def restricted(terminal):
    """Its command named `job` runs without CRIU. As root, that is a root with no capabilities."""
    if os.geteuid() == 0:
        terminal.launchers["job"] = (program("setpriv"), *WITHOUT_CAPABILITIES)
    terminal.launchers["job"] = ("env", "--default-signal", *terminal.launchers.get("job", ()))
    return terminal


def has_lost_nothing(terminal):
    return count(terminal, "job") == list(range(len(count(terminal, "job"))))


def test_a_job_that_saves_on_sigterm_keeps_its_save_with_no_flags(restricted):
    terminal = restricted
    terminal.env["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    script = 'trap : EXIT; "$@"; touch went-on'  # With that trap, bash seems to handle USR1.
    arguments = (*JOB, "--grace=1s", "--", program("bash"), "-c", script, "bash")
    pod = start(terminal, "job", *arguments, *saves_on_sigterm())
    assert "otherwise gets SIGTERM, since CRIU cannot freeze it" in terminal.output("job")
    (terminal.folder / "slow").touch()
    pod.terminate()
    terminal.wait_for_output("job", "saving\n")
    time.sleep(1)  # Past the deadline. The kubelet may allow more than `--grace` says.
    (terminal.folder / "slow").unlink()
    assert pod.wait(TIMEOUT) == 75

    start(terminal, "job", *arguments, *saves_on_sigterm())
    assert terminal.kill("job", signal.SIGHUP) == 143

    wrapper = start(terminal, "job", *arguments, *saves_on_sigterm())
    assert has_lost_nothing(terminal)
    (terminal.folder / "slow").touch()
    wrapper.terminate()
    wait_for(lambda: terminal.output("job").count("saving\n") == 3, "a third save")
    family = processes.family(wrapper.pid)
    while wrapper.poll() is None:  # Two signals at once might be merged.
        wrapper.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert "stopped without a save" in terminal.output("job")
    wait_for(lambda: not any(map(processes.alive, family)), "the job to be killed")
    assert not (terminal.folder / "went-on").exists()
    assert not list(terminal.folder.glob("store/allocations/*/finished-*"))


def test_an_unanswered_handshake_gives_way_to_sigterm_unless_it_was_declared(restricted):
    terminal = restricted
    deaf = saves_on_sigterm("signal.signal(signal.SIGUSR1, lambda *_: say('heard USR1'))")
    start(terminal, "job", *JOB, "--grace=8s", "--", *deaf)  # It is asked within half of that.
    assert terminal.kill("job", signal.SIGTERM) == 75
    assert "heard USR1" in terminal.output("job")
    assert int((terminal.folder / "step").read_text()) == count(terminal, "job")[-1] + 1

    slow = saver(before="trap 'echo heard TERM' TERM; sleep 1.5")
    start(terminal, "job", *JOB, "--grace=1s", "--signal=USR1", "--", *slow)
    assert terminal.kill("job", signal.SIGTERM) == 75
    assert terminal.output("job").endswith("job is saved and stopped\n")
    assert "heard TERM" not in terminal.output("job")


def test_a_job_that_the_scheduler_has_signalled_itself_gets_no_second_sigterm(restricted):
    terminal = restricted
    wrapper = start(terminal, "job", *JOB, "--grace=4s", "--", *saves_on_sigterm())
    (terminal.folder / "slow").touch()
    processes.send(processes.family(wrapper.pid), signal.SIGTERM)  # As proctrack/linuxproc does.
    terminal.wait_for_output("job", "so it gets SIGTERM")
    terminal.wait_for_output("job", "saving\n")
    heard = terminal.output("job").count("heard SIGTERM")
    time.sleep(0.5)
    (terminal.folder / "slow").unlink()
    assert wrapper.wait(TIMEOUT) == 75
    assert terminal.output("job").count("heard SIGTERM") == heard
    assert (terminal.folder / "step").exists()


def test_at_the_time_limit_it_gets_only_slurms_sigterm_and_no_requeue(restricted):
    terminal = restricted
    shown = stand_in_for_scontrol(terminal, "EndTime=Unknown")
    arguments = (*JOB, "--grace=0.1s", "--", *saves_on_sigterm())
    start(terminal, "job", *arguments, env={"SLURM_JOB_ID": "1"})
    terminal.wait_for_output("job", "decamp: job: its save needs ")
    shown.write_text(f"EndTime={int(time.time()) + 1}")
    terminal.wait_for_output("job", "could not be saved")
    progresses(terminal, "job")
    assert "heard SIGTERM" not in terminal.output("job")
    scontrol = terminal.folder / "scontrol"
    scontrol.write_text(scontrol.read_text().replace("RUNNING", "COMPLETING Reason=TimeLimit"))
    assert terminal.kill("job", signal.SIGTERM) == 1
    assert terminal.output("job").count("its save needs") == 1
    assert "say so with --saves-and-exits" in terminal.output("job")
    assert (terminal.folder / "step").exists() and not (terminal.folder / "requeued-1").exists()


def test_a_job_that_saves_and_exits_on_usr1_is_run_again(restricted):
    terminal = restricted
    job = saves_on_sigterm("signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))")
    for _ in range(2):
        start(terminal, "job", *JOB, "--", *job)
        assert terminal.kill("job", signal.SIGTERM) == 75
    assert has_lost_nothing(terminal) and "heard SIGTERM" not in terminal.output("job")
    assert "submit it with --saves-and-exits" in terminal.output("job")


def test_a_warning_that_the_job_handles_is_passed_on_and_its_exit_is_no_success(restricted):
    terminal = restricted
    handlers = "signal.signal(15, signal.SIG_IGN); signal.signal(12, lambda *_: asked.append(1))"
    for _ in range(2):
        start(terminal, "job", *JOB, "--", *saves_on_sigterm(handlers))
        assert terminal.kill("job", signal.SIGUSR2) == 75
    assert has_lost_nothing(terminal)


def test_an_exit_on_a_warning_that_the_scheduler_sent_to_the_job_is_its_save(restricted):
    terminal = restricted
    job = saves_on_sigterm("signal.signal(signal.SIGUSR2, lambda *_: asked.append(1))")
    wrapper = start(terminal, "job", *JOB, "--saves-and-exits", "--signal=USR2", "--", *job)
    others = processes.family(wrapper.pid)[1:]
    processes.send(others, signal.SIGUSR2)  # As proctrack/linuxproc does, with us the slowest.
    wait_for((terminal.folder / "step").exists, "its save")
    time.sleep(0.5)
    assert terminal.kill("job", signal.SIGUSR2) == 75
    assert terminal.output("job").endswith("job is saved and stopped\n")


def test_a_checkpoint_for_which_the_job_exits_does_not_end_the_allocation(restricted):
    terminal = restricted
    flags = ("--saves-and-exits", "--every=0.5s", "--")
    start(terminal, "job", *JOB, *flags, *saves_on_sigterm())
    wait_for(lambda: terminal.output("job").count("from checkpoint") > 1, "two more runs")
    assert terminal.kill("job", signal.SIGTERM) == 75
    assert has_lost_nothing(terminal)


def test_root_without_capabilities_saves_and_resumes_by_the_handshake(restricted):
    if os.geteuid() != 0:
        missing("it is about root")
    terminal = restricted
    (terminal.folder / "work").mkdir()
    job = saver(before="grep ^CapEff /proc/self/status >work/capabilities")
    arguments = (*JOB, "--directory=work", "--", *job)
    start(terminal, "job", *arguments)
    assert terminal.kill("job", signal.SIGTERM) == 75
    (terminal.folder / "work/capabilities").unlink()
    wrapper = start(terminal, "job", *arguments)
    assert int((terminal.folder / "work/capabilities").read_text().split()[1], 16) == 0
    progresses(terminal, "job")
    (terminal.folder / "finish").touch()
    assert wrapper.wait(TIMEOUT) == 7
    assert has_lost_nothing(terminal)


def test_a_job_is_not_killed_while_its_start_has_yet_to_be_reported(restricted):
    terminal = restricted
    (patch := terminal.folder / "patch").mkdir()
    (patch / "sitecustomize.py").write_text(
        "import time, decamp.executors.shim.hooks as it\n"
        "it.Hooks.post_ready = lambda _, why='': time.sleep(1 if why else 0)\n"
    )
    arguments = (*JOB, "--grace=1s", "--", "env", "--unset=PYTHONPATH", *saves_on_sigterm())
    start(terminal, "job", *arguments, env={"PYTHONPATH": str(patch)})
    assert terminal.kill("job", signal.SIGTERM) == 75
    assert int((terminal.folder / "step").read_text()) == count(terminal, "job")[-1] + 1
