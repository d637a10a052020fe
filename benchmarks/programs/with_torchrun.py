"""Data-parallel training under torchrun, over NCCL on a GPU and over gloo otherwise."""

import os

import torch
from common import BATCH, STEPS, WIDTH, end_step
from torch_common import DEVICE, make_model, print_weights, train_step

rank = int(os.environ["RANK"])
if int(os.environ["WORLD_SIZE"]) > 1:
    # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
if DEVICE == "cuda":
    torch.cuda.set_device(0)
torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
model = torch.nn.parallel.DistributedDataParallel(make_model().to(DEVICE))
optimizer = torch.optim.Adam(model.parameters())
torch.manual_seed(rank)
for step in range(STEPS):
    loss = train_step(model, optimizer, torch.randn(BATCH, WIDTH, device=DEVICE))
    if rank == 0:
        end_step(step, loss)
if rank == 0:
    print_weights(model)
torch.distributed.destroy_process_group()
