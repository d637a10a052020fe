"""The real driver, where there is a card and PyTorch."""

import importlib.util
import os
import sys

import pytest

from decamp.events.reports import Phase
from decamp.executors import inventory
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


@pytest.mark.parametrize("owner", OWNERS)
def test_a_pytorch_job_is_drilled_moves_twice_and_computes_what_it_would_have(bench, owner):
    cards = [gpu.uuid for gpu in inventory.read_gpus()[1]][:1]
    if not cards or not importlib.util.find_spec("torch"):
        pytest.skip("this needs an NVIDIA GPU and PyTorch")
    need_criu()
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
