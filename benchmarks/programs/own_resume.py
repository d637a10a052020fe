"""Stop a program at some steps and resume it, by its framework's own means and without decamp.

python own_resume.py ranks_trainer 5 9
"""

from gated import RANK  # isort: skip

import contextlib
import importlib
import sys

import torch
from torch_common import print_weights


def with_trainer(program, stops: list[int]) -> list[torch.nn.Module]:
    """Return the model that was stopped, and one that was left alone."""

    class Stop(program.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_) -> None:
            if state.global_step in stops:
                control.should_save = control.should_training_stop = True

    # transformers 4 loads to `cpu:0` when several ranks train on CPUs, which PyTorch would refuse.
    torch.serialization.register_package(
        1000, lambda _: None, lambda storage, where: storage if where == "cpu:0" else None
    )
    # It also expects `torch.load` to accept NumPy's arrays, as it once did.
    load = torch.load
    torch.load = lambda *args, **options: load(*args, **options | {"weights_only": False})
    for resume in [None, *(f"/tmp/output/checkpoint-{step}" for step in stops)]:
        stopped = program.make_trainer(Stop())
        stopped.train(resume)
        torch.distributed.barrier()
    alone = program.make_trainer()
    alone.train()
    return [stopped.model, alone.model]


def with_lightning(program, stops: list[int]) -> list[torch.nn.Module]:
    class Stop(program.lightning.Callback):
        def on_train_batch_end(self, trainer, *_) -> None:
            # This is what SIGTERM does, but at a known step.
            trainer._signal_connector.received_sigterm = trainer.global_step in stops

    for resume in [None, *["/tmp/own/on_exception.ckpt"] * len(stops)]:
        model, saver = program.Autoencoder(), program.lightning.callbacks.OnExceptionCheckpoint
        with contextlib.suppress(SystemExit):
            program.make_trainer(Stop(), saver("/tmp/own")).fit(model, ckpt_path=resume)
    return [model]


name, *steps = sys.argv[1:]
train = {"ranks_trainer": with_trainer, "ranks_lightning": with_lightning}[name]
for model in train(importlib.import_module(name), [int(step) for step in steps]):
    if RANK == 0:
        print_weights(model)
torch.distributed.destroy_process_group()
