"""A shim takes over processes that were already running, with real CRIU."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from decamp.events.commands import Activate, Stop
from decamp.events.model import Owner, RunningProcess
from decamp.events.reports import Phase
from decamp.executors.files import earlier_files
from decamp.executors.files.scope import Scope
from decamp.executors.linux import processes
from decamp.executors.methods.adoption import checks
from support.bench import ME, until
from support.fake_driver import OS_CALL_FAILED, FakeDriver
from support.jobs import COUNTER
from support.owners import NOBODY, python_for_all
from support.ports import free_port
from support.programs import need_criu
from support.uptime import Uptime


@pytest.fixture(autouse=True)
def _criu():
    need_criu()
    if not os.getsid(0):  # The tests run in a container, and their session began outside it.
        os.setsid()


def start(node, *command, owner=ME, env=None, **options):
    """Start a program beside an executor, with its output in the bench's log, and wait for some."""
    bench, ids = node.bench, (f"--reuid={owner.uid}", f"--regid={owner.gid}")
    groups = f"--groups={','.join(map(str, owner.groups))}" if owner.groups else "--clear-groups"
    beside = (*node.host.launcher, "nsenter", f"--mount=/proc/{node.process.pid}/ns/mnt")
    beside += ("env", f"--chdir={bench.folder}")
    # Its files are opened there, since those of other mounts could not be dumped.
    streams = ("stdin" not in options) * " </dev/null" + ("stderr" not in options) * " 2>&1"
    shell = ("sh", "-c", f'exec "$@" >{bench.log.name}{streams}', "sh")
    bench.log.unlink(missing_ok=True)
    process = subprocess.Popen(
        [*beside, "setpriv", *ids, groups, *shell, *map(str, command)],
        env={"PATH": "/usr/bin:/bin", **(env or {})},
        **options,
    )
    until(bench.lines)
    return process


def prepare(node, process, owner=ME, gpus=(), later=0, **fields):
    started = processes.look(process.pid).started + later
    started += node.host.extra_uptime * os.sysconf("SC_CLK_TCK")
    running = RunningProcess(boot_id=node.info.boot_id, pid=process.pid, started=started, gpus=gpus)
    spec = node.bench.spec("false", owner=owner, gpus=len(gpus), **fields)
    member = node.bench.member(node, spec, gpus)
    return member, member.prepare(adopt=running)


def adopt(node, process, **options):
    member, prepared = prepare(node, process, **options)
    assert prepared.phase is Phase.PREPARED, prepared.failure
    running = member.activate()
    assert running.phase is Phase.RUNNING, running.failure
    assert process.wait() == -signal.SIGKILL
    return member


def assert_runs_on(bench, process):
    bench.assert_counted()
    (bench.folder / "finish").touch()
    assert process.wait() == 7
    (bench.folder / "finish").unlink()


SERVER = """
import itertools, multiprocessing, os, socket, sys, threading, time
def double(inbox, outbox):
    while True:
        outbox.put(2 * inbox.get())
def echo(connection):
    while data := connection.recv(9):
        connection.send(data)
def serve(listener):
    while True:
        threading.Thread(target=echo, args=[listener.accept()[0]], daemon=True).start()
if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    inbox, outbox, ballast = context.Queue(), context.Queue(), os.urandom(9 * 2**20)
    context.Process(target=double, args=(inbox, outbox), daemon=True).start()
    listener, digest = socket.create_server(("127.0.0.1", int(sys.argv[1]))), hash(ballast)
    threading.Thread(target=serve, args=[listener], daemon=True).start()
    for step in itertools.takewhile(lambda _: not os.path.exists("finish"), itertools.count()):
        inbox.put(step)
        print(outbox.get() // 2, flush=True)
        time.sleep(0.01)
    sys.exit(7 if hash(bytes(bytearray(ballast))) == digest else 1)
"""


def test_a_users_server_keeps_its_workers_its_connection_and_its_rights(bench, pair):
    (bench.folder / "server.py").write_text(SERVER)
    process = start(pair[0], python_for_all(), "server.py", port := free_port(), owner=NOBODY)
    with socket.create_connection(("127.0.0.1", port)) as client:
        member = adopt(pair[0], process, owner=NOBODY)
        client.send(b"hello")
        assert client.recv(9) == b"hello"
    assert not list(pair[0].path("/dev/shm").iterdir())
    member = member.move(pair[1])
    bench.assert_counted()
    for status in map(processes.status, member.pids()):
        assert (set(status["Uid"].split()), status["Groups"]) == ({"65534"}, "65533")
        assert not int(status["CapPrm"], 16)
    (bench.folder / "finish").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 7


def test_a_session_from_outside_the_container_is_named():
    check = f"""
import os
from {checks.__name__} import of_confinement, unsupported
if not (child := os.fork()):
    os.read(os.pipe()[0], 1)
print(*of_confinement([child], unsupported.namespaces(1)))
"""
    inside = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-c", check]
    assert "session that began outside" in subprocess.check_output(inside, text=True)


def test_what_cannot_be_adopted_is_named_and_runs_on(bench):
    node = bench.start("a")

    def refusal(*wrapper, claimed=NOBODY, later=0, **options):
        process = start(node, *wrapper, *COUNTER, **{"owner": NOBODY} | options)
        failure = prepare(node, process, claimed, later=later)[1].failure
        assert failure.code == "cannot_adopt"
        assert_runs_on(bench, process)
        return failure.message

    assert "runs as user 0" in refusal(owner=ME)
    assert "other groups" in refusal(claimed=Owner(uid=65534, gid=65534, groups=(65533, 6)))
    assert "has ended" in refusal(later=1)
    assert "other namespaces" in refusal("unshare", "--uts", owner=ME, claimed=ME)
    assert "exclusive lock" in refusal("flock", "lock")
    reader, writer = os.pipe()
    assert "shares a pipe" in refusal(stdin=reader)
    master, terminal = os.openpty()
    assert "uses the terminal" in refusal(stderr=terminal)
    for descriptor in (reader, writer, master, terminal):
        os.close(descriptor)


def test_a_named_pipe_is_refused_if_it_leads_outside_or_its_data_would_be_doubled(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    streams = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with path.open("r+b", buffering=0) as pipe:
        one, other = (subprocess.Popen(["sleep", "600"], stdin=pipe, **streams) for _ in range(2))

        def obstacles():
            return " ".join(checks.of_descriptors([one.pid], NOBODY))

        shared = obstacles()
        other.kill()
        other.wait()
        pipe.write(b"token")
        unread = obstacles()
        path.unlink()
        nameless = obstacles()
        one.kill()
        one.wait()
    assert "shares a pipe" in shared and "not yet read" in unread and "pipe" not in nameless


def test_the_search_reaches_each_folder_that_a_process_names_and_spares_hidden_settings(bench):
    (home := bench.folder / "home").mkdir()
    script = 'sh -c "sleep 600; :" --out=.runs/1 "$HOME/../far"; :'
    process = subprocess.Popen(["sh", "-c", script], cwd=home, env={"HOME": home})
    until(lambda: len(processes.family(process.pid)) == 3)
    results = [home / ".runs/1/loss", home / "out/.metadata", bench.folder / "far/model"]
    for path in (*results, home / ".bash_history", home / ".git/index"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    spec = bench.spec("false").model_copy(update={"cwd": str(home), "env": {"HOME": str(home)}})
    found, _ = earlier_files.find(pids := processes.family(process.pid), spec, Scope(spec, ()))
    processes.send(pids, signal.SIGKILL)
    process.wait()
    near = (it.path for it in found if it.kind == "file" and it.path.startswith(str(bench.folder)))
    assert set(near) == set(map(str, results))


def test_a_stop_or_a_dead_shim_leaves_the_original_running(bench):
    # The shim waits when the original is stopped and its copy is whole.
    hold = "it.Takeover._track_files = lambda *_: open('%s', 'w') and it.time.sleep(600)"
    waiting = bench.folder / "waiting"
    node = bench.start("a", env=bench.patched("methods.adoption.takeover", hold % waiting))
    process = start(node, *COUNTER)

    assert prepare(node, process)[0].stop().phase is Phase.STOPPED
    for phase in (Phase.STOPPED, Phase.BROKEN):
        member, _ = prepare(node, process)
        member.send(Activate)
        until(waiting.exists)
        waiting.unlink()
        assert processes.is_stopped(process.pid)
        if phase is Phase.STOPPED:
            member.send(Stop)
        else:
            os.kill(member.shim(), signal.SIGKILL)
        member.await_phase(phase)
        assert not member.pids()
        bench.assert_counted()
    assert_runs_on(bench, process)


def test_an_original_that_is_continued_meanwhile_is_not_replaced_by_its_older_copy(bench):
    wake = "it.Takeover._track_files = lambda _, pids: it.processes.send(pids, it.signal.SIGCONT)"
    node = bench.start("a", env=bench.patched("methods.adoption.takeover", wake))
    process = start(node, *COUNTER)
    assert "continued" in prepare(node, process)[0].activate().failure.message
    assert_runs_on(bench, process)


def test_an_original_is_not_replaced_once_the_engine_may_have_given_up_on_its_copy(bench):
    uptime = Uptime(bench.folder)
    lapse = "it.Takeover._track_files = lambda *_: setattr(lease, 'uptime', lambda: 1e12)"
    env = bench.patched("methods.adoption.takeover", f"{uptime.patch}; {lapse}")
    node = bench.start("a", env=env)
    member, _ = prepare(node, process := start(node, *COUNTER), lease=3600)
    member.folder.renewed.write_text(repr(uptime.on(node)))
    assert "lost touch" in member.activate().failure.message
    assert_runs_on(bench, process)


def test_nothing_is_run_from_mounts_that_the_original_has_made_since_it_was_checked(bench):
    for name in ("built", "mounted"):
        os.mkfifo(bench.folder / name)
    pause = "it.Takeover._build = lambda self, real=it.Takeover._build: [real(self), "
    pause += f"open('{bench.folder}/built', 'w').close(), open('{bench.folder}/mounted').read()]"
    node = bench.start("a", env=bench.patched("methods.adoption.takeover", pause))
    (stand_in := bench.folder / "stand-in").write_text(f"#!/bin/sh\n: >{bench.folder}/ran\nexit 1")
    stand_in.chmod(0o755)
    inside = f"mount --bind stand-in {shutil.which('criu')}; : >mounted; exec sleep 600"
    script = f"echo started; read _ <built; exec unshare --mount sh -c '{inside}'"
    process = start(node, "sh", "-c", script)
    failure = prepare(node, process)[0].activate().failure
    process.kill()
    process.wait()
    assert failure and not (bench.folder / "ran").exists()


def test_a_cuda_process_gets_its_gpu_back_after_a_failure_and_then_moves_to_another(bench):
    driver = FakeDriver(bench.folder / "driver")
    node = bench.start("a", env=driver.env, wrapper=driver.wrapper())
    process = start(node, *driver.job(), env={"CUDA_VISIBLE_DEVICES": "1"})
    used = tuple(driver.cards[1:])
    assert "not reserved" in prepare(node, process, gpus=driver.cards[:1])[1].failure.message

    driver.fail("Restore", OS_CALL_FAILED)
    assert prepare(node, process, gpus=used)[0].activate().failure.code == "gpu_restore_failed"
    bench.assert_counted()

    member = adopt(node, process, gpus=used)
    bench.assert_counted()
    member.move(node, gpus=driver.cards[:1])
    bench.assert_counted()
    assert (bench.lines()[0].split()[1], bench.lines()[-1].split()[1]) == ("1", "0")
