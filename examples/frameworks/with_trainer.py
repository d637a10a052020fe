"""Hugging Face's Trainer on a tiny GPT-2. The script knows nothing of decamp.

decamp run --name trainer --gpus 2 -- torchrun --standalone --nproc-per-node 2 with_trainer.py
"""

import argparse
import hashlib
import time

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
options = parser.parse_args()


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"step {state.global_step}", flush=True)
        time.sleep(options.pause)


transformers.set_seed(0)
texts = [{"input_ids": each, "labels": each} for each in torch.randint(64, (256, 8))]
config = transformers.GPT2Config(
    vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
arguments = transformers.TrainingArguments(
    output_dir="output",
    max_steps=options.steps,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Progress()])
trainer.train()
if trainer.is_world_process_zero():
    weights = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
    print(f"weights {hashlib.sha256(weights).hexdigest()}", flush=True)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
