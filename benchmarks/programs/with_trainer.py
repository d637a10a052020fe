"""Hugging Face's Trainer with workers and TensorBoard, on a tiny GPT-2 with random weights."""

import torch
import transformers
from common import BATCH, EPOCHS, end_step
from torch_common import DEVICE, Samples, print_weights

TOKENS, LENGTH = 64, 8


class Texts(Samples):
    def __getitem__(self, _: int) -> dict[str, torch.Tensor]:
        tokens = torch.randint(TOKENS, (LENGTH,))
        return {"input_ids": tokens, "labels": tokens}


class Progress(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            end_step(state.global_step - 1, logs["loss"])


config = transformers.GPT2Config(
    vocab_size=TOKENS,
    n_positions=LENGTH,
    n_embd=32,
    n_layer=1,
    n_head=2,
    bos_token_id=0,
    eos_token_id=0,
)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
arguments = transformers.TrainingArguments(
    output_dir="output",
    num_train_epochs=EPOCHS,
    per_device_train_batch_size=BATCH,
    dataloader_num_workers=2,
    dataloader_pin_memory=DEVICE == "cuda",
    logging_steps=1,
    report_to="tensorboard",
    disable_tqdm=True,
)
transformers.Trainer(model, arguments, train_dataset=Texts(), callbacks=[Progress()]).train()
print_weights(model)
