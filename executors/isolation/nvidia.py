"""What a container needs of the host's NVIDIA driver. Its toolkit comes from its own rootfs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

LIBRARIES = "/usr/local/nvidia/lib64"
PROGRAMS = "/usr/local/nvidia/bin"
"""Where NVIDIA's own images look for them."""

_CUDA = "libcuda.so.1"
_OF_THE_DRIVER = re.compile(r"lib(cuda|cudadebugger|nvcuvid|nvoptix|nvidia-[\w-]+)\.so(\.[\d.]+)?")


def devices() -> list[Path]:
    """Every GPU's and the driver's own. `visible_gpus` bars those that a job must not open."""
    return sorted(path for path in Path("/dev").glob("nvidia*") if path.is_char_device())


def files() -> dict[str, Path]:
    """By their paths in the container."""
    found = {}
    if folder := _library_folder():
        ours = (path for path in folder.iterdir() if _OF_THE_DRIVER.fullmatch(path.name))
        found = {f"{LIBRARIES}/{path.name}": path for path in ours if path.is_file()}
    if program := shutil.which("nvidia-smi"):
        found[f"{PROGRAMS}/nvidia-smi"] = Path(program)
    return found


def searching(env: dict[str, str]) -> dict[str, str]:
    """The environment in which a container finds those files."""
    paths = {"LD_LIBRARY_PATH": LIBRARIES, "PATH": PROGRAMS}
    return env | {name: ":".join(filter(None, (env.get(name), it))) for name, it in paths.items()}


def _library_folder() -> Path | None:
    """That of the library which the executor itself would load."""
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if Path(folder, _CUDA).exists():
            return Path(folder)
    cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout
    found = re.search(rf"{re.escape(_CUDA)} \(.*64.*\) => (.*)", cache)
    return Path(found[1]).parent if found else None
