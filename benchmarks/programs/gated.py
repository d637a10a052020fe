"""What the programs of frameworks.py share. Import it first: it gives each rank its GPU.

Each prints `step N` after its Nth step, and at the end `result DEVICE HASH` for its weights.
"""

import os
import time
from pathlib import Path

from common import print_line

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# NCCL lets ranks share a GPU only if it takes them to be on different hosts.
os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
os.environ.update(LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")


def end_step(step: int) -> None:
    """Wait until the file `allowed` permits another step, so that no result depends on timing."""
    if RANK == 0:
        print_line(f"step {step}")
    while step >= int(Path("allowed").read_text()):
        time.sleep(0.02)
