"""Gives a job the library that lets its GPU memory go around the driver's copy.

The library is copied into the job's handshake folder. A CRIU image holds that folder, and so keeps
the release of the library that its processes have loaded.
"""

import shutil
from pathlib import Path

from decamp.events.model import JobSpec
from decamp.executors.state.member_dir import MemberFolder, NodeConfig

FILE = Path(__file__).parents[1] / "cuda/libdecamp.abi3.so"
MISSING = (
    "decamp was installed without its library for GPU memory, which is built only on x86-64; "
    "install a C compiler, and then decamp again"
)


def applies(spec: JobSpec, node_config: NodeConfig) -> bool:
    """A container may have another C library, and several GPUs share memory in their own ways."""
    wanted = spec.gpu_library and spec.method != "application" and node_config.gpu_library
    return wanted and spec.gpus == spec.members == 1 and not spec.bundle


def install(folder: MemberFolder, env: dict[str, str], handshake: Path) -> dict[str, str]:
    """Copy the library, and return `env` with it preloaded. The job is yet to start."""
    copy = folder.handshake / "libdecamp.so"
    shutil.copyfile(FILE, copy)
    copy.chmod(0o755)
    preloaded = " ".join(filter(None, (env.get("LD_PRELOAD"), str(handshake / copy.name))))
    # A program that was built with AddressSanitizer would otherwise refuse to start.
    sanitizer = ":".join(filter(None, ("verify_asan_link_order=0", env.get("ASAN_OPTIONS"))))
    return env | {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": sanitizer}
