"""What the tests' scripts use to play their part."""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # Optimizers would import it in each process.
from _decamp.adapters import training

training.VOTE_EVERY = 0


def ask():
    """Do as the executor does, at a step that the test chooses."""
    with contextlib.suppress(FileExistsError):
        Path(os.environ["DECAMP_ASKED"]).touch(exist_ok=False)


def rank():
    return int(os.environ.get("RANK", 0))


def tell(name, value):
    if rank() == 0:
        sys.stdout.write(f"\nTOLD {json.dumps([name, value])}\n")


def tell_report():
    file = Path(os.environ["DECAMP_ASKED"]).with_name("adapters") / str(os.getpid())
    tell("report", json.loads(file.read_text()))


def tell_weights(model):
    whole = (it.full_tensor() if hasattr(it, "full_tensor") else it for it in model.parameters())
    data = b"".join(each.detach().numpy().tobytes() for each in whole)
    tell("weights", hashlib.sha256(data).hexdigest())


def at_step(step, actions):
    tell("step", step)
    actions.get(step, bool)()


def fail(*_, **__):
    raise OSError(28, "No space left on device")


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Dropout(0.2), torch.nn.Linear(7, 4))


def samples(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
