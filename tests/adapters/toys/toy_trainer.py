"""A Trainer with 4 steps in an epoch and 12 in all."""

import os
from types import SimpleNamespace

import torch
import transformers
from tools import *  # noqa: F403
from tools import at_step, layers, samples, shard, tell, tell_weights
from transformers import GPT2Config, GPT2LMHeadModel, Seq2SeqTrainer, Trainer  # noqa: F401


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, labels):
        return {"loss": (self.layers(labels) - labels).square().mean()}


class Script(transformers.TrainerCallback):
    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, args, state, control, **_):
        at_step(state.global_step, self.actions)

    def on_save(self, args, state, control, **_):
        tell("on_save", state.global_step)


def make(actions=None, kind=Trainer, pretrained=False, sharded=False, callbacks=(), **settings):
    defaults = {
        "output_dir": "output",
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.Seq2SeqTrainingArguments(**defaults | settings)
    model, count = Model(), 16 * int(os.environ.get("WORLD_SIZE", 1))
    data = [{"labels": each} for each in samples(count)]
    if pretrained:
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        data = [{"input_ids": each, "labels": each} for each in torch.randint(8, (count, 4))]
    if sharded:
        # accelerate applies FSDP on GPUs only. This is how `from_pretrained` hands over shards.
        shard(model).is_distributed_loading_by_transformers = True
        model.config = SimpleNamespace(distributed_config=SimpleNamespace(dp_replicate_size=1))
    callbacks = [Script(actions or {}), *callbacks]
    return kind(model, args, train_dataset=data, eval_dataset=data, callbacks=callbacks)


def train(actions=None, resume=None, **settings):
    trainer = make(actions, **settings)
    trainer.train(resume)
    tell_weights(trainer.model)
    return trainer
