"""Hugging Face's Trainer with several ranks, dropout, shuffling and gradient accumulation."""

from gated import RANK, RANKS, end_step  # isort: skip

import torch
import transformers
from common import EPOCHS, STEPS_IN_EPOCH
from torch_common import DEVICE, print_weights


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_) -> None:
        end_step(state.global_step)


def make_trainer(*callbacks: transformers.TrainerCallback) -> transformers.Trainer:
    transformers.set_seed(0)
    tokens = torch.randint(64, (4 * RANKS * STEPS_IN_EPOCH, 8))
    config = transformers.GPT2Config(
        vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = transformers.TrainingArguments(
        output_dir="/tmp/output",  # Each node has its own.
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        ddp_find_unused_parameters=False,
        use_cpu=DEVICE == "cpu",
        report_to="none",
        disable_tqdm=True,
    )
    return transformers.Trainer(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"),
        arguments,
        train_dataset=[{"input_ids": each, "labels": each} for each in tokens],
        callbacks=[Progress(), *callbacks],
    )


if __name__ == "__main__":
    trainer = make_trainer()
    trainer.train()
    if RANK == 0:
        print_weights(trainer.model)
    torch.distributed.destroy_process_group()
