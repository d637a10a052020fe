"""Several wrappers as the tasks of one step, on one node. Slurm has a stand-in."""

import json
import signal
import socket

import pytest

from decamp.executors.linux import processes
from support.fleet import TIMEOUT, wait_for
from support.jobs import saver
from support.wrappers import count, progresses, stand_in_for_scontrol

TASKS = ("0", "1")
JOB = ("--store", "store")


@pytest.fixture
def terminal(terminal):
    stand_in_for_scontrol(terminal, "")
    terminal.env |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    return terminal


def spawn(terminal, rank, attempt, *arguments):
    env = {"SLURM_PROCID": rank, "SLURM_RESTART_COUNT": str(attempt)}
    return terminal.spawn(rank, "exec", *JOB, *arguments, env=env)


def srun(terminal, attempt, *arguments):
    wrappers = [spawn(terminal, rank, attempt, *arguments) for rank in TASKS]
    for rank in TASKS:
        progresses(terminal, rank)
    return wrappers


def statuses(wrappers):
    return [each.wait(TIMEOUT) for each in wrappers]


def await_restores(terminal, number):
    """The job may print before its restore is logged."""
    wait_for(lambda: terminal.output("0").count("from checkpoint") == number, f"{number} restores")


def requeues(terminal):
    return (terminal.folder / "requeued-1").read_text().count("once")


def test_tasks_are_saved_as_one_and_a_lost_task_ends_the_rest_without_a_success(terminal):
    *shell, script = saver()
    script = 'echo "task $SLURM_PROCID is rank $DECAMP_RANK of $DECAMP_PEERS"' + script
    job = ("--", *shell, script.replace("exit 7", "exit 0"))
    wrappers = srun(terminal, 0, *job, "--master-port=1")
    host = socket.gethostname()
    for rank in TASKS:
        assert f"task {rank} is rank {rank} of {host},{host}\n" in terminal.output(rank)
    wrappers[1].terminate()
    assert statuses(wrappers) == [75, 75] and requeues(terminal) == 1
    assert "slurm-1 is saved and stopped" in terminal.output("0")

    wrappers = srun(terminal, 1, *job, "--master-port=2")
    for rank in TASKS:
        assert count(terminal, rank) == list(range(len(count(terminal, rank))))
    for restores, victim, survivor in [(1, "1", "0"), (2, "0", "1")]:
        await_restores(terminal, restores)
        family = [pid for each in wrappers for pid in processes.family(each.pid)]
        terminal.kill(victim)
        assert terminal.processes[survivor].wait(TIMEOUT) == 1
        assert f"since task {victim} has ended" in terminal.output(survivor)
        wrappers = srun(terminal, 2 + int(survivor), *job, "--master-port=3")
        assert not any(map(processes.alive, family))
    await_restores(terminal, 3)

    (terminal.folder / "finish").touch()
    assert statuses(wrappers) == [0, 0] and requeues(terminal) == 1
    assert statuses([spawn(terminal, rank, 4, *job, "--master-port=3") for rank in TASKS]) == [0, 0]
    assert "has finished before" in terminal.output("0")
    assert not list(terminal.folder.glob("decamp-exec-*"))


def test_each_tasks_handler_gets_its_time_and_one_tasks_failure_is_the_steps(terminal):
    script = """
    trap 'sleep $DECAMP_RANK; touch saved-$DECAMP_RANK; exit 0' TERM
    until [ -e fail-$DECAMP_RANK ]; do echo 0; sleep 0.02; done; exit 5
    """
    wrappers = srun(terminal, 0, "--grace=2s", "sh", "-c", script)
    for each in wrappers:
        each.send_signal(signal.SIGHUP)  # The same signal in two tasks is not a second one.
    assert statuses(wrappers) == [143, 143]

    wrappers = srun(terminal, 1, "sh", "-c", script)
    assert len(list(terminal.folder.glob("saved-?"))) == 2
    (terminal.folder / "fail-1").touch()
    assert statuses(wrappers) == [5, 5]
    assert not list(terminal.folder.glob("store/allocations/*/finished-*"))


def test_only_a_task_that_can_read_the_store_may_join(terminal):
    leader = spawn(terminal, "0", 0, "true")
    (file,) = wait_for(lambda: list(terminal.folder.glob("store/allocations/*/step-*.json")))
    assert file.stat().st_mode & 0o777 == 0o600
    with socket.create_connection(("127.0.0.1", json.loads(file.read_text())["port"])) as other:
        other.sendall(bytes(64))
        other.settimeout(TIMEOUT)
        with other.makefile("rb") as answer:
            assert len(answer.read()) == 64  # A challenge and a proof, and then the end.
    assert statuses([leader, spawn(terminal, "1", 0, "true")]) == [0, 0]
    assert not file.exists()


def test_what_several_tasks_cannot_do_is_named(terminal):
    for flags, env, complaint in [
        (("--nats", "nats://127.0.0.1:1"), {}, "cannot join a fleet"),
        (("--method", "criu"), {}, "leave out --method criu"),
        ((), {"SLURM_STEP_NUM_TASKS": "500"}, "use --ntasks-per-node=1"),
        ((), {"SLURM_PROCID": "2"}, "start the tasks with srun"),
    ]:
        ran = terminal.decamp("exec", *flags, "true", env={"SLURM_PROCID": "0"} | env, code=None)
        assert ran.code and complaint in ran.err


def test_each_task_inherits_the_descriptor_that_its_launcher_has_opened(terminal):
    for rank in TASKS:
        opens = f'PMI_FD=7 exec "$@" 7>{terminal.folder}/pmi-{rank}'
        terminal.launchers[rank] = ("sh", "-c", opens, "sh")
    job = ("--", "sh", "-c", 'echo "$DECAMP_RANK" >&"$PMI_FD"')
    assert statuses([spawn(terminal, rank, 0, *job) for rank in TASKS]) == [0, 0]
    assert [(terminal.folder / f"pmi-{rank}").read_text() for rank in TASKS] == ["0\n", "1\n"]
