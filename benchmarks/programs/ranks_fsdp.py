"""A plain loop whose model and optimizer FSDP2 shards, with the two lines that it needs."""

from gated import RANK, RANKS, end_step  # isort: skip

import os

import torch
from common import BATCH, STEPS, WIDTH, print_result
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_common import DEVICE, make_model, train_step

if "DECAMP_JOB" in os.environ:
    from decamp.adapters import resumable
else:  # The run to compare with has no part of decamp.

    def resumable(steps, *_):
        return steps


model = fully_shard(make_model(), mesh=init_device_mesh(DEVICE, (RANKS,)))
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(RANK)
for step in resumable(range(STEPS), model, optimizer):
    train_step(model, optimizer, torch.randn(BATCH, WIDTH, device=DEVICE))
    end_step(step + 1)
weights = [each.full_tensor().detach().cpu().numpy().tobytes() for each in model.parameters()]
if RANK == 0:
    print_result(DEVICE, weights)
torch.distributed.destroy_process_group()
