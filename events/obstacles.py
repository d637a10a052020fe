"""What a job may use that cannot be checkpointed, and the remedy for each."""

from typing import Literal

from decamp.events.model import JobSpec
from decamp.events.reports import Failure

INSTEAD = "use the application method"

Obstacle = Literal[
    "mig",
    "mps",
    "managed_memory",
    "shared_gpu_handles",
    "io_uring",
    "rdma",
    "amd_gpu",
    "nccl_p2p",
    "forked_gpu",
]
_OBSTACLES = {
    "mig": ("a MIG instance", "give it a whole card"),
    "mps": ("the MPS server", "run it without MPS"),
    "managed_memory": ("CUDA managed memory", "allocate with cudaMalloc"),
    "shared_gpu_handles": ("GPU memory shared between processes", "release it in `pre_stop`"),
    "io_uring": ("io_uring", "submit it without --io-uring"),
    "rdma": ("an RDMA device", "submit it with `profile: dumpable`, close it in `pre_stop`"),
    "amd_gpu": ("an AMD GPU", "give it an NVIDIA card"),
    "nccl_p2p": (
        "live peer-to-peer NCCL",
        "submit it with `profile: dumpable`, destroy its communicators in `pre_stop`",
    ),
    "forked_gpu": (
        "a GPU from a forked child, or through NVML alone",
        "start its workers with `spawn` instead of `fork`, stop its GPU monitor",
    ),
}


def obstructed(obstacle: str) -> Failure:
    """A later executor may name one that we do not know."""
    what, remedy = _OBSTACLES.get(obstacle, (obstacle, "do without it"))
    message = f"the job uses {what}, which cannot be checkpointed; {remedy}, or {INSTEAD}"
    return Failure(code=obstacle, message=message)


def foresee(spec: JobSpec) -> list[str]:
    """Warnings of what a job's description suggests will stand in the way of a dump."""
    if spec.method == "application" or not spec.gpus:
        return []
    careful = spec.profile != "plain" or spec.pre_stop or spec.env.get("NCCL_P2P_DISABLE") == "1"
    signs = {
        "mps": "CUDA_MPS_PIPE_DIRECTORY" in spec.env,
        "nccl_p2p": spec.gpus > 1 and not careful,
    }
    return [
        f"if the job uses {what}, it cannot be checkpointed; {remedy}, or {INSTEAD}"
        for what, remedy in (_OBSTACLES[name] for name, seen in signs.items() if seen)
    ]
