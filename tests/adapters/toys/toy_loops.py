"""Loops with 8 batches in an epoch and 24 in all, which step after every other."""

import os

import torch
from accelerate import Accelerator
from tools import *  # noqa: F403
from tools import at_step, layers, rank, samples, shard, tell_weights

from decamp.adapters import resumable, training

training.VOTE_EVERY = 0


def make_loader():
    data = samples(16 * int(os.environ.get("WORLD_SIZE", 1)))
    grouped = "RANK" in os.environ and torch.distributed.is_initialized()
    sampler = torch.utils.data.DistributedSampler(data) if grouped else None
    return torch.utils.data.DataLoader(data, 2, shuffle=not grouped, sampler=sampler)


def plain(actions=None, wrap=None):
    model = layers()
    if wrap:
        torch.distributed.init_process_group("gloo")
        model = shard(model) if wrap == "fsdp" else torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank())
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _, batch in resumable(make_loader(), model, optimizer, scheduler, epochs=3):
        (model(batch) - batch).square().mean().backward()
        plain.pending = not getattr(plain, "pending", False)
        if not plain.pending:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        at_step(scheduler.last_epoch + plain.pending / 2, actions or {})
    tell_weights(model)


def accelerated(actions=None):
    loader, model = make_loader(), layers()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    for _, batch in resumable(loader, accelerator, epochs=3):
        with accelerator.accumulate(model):
            accelerator.backward((model(batch) - batch).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        steps = scheduler.scheduler.last_epoch // accelerator.num_processes
        at_step(steps + (not accelerator.sync_gradients) / 2, actions or {})
    tell_weights(model)
