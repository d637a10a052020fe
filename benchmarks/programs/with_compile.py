"""A loop under `torch.compile`. It opens its log for each line, and compiles again at the end."""

from pathlib import Path

import torch
from common import BATCH, STEPS, WIDTH, end_step
from torch_common import DEVICE, make_model, print_weights, train_step

model = torch.compile(make_model().to(DEVICE))
optimizer = torch.optim.Adam(model.parameters())
for step in range(STEPS):
    loss = train_step(model, optimizer, torch.randn(BATCH, WIDTH, device=DEVICE))
    with Path("train.log").open("a") as log:
        print("step", step, loss, file=log)
    end_step(step, loss)
with torch.no_grad():
    print("result", DEVICE, model.eval()(torch.ones(BATCH, WIDTH, device=DEVICE)).sum().item())
print_weights(model)
