"""The files near a job, as they were before it wrote to them.

A write is reported only after it has happened, which is too late to copy the file. So the shim
keeps copies of the small ones in its own memory. One leaves the node only if the job changes it.
"""

import base64
import contextlib
import itertools
import os
import re
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from decamp.events.model import JobSpec
from decamp.executors.files.index import Entry, fingerprint, look, reading
from decamp.executors.files.mounts import Mounts, parent
from decamp.executors.files.scope import Scope

_MOST_NAMES = 2000
_PATIENCE = 0.25
_LARGEST_COPY = 1024**2
_ALL_COPIES = 8 * 1024**2
_CLOCKS_DIFFER_BY = 2.0


@dataclass
class _Listing:
    entries: dict[str, Entry] = field(default_factory=dict)
    """By path."""
    complete: bool = True


class Baseline:
    """Call its methods with the owner's rights."""

    def __init__(self, spec: JobSpec, scope: Scope) -> None:
        self._scope = scope
        words = (each for word in spec.command for each in re.split(r"[\s=<>;]+", word))
        self._named = [] if spec.bundle else [word for word in words if "/" in word][:20]
        self._listings: dict[str, _Listing] = {}
        self._earlier: dict[str, _Listing] = {}
        self._room = _ALL_COPIES
        self._since = time.time()
        self.changing: set[str] = set()
        """The files that were found changed between two looks."""

    def refresh(self, mounts: Mounts, in_use: Iterable[str]) -> None:
        """Look at the folders that the job writes in, works in or names, and then below them."""
        self._earlier, self._listings, self._room = self._listings, {}, _ALL_COPIES
        self._since, give_up, names = time.time(), time.monotonic() + _PATIENCE, _MOST_NAMES
        named = (os.path.realpath(os.path.join(self._scope.cwd, each)) for each in self._named)  # noqa: PTH118
        folders = (each if os.path.isdir(each) else parent(each) for each in named)  # noqa: PTH112
        unseen = deque(dict.fromkeys((self._scope.cwd, *in_use, *folders)))
        while unseen and names > 0 and time.monotonic() < give_up:
            if (folder := unseen.popleft()) not in self._listings and self._scope.tracks(folder):
                entries = self._list(folder, mounts, min(names, _MOST_NAMES // 2)).entries.values()
                names -= len(entries)
                unseen += (e.path for e in entries if e.kind == "folder" and not _is_hidden(e.path))
        self._earlier = {}

    def update(self, path: str) -> None:
        """Somebody else has changed it."""
        if listing := self._listings.get(parent(path)):
            if was := listing.entries.pop(path, None):
                self._room += was.size if was.content else 0
            if len(listing.entries) >= _MOST_NAMES:
                listing.complete = False
            elif (entry := self._describe(look(path))).kind != "absent":
                listing.entries[path] = entry

    def known(self, path: str) -> Entry | None:
        listing = self._listings.get(parent(path))
        return listing.entries.get(path) if listing else None

    def listed(self, folder: str) -> list[str]:
        return list(self._listings.get(folder, _Listing()).entries)

    def before(self, path: str, mounts: Mounts, made: bool | None) -> Entry:
        """What lay at a path that the job has now changed. `made` is None if no event tells."""
        folder = parent(path)
        if folder not in self._listings and not made:
            self._list(folder, mounts, _MOST_NAMES // 2, older_than=self._since - _CLOCKS_DIFFER_BY)
        if entry := self.known(path):
            return entry
        if made is None:  # A folder's time is that of the last name made in it.
            made = look(folder).mtime_ns / 1e9 > self._since - _CLOCKS_DIFFER_BY
        return Entry(path, "absent" if made or self._listings[folder].complete else "unknown")

    def _list(self, folder: str, mounts: Mounts, most: int, older_than: float = 0.0) -> _Listing:
        """With `older_than`, the job may have been at work there, so newer files prove nothing."""
        listing = self._listings[folder] = _Listing(complete=not older_than)
        earlier = self._earlier.get(folder, _Listing()).entries
        try:
            with os.scandir(folder) as names:
                paths = [each.path for each in itertools.islice(names, most)]
        except OSError:
            paths, listing.complete = [], False
        listing.complete &= len(paths) < most
        for path in paths:
            if path in mounts.host or not self._scope.tracks(path):
                continue
            with contextlib.suppress(OSError):
                if not older_than or os.lstat(path).st_ctime < older_than:
                    listing.entries[path] = self._renew(look(path), earlier.get(path))
        return listing

    def _renew(self, entry: Entry, was: Entry | None) -> Entry:
        if was and was.stamp == entry.stamp:
            self._room -= was.size if was.content else 0
            return was
        if was and was.kind == "file":
            self.changing.add(entry.path)
        return self._describe(entry)

    def _describe(self, entry: Entry) -> Entry:
        if entry.kind == "file" and os.access(entry.path, os.W_OK, effective_ids=True):
            entry.fingerprint = fingerprint(entry.path, entry.size)
            if entry.size <= min(_LARGEST_COPY, self._room):
                with contextlib.suppress(OSError), reading(entry.path) as file:
                    if len(data := os.read(file, entry.size)) == entry.size:
                        entry.content = base64.b64encode(data).decode()
                        self._room -= entry.size
        return entry


def _is_hidden(path: str) -> bool:
    return path.rpartition("/")[2].startswith((".", "__pycache__"))
