"""CUDA jobs move between pods' containers: on the real driver if there is one, and on the fake."""

import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from decamp.events.reports import Phase
from decamp.executors.cuda import checkpoint
from decamp.executors.isolation import nvidia
from decamp.executors.linux import cgroup, inventory
from decamp.executors.pods.launcher import INTERRUPTED
from decamp.executors.pods.memory_limit import MemoryLimit
from support.bench import until
from support.fake_driver import CARD_MEMORY, CUDA_CALLS, FakeDriver
from support.pod_shims import Shims

MIB = 2**20
LIBRARIES = Path("/opt/driver")

# Each defines `compute`, whose result depends on every step so far, and `held`.
PYTORCH = """
import torch
torch.manual_seed(0)
ballast = torch.randn(2**30, device="cuda")
weights = torch.randn(256, 256, device="cuda")
def compute():
    weights.copy_(torch.tanh(weights @ torch.randn_like(weights) / 8))
    return weights.cpu().numpy()
def held():
    return (each.cpu().numpy() for each in ballast.split(2**24))
"""
FAKE = f"""{CUDA_CALLS}
import hashlib, mmap, os
driver.fakeAllocate(ctypes.c_uint64(80 * MIB))
start()
shared = mmap.mmap(-1, MIB)  # The real driver has such mappings too.
ballast, state = allocate(MIB), allocate(32)
write(ballast, os.urandom(MIB))
write(state, bytes(32))
def compute():
    write(state, hashlib.sha256(read(state, 32)).digest())
    return read(state, 32)
def held():
    return [read(ballast, MIB)]
"""
LOOP = """
import hashlib, itertools, os, time
def digest(parts):
    whole = hashlib.sha256()
    for part in parts:
        whole.update(part)
    return whole.hexdigest()
def say(*words):
    os.write(1, " ".join(map(str, ("job", *words))).encode() + b"\\n")
say("held", digest(held()))
for step in itertools.count():
    say(step, digest([compute()]))
    if os.path.exists("/scratch/finish"):
        say("held", digest(held()))
        time.sleep(600)
    time.sleep(0.01)
"""


@dataclass
class Node:
    """A node with a driver, and a job that holds more on its GPU than its pod's memory limit."""

    pods: object
    shims: Shims
    devices: dict[str, dict]
    """For each GPU's UUID, the devices of a container that has it."""
    command: tuple
    limit: int
    binds: list
    env: dict
    driver: FakeDriver | None = None

    def run(self, turn, **settings):
        """Start a pod, on the next GPU if there is another."""
        gpu = list(self.devices)[turn % len(self.devices)]
        found = nvidia.files().values()
        searched = filter(None, (str(LIBRARIES), os.environ.get("LD_LIBRARY_PATH")))
        pod = self.pods.run(
            *self.command,
            devices=self.devices[gpu],
            libraries={LIBRARIES / each.name: each for each in found},
            binds=self.binds,
            memory=self.limit,
            env=self.env | {"LD_LIBRARY_PATH": ":".join(searched)},
            **settings,
        )
        return pod, (gpu,)

    def start(self, turn, image=None):
        pod, gpus = self.run(turn)
        member = self.shims.member(pod, gpus=gpus).start(image)
        await_steps(pod, 5)
        return pod, member


@pytest.fixture
def fake(pods, tmp_path, monkeypatch):
    driver = FakeDriver(tmp_path / "driver")
    driver.stage_in_host_memory()
    driver.library.symlink_to(driver.library.rename(driver.folder / "libcuda.so.580.1.1"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver.folder))
    devices = {
        gpu: dict.fromkeys(("/dev/nvidiactl", f"/dev/nvidia{minor}"), "/dev/zero")
        for minor, gpu in enumerate(reversed(driver.cards))
    }
    command, env = ("python3", "-Sc", FAKE + LOOP), {"CUDA_VISIBLE_DEVICES": "0"}
    with Shims(tmp_path, driver.wrapper()) as shims:
        yield Node(pods, shims, devices, command, 64 * MIB, [driver.folder], env, driver)


@pytest.fixture
def real(request, tmp_path):
    gpus, torch = inventory.read_gpus()[1], importlib.util.find_spec("torch")
    if not (gpus and torch):
        pytest.skip("this needs an NVIDIA GPU and PyTorch")
    checkpoint.make_devices()
    cards = {f"nvidia{gpu.minor}" for gpu in gpus}
    common = [each for each in nvidia.devices() if each.name not in cards]
    devices = {
        gpu.uuid: {str(each): each for each in (*common, f"/dev/nvidia{gpu.minor}")}
        for gpu in gpus[:2]
    }
    packages = Path(torch.origin).parents[1]
    folders = {Path(sys.prefix), Path(sys.base_prefix), packages}
    binds = sorted(each for each in folders if not each.is_relative_to("/usr"))
    command = (sys.executable, "-c", PYTORCH + LOOP)
    env = {"HOME": "/home", "USER": "job", "PYTHONPATH": str(packages)}
    pods = request.getfixturevalue("pods")
    with Shims(tmp_path) as shims:
        yield Node(pods, shims, devices, command, 3072 * MIB, binds, env)


def said(*pods):
    lines = (line.split() for pod in pods for line in pod.lines())
    return [words[1:] for words in lines if words[:1] == ["job"]]


def await_lines(pod, condition):
    def holds():
        assert pod.process.poll() is None and pod.pids(), pod.lines()[-30:]
        return condition(said(pod))

    until(holds, lambda: pod.lines()[-30:], patience=120)


def await_steps(pod, count):
    goal = len(said(pod)) + count
    await_lines(pod, lambda lines: len(lines) >= goal)


@pytest.mark.parametrize("driver", ["fake", "real"])
def test_a_cuda_job_moves_twice_and_computes_what_it_would_have(request, driver):
    node = request.getfixturevalue(driver)
    pod, member = node.start(0)
    assert member.save().origin.gpu_bytes > node.limit
    await_steps(pod, 5)
    used = [pod]
    for turn in (1, 2):
        image = member.save(final=True)
        assert (member.await_end().phase, pod.pids()) == (Phase.SAVED, [])
        pod.stop()
        assert pod.exit_code() == INTERRUPTED
        pod, member = node.start(turn, image)
        used.append(pod)
        assert member.status.restored_on_gpu
        until(lambda pod=pod: pod.memory_limit() == node.limit, member.story)
    (pod.scratch / "finish").touch()
    await_lines(pod, lambda lines: lines[-1][0] == "held")
    stopped = member.stop()
    assert (stopped.phase, stopped.restored_on_gpu) == (Phase.STOPPED, False), member.story()
    first, *steps, last = said(*used)
    assert first == last

    alone, _ = node.run(0, start="unprotected")
    until(lambda: said(alone), alone.lines)
    await_lines(alone, lambda lines: len(lines) > len(steps))
    assert steps == said(alone)[1 : 1 + len(steps)]
    print(f"{len(steps)} steps in {len(used)} containers are those of a job that was left alone")


@pytest.mark.parametrize("unseen", ["growth", "process"])
def test_there_is_room_for_gpu_memory_that_the_first_check_did_not_see(fake, unseen):
    _, member = fake.start(0)
    if unseen == "growth":
        fake.driver.grow_before_lock(80 * MIB)
    else:
        fake.driver.hide_processes()
        fake.driver.set_free(CARD_MEMORY - 80 * MIB)
    fake.start(1, member.save(final=True))


def test_under_cgroup_v2_no_limit_is_put_back_that_would_kill_the_job(tmp_path, monkeypatch):
    (folder := tmp_path / "pod-u1").mkdir()
    monkeypatch.setattr(cgroup, "of", lambda _: [folder])
    files = {"max": 10 * MIB, "high": 9 * MIB, "current": 30 * MIB, "stat": "inactive_file 0"}
    for name, value in files.items():
        (folder / f"memory.{name}").write_text(f"{value}\n")
    limit = MemoryLimit(SimpleNamespace(pid=1, pod="pod-u1"), tmp_path / "record")

    def limits():
        return [int((folder / f"memory.{name}").read_text()) // MIB for name in ("max", "high")]

    limit.raise_by(40 * MIB)
    limit.put_back()
    assert limits() == [50, 49]
    (folder / "memory.stat").write_text(f"inactive_file {25 * MIB}\n")
    limit.put_back()
    assert limits() == [10, 9]
