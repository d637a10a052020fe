"""Decides whether a save is this training's, when the script may have skipped to its next stage.

A new output folder is no sign of that, since its name may be random. A training that saves
keeps a marker file until it ends, where a later run can look: beside its output folder, and in the
user's cache folder. A marker is no proof, since some scripts skip any stage whose folder exists.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_TIME_OR_ID = re.compile(
    r"20\d\d[-_.]?\d\d[-_.]?\d\d([-_./T ]?\d\d([-_:.]?\d\d){1,2}(\.\d+)?)?"  # A date and a time.
    r"|\d\d[-_:]\d\d[-_:]\d\d|\d{6,}|(?=[a-f]*\d)[0-9a-f]{8,}"
)


class Origin(NamedTuple):
    """The training that made a save."""

    output: str
    details: dict[str, str]
    """What tells stages apart, but may also be drawn anew at each start, as a seed may."""
    token: str
    marked: list[str]
    """The folders beside which it has put a marker, in all its runs."""

    @classmethod
    def new(cls, output: object, details: Mapping[str, object]) -> Origin:
        folder, here = Path(str(output)), Path.cwd()
        name = folder.relative_to(here) if folder.is_relative_to(here) else folder
        described = {name: str(value) for name, value in details.items()}
        return cls(str(name), described, os.urandom(8).hex(), [])

    def continuing(self, saved: Origin) -> Origin:
        return self._replace(token=saved.token, marked=saved.marked)

    def mark(self) -> Origin:
        """Note that the training has not ended, wherever that can be written."""
        if not self.details:  # A plain loop has no output folder either, so nothing would look.
            return self
        folders = list(self.marked)
        with contextlib.suppress(OSError, RuntimeError):  # The job may have no home.
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (cache / "decamp" / self.token).mkdir(parents=True, exist_ok=True)
            folders.append(str(cache / "decamp" / self.token))
        if self.output != ".":
            folders.append(str(Path.cwd() / self.output))
        marked = list(self.marked)
        for folder in folders:
            with contextlib.suppress(OSError):
                self._marker(folder).touch()
                marked.append(folder)
        return self._replace(marked=sorted(set(marked)))

    def end(self) -> None:
        for folder in self.marked:
            with contextlib.suppress(OSError):
                self._marker(folder).unlink()

    def objection(self, new: Origin) -> str:
        """Say why `new` may be a later stage of the script, and not this training again."""
        if "DECAMP_FILES_AS_SAVED" in os.environ:
            return ""
        # A folder without its marker shows an end. A disk that this node lacks shows nothing.
        markers = [_exists(self._marker(each)) for each in self.marked]
        ended = [it for it, marker in zip(self.marked, markers) if _exists(it) and not marker]
        if self.output == new.output:  # The new run may have made that folder, on another disk.
            ended = [each for each in ended if Path(each).name == self.token]
        has_ended = bool(ended)
        before, now = (_TIME_OR_ID.sub("*", each.output) for each in (self, new))
        if before == now and not has_ended:
            return ""
        is_renumbered = re.sub(r"\d+", "0", before) == re.sub(r"\d+", "0", now)
        if before != now and (has_ended or (is_renumbered and not any(markers))):
            return f"output folder was {self.output} and not {new.output}"
        return difference(self.details, new.details)

    def _marker(self, folder: str) -> Path:
        """It is not inside, since many scripts refuse an output folder that is not empty."""
        return Path(folder).parent / f".decamp-{self.token}-{_digest(folder)}"


def difference(saved: Mapping[str, str], new: Mapping[str, str]) -> str:
    for name, value in new.items():
        if saved.get(name, value) != value:
            return f"{name} was {saved[name]} and not {value}"
    return ""


def numbers_in(settings: Mapping[str, object]) -> dict[str, object]:
    """Pick the settings that are numbers or flags, since a string may be the folder's name."""
    return {name: it for name, it in settings.items() if isinstance(it, (int, float))}


def describe_data(dataset: Any) -> str:
    """Tell datasets and their folds apart without reading them, which could have effects."""
    length = None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = len(dataset)
    indices = getattr(dataset, "indices", ())
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    rows = indices if isinstance(indices, (list, tuple, range)) else ()
    return _digest(repr((length, getattr(dataset, "_fingerprint", None), rows)))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _exists(path: str | Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  # It raises no PermissionError.
