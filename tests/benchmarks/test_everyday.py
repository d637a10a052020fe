"""The workloads of `benchmarks/everyday.py` that a CPU can run, and its guard for the other."""

import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from support.fake_driver import FakeDriver
from support.fleet import Fleet
from support.programs import missing, need_criu, program

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NEEDS = {
    "workers": ["torch"],
    "trainer": ["torch", "transformers", "accelerate", "tensorboard"],
    "lightning": ["torch", "lightning"],
    "compile": ["torch"],
    "torchrun": ["torch"],
    "jax": ["jax"],
}

_RANK = """
import ctypes, os, signal, socket
from common import STEPS, end_step
is_first = os.fork()
communicator = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
communicator.bind(f"\\0{os.environ['SOCKET']}-{os.urandom(8).hex()}")
cuda = ctypes.CDLL(os.environ["DRIVER"])
cuda.fakeAllocate(ctypes.c_uint64(1))
for step in range(STEPS):
    end_step(step, cuda.fakeCompute()) if is_first else signal.pause()
"""


@pytest.mark.timeout(700)
@pytest.mark.parametrize("workload", NEEDS)
def test_a_program_is_unchanged_by_a_recovery_and_two_reclaims(workload, tmp_path):
    need_criu()
    program("nats-server")
    if workload == "compile":
        program("g++")
    for module in NEEDS[workload]:
        if not importlib.util.find_spec(module):
            missing(f"{module} is not installed")
    options = ["--device=cpu", "--timeout=600", f"--out={tmp_path}"]
    code = subprocess.call([sys.executable, BENCHMARKS / "everyday.py", workload, *options])
    assert code == 0, (tmp_path / f"{workload}.txt").read_text()


@pytest.mark.parametrize("recognised", [True, False])
def test_two_ranks_meet_a_timer_and_a_reclaim_only_once_refused(recognised, tmp_path, monkeypatch):
    need_criu()
    monkeypatch.syspath_prepend(BENCHMARKS)
    scenarios = importlib.import_module("scenarios")
    driver = FakeDriver(tmp_path / "driver", cards=1)
    name = "/tmp/nccl-socket-1" if recognised else "/tmp/unknown"
    env = {"DRIVER": str(driver.library), "SOCKET": name}
    workload = scenarios.Workload('"$0" rank.py', {}, env, movable=False)
    job = scenarios.Job(tmp_path / "job", workload, sys.executable, "cuda")
    (job.folder / "rank.py").write_text(_RANK)
    with Fleet(tmp_path, **driver.env) as fleet:
        fleet.start("a", "b", rules=scenarios.NO_RULES)
        of_self_tests = driver.calls()
        job.submit(fleet, gpus=1)
        if recognised:
            assert scenarios.leave_untouched(job) == job.steps()
        else:
            monkeypatch.setattr(scenarios, "TWO_HEARTBEATS", 2)
            with pytest.raises(AssertionError, match="show the refusal"):
                scenarios.leave_untouched(job)
    assert driver.calls() == of_self_tests
