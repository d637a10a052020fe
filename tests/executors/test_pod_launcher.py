"""The launcher, as the first process of real containers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from decamp.events.kubernetes.names import LAUNCHER
from decamp.executors.linux import processes
from decamp.executors.pods import strays
from decamp.executors.pods.launcher import INTERRUPTED, Launcher, LauncherError, LauncherGone
from support.bench import until
from support.pod_container import Pod

TRAPPING = ("sh", "-c", "trap 'exit 3' TERM QUIT; echo ready; sleep 600 & wait")


def await_state(pod, condition):
    state = pod.launcher.state()
    while not condition(state):
        before, state = state, pod.launcher.wait(state, 60)
        assert state != before
    return state


def test_it_starts_the_command_when_told_and_exits_with_its_code(pods):
    pod = pods.run(
        "sh", "-c", "echo $$ $WORD; until [ -e /scratch/go ]; do sleep .02; done; exit 7"
    )
    assert pod.launcher in Launcher.find_all()
    assert Launcher.at(os.getpid()) is None
    assert not pod.has_started()
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(pod.launcher.wait, pod.launcher.state(), 60)
        pod.launcher.start({"WORD": "given"})
        assert waiter.result().phase == "running"
    assert pod.has_started()
    assert pod.exec(LAUNCHER, "started", "--", "sh", "-c", "exit 4").returncode == 4
    pid, word = until(pod.lines)[0].split()
    assert (int(pid) > 1000, word) == (True, "given")
    assert b"launcher" not in processes.read(pod.pids()[0], "maps")
    with pytest.raises(LauncherError, match="refuses `start`"):
        pod.launcher.start()
    (pod.scratch / "go").touch()
    assert pod.exit_code() == 7
    with pytest.raises(LauncherGone):
        pod.launcher.state()


@pytest.mark.parametrize(("args", "said"), [((), "entry cmd"), (("arg",), "entry arg")])
def test_an_unprotected_pod_starts_once_it_has_the_entry_point(pods, args, said):
    pod = pods.run(*args, entrypoint=True, start="unprotected")
    assert pod.launcher.state().needs_entry_point
    pod.launcher.give_image(["echo", "entry"], ["cmd"])
    assert pod.exit_code() == 0
    assert "unprotected" in pod.lines()[0]
    assert pod.lines()[1:] == [said]


def test_without_a_shim_the_stop_signal_is_passed_on(pods):
    pod = pods.run(*TRAPPING, start="unprotected")
    until(lambda: "ready" in pod.lines())
    pod.stop()
    assert pod.exit_code() == 3


@pytest.mark.parametrize(("disrupted", "code"), [(False, 3), (True, INTERRUPTED)])
def test_with_a_shim_the_stop_signal_is_held(pods, disrupted, code):
    pod = pods.run(*TRAPPING)
    pod.launcher.give_image([], [], signal.SIGQUIT)
    with pod.launcher.attach():
        with pytest.raises(LauncherError, match="refuses `attach`"):
            pod.launcher.attach()
        pod.launcher.start()
        until(pod.lines)
    pod.stop(signal.SIGQUIT)  # That shim was killed, so the next is awaited.
    with pod.launcher.attach():
        assert await_state(pod, lambda it: it.stop == "held").exit_code is None
        if disrupted:
            pod.launcher.mark_disrupted()
        pod.launcher.pass_stop_on()
        assert await_state(pod, lambda it: it.exit_code is not None).exit_code == 3
        pod.launcher.release()
    assert pod.exit_code() == code


class PodOfAJob(Pod):
    def annotate(self, start):
        super().annotate(start)
        (self.folder / "info/job").touch()


@pytest.mark.parametrize(
    ("tell", "code"),
    [(Launcher.mark_wanted, 0), (Launcher.mark_deleted, INTERRUPTED), (None, INTERRUPTED)],
)
def test_a_jobs_pod_that_is_deleted_does_not_succeed(pods, tell, code):
    pod = PodOfAJob(pods, pods.folder / "pod", "10.77.0.1")
    pods.callback(pod.remove)
    pod.create(["sh", "-c", "trap 'exit 0' TERM USR1; echo ready; sleep 600 & wait"])
    pod.launcher.give_image([], [])
    pod.launcher.start()
    until(pod.lines)
    pod.stop(signal.SIGUSR1 if tell else signal.SIGTERM)
    if tell:
        await_state(pod, lambda it: it.exit_code == 0)
        tell(pod.launcher)
    assert pod.exit_code() == code


def test_after_its_run_it_is_idle_until_it_is_stopped(pods):
    pod = pods.run(*TRAPPING)
    with pod.launcher.attach():
        pod.launcher.start()
        pod.launcher.end()
    until(lambda: not pod.pids())
    assert pod.launcher.state().phase == "idle"
    pod.stop()
    assert pod.exit_code() == INTERRUPTED


def test_what_a_hook_leaves_running_is_found_once_it_is_old_enough(pods):
    pod = pods.run(*TRAPPING)
    pod.launcher.start()
    until(pod.lines)
    keeper = pod.pids()[0]
    assert strays.warnings(keeper, processes.stats()) == []
    pod.exec("sh", "-c", "sleep 600 >/dev/null 2>&1 &")
    assert "not under its command" in strays.warnings(keeper, processes.stats())[0]
    assert strays.warnings(keeper, processes.stats(), older_than=600) == []


def test_it_takes_no_request_from_inside_its_container(pods):
    pod = pods.run(*TRAPPING, user=0)
    ask = (
        "import ctypes, os, socket\n"
        "copy = ctypes.CDLL(None).syscall(438, os.pidfd_open(1), 3, 0)\n"
        "near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)\n"
        "copy < 0 or socket.send_fds(socket.socket(fileno=copy), [b'start\\0'], [far.fileno()])\n"
        "far.close(); print(near.recv(99))"
    )
    assert pod.exec("python3", "-Sc", ask).stdout == "b''\n"
    assert pod.launcher.state().phase == "waiting"
