"""The real driver, where there is a GPU and PyTorch."""

import importlib.util
import os
import sys

import pytest

from decamp.events.reports import Phase
from decamp.executors.linux import inventory
from support.bench import until
from support.drills import drill
from support.jobs import python
from support.owners import OWNERS, python_for_all
from support.programs import need_criu

TRAINING = """
import hashlib, itertools, os, time, torch
torch.manual_seed(0)
ballast = torch.randn(2**29, device="cuda")
weights = torch.randn(256, 256, device="cuda")
print(0, hashlib.sha256(ballast.cpu().numpy()).hexdigest())
for step in itertools.count(1):
    weights = torch.tanh(weights @ torch.randn_like(weights) / 8)
    whole = hashlib.sha256(ballast.cpu().numpy()).hexdigest() if os.path.exists("finish") else ""
    os.write(1, f"{step} {weights.sum().item().hex()} {whole}\\n".encode())
    if whole:
        time.sleep(600)
    time.sleep(0.01)
"""

# Each job checks its own results. The workers read a tensor that their parent has pinned.
WORKERS = """
import itertools, subprocess, sys, torch
data = torch.arange(4096.0).pin_memory()
helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, close_fds=False)
loaders = [
    torch.utils.data.DataLoader(data, 64, num_workers=2, pin_memory=True, persistent_workers=kept)
    for kept in (True, False)
]
for step, loader in enumerate(itertools.cycle(loaders)):
    assert sum(batch.cuda().sum().item() for batch in loader) == 4096 * 4095 / 2
    if step % 20 == 0:
        child = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
        subprocess.run([sys.executable, "-Sc", child], check=True, close_fds=False)
    print(step, flush=True)
"""

# The driver's lock does not hold up these queries.
POLLING = """
import itertools, threading, time, torch
total, stream, event = torch.zeros(1).cuda(), torch.cuda.current_stream(), torch.cuda.Event()
def poll():
    while True:
        stream.query(), event.query(), time.sleep(0.001)
threading.Thread(target=poll, daemon=True).start()
for step in itertools.count():
    assert total.item() == step
    total += 1
    event.record()
    print(step, flush=True)
    time.sleep(0.01)
"""

RANK = """
import itertools, os, time, torch, torch.distributed as distributed
os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
distributed.init_process_group("nccl")
for step in itertools.count():
    both = torch.tensor([1.0, os.path.exists("finish")], device="cuda")
    distributed.all_reduce(both)
    assert both[0] == distributed.get_world_size()
    if both[1]:
        break
    if not distributed.get_rank():
        print(step, flush=True)
    time.sleep(0.01)
distributed.destroy_process_group()
"""


@pytest.fixture
def cards():
    cards = [gpu.uuid for gpu in inventory.read_gpus()[1]][:1]
    if not cards or not importlib.util.find_spec("torch"):
        pytest.skip("this needs an NVIDIA GPU and PyTorch")
    need_criu()
    return cards


def quietly(bench, *command):
    """Only standard output goes to the log, whose lines are counted."""
    words = ("sh", "-c", 'exec "$@" 2>>errors.log', "-", *command)
    return bench.spec(*words, gpus=1, env=dict(os.environ))


def torchrun(ranks):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--no-python", "--standalone")
    return (*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *python(RANK))


COMMANDS = {"workers": python(WORKERS), "polling": python(POLLING), "one-rank": torchrun(1)}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_an_everyday_job_moves_with_no_flag(bench, cards, command):
    a, b = bench.start("a", "b")
    member = bench.member(a, quietly(bench, *command), cards).start()
    bench.await_progress()
    assert member.save().failure is None
    for node in (b, a):
        bench.await_progress()
        member = member.move(node)
    bench.await_progress(21)
    bench.assert_counted()
    assert member.stop().phase is Phase.STOPPED


def test_two_nccl_ranks_on_one_gpu_are_never_suspended(bench, cards):
    member = bench.member(bench.start("a"), quietly(bench, *torchrun(2)), cards).start()
    bench.await_progress()
    # No save is asked for until it is certain to be refused.
    until(lambda: bench.heartbeats[-1].members[0].usage.refusal_codes == ("nccl_shared_card",))
    for final in (False, True):
        assert member.save(final=final).failure.code == "nccl_shared_card"
    bench.assert_counted()
    (bench.folder / "finish").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 0


@pytest.mark.parametrize("owner", OWNERS)
def test_a_pytorch_job_is_drilled_moves_twice_and_computes_what_it_would_have(bench, cards, owner):
    if owner.uid and python_for_all() != sys.executable:
        pytest.skip("other users cannot run the Python that has PyTorch")
    a, b = bench.start("a", "b")
    spec = bench.spec(*python(TRAINING), gpus=1, env=dict(os.environ), owner=owner)
    member = bench.member(a, spec, cards).start()
    bench.await_progress(20)
    checkpoint = member.save()
    assert checkpoint.failure is None
    assert checkpoint.image.origin.gpu_bytes > 2**31
    assert drill(b, spec, checkpoint.image) == {}
    for node in (b, a):
        bench.await_progress(20)
        member = member.move(node)
    bench.assert_counted()
    (bench.folder / "finish").touch()
    until(lambda: len(bench.lines()[-1].split()) == 3)
    assert member.stop().phase is Phase.STOPPED
    assert not member.folder.read_record().restored_on_gpu
    moved = [line.split() for line in bench.lines()]
    assert moved[-1][2] == moved[0][1]

    bench.log.unlink()
    (bench.folder / "finish").unlink()
    bench.member(b, spec, cards).start()
    bench.await_progress(len(moved))
    assert [each[:2] for each in moved] == [line.split() for line in bench.lines()[: len(moved)]]
