"""What the programs in this folder share. None of them knows of decamp.

Each prints `step N LOSS` as it trains, and at the end `result DEVICE HASH` for its weights.
"""

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path

EPOCHS, STEPS_IN_EPOCH = 8, 12
STEPS = EPOCHS * STEPS_IN_EPOCH
BATCH, WIDTH = 16, 64


def end_step(step: int, loss: float) -> None:
    """Print the loss and pause, unless the file `hurry` exists.

    The pauses stand for a large model. They grow, so that the training outlasts whatever is done
    to it on a slow machine.
    """
    print(f"step {step} {float(loss).hex()}\n", end="", flush=True)
    if not Path("hurry").exists():
        time.sleep(0.05 + (step / 40) ** 2)


def print_result(device: str, weights: Iterable[bytes]) -> None:
    print_line(f"result {device} {hashlib.sha256(b''.join(weights)).hexdigest()}")


def print_line(text: str) -> None:
    """Print in one write, on a new line, since another rank may be in the middle of its own."""
    print(f"\n{text}\n", end="", flush=True)
