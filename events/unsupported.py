"""What a job may use that cannot be checkpointed, and the remedy for each."""

import re
from typing import Literal

from decamp.events.model import JobSpec
from decamp.events.reports import Failure

INSTEAD = "use the application method"

_RANKS_PER_NODE = re.compile(r"--nproc[-_]per[-_]node[= ]+([0-9]{1,4})")

UnsupportedFeature = Literal[
    "mig",
    "mps",
    "io_uring",
    "rdma",
    "amd_gpu",
    "nccl_p2p",
    "nccl_shared_card",
    "forked_gpu",
]
_FEATURES = {
    "mig": ("a MIG instance", "give it a whole GPU"),
    "mps": ("the MPS server", "run it without MPS"),
    "io_uring": ("io_uring", "submit it without --io-uring"),
    "rdma": ("an RDMA device", "submit it with `profile: dumpable`, close it in `pre_stop`"),
    "amd_gpu": ("an AMD GPU", "give it an NVIDIA GPU"),
    "nccl_p2p": (
        "several live NCCL ranks",
        "submit it with `profile: dumpable`, destroy its communicators in `pre_stop`",
    ),
    "nccl_shared_card": ("NCCL ranks that share a GPU", "give each rank a GPU of its own"),
    "forked_gpu": ("a GPU without CUDA", "end that process or close the device in `pre_stop`"),
}


def refusal_for(obstacle: str, culprits: str = "") -> Failure:
    """Build the failure for a feature, which may be unknown here. `culprits` names processes."""
    what, remedy = _FEATURES.get(obstacle, (obstacle, "do without it"))
    what += f" in {culprits}" if culprits else ""
    message = f"the job uses {what}, which cannot be checkpointed; {remedy}, or {INSTEAD}"
    return Failure(code=obstacle, message=message)


def warnings_for(spec: JobSpec) -> list[str]:
    """Warn of anything in a job's spec that is likely to prevent a dump."""
    if spec.saves_itself or not spec.gpus:
        return []
    opted_in = spec.profile == "dumpable" or spec.pre_stop
    asked = _RANKS_PER_NODE.search(" ".join(spec.command))
    crowded = asked is not None and int(asked[1]) > spec.gpus
    signs = {
        "mps": "CUDA_MPS_PIPE_DIRECTORY" in spec.env,
        "nccl_shared_card": crowded,
        "nccl_p2p": spec.gpus * spec.members > 1 and not (opted_in or crowded),
    }
    unless = " unless it trains with Trainer or Lightning" if spec.adapters else ""
    return [
        f"if the job uses {what}, it cannot be checkpointed{unless}; {remedy}, or {INSTEAD}"
        for what, remedy in (_FEATURES[name] for name, seen in signs.items() if seen)
    ]
