"""What a job's processes share among themselves moves with them."""

import socket
import uuid
from pathlib import Path

import pytest

from decamp.events.reports import FailureKind, Phase
from decamp.executors.linux import processes
from support.bench import until
from support.files import Obedient
from support.jobs import COUNTER
from support.owners import OWNERS, python_for_all

POOL = """
import itertools, multiprocessing, os, socket, sys, time
from multiprocessing import shared_memory

def work(name, jobs, results, lock, done):
    memory = shared_memory.SharedMemory(name)
    while True:
        step = jobs.get()
        with lock:
            memory.buf.cast("q")[0] += step
            done.value += 1
        results.put(step)

if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    memory = shared_memory.SharedMemory(sys.argv[1], create=True, size=2**23)
    memory.buf[8:] = noise = os.urandom(2**23 - 8)
    jobs, results, lock, done = spawn.Queue(), spawn.Queue(), spawn.Lock(), spawn.Value("q")
    def hire():
        spawn.Process(target=work, args=(memory.name, jobs, results, lock, done)).start()
    hire(), hire()
    door = socket.create_server(f"/dev/shm/{memory.name}.door", family=socket.AF_UNIX)
    for line in itertools.count():
        with socket.socket(socket.AF_UNIX) as visitor:  # Like a container's, no path of the host's.
            visitor.connect(f"/dev/shm/{memory.name}.door"); door.accept()[0].close()
        steps = range(line * 20, line * 20 + 20)
        for step in steps:
            jobs.put(step)
        assert sorted(results.get() for _ in steps) == list(steps)
        total = memory.buf.cast("q")[0]
        assert (done.value, total) == (steps.stop, sum(range(steps.stop)))
        if os.path.exists("hire"):  # A new worker opens the semaphores and the memory by name.
            assert bytes(memory.buf[8:]) == noise
            os.unlink("hire")
            hire()
        print(line, flush=True); time.sleep(0.005)
"""


@pytest.mark.parametrize("owner", OWNERS)
def test_spawned_workers_with_queues_and_shared_memory_lose_nothing_in_two_moves(
    bench, pair, owner
):
    a, b = pair
    (bench.folder / "job.py").write_text(POOL)
    name = f"decamp-test-{uuid.uuid4().hex}"
    spec = bench.spec(python_for_all(), "job.py", name, owner=owner)
    member = bench.member(a, spec).start()
    bench.await_progress()
    assert not Path("/dev/shm", name).exists()
    assert member.save().failure is None
    image = member.save(final=True).image
    abandoned = bench.member(a, spec)
    assert abandoned.prepare(image).failure is None
    abandoned.stop()
    member = bench.member(b, spec).start(image)
    bench.await_progress()
    member = member.move(a)
    bench.folder.chmod(0o777)
    (bench.folder / "hire").touch()

    def sharers():
        return sum(name.encode() in processes.read(pid, "maps") for pid in member.pids())

    until(lambda: sharers() == 4, bench.lines)
    bench.assert_counted()


def test_a_job_that_works_in_the_hosts_shared_memory_or_names_it_keeps_it(bench, pair):
    a, b = pair
    folder = Path("/dev/shm", f"decamp-test-{uuid.uuid4().hex}")
    for node in pair:
        node.path(folder).mkdir()
    member = bench.member(a, bench.spec(*COUNTER, cwd=str(folder))).start().move(b)
    bench.assert_counted()
    b.path(folder / "finish").touch()
    member.await_phase(Phase.EXITED)
    reader = bench.member(b, bench.spec("test", "-e", folder / "finish")).start()
    assert reader.await_phase(Phase.EXITED).exit_code == 0


TALKING = """
import itertools, os, socket, sys, threading, time
def connected(listen, reach):
    server = socket.create_server((listen, 0), family=socket.AF_INET6 if ":" in listen else
                                  socket.AF_INET, dualstack_ipv6=":" in listen)
    return socket.create_connection((reach, server.getsockname()[1])), server.accept()[0], server
def flood(sock):
    for number in itertools.count():
        sock.sendall(number.to_bytes(8, "big") * 8192)
out, into, server = connected("::" if socket.has_dualstack_ipv6() else "127.0.0.1", "127.0.0.1")
out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
if not os.fork():
    threading.Thread(target=flood, args=(out,)).start()
    while data := out.recv(8):
        pass
half, other_half, _ = connected("127.0.0.1", "127.0.0.1")
half.sendall(b"question"); half.shutdown(socket.SHUT_WR)
gone, left, _ = connected("127.0.0.1", "127.0.0.1")
gone.sendall(b"last words"); gone.close()
done, reader, _ = connected("127.0.0.1", "127.0.0.1")
reader.shutdown(socket.SHUT_WR); done.sendall(b"all said"); done.close()
outside = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
stream = into.makefile("rb")
for step in itertools.count():
    assert stream.read(65536) == step.to_bytes(8, "big") * 8192
    into.sendall(b"thanks")
    print(step, flush=True); time.sleep(0.002)
    if os.path.exists("finish"):
        break
assert out.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
assert other_half.makefile().read() == "question"
other_half.sendall(b"answer")
assert half.recv(6) == b"answer"
assert left.makefile().read() == "last words"
assert reader.makefile().read() == "all said"
try:
    assert outside.recv(1) == b""
except OSError:
    pass
sys.exit(7)
"""


@pytest.mark.parametrize("owner", OWNERS)
def test_connections_within_a_job_keep_every_byte_and_the_others_are_closed(bench, pair, owner):
    a, b = pair
    with socket.create_server(("127.0.0.1", 0)) as outside:
        port = outside.getsockname()[1]
        spec = bench.spec(python_for_all(), "-c", TALKING, port, owner=owner)
        member = bench.member(a, spec).start()
        bench.await_progress()
        assert member.save().failure is None
        for node in (b, a):
            bench.await_progress()
            member = member.move(node)
        bench.await_progress(200)  # More than both buffers held.
        bench.assert_counted()
        (bench.folder / "finish").touch()
        assert member.await_phase(Phase.EXITED).exit_code == 7, bench.lines()[-9:]


ECHOING = """
import itertools, os, socket, time
with socket.create_server(("127.0.0.1", 0)) as server:
    out, into = socket.create_connection(server.getsockname()), server.accept()[0]
for step in itertools.count():
    out.sendall(b"%8d" % step)
    print(int(into.recv(8, socket.MSG_WAITALL)), flush=True); time.sleep(0.01)
"""


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_killed_copys_port_is_taken_back_at_once_and_another_programs_is_named(bench, pair, host):
    a, b = pair
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    job = Obedient(a)
    job.do(f"""
import socket
server = socket.socket({family}); server.bind(({host!r}, 0)); server.listen()
client = socket.create_connection(server.getsockname()[:2]); served = server.accept()[0]
Path("port").write_text(str(server.getsockname()[1]))
""")
    image, port = job.save(), int((bench.folder / "port").read_text())
    job.do("served.close(); client.close()")
    a.crash()
    job.restore(b, image)
    job.do("client.send(b'!'); assert served.recv(1) == b'!'")
    image = job.save(final=True)
    job.restore(b, image)
    job.do("served.setsockopt(1, socket.SO_LINGER, bytes([1, *[0] * 7])); served.close()")
    job.member.stop()
    with socket.create_server((host, port), family=family):
        failure = job.prepare(b, image).failure
    assert (failure.code, failure.kind) == ("port_busy", FailureKind.TRANSIENT)
    assert f"port {port}" in failure.message


def test_a_replica_beside_its_original_has_its_own_log_connections_and_directory(bench, pair):
    a, b = pair
    (work := bench.folder / "work").mkdir()
    script = f'import os; os.mkdir("made"); notes = open("made/notes", "w")\n{ECHOING}'
    script += "    notes.seek(0); notes.write(str(step)); notes.flush()"
    place = {"cwd": str(work), "directories": (str(work),)}
    spec = bench.spec(python_for_all(), "-c", script, **place)
    original = bench.member(a, spec).start()
    bench.await_progress()
    image = original.save().image
    (work / "later").write_text("the original's")

    log = work / "replica.log"
    replica = bench.member(b, spec.model_copy(update={"log": str(log)}), job="j2").start(image)
    until(log.read_text)
    bench.member(a, replica.spec, job="j2").start(replica.save(final=True).image)
    before = len(log.read_text().split())
    until(lambda: len(log.read_text().split()) > before + 3)
    steps = list(map(int, log.read_text().split("\n")[:-1]))
    assert steps[0] > 0 and steps == list(range(steps[0], steps[-1] + 1))
    bench.assert_counted()
    assert (work / "later").read_text() == "the original's"
    (own,) = bench.folder.glob(".work.decamp/replica-j2-0")
    assert int((own / "made/notes").read_text()) >= steps[-2] and not (own / "later").exists()
