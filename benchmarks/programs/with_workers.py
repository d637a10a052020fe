"""A PyTorch loop with forked workers and pinned memory. It logs to stderr and to a CSV file."""

import csv
import logging
from pathlib import Path

import torch
from common import EPOCHS, end_step
from torch_common import DEVICE, make_loader, make_model, print_weights, train_step

logging.basicConfig(level=logging.INFO, format="%(message)s")
model, loader = make_model().to(DEVICE), make_loader()
optimizer = torch.optim.Adam(model.parameters())
with Path("metrics.csv").open("w", buffering=1) as file:
    metrics = csv.writer(file)
    metrics.writerow(["step", "loss"])
    for step, batch in enumerate(batch for _ in range(EPOCHS) for batch in loader):
        loss = train_step(model, optimizer, batch.to(DEVICE, non_blocking=True))
        metrics.writerow([step, loss])
        logging.info("step %d %r", step, loss)
        end_step(step, loss)
print_weights(model)
