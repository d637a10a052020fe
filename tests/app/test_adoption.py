"""What `decamp adopt` reads from a process, and whose child it will not take."""

import os
import signal
import subprocess

import pytest

from decamp.api.adoption import supervisors
from decamp.api.adoption.description import describe
from decamp.errors import DecampError
from decamp.executors.linux import processes
from support.fleet import wait_for


@pytest.fixture
def start(tmp_path):
    """Start a command, and return the pid of its `sleep`."""
    started = []

    def start(*command, **options):
        options.setdefault("stdin", subprocess.DEVNULL)
        started.append(subprocess.Popen(command, cwd=tmp_path, **options))

        def sleeping():
            family = processes.family(started[-1].pid)
            # It has its name before its command line, which is there once it sleeps.
            found = {pid: processes.status(pid) for pid in family}.items()
            return [pid for pid, it in found if it.get("Name") == "sleep" and "S" in it["State"]]

        return wait_for(sleeping)[0]

    yield start
    for process in started:
        processes.send(processes.family(process.pid), signal.SIGKILL)
        process.wait()


def test_the_spec_is_the_processs_own(start, tmp_path):
    script = "umask 027; ulimit -n 99; exec sleep 600 >out"
    pid = start("sh", "-c", script, env={"PATH": os.defpath, "A": "b=c", "NATS_URL": "secret"})
    spec, process = describe(pid, None, "uid", {"priority": 7})
    assert (spec.name, spec.command, spec.priority) == (f"sleep-{pid}", ("sleep", "600"), 7)
    assert (spec.cwd, spec.log, spec.umask) == (str(tmp_path), str(tmp_path / "out"), 0o027)
    assert spec.env["A"] == "b=c" and "NATS_URL" not in spec.env
    assert ("NOFILE", 99, 99) in spec.limits
    assert process.started == processes.look(pid).started


def test_a_program_that_reads_its_input_would_fail_rather_than_start_afresh_without_it(start):
    spec, _ = describe(start("sh", "-c", "exec sleep 600 </etc/passwd"), "job", "uid", {})
    assert subprocess.run(spec.command, capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("line", "objection"),
    [
        ("sleep 600 &", None),
        ("sleep 600 & wait; echo next", "waits for it"),
        ("sleep 600", "foreground"),
        ("sh -c 'sleep 600; echo next' &", "next step"),
        ("sleep 600 && echo next &", "next step"),
        ("SLURM_JOB_ID=7 sleep 600 &", "Slurm job 7"),
    ],
)
def test_it_is_refused_if_somebody_would_take_it_for_ended(start, line, objection):
    def refusal():
        try:
            describe(pid, "job", "uid", {})
        except DecampError as error:
            return str(error)
        return ""

    terminal, far_end = os.openpty()
    os.write(terminal, f"{line}\n".encode())
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), far_end)
    shell = ("setsid", "--ctty", "bash", "--norc", "--noediting", "-i")
    pid = start(*shell, env={"PATH": os.defpath, "HISTFILE": ""}, **streams)
    wait_for(lambda: objection in refusal() if objection else not refusal(), refusal)
    for descriptor in (terminal, far_end):
        os.close(descriptor)


def test_a_services_oldest_process_is_refused_and_a_later_one_is_not(start, monkeypatch):
    main, later = (start("sleep", "600") for _ in range(2))
    read = processes.read

    def in_a_service(pid, name):
        ours = name == "cgroup" and pid in (main, later)
        return b"0::/system.slice/model.service\n" if ours else read(pid, name)

    monkeypatch.setattr(processes, "read", in_a_service)
    assert "model.service" in supervisors.objection(processes.look(main), {})
    assert supervisors.objection(processes.look(later), {}) is None
