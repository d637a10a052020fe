"""What counts as idle, and what a job holds, read from real processes without an executor."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from decamp.events.model import JobSpec, Server
from decamp.events.reports import Phase
from decamp.executors.agent import activity
from decamp.executors.agent.activity import ActivityWatch
from decamp.executors.linux import inventory, processes
from decamp.executors.linux.held_memory import HeldMemory
from decamp.executors.linux.socket_table import SocketTables
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.state.member_dir import MemberFolder
from support.bench import ME, until

MIB = 2**20
PROGRAM = """
import os, socket, sys, time
def compute():
    end = time.process_time() + 0.2
    while time.process_time() < end: pass
def connect(address):
    sock = socket.socket()
    sock.connect(address)
    return sock
def serve():
    client = server.accept()[0]
    client.sendall(client.recv(99))
    return client
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1])
for line in sys.stdin:
    exec(line)
    print()
"""
REQUEST = b"GET /health HTTP/1.0\r\n\r\n"


class Job:
    """A process that does what it is told, and the watch on it."""

    def __init__(self, folder, process):
        self.process = process
        self.port = int(process.stdout.readline())
        self.spec = JobSpec(name="job", command=("true",), owner=ME)
        self.folder = MemberFolder(folder / "j1-1-0")
        self.folder.create()
        self.record(Phase.RUNNING, 1)
        self.watch = ActivityWatch(self.folder)

    def record(self, phase, answered):
        status = MemberStatus(phase=phase, answered=answered)
        self.folder.record.write_text(status.model_dump_json())

    def do(self, statement):
        print(statement, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "\n"

    def pids(self):
        return processes.family(self.process.pid)

    def idle_time(self, *gpus):
        return self.watch.look(self.spec, self.pids(), SocketTables(), gpus)

    def ask(self):
        client = socket.create_connection(("127.0.0.1", self.port))
        client.sendall(REQUEST)
        return client


@pytest.fixture
def job(tmp_path, monkeypatch):
    # The watch sees a millisecond pass with each look, however slow the machine is.
    clock = (step / 1000 for step in range(10**9))
    monkeypatch.setattr(activity, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-Suc", PROGRAM]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            job = Job(tmp_path, process)
            with contextlib.closing(job.watch):
                assert job.idle_time() == 0 < job.idle_time() < job.idle_time()
                yield job
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "work",
    [
        "compute()",
        "os.wait() if os.fork() else (compute(), os._exit(0))",
        "open('/dev/zero', 'rb').read(2**20)",
        "os.system('head -c 1M /dev/zero >/dev/null')",
    ],
)
def test_work_resets_the_idle_time_even_in_a_child_that_has_ended(job, work):
    job.do(work)
    assert job.idle_time() == 0 < job.idle_time()


def test_a_request_counts_although_its_connection_has_come_and_gone(job):
    with job.ask():
        job.do("serve().close()")
    until(lambda: job.idle_time() == 0)


def test_a_request_counts_on_a_connection_that_stays_open_but_a_ping_does_not(job):
    with job.ask() as client:
        job.do("client = serve()")
        assert job.idle_time() == 0 < job.idle_time()
        client.sendall(b"ping")
        job.do("client.sendall(client.recv(99))")
        assert job.idle_time() > 0
        client.sendall(2 * REQUEST)
        job.do("client.recv(99)")
        assert job.idle_time() == 0


def test_a_download_counts(job):
    with socket.create_server(("127.0.0.1", 0)) as site:
        job.do(f"download = connect({site.getsockname()})")
        with site.accept()[0] as connection:
            for _ in range(2):
                connection.sendall(bytes(1000))
                job.do("download.recv(1000)")
                assert job.idle_time() == 0 < job.idle_time()


def test_talk_within_the_job_or_among_its_neighbours_does_not_count(job):
    before = job.idle_time()
    job.do("own = connect(server.getsockname()); own.send(bytes(99)); c = serve()")
    with socket.create_server(("127.0.0.1", 0)) as neighbour:
        for _ in range(500):
            with socket.create_connection(neighbour.getsockname()) as client:
                client.sendall(REQUEST)
                neighbour.accept()[0].close()
    socket.create_connection(("127.0.0.1", job.port)).close()  # As a balancer's TCP check does.
    job.do("server.accept()[0].close()")
    assert job.idle_time() > before


def test_a_gpu_that_is_busy_or_cannot_be_read_is_not_idle(job):
    assert job.idle_time([0, 0], [0]) > 0
    assert job.idle_time([0, 0], [0, 3, 0]) == 0 < job.idle_time([0], [0])
    assert job.idle_time([0], []) == 0


def test_a_burst_on_the_gpu_between_heartbeats_is_seen(monkeypatch):
    def sample(seconds, percent):
        return SimpleNamespace(
            timeStamp=seconds * 10**6, sampleValue=SimpleNamespace(uiVal=percent)
        )

    def present(card):
        if card:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=0)

    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda card: f"GPU-{card}",
        "nvmlDeviceGetSamples": lambda *_: (1, [sample(9, 100), sample(11, 40), sample(12, 0)]),
        "nvmlDeviceGetUtilizationRates": present,
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    assert inventory.gpu_utilization(since=10) == {"GPU-0": [40, 0, 0]}


def test_work_during_a_save_stops_the_count_and_a_request_resets_it(job):
    before = job.idle_time()
    job.do("compute()")
    job.record(Phase.RUNNING, 2)
    assert job.idle_time([80]) == before < job.idle_time()
    job.record(Phase.SAVING, 2)
    with job.ask():
        job.do("client = serve()")
        assert job.idle_time() == 0


def test_a_frozen_job_is_not_idle(job):
    job.process.send_signal(signal.SIGSTOP)
    processes.await_still(job.process.pid, time.monotonic() + 60)
    assert job.idle_time() == 0


def test_a_server_is_idle_only_if_a_request_could_wake_it(job):
    def idle_time(port, **fields):
        job.spec = job.spec.model_copy(update={"server": Server(port=port), **fields})
        return job.idle_time()

    assert idle_time(job.port) > 0
    assert idle_time(job.port + 1) == 0
    assert idle_time(job.port, addresses=("203.0.113.9/24",)) == 0


def test_memory_counts_shared_pages_once_and_no_page_cache(job, tmp_path):
    def settles_at(mib):
        until(lambda: abs(memory.read(job.pids()) - base - mib * MIB) < 12 * MIB, mib)

    memory = HeldMemory()
    base = memory.read(job.pids())
    (tmp_path / "data").write_bytes(bytes(32 * MIB))
    job.do(f"import mmap; file = open('{tmp_path}/data'); m = mmap.mmap(file.fileno(), 0, 1, 1)")
    job.do("m[::4096]; weights = bytearray(b'w') * (64 * 2**20)")
    settles_at(64)
    job.do("[os.fork() or time.sleep(999) for _ in range(3)]")
    settles_at(64)
    job.do("weights[::4096] = bytes(64 * 256)")  # The workers still share the old pages.
    settles_at(128)
