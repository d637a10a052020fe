"""A loop with accelerate. decamp needs the two lines that name `resumable`.

decamp run --name accelerate --gpus 2 -- accelerate launch with_accelerate.py
"""

import argparse

import torch
from accelerate import Accelerator

from decamp.adapters import resumable

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10_000)
epochs = parser.parse_args().epochs

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 64))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(256, 64), batch_size=32, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for epoch, batch in resumable(loader, accelerator, epochs=epochs):
    with accelerator.accumulate(model):
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.print("step", f"epoch={epoch}", f"loss={loss.item()}", flush=True)
accelerator.end_training()
