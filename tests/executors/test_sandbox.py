"""A job keeps its umask, limits, cores and stopped processes, and loses only what leads outside."""

import os
import resource
import signal
import socket
import stat
import subprocess

import pytest

from decamp.events.reports import Phase
from decamp.executors.linux import processes
from support.bench import until
from support.bundles import install, make_bundle
from support.fake_driver import FakeDriver
from support.jobs import COUNTER, python
from support.owners import NOBODY
from support.programs import need_criu, program
from support.uptime import Uptime

SETTINGS = "echo $(umask) $(ulimit -Sn) $(ulimit -Hn) $(ulimit -Ss)"


def test_the_submitters_umask_and_limits_hold_as_far_as_each_node_allows(bench):
    need_criu()
    a = bench.start("a", wrapper=["prlimit", "--nofile=4000"])
    b = bench.start("b", wrapper=["prlimit", "--nofile=3000"])
    hard_stack = resource.getrlimit(resource.RLIMIT_STACK)[1]
    spec = bench.spec(
        *("sh", "-c", f"touch made; while sleep 0.05; do {SETTINGS}; done"),
        owner=NOBODY,
        umask=0o077,
        limits=(("NOFILE", 777, -1), ("STACK", 2**22, hard_stack), ("UNHEARD_OF", 0, 0)),
        pre_stop=("sh", "-c", f"{SETTINGS} > hook"),
    )
    member = bench.member(a, spec).start()
    bench.await_progress()
    image = member.save(final=True).image
    assert set(bench.lines()) == {"0077 777 4000 4096"}
    assert (bench.folder / "hook").read_text() == "0077 777 4000 4096\n"
    for path in (bench.log, bench.folder / "made", bench.folder / "hook"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    bench.log.unlink()
    bench.member(b, spec).start(image)
    until(lambda: "0077 777 3000 4096" in bench.lines(), bench.lines)
    assert stat.S_IMODE(bench.log.stat().st_mode) == 0o600


PINNED = """
import os, sys, threading, time
def pinned():
    os.sched_setaffinity(0, {int(sys.argv[1])})
    time.sleep(1e6)
(thread := threading.Thread(target=pinned)).start()
while True:
    time.sleep(0.02)
    print([sorted(os.sched_getaffinity(each)) for each in (0, thread.native_id)])
"""


def test_a_pinned_thread_keeps_its_core_where_it_can_and_the_others_get_all(bench):
    need_criu()
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        pytest.skip("it takes two cores")
    first, second = cores
    both = bench.start("both", wrapper=["taskset", "-c", f"{first},{second}"])
    one = bench.start("one", wrapper=["taskset", "-c", str(first)])
    member = bench.member(both, bench.spec(*python(PINNED), second)).start()
    until(lambda: str([cores, [second]]) in bench.lines())
    member = member.move(one)
    bench.await_progress()
    assert bench.lines()[-1] == str([[first], [first]])
    assert any("pinned to cores" in report.remark for report in member.reports())
    member.move(both)
    bench.await_progress()
    assert bench.lines()[-1] == str([cores, [second]])


TIED = """
import itertools, os, signal, socket, subprocess, time
child = subprocess.Popen(["sh", "-c", "kill -STOP $$; echo continued"])
os.waitpid(child.pid, os.WUNTRACED)
accepted, waiting = (socket.socket(socket.AF_UNIX) for _ in range(2))
accepted.connect("service"), waiting.connect("service")
for step in itertools.count():
    print(step, flush=True); time.sleep(0.01)
    if os.path.exists("read"):
        print(accepted.recv(99), accepted.recv(99), waiting.recv(99)); time.sleep(1e6)
"""


def test_a_stopped_child_and_a_service_connection_outlast_all_that_lets_the_job_run_on(bench):
    need_criu()
    failing = "it.Upload.add_ranges = lambda *a, real=it.Upload.add_ranges: "
    failing += f"1 / 0 if os.path.exists({str(bench.folder / 'fail')!r}) else real(*a)"
    uptime = Uptime(bench.folder)
    patches = f"{uptime.patch}; {failing}"
    node = bench.start("a", env=bench.patched("images.transfer", patches))
    with socket.create_server(str(bench.folder / "service"), family=socket.AF_UNIX) as service:
        member = bench.member(node, bench.spec(*python(TIED), lease=3600))
        member.prepare()
        member.folder.renewed.write_text(repr(uptime.on(node)))
        member.activate()
        with service.accept()[0] as connection:
            connection.send(b"unread")
            bench.await_progress()
            assert member.save().image
            bench.assert_counted()
            (bench.folder / "fail").touch()
            assert member.save(final=True).failure
            (bench.folder / "fail").unlink()
            bench.assert_counted()
            uptime.outlast_every_lease()
            until(member.is_frozen)
            member.folder.renewed.write_text(repr(uptime.on(node)))
            bench.assert_counted()
            connection.send(b" still")  # It would fail if the job had lost its end.
            image = member.save(final=True).image
    moved = bench.member(node, member.spec.model_copy(update={"lease": None})).start(image)
    bench.assert_counted()
    (bench.folder / "read").touch()
    until(lambda: bench.lines()[-1] == "b'unread still' b'' b''", lambda: bench.lines()[-1])
    assert processes.is_stopped(moved.pids()[-1])


def test_a_stopped_cuda_process_is_moved_and_stays_stopped(bench):
    need_criu()
    driver = FakeDriver(bench.folder / "driver")
    node = bench.start("a", env=driver.env)
    member = bench.member(node, bench.spec(*driver.job(), gpus=1), driver.cards[:1]).start()
    bench.await_progress()
    os.kill(member.pids()[-1], signal.SIGSTOP)
    until(lambda: processes.is_stopped(member.pids()[-1]))
    assert member.save().image
    until(lambda: processes.is_stopped(member.pids()[-1]))  # Let go by ptrace, it wakes to stop.
    member = member.move(node, gpus=driver.cards[1:])
    until(lambda: processes.is_stopped(member.pids()[-1]))
    assert driver.calls() == ["Lock", "Checkpoint", "Restore", "Unlock"] * 2
    os.kill(member.pids()[-1], signal.SIGCONT)
    bench.assert_counted()


def test_tmux_moves_while_a_client_is_attached_and_then_takes_another(bench, pair):
    tmux = (program("tmux"), "-S", bench.folder / "tmux")
    pane = f"sh -c '{COUNTER[2]}' >> {bench.log}"
    script = '"$@" new -d "$0" && sleep 1000000'
    member = bench.member(pair[0], bench.spec("sh", "-c", script, pane, *tmux)).start()
    for here, there in (pair, pair[::-1]):
        bench.await_progress()
        master, terminal = os.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        client = here.host.spawn("env", "TERM=xterm", *tmux, "attach", **streams)
        until(lambda: here.run(*tmux, "list-clients"))  # noqa: B023
        assert member.save().image
        assert here.run(*tmux, "list-clients") and client.poll() is None
        member = member.move(there)
        client.wait(60)
        os.close(master), os.close(terminal)
        until(lambda: not there.run(*tmux, "list-clients"))  # noqa: B023
    bench.assert_counted()
    assert not any(it.usage.refusals for beat in bench.heartbeats for it in beat.members)


def test_a_job_whose_log_is_a_terminal_of_the_node_writes_there(bench):
    node = bench.start("a")
    hold = "import os; m, s = os.openpty(); print(os.ttyname(s)); print(os.read(m, 5))"
    with node.host.spawn(*python(hold), stdout=subprocess.PIPE, text=True) as terminal:
        spec = bench.spec("echo", "hello", log=terminal.stdout.readline().strip())
        bench.member(node, spec).start()
        assert terminal.stdout.readline() == "b'hello'\n"


RING = """
#include <errno.h>
#include <stdio.h>
#include <unistd.h>
int main(void) { return printf("%d\\n", syscall(425, 0, 0) < 0 && errno == ENOSYS) < 0; }
"""


def test_io_uring_is_hidden_from_containers_too_but_not_from_jobs_that_can_keep_it(bench):
    bundle, notify = make_bundle(bench.folder / "bundle", "ring"), bench.folder / "ring"
    subprocess.run([program("gcc"), "-xc", "-", "-o", notify], input=RING.encode(), check=True)
    install(bundle / "rootfs", notify)
    if subprocess.check_output(notify) == b"1\n":
        pytest.skip("this kernel has no io_uring")
    node = bench.start("a")
    for settings in ({}, {"io_uring": True}, {"method": "application"}):
        for spec in (bench.spec(notify, **settings), bench.spec(bundle=str(bundle), **settings)):
            bench.member(node, spec).start().await_phase(Phase.EXITED)
    assert bench.lines() == list("110000")


def test_a_declared_directory_is_made_under_the_submitters_umask(bench):
    spec = bench.spec("true", directories=(str(bench.folder / "runs/out"),), umask=0o027)
    bench.member(bench.start("a"), spec).start().await_phase(Phase.EXITED)
    assert {(bench.folder / it).stat().st_mode & 0o777 for it in ("runs", "runs/out")} == {0o750}


UNACCEPTED = """
import os, socket, time
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind("socket"), server.listen(), client.connect("socket"), client.send(b"hello")
print(flush=True)
while not os.path.exists("accept"):
    time.sleep(0.01)
accepted = server.accept()
print(flush=True)
time.sleep(600)
"""


def test_a_connection_that_is_not_yet_accepted_only_delays_a_save(bench):
    need_criu()
    member = bench.member(bench.start("a"), bench.spec(*python(UNACCEPTED))).start()
    until(bench.lines)
    failure = member.save().failure
    assert failure.kind == "passing" and f"(pid {member.pids()[1]}) has sent" in failure.message
    (bench.folder / "accept").touch()
    until(lambda: len(bench.lines()) == 2)
    assert member.save().image
