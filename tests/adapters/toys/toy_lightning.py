"""A Lightning module with 4 steps in an epoch and 12 in all."""

import contextlib
import importlib
import os

import torch
from tools import *  # noqa: F403
from tools import at_step, layers, samples, shard, tell_weights

pl = importlib.import_module(os.environ["LIGHTNING"])


class Model(pl.LightningModule):
    def __init__(self, actions=None, sharded=False):
        super().__init__()
        self.layers, self.actions, self.sharded, self.lr = layers(), actions or {}, sharded, 0.01

    def configure_model(self):
        if self.sharded:
            shard(self.layers)

    def training_step(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.layers(batch)

    def on_train_batch_end(self, outputs, batch, index):
        if index % 2:
            at_step(self.global_step, self.actions)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def make(**settings):
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    defaults = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "devices": ranks,
        "num_nodes": int(os.environ.get("WORLD_SIZE", 1)) // ranks,
        "logger": False,
        "enable_checkpointing": "callbacks" in settings,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**defaults | settings)


def loader():
    return torch.utils.data.DataLoader(samples(16 * int(os.environ.get("WORLD_SIZE", 1))), 2)


def fit(actions=None, resume=None, sharded=False, **settings):
    if sharded:
        settings["strategy"] = pl.strategies.ModelParallelStrategy(2, 1)
    model, trainer = Model(actions, sharded), make(**settings)
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    tell_weights(model)
    return trainer


def stop_and_resume(step, **settings):
    """Lightning's own way, as on SIGTERM."""

    def stop():
        trainer._signal_connector.received_sigterm = True

    trainer = make(callbacks=[pl.callbacks.OnExceptionCheckpoint("own")], **settings)
    model = Model({step: stop} if step % 4 else {})
    # Any sooner, it would stop within the epoch's validation.
    model.on_train_epoch_end = lambda: trainer.global_step == step and stop()
    with contextlib.suppress(SystemExit):
        trainer.fit(model, loader(), loader())
    fit(resume="own/on_exception.ckpt", **settings)
