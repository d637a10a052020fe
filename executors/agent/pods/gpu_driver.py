"""Copies the NVIDIA driver's libraries from the node, since the agent's pod is given no GPU.

A mount would keep the GPU Operator from removing its driver. CRIU could not save the self-test's
job if that had mapped them through /proc.
"""

import contextlib
import os
import platform
import re
import shutil
from pathlib import Path

from decamp.executors.agent.pods import node_files
from decamp.executors.isolation import nvidia

LIBRARIES = Path(nvidia.LIBRARIES)

_ROOTS = ("/run/nvidia/driver", "/")
"""The GPU Operator's driver container comes first."""
_FOLDERS = (
    "/home/kubernetes/bin/nvidia/lib64",
    f"/usr/lib/{platform.machine()}-linux-gnu",
    f"/usr/lib/{platform.machine()}-linux-gnu/nvidia/current",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/local/glibc/usr/lib",
    "/usr/lib",
)
_NEEDED = re.compile(
    r"lib(cuda|nvidia-(ml|ptxjitcompiler|nvvm\d*))\.so\.\d|libnvidia-gpucomp\.so.*"
)
_CUDA = "libcuda.so.1"


def copy(node_root: Path, to: Path = LIBRARIES) -> bool:
    """Bring the copies up to date, and return whether one was replaced. It blocks."""
    to.mkdir(parents=True, exist_ok=True)
    for root in _ROOTS:
        if node_files.exists(node_root, root):
            with node_files.resolved(node_root, root) as top:
                if folders := [it for it in _FOLDERS if node_files.exists(top, f"{it}/{_CUDA}")]:
                    return _copy_folder(top, folders[0], to)
    return False


def _copy_folder(root: Path, folder: str, to: Path) -> bool:
    with node_files.resolved(root, folder) as listed:
        names = [each.name for each in listed.iterdir() if _NEEDED.fullmatch(each.name)]
    replaced = False
    # NVML comes last, since the GPUs are offered as soon as it is there.
    for name in sorted(names, key=lambda name: name.startswith("libnvidia-ml")):
        with (
            contextlib.suppress(FileNotFoundError),
            node_files.resolved(root, f"{folder}/{name}") as source,
        ):
            target, status = to / name, source.stat()
            if not (target.exists() and _signature(target.stat()) == _signature(status)):
                replaced |= target.exists()
                draft = shutil.copyfile(source, to / "draft")
                os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
                draft.replace(target)
    return replaced


def _signature(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, int(status.st_mtime)
