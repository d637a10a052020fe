"""The tables of mounts that Linux keeps as text: /proc's and /etc/fstab."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

FSTAB = Path("/etc/fstab")


def unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), field))


def unmounted_above(folder: Path) -> Path | None:
    """The point at which fstab has a file system for this folder, if nothing is mounted there."""
    listed, mounted = set(_points(FSTAB, 1)), set(_points(Path("/proc/self/mountinfo"), 4))
    real = folder.resolve()
    above = (real, *real.parents[:-1])
    nearest = next((each for each in above if each in listed or each in mounted), None)
    return None if nearest in mounted else nearest


def is_ours(descriptor: int) -> bool:
    """Whether the file was opened through a mount of this thread's namespace."""
    about = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
    mounts = Path("/proc/thread-self/mountinfo").read_bytes().splitlines()
    return about.partition(b"mnt_id:")[2].split()[0] in (each.split()[0] for each in mounts)


def _points(table: Path, column: int) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for fields in map(bytes.split, table.read_bytes().splitlines()):
            if len(fields) > column and not fields[0].startswith(b"#"):
                yield Path(unescape(fields[column]))
