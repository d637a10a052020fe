"""Lightning with several ranks, dropout and shuffling."""

from gated import RANK, RANKS, end_step  # isort: skip

import pytorch_lightning as lightning
import torch
from common import BATCH, EPOCHS, STEPS_IN_EPOCH, WIDTH
from torch_common import DEVICE, make_model, print_weights


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        lightning.seed_everything(0)
        self.model = make_model()
        self.samples = torch.randn(BATCH * RANKS * STEPS_IN_EPOCH, WIDTH)

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        return torch.utils.data.DataLoader(self.samples, BATCH, shuffle=True)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.model(batch), batch)

    def on_train_batch_end(self, *_) -> None:
        end_step(self.global_step)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def make_trainer(*callbacks: lightning.Callback) -> lightning.Trainer:
    return lightning.Trainer(
        accelerator=DEVICE,
        strategy="ddp",
        devices=1,
        num_nodes=RANKS,
        max_epochs=EPOCHS,
        default_root_dir="/tmp/output",  # Each node has its own.
        callbacks=list(callbacks),
        logger=False,
        enable_progress_bar=False,
    )


if __name__ == "__main__":
    model = Autoencoder()
    make_trainer().fit(model)
    if RANK == 0:
        print_weights(model)
    torch.distributed.destroy_process_group()
