"""Carries the script's best checkpoints in a save, and puts them back where the job resumes.

The script loads them after its training, by when it may be on a node that never had them.
"""

from __future__ import annotations

import contextlib
import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .ranks import Ranks

_FOLDER = "best"
_CHUNK = 2**26


class Checkpoint(NamedTuple):
    """A file or a folder of the script's."""

    path: str
    may_be_rewritten: bool = False
    """A hard link would then change the save too."""
    needless: tuple[str, ...] = ()
    """The beginnings of the names in the folder that are not carried."""


class _File(NamedTuple):
    checkpoint: str
    within: str
    size: int
    modified: int

    def copy_in(self, save: Path) -> Path:
        return save / _FOLDER / hashlib.sha256(json.dumps(self).encode()).hexdigest()[:32]

    def differs_from(self, file: Path, save: Path) -> bool:
        if not file.exists():
            return False
        found = file.stat()
        if (found.st_size, found.st_mtime_ns) == (self.size, self.modified):
            return False
        return not filecmp.cmp(file, self.copy_in(save), shallow=False)


def carry(checkpoints: Iterable[Checkpoint], draft: Path) -> list[tuple[Any, ...]]:
    """Add what this node has of the checkpoints to its draft, and return a list for `put_back`."""
    carried = []
    for checkpoint in checkpoints:
        top = Path(checkpoint.path)
        for path in filter(Path.is_file, [top, *sorted(top.rglob("*"))]):
            within, found = str(path.relative_to(top)), path.stat()
            if not within.startswith(checkpoint.needless):
                file = _File(checkpoint.path, within, found.st_size, found.st_mtime_ns)
                _copy(path, file.copy_in(draft), link=not checkpoint.may_be_rewritten)
                carried.append(tuple(file))
    return carried


def put_back(
    carried: Iterable[tuple[Any, ...]], places: Mapping[str, str], save: Path, ranks: Ranks
) -> dict[str, str]:
    """Put each checkpoint in its place, and return where they are. This is a collective call.

    If a place holds something else, such as another attempt's checkpoint, that is left alone and
    the checkpoints go to a folder beside it.
    """
    files = [file for each in carried if (file := _File(*each)).checkpoint in places]

    def target(file: _File) -> Path:
        return Path(places[file.checkpoint], file.within)

    try:
        _fetch([file.copy_in(save) for file in files], save, ranks)
        wanted, attempt = places, 0
        while not ranks.everyone(not any(it.differs_from(target(it), save) for it in files)):
            attempt += 1
            places = {
                old: str(Path(new).parent / f"decamp-best-{attempt}" / Path(new).name)
                for old, new in wanted.items()
            }
        for file in files:
            if not target(file).exists():
                _copy(file.copy_in(save), target(file), link=False)
                # Trainer deletes the oldest folders first.
                for each in {target(file), Path(places[file.checkpoint])}:
                    os.utime(each, ns=(file.modified, file.modified))
    except OSError as error:
        raise RuntimeError(f"decamp cannot put back the best checkpoint so far: {error}") from error
    ranks.everyone(True)  # A node's other ranks may look for the files next.
    return dict(places)


def moved(path: str, old_folder: str, new_folder: str) -> str:
    """Say where a checkpoint belongs, if the script's folder has another name in this run."""
    if old_folder == new_folder or not Path(path).is_relative_to(old_folder):
        return path
    return os.path.join(new_folder, Path(path).relative_to(old_folder))  # noqa: PTH118  # For URLs.


def _fetch(needed: list[Path], save: Path, ranks: Ranks) -> None:
    """Get the files that are in another node's save, as when a launcher numbers the nodes anew."""
    lacking = [each.name for each in needed if not each.exists()]
    lists = ranks.gather(json.dumps(lacking).encode())
    for name in sorted({name for each in lists for name in json.loads(each or b"[]")}):
        file = save / _FOLDER / name
        [sender] = ranks.least(ranks.rank if file.exists() else ranks.size)
        if sender == ranks.size:
            raise FileNotFoundError(f"no node's save has {file}")
        partial = _partial(file) if name in lacking else Path(os.devnull)
        with (
            (file if ranks.rank == sender else Path(os.devnull)).open("rb") as source,
            partial.open("wb") as sink,
        ):
            while chunk := ranks.broadcast(source.read(_CHUNK), sender):
                sink.write(chunk)
        if name in lacking:
            partial.replace(file)


def _copy(source: Path, target: Path, link: bool) -> None:
    partial = _partial(target)
    try:
        if link:
            with contextlib.suppress(OSError):  # They may be on different file systems.
                os.link(source.resolve(), partial)
        if not partial.exists():
            shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _partial(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    return file.with_name(f".decamp-{os.urandom(8).hex()}")
