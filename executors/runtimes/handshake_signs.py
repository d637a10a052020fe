"""Whether a job that has declared nothing seems to know the handshake.

A handler for USR1 proves nothing. Many programs use that signal otherwise, and some exit on it.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.state.member_dir import MemberFolder

_MARKER = b"DECAMP_SAVED"
_LONGEST_SCRIPT = 4 * 1024**2
_MOST_WORDS = 32


def any_in(folder: MemberFolder, handlers: Iterable[int]) -> bool:
    waits = os.path.lexists(folder.saved.with_name("waits"))
    return waits or has_saved(folder) or _name_the_marker(handlers)


def has_saved(folder: MemberFolder) -> bool:
    """Whether it has written to its save folder, in this run or an earlier one, or has answered."""
    with contextlib.suppress(OSError):
        return os.path.lexists(folder.saved) or any(folder.save_dir.iterdir())
    return False


def _name_the_marker(pids: Iterable[int]) -> bool:
    """Whether a process's program, its arguments or a script among those mention the marker."""
    for pid in pids:
        line = processes.read(pid, "cmdline")
        root, cwd, program = (Path(f"/proc/{pid}", name) for name in ("root", "cwd", "exe"))
        words = map(os.fsdecode, line.split(b"\0")[:_MOST_WORDS])
        paths = ((root if it.startswith("/") else cwd) / it.lstrip("/") for it in words)
        if _MARKER in line or any(_MARKER in _start_of(each) for each in (program, *paths)):
            return True
    return False


def _start_of(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if stat.S_ISREG(path.stat().st_mode):  # Merely to open a device may have an effect.
            with opened(path, os.O_RDONLY | os.O_NONBLOCK) as file:
                return os.read(file, _LONGEST_SCRIPT)
    return b""
