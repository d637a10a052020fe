"""Trains with dropout on random data, and appends to a file. It saves nothing itself.

With a number, it makes that many steps as fast as it can, and tells no one.
"""

import hashlib
import sys
from pathlib import Path

import torch
import witness

torch.set_num_threads(1)
torch.manual_seed(0)
layers = torch.nn.Linear(32, 64), torch.nn.Dropout(), torch.nn.ReLU(), torch.nn.Linear(64, 1)
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters())

with Path("losses").open("wb", buffering=0) as losses:
    for step in range(int(sys.argv[1])) if sys.argv[1:] else witness.steps():
        batch = torch.randn(16, 32)
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.write(b"%r\n" % loss.item())
        if not sys.argv[1:]:
            witness.tell(step, loss.item())

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
digests = (hashlib.sha256(it).hexdigest() for it in (weights, Path("losses").read_bytes()))
print("finished", step + 1, *digests)
