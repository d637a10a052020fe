"""A plain loop with FSDP2. decamp needs the two lines that name `resumable`, and as many for DDP.

decamp run --name fsdp --gpus 2 -- torchrun --standalone --nproc-per-node 2 with_fsdp.py
"""

import argparse
import os

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from decamp.adapters import resumable

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
steps = parser.parse_args().steps

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = distributed.init_device_mesh(device, (distributed.get_world_size(),))
torch.manual_seed(0)
model = fully_shard(torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 64)), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
torch.manual_seed(distributed.get_rank())

for step in resumable(range(steps), model, optimizer, scheduler):
    batch = torch.randn(32, 64, device=device)
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    if distributed.get_rank() == 0:
        print("step", step + 1, loss.item(), flush=True)
distributed.destroy_process_group()
