"""Lightning with workers and its CSV logger."""

import lightning
import torch
from common import EPOCHS, end_step
from lightning.pytorch.loggers import CSVLogger
from torch_common import make_loader, make_model, print_weights


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.model(batch), batch)
        self.log("loss", loss)
        end_step(self.global_step, loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


model, logger = Autoencoder(), CSVLogger(".", flush_logs_every_n_steps=2)
trainer = lightning.Trainer(
    max_epochs=EPOCHS, logger=logger, log_every_n_steps=1, enable_progress_bar=False
)
trainer.fit(model, make_loader())
print_weights(model)
