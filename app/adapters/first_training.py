"""Decides which training is the first in a run of the job.

A job that starts again runs its command from the top, so its save goes to the first training that
it comes to. No later one may therefore save. Each rank keeps its claim in the handshake folder,
which is new for each start of the command.
"""

from __future__ import annotations

import hashlib
import json
import multiprocessing
import os
from pathlib import Path
from typing import Any

from .report import handshake_folder, write_json

_SET_BY_LAUNCHERS = (b"TORCHELASTIC_", b"MASTER_", b"SLURM_", b"OMPI_", b"PMI", b"_=")


class Claim:
    def __init__(self, rank: int) -> None:
        self._file = handshake_folder() / "first-training" / str(rank)
        # The children of one program, such as a sweep's, have the same command line.
        parent = multiprocessing.parent_process()
        owner = parent.pid if parent else os.getpid()
        self._record = {"pid": os.getpid(), "owner": owner, "program": _program(), "over": False}
        self._replaced: dict[str, Any] | None = None

    def take(self) -> bool:
        """Say whether this training is the first, or a launcher's new attempt at the first."""
        self._file.parent.mkdir(exist_ok=True)
        try:
            with self._file.open("x") as file:
                json.dump(self._record, file)
            return True
        except FileExistsError:
            held = _read(self._file)
        if not held or held["over"] or _is_alive(held["owner"]):
            return False
        if held["program"] != self._record["program"]:
            return False
        self._replaced = held
        write_json(self._file, self._record)
        return True

    def give_back(self) -> None:
        """Undo `take`, for a call that failed before it had trained."""
        if self._replaced:
            write_json(self._file, self._replaced)
        else:
            self._file.unlink()

    def set_over(self, over: bool) -> None:
        write_json(self._file, {**self._record, "over": over})

    def local_ranks(self) -> list[int]:
        """List the ranks that share this save folder."""
        files = (each for each in self._file.parent.iterdir() if each.name.isdigit())
        return [int(each.name) for each in files if _is_alive(_read(each).get("pid"))]


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text()))
    except ValueError:  # Another process is taking it.
        return {}


def _is_alive(pid: object) -> bool:
    return Path("/proc", str(pid)).exists()


def _program() -> str:
    """Identify this process's command line and environment, as they were at its start."""
    variables = Path("/proc/self/environ").read_bytes().split(b"\0")
    kept = sorted(each for each in variables if not each.startswith(_SET_BY_LAUNCHERS))
    command = Path("/proc/self/cmdline").read_bytes()
    return hashlib.sha256(b"\0".join([command, bytes(Path.cwd()), *kept])).hexdigest()
