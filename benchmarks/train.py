"""A deterministic PyTorch training job that knows nothing of decamp.

It prints `step N TIME` as it goes, and at the end its loss and a hash of its weights. Under
torchrun its ranks share one device, and sum their gradients over gloo.
"""

import argparse
import hashlib
import os
import time
from collections.abc import Iterable

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import torch

WIDTH = 2048
BYTES_PER_WEIGHT = 16  # The weight, its gradient and Adam's two moments.


class Samples(torch.utils.data.Dataset):
    """Each depends on how many its worker has drawn before, so a worker cannot be started anew."""

    def __getitem__(self, _: int) -> torch.Tensor:
        return torch.randn(WIDTH, device="cpu")


def batches(steps: int, workers: int, device: str) -> Iterable[torch.Tensor]:
    return torch.utils.data.DataLoader(
        Samples(),
        64,
        sampler=range(64 * steps),
        num_workers=workers,
        pin_memory=bool(workers) and device == "cuda",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    rank = int(os.environ.get("RANK", 0))
    if distributed := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")

    depth = 1 + int(options.gib * 2**30 / BYTES_PER_WEIGHT / WIDTH**2)
    layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth))
    layers.to(options.device)
    torch.manual_seed(rank)
    optimizer = torch.optim.Adam(layers.parameters(), lr=1e-5)
    loader = batches(options.steps, options.workers, options.device)
    for step, samples in enumerate(loader, start=1):
        batch = hidden = samples.to(options.device)
        for layer in layers:
            hidden = hidden + torch.tanh(layer(hidden)) / depth
        loss = (hidden - batch.roll(1, dims=1)).square().mean()
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        for tensor in layers.parameters() if distributed else ():
            torch.distributed.all_reduce(tensor.grad)
        optimizer.step()
        if rank == 0:
            print("step", step, time.time(), flush=True)
        time.sleep(0.02)
    if distributed:
        torch.distributed.destroy_process_group()
    if rank:
        return

    weights = hashlib.sha256()
    for tensor in layers.parameters():
        weights.update(bytes(tensor.detach().cpu().numpy()))
    held = torch.cuda.memory_allocated() if options.device == "cuda" else 0
    print("held", held)
    print("result", loss.item().hex(), weights.hexdigest(), flush=True)


if __name__ == "__main__":
    main()
