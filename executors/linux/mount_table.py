"""Reads the tables of mounts that Linux keeps as text: /proc's and /etc/fstab."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

FSTAB = Path("/etc/fstab")
OURS = Path("/proc/thread-self/mountinfo")


class Entry(NamedTuple):
    id: str
    parent: str
    device: str
    root: str
    """The folder of the file system that appears at the mount point."""
    point: str
    options: str
    kind: str
    source: str
    settings: str
    """The file system's own options."""


def read(table: Path = OURS) -> list[Entry]:
    """Return the mounts in a `mountinfo` file. A later one covers an earlier one at its point."""
    return parse(table.read_bytes())


def parse(table: bytes) -> list[Entry]:
    # Only spaces and line feeds separate: a name may hold any other white space unescaped.
    halves = (line.split(b" - ", 1) for line in table.split(b"\n") if line)
    fields = (mount.split(b" ")[:6] + system.split(b" ")[:3] for mount, system in halves)
    return [Entry(*map(_unescape, each)) for each in fields]


def kind_of(folder: Path) -> str:
    """Return the type of a folder's file system, or "" if that cannot be found."""
    with contextlib.suppress(OSError):
        number = folder.stat().st_dev
        device = f"{os.major(number)}:{os.minor(number)}"
        return next((each.kind for each in read() if each.device == device), "")
    return ""


def unmounted_above(folder: Path) -> Path | None:
    """Return the point at which fstab has a file system for this folder, if it is not mounted."""
    listed, mounted = set(_fstab_points()), {Path(each.point) for each in read()}
    real = folder.resolve()
    above = (real, *real.parents[:-1])
    nearest = next((each for each in above if each in listed or each in mounted), None)
    return None if nearest in mounted else nearest


def is_ours(descriptor: int) -> bool:
    """Whether the file was opened through a mount of this thread's namespace."""
    # This runs for each read that is tracked, so it skips the full parse.
    return b"\n%s " % id_of(descriptor).encode() in b"\n" + OURS.read_bytes()


def id_of(descriptor: int) -> str:
    """Return the id of the mount through which a file was opened."""
    about = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
    return about.partition(b"mnt_id:")[2].split()[0].decode()


def _fstab_points() -> Iterator[Path]:
    with contextlib.suppress(OSError):
        for fields in map(bytes.split, FSTAB.read_bytes().splitlines()):
            if len(fields) > 1 and not fields[0].startswith(b"#"):
                yield Path(_unescape(fields[1]))


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda code: bytes([int(code[1], 8)]), field))
