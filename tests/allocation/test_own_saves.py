"""What `decamp exec` makes of a job's own signal handlers, when no flag describes them."""

import os
import signal
import time

from support.fleet import TIMEOUT, wait_for
from support.jobs import python
from support.programs import need_criu, program
from support.wrappers import count, progresses, start

JOB = ("--name", "job", "--store", "store")

_SAVES_IN_TWO_WAYS = """
import os, pathlib, signal, time
ours, own = pathlib.Path(os.environ["DECAMP_SAVE_DIR"], "step"), pathlib.Path("step")
marker, heard, log = pathlib.Path(os.environ["DECAMP_SAVED"]), set(), open("metrics", "a")
step = next((int(each.read_text().strip()) for each in (ours, own) if each.exists()), 0)
ours.unlink(missing_ok=True)  # So that decamp does not count on an answer.
for each in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(each, lambda number, _: heard.add(number))
while signal.SIGTERM not in heard:
    os.write(1, b"%d\\n" % step)
    print(step, file=log, flush=True)
    step += 1
    time.sleep(0.02)
    if signal.SIGUSR1 in heard and not os.path.exists("deaf"):
        heard.remove(signal.SIGUSR1)
        ours.write_text(str(step))
        marker.with_name("waits").touch()
        marker.touch()
        while marker.exists():
            time.sleep(0.01)
print("stopped", file=log, flush=True)
if os.path.exists("saves"):
    own.write_text(str(step).ljust(100_000))
"""


def without_root(terminal):
    if os.geteuid() == 0:
        terminal.launchers["job"] = (program("setpriv"), "--bounding-set=-all", "--inh-caps=-all")


def test_a_handlers_save_wins_over_a_stale_checkpoint_and_its_log_does_not(terminal):
    need_criu()  # Only root sees which files a job writes.
    job, no_criu = ("--", *python(_SAVES_IN_TWO_WAYS)), {"PATH": str(terminal.folder)}

    stops = []

    def preempt_and_resume(after=0.0):
        time.sleep(after)
        assert terminal.kill("job", signal.SIGTERM) == 75
        stops.append(time.time())
        before = count(terminal, "job")
        start(terminal, "job", *JOB, "--grace=0.5s", *job, env=no_criu)
        return before[-1], count(terminal, "job")[len(before)]

    terminal.spawn("job", "exec", *JOB, *job, env=no_criu)
    wait_for(lambda: terminal.output("job"), "the wrapper's first line")
    began = time.time()
    progresses(terminal, "job")
    _, checkpoint = preempt_and_resume()
    stale = stops[0] - began  # The job cannot have run for longer before its checkpoint.
    (terminal.folder / "deaf").touch()
    assert preempt_and_resume(stale)[1] == checkpoint > 0

    (terminal.folder / "saves").touch()
    last, resumed = preempt_and_resume(stale)
    assert resumed == last + 1
    assert (terminal.folder / "step").exists()
    assert "its own handler has saved it" in terminal.output("job")
    (terminal.folder / "deaf").unlink()


def test_a_job_that_uses_usr1_otherwise_gets_none_for_a_checkpoint_and_finishes_once(terminal):
    without_root(terminal)
    script = "trap 'touch heard' USR1; until [ -e finish ]; do echo 1; sleep 0.02; done"
    wrapper = start(terminal, "job", *JOB, "--every=0.2s", "--", "sh", "-c", script)
    heard = terminal.folder / "heard"
    wait_for(lambda: heard.exists() or "--signal USR1" in terminal.output("job"), "a checkpoint")
    (terminal.folder / "finish").touch()
    assert wrapper.wait(TIMEOUT) == 0
    assert not heard.exists() and "from the beginning, after" not in terminal.output("job")


def test_an_exit_with_0_on_the_signal_for_a_checkpoint_is_no_success(terminal):
    without_root(terminal)
    script = """
        [ -e asked ] && touch finished && exit  # It never creates $DECAMP_SAVED.
        trap 'touch asked; exit 0' USR1; while :; do sleep 0.02; done
    """
    wrapper = terminal.spawn("job", "exec", *JOB, "--every=0.2s", "--", "sh", "-c", script)
    assert wrapper.wait(TIMEOUT) == 0
    assert (terminal.folder / "finished").exists()
