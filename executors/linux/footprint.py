"""Measures the host memory that some processes would take up again if they were restored."""

import contextlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from decamp.executors.linux import processes

_SHARE = re.compile(rb"^(Pss_Anon|Pss_Shmem|SwapPss): +(\d+) kB", re.MULTILINE)
_BLOCK = 512


def measure(pids: Sequence[int], shm: Path | None = None) -> int:
    """Count each page once, and none of a file on disk. `shm` is a tmpfs that is theirs alone."""
    private = mapped = 0
    for pid in pids:
        rollup = _SHARE.findall(processes.read(pid, "smaps_rollup"))
        shares = {name: int(size) * 1024 for name, size in rollup}
        if b"Pss_Anon" not in shares:  # Before Linux 5.3.
            shares[b"Pss_Anon"] = processes.resident_bytes(pid)
        private += shares[b"Pss_Anon"] + shares.get(b"SwapPss", 0)
        mapped += shares.get(b"Pss_Shmem", 0)
    in_files = _memfd_bytes(pids) + (shutil.disk_usage(shm).used if shm and shm.exists() else 0)
    # The mapped pages may be those of the files, so a sum could count them twice.
    return private + max(mapped, in_files)


def _memfd_bytes(pids: Sequence[int]) -> int:
    sizes = {}
    for pid in pids:
        for fd, target in processes.descriptors(pid).items():
            if target.startswith("/memfd:"):
                with contextlib.suppress(OSError):
                    status = Path(f"/proc/{pid}/fd/{fd}").stat()
                    sizes[status.st_ino] = status.st_blocks * _BLOCK
    return sum(sizes.values())
