"""Removes the folders in which restores have kept a job's later files, once they are a week old.

A folder is removed only if it holds exactly what the restore left, all of which the job wrote. Each
node that restores the job notes all its folders, since the node that made one may be gone. The
agent sweeps, and so does each restore, since an allocation's agent does not last a week.
"""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from decamp.events.model import Owner
from decamp.executors.files.index import Aside, Json, look
from decamp.executors.isolation import side_folders
from decamp.executors.linux import as_user
from decamp.executors.state.member_dir import replace

log = logging.getLogger(__name__)

KEPT_FOR = 7 * 24 * 3600.0

_NOTES = "set-aside"
"""The subfolder of the state folder with one note for each folder to remove."""


@dataclass
class _Note:
    aside: Aside
    owner: Owner


_JSON = Json(_Note)


def seal(folder: str) -> Aside:
    """Record a folder's digest, to detect later changes. Call it with the owner's rights."""
    return Aside(folder, _digest(folder), time.time())


def is_untouched(aside: Aside) -> bool:
    """Whether a folder is unchanged since `seal`. Call it with the owner's rights."""
    return bool(aside.digest) and aside.digest == _digest(aside.path)


def note(state_dir: Path, asides: Iterable[Aside], owner: Owner) -> None:
    for aside in asides:
        with contextlib.suppress(OSError):  # The state folder may be full.
            (state_dir / _NOTES).mkdir(0o700, exist_ok=True)
            name = blake3(os.fsencode(aside.path)).hexdigest(16)
            replace(state_dir / _NOTES / f"{name}.json", _JSON.encode(_Note(aside, owner)))


def sweep(state_dir: Path, now: float, only: Owner | None = None) -> None:
    """Remove the expired folders of all owners, or of one. This may block on a file server."""
    for path in (state_dir / _NOTES).glob("*.json"):
        with contextlib.suppress(FileNotFoundError):  # A shim may be sweeping too.
            with contextlib.suppress(ValueError):  # A power failure may have cut it short.
                noted = _JSON.decode(path.read_bytes())
                if now < noted.aside.since + KEPT_FOR or only not in (None, noted.owner):
                    continue
                with as_user.of(noted.owner):
                    if look(noted.aside.path).kind == "unknown":  # Its server may come back.
                        continue
                    _remove(noted.aside)
            path.unlink()


def _remove(aside: Aside) -> None:
    if not is_untouched(aside):
        return
    try:
        shutil.rmtree(aside.path)
    except (OSError, RecursionError) as error:
        log.warning("%s cannot be removed: %s", aside.path, error)
    if (above := Path(aside.path).parent).name.endswith(side_folders.NAME):
        with contextlib.suppress(OSError):  # Only an empty one goes.
            above.rmdir()


def _digest(folder: str) -> str:
    """Hash a folder's listing. Return "" for a non-folder, a linked path or a read error."""
    if look(folder).kind != "folder" or os.path.realpath(folder) != folder:
        return ""
    digest, unseen = blake3(), [folder]
    try:
        while unseen:
            for each in (look(str(path)) for path in sorted(Path(unseen.pop()).iterdir())):
                unseen += [each.path] * (each.kind == "folder")
                digest.update(ascii((each.path, each.stamp)).encode())
    except OSError:
        return ""
    return digest.hexdigest(16)
