"""The model and the data of the PyTorch programs. Importing it makes PyTorch deterministic."""

import os

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"  # Otherwise kernels are chosen by their timings.

import torch
from common import BATCH, STEPS_IN_EPOCH, WIDTH, print_result

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

torch.use_deterministic_algorithms(True, warn_only=True)
torch.manual_seed(0)


class Samples(torch.utils.data.Dataset):
    """Each depends on how many its worker has drawn before, so a worker cannot be started anew."""

    def __len__(self) -> int:
        return BATCH * STEPS_IN_EPOCH

    def __getitem__(self, _: int) -> torch.Tensor:
        return torch.randn(WIDTH)


def make_loader() -> torch.utils.data.DataLoader:
    """It forks two workers for each epoch."""
    return torch.utils.data.DataLoader(Samples(), BATCH, num_workers=2, pin_memory=DEVICE == "cuda")


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(WIDTH, 4 * WIDTH),
        torch.nn.GELU(),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(4 * WIDTH, WIDTH),
    )


def train_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: torch.Tensor
) -> float:
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def print_weights(model: torch.nn.Module) -> None:
    print_result(DEVICE, (each.detach().cpu().numpy().tobytes() for each in model.parameters()))
