"""Lightning on a tiny autoencoder. The script knows nothing of decamp.

decamp run --name lightning --gpus 2 -- python with_lightning.py
"""

import argparse

import lightning
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10_000)
epochs = parser.parse_args().epochs


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.Linear(8, 64))

    def training_step(self, batch):
        self.print("step", self.global_step + 1, flush=True)
        return torch.nn.functional.mse_loss(self.model(batch), batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
loader = torch.utils.data.DataLoader(torch.randn(256, 64), batch_size=32, shuffle=True)
trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_progress_bar=False)
trainer.fit(Autoencoder(), loader)
