"""Tells the executor and the user whether this process can save itself."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from pathlib import Path

_said: set[str] = set()
_live: list[object] = []
"""The trainings that this process is in, from the outermost, to which the report belongs."""
os.register_at_fork(after_in_child=_live.clear)


def handshake_folder() -> Path:
    return Path(os.environ["DECAMP_ASKED"]).parent


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # The job may have closed it.
        sys.stderr.write(f"decamp: {message}\n")
        sys.stderr.flush()


def enter(training: object) -> bool:
    """Note that a training has begun, and say whether it is the outermost."""
    if training not in _live:
        _live.append(training)
    return _live[0] is training


def leave(training: object) -> None:
    if training in _live:
        _live.remove(training)


def publish(name: str, saves: bool, warning: str = "", training: object = None) -> None:
    """Replace this process's report, and print a warning the first time that it is given."""
    if warning and warning not in _said:
        _said.add(warning)
        say(warning)
    if _live and _live[0] is not training:
        return
    file = handshake_folder() / "adapters" / str(os.getpid())
    report = {"name": _printable(name, 100), "saves": saves, "warning": _printable(warning, 500)}
    try:
        write_json(file, report)
    except OSError:
        with contextlib.suppress(OSError):
            file.unlink()  # On a full disk, no report is better than an old one.


def write_json(file: Path, value: object) -> None:
    file.parent.mkdir(exist_ok=True)
    draft = file.with_name(f".{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(file)


def _printable(text: str, longest: int) -> str:
    return re.sub(r"[^ -~]+", " ", text)[:longest]
