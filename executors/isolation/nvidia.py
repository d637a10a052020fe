"""What a container needs of the host's NVIDIA driver. Its toolkit comes from its own rootfs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

LIBRARIES = "/usr/local/nvidia/lib64"
PROGRAMS = "/usr/local/nvidia/bin"
"""`LIBRARIES` and `PROGRAMS` are where NVIDIA's own images look for the driver's files."""

_CUDA = "libcuda.so.1"
_OF_THE_DRIVER = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so(\.[\d.]+)?")


def devices() -> list[Path]:
    """List all NVIDIA devices. `visible_gpus` blocks those that a job must not open."""
    return sorted(path for path in Path("/dev").glob("nvidia*") if path.is_char_device())


def files() -> dict[str, Path]:
    """Return the driver's libraries and `nvidia-smi`, keyed by their paths in the container."""
    found = {}
    if folder := _library_folder():
        ours = (path for path in folder.iterdir() if _OF_THE_DRIVER.fullmatch(path.name))
        found = {f"{LIBRARIES}/{path.name}": path for path in ours if path.is_file()}
    if program := shutil.which("nvidia-smi"):
        found[f"{PROGRAMS}/nvidia-smi"] = Path(program)
    return found


def searching(env: dict[str, str]) -> dict[str, str]:
    """Add the driver's folders to a container's `PATH` and `LD_LIBRARY_PATH`."""
    paths = {"LD_LIBRARY_PATH": LIBRARIES, "PATH": PROGRAMS}
    return env | {name: ":".join(filter(None, (env.get(name), it))) for name, it in paths.items()}


def _library_folder() -> Path | None:
    """Return the folder of the libcuda that the executor itself would load."""
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if Path(folder, _CUDA).exists():
            return Path(folder)
    cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    found = re.search(rf"{re.escape(_CUDA)} \(.*64.*\) => (.*)", cache)
    return Path(found[1]).parent if found else None
