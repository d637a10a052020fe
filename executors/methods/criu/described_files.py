"""Checks that a job's open files are unchanged, for version 2 images, which have no copies."""

import os
from urllib.parse import unquote_to_bytes

from decamp.events.manifest import Manifest
from decamp.events.model import Owner
from decamp.events.reports import FailureKind
from decamp.events.values import Model
from decamp.executors.files.index import HASHED_WHOLE, fingerprint, look
from decamp.executors.linux import as_user
from decamp.executors.protocol.failures import Failed


class _OpenFile(Model):
    path: str
    """The percent-encoded path."""
    flags: int
    """O_RDONLY or O_APPEND if that is all that the job does with it, and otherwise O_RDWR."""
    fingerprint: str


class _Layout(Model):
    open_files: tuple[_OpenFile, ...] = ()


def check(manifest: Manifest, owner: Owner) -> str:
    """Raise if an open file has changed. For append-only files, return a remark instead."""
    changed = [
        was.path
        for was in manifest.files
        if (look(was.path).size, fingerprint(was.path, was.size, 0)) != (was.size, was.fingerprint)
    ]
    grown: list[str] = []
    for file in _Layout.model_validate(manifest.layout).open_files:
        path = os.fsdecode(unquote_to_bytes(file.path))
        with as_user.of(owner):
            now = _describe(os.path.realpath(path), file.flags)
        if now != file.fingerprint:
            (grown if now and file.flags == os.O_APPEND else changed).append(path)
    if changed:
        message = f"files that the job had open have changed: {', '.join(changed[:5])}"
        raise Failed("files_changed", f"{message}; put them back", FailureKind.CHANGED)
    return (
        f"it goes on appending to files that have changed: {', '.join(grown[:5])}" if grown else ""
    )


def _describe(path: str, flags: int) -> str | None:
    if (now := look(path)).kind != "file":
        return None
    if flags == os.O_APPEND:
        return str(now.size)
    timed = flags == os.O_RDWR and now.size > HASHED_WHOLE
    return f"{now.size} {fingerprint(path, now.size) or None} {now.mtime_ns if timed else ''}"
